package cache_test

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestAStampedeOnThreeProxiesRunsOneQuery(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newShop(t, store)
		proxies := []*proxytest.Proxy{s.proxy(), s.proxy(), s.proxy()}
		readers := make([]*proxytest.Conn, 300)
		for i := range readers {
			readers[i] = proxies[i%3].Dial()
			readers[i].Must("PING", "PONG")
		}
		sum := func(metric string) (total int) {
			for _, p := range proxies {
				total += p.Metric(metric + `{rule="row:<id:int>"}`)
			}
			return total
		}
		s.Pause()
		for _, c := range readers {
			c.Pipeline("GET row:1")
		}
		s.AwaitPaused(1)
		time.Sleep(1500 * time.Millisecond) // The query outlasts a lease that is not renewed.
		testenv.Eventually(t, "the readers to join their proxy's flight", func() bool { return waitingReaders() >= len(readers)-len(proxies) })
		s.Resume()
		for _, c := range readers {
			c.Expect("old")
		}
		s.expectQueries(1)
		got := fmt.Sprint(sum("cacheproxy_misses_total"), sum("cacheproxy_loads_total"), sum("cacheproxy_coalesced_total"), sum("cacheproxy_load_seconds_count"))
		if got != "300 1 299 1" {
			t.Errorf("misses, loads, coalesced readers and load times are %s", got)
		}
		if value := store.Direct.Get(t.Context(), "row:1").Val(); value != "old" {
			t.Errorf("Redis holds %q", value)
		}
	})
}

func TestAMissingRowIsQueriedOnceUntilItIsDeleted(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newShop(t, store)
		first, second := s.proxy(), s.proxy()
		together(20, func(i int) {
			c := []*proxytest.Proxy{first, second}[i%2].Dial()
			for range 50 {
				c.Must("GET row:9999", "nil")
			}
		})
		s.expectQueries(1)
		if hits := first.Metric("cacheproxy_negative_hits_total") + second.Metric("cacheproxy_negative_hits_total"); hits < 980 {
			t.Errorf("%d negative hits", hits)
		}
		c := first.Dial()
		c.Pipeline("KEYS *", "RANDOMKEY", "EXISTS row:9999")
		c.Expect("[]", "nil", "0")
		if keys := first.Scan(); len(keys) > 0 {
			t.Errorf("SCAN shows %s", keys)
		}

		s.db.Exec(t, "INSERT INTO items VALUES (9999, 'new', 0)")
		second.Dial().Must("DEL row:9999", "0")
		c.Must("GET row:9999", "new")
		if _, page := first.Get("/metrics"); strings.Contains(page, "row:9999") {
			t.Error("a metric names a key")
		}
	})
}

func TestNegativeSettings(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	c := newShop(t, store, "negative_value: none", "negative_ttl: 100ms").proxy().Dial()
	c.Pipeline("GET row:0", "MGET row:0 row:1 other", "EXISTS row:0", "MULTI", "GET row:-1", "KEYS _*", "EXEC")
	c.Expect("none", "[none old nil]", "0", "OK", "QUEUED", "QUEUED", "[none []]")
	testenv.Eventually(t, "the negative entries have expired", func() bool { return store.Size(t) == 1 })

	off := newShop(t, store, "negative_ttl: 0")
	c = off.proxy().Dial()
	c.Must("GET row:0", "nil")
	c.Must("GET row:0", "nil")
	off.expectQueries(2)
}

func TestTTLsSpreadEvenly(t *testing.T) {
	t.Parallel()
	const keys, buckets = 2400, 6
	store := proxytest.Standalone(t)
	var loaded [keys]atomic.Int64
	yaml, loaders := custom(store, "ttl: 5m, jitter: 1m", func(id int64) (string, error) {
		loaded[id].Store(time.Now().UnixMilli())
		return "v", nil
	})
	c := proxytest.Start(t, yaml, loaders).Dial()
	for reads := range slices.Chunk(readsOf("GET row:%d", 0, keys-1), 20) {
		expectAll(c, reads, "v")
	}
	c.Pipeline(readsOf("PEXPIRETIME row:%d", 0, keys-1)...)
	var counts [buckets]int
	for id := range keys {
		deadline, _ := strconv.ParseInt(c.Receive(), 10, 64)
		if deadline-loaded[id].Load() < 240_000 || deadline-time.Now().UnixMilli() > 360_000 {
			t.Fatalf("a TTL of %d ms", deadline-loaded[id].Load())
		}
		counts[min((deadline-loaded[id].Load()-240_000)/20_000, buckets-1)]++
	}
	for _, n := range counts {
		// Six standard deviations around 400.
		if n < 290 || n > 510 {
			t.Errorf("TTLs in steps of 20 s from 240 s: %v", counts)
		}
	}
}

// Each read is checked against what Redis answers once the key is cached.
func TestEveryReadOfTheRulesTypeLoads(t *testing.T) {
	t.Parallel()
	reads := []string{
		"GET row:1", "GETEX row:1", "GETEX row:1 EX 100", "STRLEN row:1", "GETRANGE row:1 1 2", "BITCOUNT row:1", "GETBIT row:1 1", "BITPOS row:1 1",
		"EXISTS row:1", "EXISTS row:1 row:1 row:0 other hash:1", "MGET row:1 other row:0 row:2 hash:1", "LCS {t}row:1 {t}row:2",
		"HGETALL hash:1", "HGET hash:1 name", "HGET hash:1 none", "HMGET hash:1 none name", "HLEN hash:1", "HEXISTS hash:1 name", "HSCAN hash:1 0",
		"ZRANGE {t}board:3 0 -1 WITHSCORES", "ZSCORE {t}board:3 2", "ZRANK {t}board:3 1", "ZCARD {t}board:3", "ZCOUNT {t}board:3 100 200",
		"ZUNION 2 {t}board:2 {t}board:3 WITHSCORES", "ZUNIONSTORE {t}sum 2 {t}board:2 {t}board:3",
	}
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newShop(t, store)
		p := s.proxy()
		for _, protocol := range []string{"2", "3"} {
			c := p.Dial()
			c.Do("HELLO " + protocol)
			for _, read := range reads {
				c.Must("FLUSHALL", "OK")
				before := s.Count()
				c.Pipeline(read)
				cold, _ := c.Frame()
				loads := s.Count()
				c.Pipeline(read)
				warm, _ := c.Frame()
				if string(cold) != string(warm) || cold[0] == '-' || loads == before || s.Count() != loads {
					t.Errorf("RESP%s %s: %q after %d queries, then %q after %d", protocol, read, cold, loads-before, warm, s.Count()-loads)
				}
			}
			c.Pipeline("HGETALL hash:1", "ZRANGE {t}board:2 0 -1", "HGETALL hash:0", "ZCARD {t}board:0", "STRLEN row:0", "GET hash:7", "TTL row:7")
			c.Expect("[name old score 10]", "[1 2]", "[]", "0", "0", "nil", "-2")
		}
	})
}

func TestKeysThatFitNoRuleNeverReachSQL(t *testing.T) {
	t.Parallel()
	s := newShop(t, proxytest.Standalone(t))
	s.yaml += "  - {prefix: 'row:7', bypass: true}\n"
	c := s.proxy().Dial()
	c.Send("GET", "row:1 OR 1=1")
	c.Pipeline("GET row:01", "GET row:1abc", "GET row:+1", "GET row:", "GET row:77", "SELECT 1", "GET row:1")
	c.Expect("nil", "nil", "nil", "nil", "nil", "nil", "OK", "nil")
	s.expectQueries(0)
}

func TestTextInAKeyStaysText(t *testing.T) {
	t.Parallel()
	store, db := proxytest.Standalone(t), testenv.NewPostgres(t)
	const hostile = `x'; DROP TABLE names; --"\` + "\r\n+OK\r\n]] :name $1"
	db.Exec(t, "CREATE TABLE names (name text)")
	db.Exec(t, "INSERT INTO names VALUES ($1), ('other')", hostile)
	c := proxytest.Start(t, fmt.Sprintf("%ssources: {db: {url: %q}}\nrules: [{prefix: 'name:', params: '<name:text>', db: 2, ttl: 1m, "+
		"load: {source: db, as: raw, query: 'SELECT name FROM names WHERE name = :name'}}]", store.Config, db.URL)).Dial()
	c.Must("SELECT 2", "OK")
	c.Send("MGET", "name:"+hostile, "name:' OR ''='")
	c.Pipeline("GET name:other")
	c.Expect("["+hostile+" nil]", "other")
}

func TestMissesInOnePipelineLoadSideBySide(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newShop(t, store)
		c := s.proxy().Dial()
		s.Pause()
		c.Pipeline("GET row:1", "SET other 1", "MGET row:2 row:3", "HGET hash:4 name", "GET other")
		s.AwaitPaused(4)
		s.Resume()
		c.Expect("old", "OK", "[old old]", "old", "1")
	})
}

func TestAReadNeverSeesItsConnectionsLaterWrite(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		c := newShop(t, store).proxy().Dial()
		c.Pipeline("GET row:1", "SET row:1 mine", "GET row:1", "HGET hash:1 name", "HSET hash:1 name mine", "HGET hash:1 name",
			"MGET row:2 row:0", "MSET row:2 mine row:0 mine", "STRLEN row:3", "SET row:3 longer")
		c.Expect("old", "OK", "mine", "old", "0", "mine", "[old nil]", "OK", "3", "OK")
	})
}

func TestReadsOnPrivateConnections(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newShop(t, store)
		c := s.proxy().Dial()
		c.Pipeline("WATCH {t}row:1", "GET {t}row:1", "MULTI", "GET {t}row:2", "MGET {t}row:3 {t}row:0", "ZCARD {t}board:3", "SET {t}row:1 mine", "EXEC", "GET row:4")
		c.Expect("OK", "old", "OK", "QUEUED", "QUEUED", "QUEUED", "QUEUED", "[old [old nil] 3 OK]", "old")
		s.expectQueries(6)

		s.renew(2)
		c.Pipeline("MULTI", "DEL {t}row:2", "GET {t}row:2", "SET {t}row:2 later", "EXEC")
		c.Expect("OK", "QUEUED", "QUEUED", "QUEUED", "[1 new OK]")
	})
}

func TestASelectInsideMultiChoosesTheRules(t *testing.T) {
	t.Parallel()
	c := newShop(t, proxytest.Standalone(t)).proxy().Dial()
	c.Pipeline("SELECT 1", "MULTI", "GET row:1", "SELECT 0", "GET row:1", "SELECT 99", "GET row:2", "EXEC", "GET row:3")
	c.Expect("OK", "OK", "QUEUED", "QUEUED", "QUEUED", "QUEUED", "QUEUED", "[nil OK old -ERR * old]", "old")
}

func TestAKilledLeaseHolderIsReplaced(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newShop(t, store)
		doomed, c := proxytest.StartProcess(t, s.yaml), s.proxy().Dial()
		s.pausedRead(proxytest.Dial(t, doomed.Addr), "GET row:1")
		c.Pipeline("GET row:1")
		doomed.Kill()
		// With no expiry, only the waiter can end the lease.
		store.Direct.Persist(t.Context(), leaseOf("row:1"))
		c.Expect("old")
		s.expectQueries(2)
	})
}

func TestALoadOutlastsAPauseOfRedis(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	s := newShop(t, store)
	holder, waiter := s.proxy().Dial(), s.proxy().Dial()
	resume := s.pausedRead(holder, "GET row:1")
	attempts := callsOf(t, store, "pttl") // Each attempt at a lease runs one.
	waiter.Pipeline("GET row:1")
	testenv.Eventually(t, "the other proxy to meet the lease", func() bool { return callsOf(t, store, "pttl") > attempts })

	store.Primaries[0].Freeze()
	defer time.AfterFunc(1200*time.Millisecond, store.Primaries[0].Thaw).Stop()
	resume()
	holder.Expect("old")
	waiter.Expect("old")
	holder.Must("GET row:1", "old")
	s.expectQueries(1)
}

func TestTheFirstReaderLeaves_spicedb925(t *testing.T) {
	t.Parallel()
	s := newShop(t, proxytest.Standalone(t))
	p := s.proxy()
	first, second := p.Dial(), p.Dial()
	resume := s.pausedRead(first, "GET row:1")
	second.Pipeline("GET row:1")
	_ = first.Close()
	resume()
	second.Expect("old")
	s.expectQueries(1)
}

func TestALoaderPanicsOnce_go41133(t *testing.T) {
	store := proxytest.Standalone(t)
	var calls atomic.Int32
	gate := make(chan struct{})
	yaml, loaders := custom(store, "ttl: 1m", func(id int64) (string, error) {
		if id == 1 && calls.Add(1) == 1 {
			<-gate
			panic("boom")
		}
		return "v", nil
	})
	p := proxytest.Start(t, yaml, loaders)
	c := p.Dial()
	c.Pipeline(strings.Split(strings.Repeat("GET row:1,", 20)+"GET row:2", ",")...)
	testenv.Eventually(t, "19 wait for the first", func() bool { return waitingReaders() == 19 })
	close(gate)
	for range 20 {
		c.Expect("-ERR cacheproxy: source code: *boom*")
	}
	c.Expect("v")
	c.Must("GET row:1", "v")
	if failed := p.Metric("cacheproxy_load_errors_total"); failed != 1 {
		t.Errorf("%d load errors", failed)
	}
}

// waitingReaders counts the goroutines of the whole process that wait for another's flight, so its callers cannot be parallel.
func waitingReaders() (n int) {
	stacks := make([]byte, 4<<20)
	for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
		if strings.Contains(stack, "(*WaitGroup).Wait(") && strings.Contains(stack, "(*Rule).join(") && !strings.Contains(stack, "(*Rule).fly(") {
			n++
		}
	}
	return n
}

func TestAFailedLoadFreesItsLease_rockscache4(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	yaml, failing := custom(store, "ttl: 1m", func(int64) (string, error) { return "", errors.New("down") })
	_, working := custom(store, "ttl: 1m", func(int64) (string, error) { return "v", nil })
	proxytest.Start(t, yaml, failing).Dial().Must("GET row:1", "-ERR cacheproxy: source code: down")
	if n := store.Direct.DBSize(t.Context()).Val(); n != 0 {
		t.Errorf("%d keys are left in Redis", n)
	}
	proxytest.Start(t, yaml, working).Dial().Must("GET row:1", "v")
}

func TestAFailingSourceIsAnErrorAndNeverNil(t *testing.T) {
	t.Parallel()
	for fault, want := range map[string]string{"down": "*refused*", "slow": "*300ms*", "failing": "*does not exist*"} {
		t.Run(fault, func(t *testing.T) {
			store := proxytest.Standalone(t)
			s := newShop(t, store)
			link := testenv.NewLink(t, s.db.Addr)
			s.yaml = strings.Replace(s.yaml, s.db.Addr, link.Addr, 1)
			if fault == "slow" {
				s.yaml = strings.Replace(s.yaml, "20s", "300ms", 1)
			}
			c := s.proxy().Dial()
			switch fault {
			case "down":
				link.Refuse(true)
			case "slow":
				s.Pause()
			default:
				s.db.Exec(t, "ALTER TABLE items RENAME TO gone")
			}
			c.Must("GET row:1", "-ERR cacheproxy: source shop: "+want)
			c.Pipeline("MGET other row:2", "EXISTS row:3", "HGETALL hash:1", "MULTI", "SET ran 1", "GET row:4", "EXEC", "WATCH row:5", "MULTI", "SET ran 1", "EXEC")
			c.Expect(ownError, ownError, ownError, "OK", "QUEUED", "QUEUED", ownError, "OK", "OK", "QUEUED", ownError)
			testenv.Eventually(t, "nothing is cached", func() bool { return store.Size(t) == 0 })
		})
	}
}

func TestReadersGetTheRowWhileRedisIsOutOfMemory(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		p := newShop(t, store).proxy()
		c := p.Dial()
		c.Pipeline("MGET row:1 row:2", "HLEN hash:1")
		c.Expect("[old old]", "2")
		store.OnPrimaries(t, "CONFIG SET maxmemory 1")
		defer store.OnPrimaries(t, "CONFIG SET maxmemory 0")
		c.Pipeline("GET row:3", "GET row:0", "STRLEN row:3", "HGETALL hash:2", "ZREVRANGE {t}board:2 0 0 WITHSCORES", "TTL row:3")
		c.Expect("old", "nil", "3", "[name old score 10]", "[2 12]", "-2")
		if p.Metric("cacheproxy_refused_fills_total") == 0 {
			t.Error("no refused fill was counted")
		}
		c.Pipeline("DEL row:1", "EVAL return(redis.call('del',KEYS[1])) 1 row:2", "HDEL hash:1 name", "TTL row:1", "TTL row:2")
		c.Expect("1", "1", "1", "-2", "-2")
	})
}

func TestAHashThatIsLoadedWhileRedisFillsUpIsNotKept(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	s := newShop(t, store)
	c := s.proxy().Dial()
	resume := s.pausedRead(c, "HGETALL hash:1")
	store.OnPrimaries(t, "CONFIG SET maxmemory 1")
	resume()
	c.Expect("[name old score 10]")
	proxytest.Dial(t, store.Primaries[0].Addr).Must("EXISTS hash:1", "0")
}

func TestAKeyThatIsDeletedWithoutPauseStillAnswers(t *testing.T) {
	s := newShop(t, proxytest.Standalone(t))
	var done atomic.Bool
	proxies := []*proxytest.Proxy{s.proxy(), s.proxy()}
	together(6, func(i int) {
		c := proxies[i%2].Dial()
		if i == 0 {
			for !done.Load() {
				c.Must("DEL row:1 hash:1", "*")
			}
			return
		}
		defer done.Store(true)
		for range 40 {
			c.Pipeline("GET row:1", "HGETALL hash:1")
			c.Expect("old", "[name old score 10]")
		}
	})
}

func TestATrackingClientIsToldToForgetWhatRedisDoesNotHold(t *testing.T) {
	t.Parallel()
	s := newShop(t, proxytest.Standalone(t))
	p := s.proxy()
	c := p.Dial()
	c.Pipeline("HELLO 3", "CLIENT TRACKING ON")
	c.Expect("*", "OK")
	resume := s.pausedRead(c, "GET row:1")
	p.Dial().Must("DEL row:1", "0")
	resume()
	c.Expect("old", ">[invalidate [row:1]]")
}

func TestOnlyAClientWhoMayReadAKeyLoadsIt(t *testing.T) {
	t.Parallel()
	s := newShop(t, proxytest.Standalone(t, strings.Fields("--user narrow on >pw ~row:1 +@all")...))
	c := s.proxy().Dial()
	c.Pipeline("AUTH narrow pw", "GET row:2", "MGET row:1 row:2", "EXISTS row:1 row:2", "LCS row:1 row:2", "WATCH row:2", "MULTI", "GET row:1", "GET row:2", "EXEC")
	c.Expect("OK", "-NOPERM*", "-NOPERM*", "-NOPERM*", "-NOPERM*", "-NOPERM*", "OK", "QUEUED", "-NOPERM*", "-EXECABORT*")
	s.expectQueries(0)
	c.Must("GET row:1", "old")
}

func TestRepliesThatWaitForALoadCountAgainstTheClientsBuffer(t *testing.T) {
	t.Parallel()
	s := newShop(t, proxytest.Standalone(t))
	s.yaml += "limits: {client_buffer: 8MB}"
	p := s.proxy()
	c := p.Dial()
	c.Must("SETRANGE large 1000000 x", "1000001")
	s.Pause()
	c.Pipeline(slices.Repeat([]string{"MGET large row:1"}, 100)...)
	testenv.Eventually(t, "the client to be cut off", func() bool { return p.Metric(`cacheproxy_limit_exceeded_total{limit="client_buffer"}`) == 1 })
	s.Resume()
	c.Expect(proxytest.Closed)
}
