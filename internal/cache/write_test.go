package cache_test

import (
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// addNarrowUsers adds two who may use the application's keys but not the proxy's. The second may not use transactions or scripts either.
func addNarrowUsers(t *testing.T, store *proxytest.Store) {
	const login = " on >pw ~row:* ~{t}* ~hash:* ~count:* "
	store.OnPrimaries(t, "ACL SETUSER keys"+login+"+@all")
	store.OnPrimaries(t, "ACL SETUSER plain"+login+"+@read +@write")
}

func TestAWriteVoidsAPausedLoad_FusionCache625(t *testing.T) {
	t.Parallel()
	writes := map[string]string{
		"DEL K": "new", "UNLINK K": "new", "GETDEL K": "new", "EXPIRE K 0": "new", "GETEX K PXAT 1": "new", "FLUSHDB": "new", "FLUSHALL": "new",
		"SET K mine": "mine", "MSET K mine": "mine", "SET {t}other mine;RENAME {t}other K": "mine", "SET K x;RENAME K {t}other": "new",
		"MULTI;DEL K;EXEC": "new", "EVAL redis.call('del',KEYS[1]) 1 K": "new", "MULTI;EVAL redis.call('del',KEYS[1]) 1 K;EXEC": "new",
		"BLPOP {t}other2 0.001;DEL K":   "new",
		"AUTH plain pw;DEL K":           "new",
		"AUTH keys pw;MULTI;DEL K;EXEC": "new", "AUTH keys pw;EVAL redis.call('del',KEYS[1]) 1 K": "new", "AUTH plain pw;SET K mine": "mine",
	}
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		addNarrowUsers(t, store)
		s := newShop(t, store)
		loading, other := s.proxy(), s.proxy()
		id := 0
		for write, want := range writes {
			for _, writing := range []*proxytest.Proxy{loading, other} {
				id++
				key, early, writer, late := "{t}row:"+strconv.Itoa(id), loading.Dial(), writing.Dial(), loading.Dial()
				resume := s.pausedRead(early, "GET "+key)
				s.renew(id)
				for command := range strings.SplitSeq(strings.ReplaceAll(write, " K", " "+key), ";") {
					if reply := writer.Do(command); proxytest.Matches(reply, "-*") {
						t.Errorf("%s gave %s", command, reply)
					}
				}
				late.Pipeline("GET " + key)
				resume()
				early.Expect("old")
				if got := late.Receive() + " " + other.Dial().Do("GET "+key); got != want+" "+want {
					t.Errorf("after %s, readers got %s, want %s", write, got, want)
				}
			}
		}
		if voided := loading.Metric("cacheproxy_voided_fills_total"); voided != id {
			t.Errorf("%d fills were voided, want %d", voided, id)
		}
	})
}

func TestAWriteIsVoidedEvenIfItsUsersRightsHaveJustShrunk(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t, strings.Fields("--user app on >pw ~* +@all")...)
	s := newShop(t, store)
	p := s.proxy()
	writer, reader := p.Dial(), p.Dial()
	writer.Pipeline("AUTH app pw", "DEL row:1", "HSET hash:1 name x")
	writer.Expect("OK", "0", "1")
	store.OnPrimaries(t, "ACL SETUSER app resetkeys ~row:* ~hash:* -multi")
	writer.Must("HSET hash:1 name x", "1")
	reader.Must("TTL hash:1", "-2")

	resume := s.pausedRead(reader, "GET row:1")
	s.renew(1)
	writer.Must("DEL row:1", "0")
	resume()
	reader.Expect("old")
	reader.Must("GET row:1", "new")
}

func TestARefusedWriteChangesNothing(t *testing.T) {
	t.Parallel()
	s := newShop(t, proxytest.Standalone(t, strings.Fields("--user reader on >pw ~* +@read +multi +exec")...), "on_write: invalidate")
	p := s.proxy()
	c := p.Dial()
	c.Pipeline("AUTH reader pw", "MGET row:0 row:1")
	c.Expect("OK", "[nil old]")
	c.Pipeline("DEL row:0", "SET row:1 x", "SET row:1", "INCR row:1", "MULTI", "DEL row:0", "EXEC", "MGET row:0 row:1")
	c.Expect("-NOPERM*", "-NOPERM*", "-ERR wrong number*", "-NOPERM*", "OK", "-NOPERM*", "-EXECABORT*", "[nil old]")
	s.expectQueries(2)
}

// play runs a script of "command => reply" lines. A positive TTL may have run down a little.
func play(t *testing.T, c *proxytest.Conn, script string) {
	t.Helper()
	for line := range strings.Lines(strings.TrimSpace(script)) {
		command, want, _ := strings.Cut(strings.TrimSpace(line), " => ")
		if seconds, _ := strconv.Atoi(want); strings.HasPrefix(command, "TTL") && seconds > 0 {
			expectTTL(t, c, strings.Fields(command)[1], seconds-20, seconds)
		} else {
			c.Must(command, want)
		}
	}
}

func TestOnWrite(t *testing.T) {
	t.Parallel()
	scripts := map[string]string{
		"store": `
			SET row:1 mine => OK
			GET row:1 => mine
			MSET row:2 mine row:3 mine => OK
			SET row:4 mine EX 9000 => OK
			SET row:5 mine KEEPTTL => OK
			TTL row:1 => 300
			TTL row:3 => 300
			TTL row:4 => 9000
			TTL row:5 => 300
			HSET hash:1 name mine => 1
			TTL hash:1 => -2
			HGETALL hash:1 => [name old score 10]
			HSET hash:1 name mine => 0
			HDEL hash:1 score => 1
			HGETALL hash:1 => [name mine]
			SETRANGE row:6 0 x => 1
			GET row:6 => old
			SET hash:2 string => OK
			HGET hash:2 name => old
			INCR count:1 => -ERR cacheproxy: incr on a read-through key needs on_write: apply*
			APPEND row:1 x => -ERR cacheproxy: *apply*
			HINCRBY hash:1 score 1 => -ERR cacheproxy: *apply*`,
		"apply": `
			INCRBY count:1 5 => 10
			INCRBY count:1 5 => 15
			GET count:1 => 15
			INCRBYFLOAT count:2 0.5 => 10
			APPEND row:1 xyzzy => 3
			APPEND row:1 er => 5
			HINCRBY hash:1 score 1 => 10
			HINCRBY hash:1 score 1 => 11
			HGETALL hash:1 => [name old score 11]
			INCR count:0 => 1
			GET count:0 => nil
			INCR row:2 => -ERR value is not an integer*`,
		"invalidate": `
			GET row:1 => old
			SET row:1 mine => OK
			TTL row:1 => -2
			HLEN hash:1 => 2
			HSET hash:1 name mine => 0
			TTL hash:1 => -2
			HLEN hash:1 => 2
			HDEL hash:1 name => 1
			TTL hash:1 => -2
			GET count:1 => 10
			INCRBY count:1 5 => 10
			HINCRBY hash:1 score 5 => 10`,
	}
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		addNarrowUsers(t, store)
		for mode, script := range scripts {
			p := newShop(t, store, "jitter: 0s", "on_write: "+mode).proxy()
			for _, login := range []string{"default", "keys", "plain"} {
				t.Run(mode+" as "+login, func(t *testing.T) {
					store.OnPrimaries(t, "FLUSHALL")
					c := proxytest.Dial(t, p.Addr)
					c.Must("AUTH "+login+" pw", "OK")
					play(t, c, script)
				})
			}
			p.Stop()
		}
	})
}

func expectTTL(t *testing.T, c *proxytest.Conn, key string, lo, hi int) {
	t.Helper()
	if ttl, _ := strconv.Atoi(c.Do("TTL " + key)); ttl < lo || ttl > hi {
		t.Errorf("the TTL of %s is %d, want %d to %d", key, ttl, lo, hi)
	}
}

func TestWritesInsideMulti(t *testing.T) {
	t.Parallel()
	c := newShop(t, proxytest.Standalone(t), "on_write: apply").proxy().Dial()
	c.Must("HLEN hash:2", "2")
	c.Pipeline("MULTI", "SET row:1 mine", "MSET row:2 mine", "HSET hash:1 name mine", "EXPIRE hash:1 100", "HINCRBY hash:2 score 1", "ZINCRBY {t}board:3 5 2", "ECHO end", "EXEC")
	c.Expect("OK", "QUEUED", "QUEUED", "QUEUED", "QUEUED", "QUEUED", "QUEUED", "QUEUED", "[OK OK 1 0 11 12 end]")
	expectTTL(t, c, "row:1", 240, 330)
	expectTTL(t, c, "row:2", 240, 330)
	c.Must("HGETALL hash:1", "[name old score 10]")

	// The write's own transaction must not end the client's WATCH.
	c.Pipeline("WATCH watched", "HSET hash:2 name mine", "SET watched 1", "MULTI", "EXEC")
	c.Expect("OK", "0", "OK", "OK", "nil")
}

func TestNoReaderEverSeesAFragment(t *testing.T) {
	s := newShop(t, proxytest.Standalone(t))
	p := s.proxy()
	var done atomic.Bool
	together(3, func(i int) {
		if i > 0 {
			direct := proxytest.Dial(t, s.store.Primaries[0].Addr)
			for !done.Load() {
				direct.Must("HLEN hash:1", "0")
			}
			return
		}
		defer done.Store(true)
		c := p.Dial()
		const script = "EVAL redis.call('hset',KEYS[1],'name','x');redis.call('expire',KEYS[1],100) 1 hash:1"
		for range 100 {
			c.Pipeline("HSET hash:1 name x", script, "MULTI", "HSET hash:1 name x", "EXPIRE hash:1 100", script, "EXEC")
			c.Expect("1", "nil", "OK", "QUEUED", "QUEUED", "QUEUED", "[1 0 nil]")
		}
	})
}

func TestAScriptKeepsTheEntryThatItFound(t *testing.T) {
	t.Parallel()
	play(t, newShop(t, proxytest.Standalone(t)).proxy().Dial(), `
		EVAL return(redis.call('get',KEYS[1])) 1 row:1 => nil
		HLEN hash:1 => 2
		EVAL return(redis.call('hset',KEYS[1],'name','mine')) 1 hash:1 => 0
		EVALSHA ffffffffffffffffffffffffffffffffffffffff 1 hash:1 => -NOSCRIPT*
		HGETALL hash:1 => [name mine score 10]
		EVAL redis.call('del',KEYS[1]);redis.call('hset',KEYS[1],'a','b');redis.call('expire',KEYS[1],9) 1 hash:1 => nil
		HGETALL hash:1 => [name old score 10]`)
}

func TestAnEntryCannotOutliveItsRule(t *testing.T) {
	t.Parallel()
	s := newShop(t, proxytest.Standalone(t))
	p := s.proxy()
	c, other := p.Dial(), p.Dial()
	resume := s.pausedRead(c, "GET row:1")
	play(t, other, "EXPIRE row:1 100 => 0\nPERSIST row:1 => 0")
	resume()
	c.Expect("old")
	future := strconv.FormatInt(time.Now().Unix()+9000, 10)
	for _, command := range []string{
		"EXPIRE row:1 9000", "PEXPIRE row:1 9000000 XX", "EXPIRE row:1 9000 GT", "EXPIREAT row:1 " + future, "PERSIST row:1",
		"GETEX row:1 PERSIST", "GETEX row:1 EX 9000", "GETEX row:1 EXAT " + future, "EXPIRE row:1 9000000000000000",
	} {
		c.Pipeline(command, "MULTI", command, "EXEC")
		c.Expect("*", "OK", "QUEUED", "[*]")
		expectTTL(t, c, "row:1", 240, 330)
	}
	c.Must("EXPIRE row:1 100", "1")
	expectTTL(t, c, "row:1", 80, 100)
	c.Must("GETEX row:1 EX 50", "old")
	expectTTL(t, c, "row:1", 30, 50)
	s.expectQueries(1)
}

func TestAKeyFromAnotherDatabaseClearsItsNegativeEntry(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	c := newShop(t, store).proxy().Dial()
	play(t, c, `
		GET row:0 => nil
		SELECT 1 => OK
		SET row:0 moved => OK
		MOVE row:0 0 => 1
		SELECT 0 => OK`)
	if n := store.Size(t); n != 1 {
		t.Errorf("Redis has %d keys", n)
	}
	expectTTL(t, c, "row:0", 240, 330)
}

func TestAlsoInvalidateFollowsChains(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		addNarrowUsers(t, store)
		s := newShop(t, store)
		s.yaml = strings.Replace(s.yaml, `"row:", `, `"row:", also_invalidate: ['page:<id>'], `, 1) +
			"  - {prefix: 'page:', params: '<id:int>', also_invalidate: ['hash:<id>', 'plain:<id>']}\n"
		p := s.proxy()
		reader := p.Dial()
		for i, write := range []string{"DEL K", "SET K mine", "MULTI;DEL K;EXEC", "AUTH plain pw;DEL K"} {
			id, writer := strconv.Itoa(i+1), p.Dial()
			store.Direct.Set(t.Context(), "page:"+id, "old", 0)
			store.Direct.Set(t.Context(), "plain:"+id, "old", 0)
			resume := s.pausedRead(reader, "HGET hash:"+id+" name")
			s.renew(i + 1)
			for command := range strings.SplitSeq(strings.ReplaceAll(write, " K", " row:"+id), ";") {
				writer.Do(command)
			}
			resume()
			reader.Expect("old")
			reader.Pipeline("HGET hash:"+id+" name", "TTL page:"+id, "TTL plain:"+id)
			reader.Expect("new", "-2", "-2")
		}
	})
}

func TestIncrementsWaitForARunningLoad(t *testing.T) {
	s := newShop(t, proxytest.Standalone(t), "on_write: apply")
	p := s.proxy()
	reader, scorer := p.Dial(), p.Dial()
	resume := s.pausedRead(reader, "ZCARD {t}board:3")
	s.db.Exec(t, "UPDATE items SET score = score + 5 WHERE id = 2")
	scorer.Pipeline("ZINCRBY {t}board:3 5 2", "ZSCORE {t}board:3 2")
	testenv.Eventually(t, "the second waits for the first", func() bool { return waitingReaders() == 1 })
	resume()
	reader.Expect("3")
	scorer.Expect("17", "17")
	s.expectQueries(1)

	reader.Must("ZCARD {t}board:-1", "0")
	s.db.Exec(t, "INSERT INTO items VALUES (-1, 'first', 8)")
	scorer.Must("ZADD {t}board:-1 INCR 7 -1", "7")
	reader.Must("ZRANGE {t}board:-1 0 -1", "[-1]")
}

func TestNoIncrementIsLostOnACachedBoard(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newShop(t, store, "on_write: apply")
		proxies := []*proxytest.Proxy{s.proxy(), s.proxy()}
		c := proxies[0].Dial()
		c.Must("ZCARD {t}board:5", "5")
		together(100, func(i int) {
			scorer := proxies[i%2].Dial()
			for member := range 10 {
				scorer.Must(fmt.Sprint("ZINCRBY {t}board:5 1 ", 1+member%5), "*")
			}
		})
		c.Must("ZRANGE {t}board:5 0 -1 WITHSCORES", "[1 211 2 212 3 213 4 214 5 215]")
		s.expectQueries(1)
	})
}

func TestALargeBoardAppearsWholeUnderConstantIncrements(t *testing.T) {
	const members = 50_000
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newShop(t, store, "on_write: apply")
		s.db.Exec(t, "INSERT INTO items SELECT id, '', 0 FROM generate_series(2001, $1::int) id", members)
		p, board := s.proxy(), fmt.Sprint("{t}board:", members)
		var done atomic.Bool
		together(6, func(i int) {
			c := p.Dial()
			switch i {
			case 0:
				c.Must("ZCARD "+board, strconv.Itoa(members))
				done.Store(true)
			case 1:
				for !done.Load() {
					if n := store.Direct.ZCard(t.Context(), board).Val(); n != 0 && n != members {
						t.Errorf("a board of %d members was visible", n)
					}
				}
			default:
				for !done.Load() {
					if reply := c.Do("ZINCRBY " + board + " 1 7"); proxytest.Matches(reply, "-*") {
						t.Error(reply)
					}
				}
			}
		})
		s.expectQueries(1)
		if n := store.Size(t); n != 1 {
			t.Errorf("Redis has %d keys", n)
		}
	})
}

// Each increment has been committed, and its key is not cached.
func TestAnIncrementThatTheLoadIncludesIsNotAppliedAgain(t *testing.T) {
	t.Parallel()
	s := newShop(t, proxytest.Standalone(t), "on_write: apply")
	s.db.Exec(t, "UPDATE items SET score = 11")
	c := s.proxy().Dial()
	c.Pipeline("MULTI", "INCR count:1", "GET count:1", "INCR count:2", "SET count:2 100", "INCR count:2", "EXEC", "MGET count:1 count:2")
	c.Expect("OK", "QUEUED", "QUEUED", "QUEUED", "QUEUED", "QUEUED", "[11 11 11 OK 101]", "[11 101]")
	c.Pipeline("ZINCRBY {t}board:2 1 1", "ZINCRBY {t}board:2 1 2", "ZADD {t}board:3 XX INCR 1 2", "HINCRBY hash:1 score 1", "HINCRBYFLOAT hash:1 score 1")
	c.Expect("12", "13", "13", "11", "11")
	c.Must("ZINCRBY {t}board:2 1 1", "13")

	commands := []string{"MULTI"}
	for id := 1; id <= 200; id++ {
		commands = append(commands, fmt.Sprint("ZINCRBY {t}board:200 1 ", id))
	}
	c.Pipeline(append(commands, "EXEC")...)
	for range len(commands) + 1 {
		c.Receive()
	}
	for id := 1; id <= 200; id++ {
		c.Must(fmt.Sprint("ZSCORE {t}board:200 ", id), strconv.Itoa(11+id))
	}
}

func TestATransactionFindsTheRowsOfKeysThatItHasDropped(t *testing.T) {
	t.Parallel()
	c := newShop(t, proxytest.Standalone(t), "on_write: invalidate").proxy().Dial()
	c.Pipeline("MULTI", "HSET hash:1 name old", "HGETALL hash:1", "EXISTS hash:1", "ZINCRBY {t}board:2 1 2", "ZREVRANGE {t}board:2 0 -1", "HGET hash:2 none", "EXEC")
	c.Expect("OK", "QUEUED", "QUEUED", "QUEUED", "QUEUED", "QUEUED", "QUEUED", "[0 [name old score 10] 1 12 [2 1] nil]")
	for _, combining := range []string{"ZUNION 2 {t}board:3 {t}board:1", "ZUNIONSTORE {t}sum 2 {t}board:3 {t}board:1"} {
		c.Pipeline("MULTI", "DEL {t}board:3", combining, "EXEC")
		c.Expect("OK", "QUEUED", ownError, "-EXECABORT*")
	}
}

func TestNoWriteLeavesAKeyWithoutATTL(t *testing.T) {
	t.Parallel()
	c := newShop(t, proxytest.Standalone(t)).proxy().Dial()
	c.Pipeline("SADD set m", "RPUSH list a b", "SMOVE set row:1 m", "LMOVE list row:2 LEFT LEFT", "BLMOVE list row:3 LEFT LEFT 0", "MGET row:1 row:2 row:3")
	c.Expect("1", "2", "1", "a", "b", "[old old old]")
}

func TestARevokedUserCannotWriteThroughTheProxysOwnConnection(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	addNarrowUsers(t, store)
	p := newShop(t, store).proxy()
	c := p.Dial()
	c.Pipeline("AUTH plain pw", "HLEN hash:1", "HSET hash:1 name mine")
	c.Expect("OK", "2", "0")
	store.OnPrimaries(t, "ACL SETUSER plain off resetpass")
	store.OnPrimaries(t, "CLIENT KILL USER plain")
	c.Must("HSET hash:1 name revoked", ownError)
	p.Dial().Must("HGET hash:1 name", "mine")
}

func TestABlockingWriteUnderWatchHoldsUpNobodyElse(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	p := proxytest.Start(t, store.Config+"rules: [{prefix: 'report:', late_fill_ttl: 1s}]")
	blocked, other := p.Dial(), p.Dial()
	blocked.Pipeline("WATCH x", "BLPOP report:q 0")
	store.Primaries[0].AwaitBlocked(t, "blpop")
	other.Must("RPUSH report:q job", "1")
	blocked.Expect("OK", "[report:q job]")
}

func TestAHeldReadDoesNotKeepAWriteWaiting(t *testing.T) {
	t.Parallel()
	s := newShop(t, proxytest.Standalone(t))
	s.yaml += "  - {prefix: 'report:', hold: 1h}\n"
	p := s.proxy()
	p.Dial().Must("GET report:1", "nil")
	c := p.Dial()
	c.Pipeline("MGET report:1 other", "DEL row:1")
	c.Expect("[nil nil]", "0")
}
