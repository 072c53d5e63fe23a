package proxy_test

import (
	"context"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// The keys b, c and a lie on the first, second and third primary.

func clustered(t *testing.T) (*proxytest.Proxy, *proxytest.Store) {
	store := proxytest.Cluster(t)
	return proxytest.Start(t, store.Config), store
}

func TestAClusterSplitsCommandsAcrossSlots(t *testing.T) {
	p, store := clustered(t)
	c := p.Dial()
	c.Pipeline("MSET a 1 b 2 c 3 {a}x 4", "MGET c none a {a}x b a", "EXISTS a b a none", "TOUCH a b c", "DEL a b none", "UNLINK c {a}x", "DBSIZE",
		"MSET a 1 b", "MSETNX a 1 b 2", "MSETNX {a}1 1 {a}2 2", "RENAME {a}1 b", "SELECT 1", "SELECT 0")
	c.Expect("OK", "[3 nil 1 4 2 1]", "3", "3", "2", "2", "0",
		"-ERR wrong number of arguments for 'mset' command", "-CROSSSLOT*", "1", "-CROSSSLOT*", proxytest.Dial(t, store.Primaries[0].Addr).Do("SELECT 1"), "OK")
	if got := store.Direct.Get(t.Context(), "{a}2").Val(); got != "2" {
		t.Errorf("the Cluster holds %q", got)
	}
}

func TestAClusterFansCommandsOut(t *testing.T) {
	p, store := clustered(t)
	c, client := p.Dial(), p.Client()
	var want []string
	for i := range 300 {
		want = append(want, "k"+strconv.Itoa(i))
		c.Must("SET "+want[i]+" v", "OK")
	}
	slices.Sort(want)
	for name, got := range map[string][]string{"SCAN": p.Scan(), "KEYS": client.Keys(t.Context(), "*").Val()} {
		if slices.Sort(got); !slices.Equal(slices.Compact(got), want) {
			t.Errorf("%s found %d keys", name, len(got))
		}
	}
	c.Pipeline("DBSIZE", "RANDOMKEY", "SCAN x", "FLUSHALL", "DBSIZE", "RANDOMKEY")
	c.Expect("300", "k*", "-ERR invalid cursor", "OK", "0", "nil")

	sha := c.Do("SCRIPT LOAD return(KEYS[1])")
	c.Send("FUNCTION", "LOAD", "#!lua name=lib\nredis.register_function('name', function(keys) return keys[1] end)")
	c.Expect("lib")
	for _, key := range []string{"a", "b", "c"} {
		c.Pipeline("EVALSHA "+sha+" 1 "+key, "FCALL name 1 "+key)
		c.Expect(key, key)
	}
	c.Must("SCRIPT EXISTS "+sha+" none", "[1 0]")
	store.Primaries[1].Client().ScriptFlush(t.Context())
	c.Pipeline("SCRIPT EXISTS "+sha, "SCRIPT KILL", "FUNCTION FLUSH", "FCALL name 1 a", "ACL SETUSER app on >pw ~* +@all")
	c.Expect("[0]", "-NOTBUSY*", "OK", "-ERR Function not found", "OK")
	proxytest.Dial(t, store.Replicas[2].Addr).Must("AUTH app pw", "OK")
}

func TestTransactionsOnACluster(t *testing.T) {
	p, store := clustered(t)
	store.OnPrimaries(t, "ACL SETUSER plain on >pw ~* +@read +@write")
	c, other := p.Dial(), p.Dial()
	for _, key := range []string{"a", "b", "c"} {
		c.Pipeline("MULTI", "PING", "INCR "+key, "INCR {"+key+"}2", "EXEC", "MULTI", "INCR "+key, "DISCARD", "GET "+key)
		c.Expect("OK", "QUEUED", "QUEUED", "QUEUED", "[PONG 1 1]", "OK", "QUEUED", "OK", "1")
		c.Must("WATCH "+key, "OK")
		other.Must("INCR "+key, "2")
		c.Pipeline("MULTI", "INCR "+key, "EXEC", "WATCH "+key, "MULTI", "INCR "+key, "EXEC")
		c.Expect("OK", "QUEUED", "nil", "OK", "OK", "QUEUED", "[3]")
	}
	c.Pipeline("MULTI", "EXEC", "MULTI", "INCR a", "INCR b", "EXEC", "WATCH a", "WATCH b", "MULTI", "INCR b", "EXEC", "MULTI", "INCR a", "NOSUCH", "EXEC",
		"MULTI", "FLUSHALL", "EXEC", "MULTI", "INCR a", "RESET", "MGET a b")
	c.Expect("OK", "[]", "OK", "QUEUED", "QUEUED", "-CROSSSLOT*", "OK", "-CROSSSLOT*", "OK", "QUEUED", "-CROSSSLOT*", "OK", "QUEUED", "-ERR unknown*", "-EXECABORT*",
		"OK", ownError, "-EXECABORT*", "OK", "QUEUED", "RESET", "[3 3]")
	c.Pipeline("AUTH plain pw", "MULTI", "INCR a")
	c.Expect("OK", "-NOPERM*", "4")
}

func TestBlockingAndWaitOnACluster(t *testing.T) {
	p, store := clustered(t)
	blocked, leaver, c := p.Dial(), p.Dial(), p.Dial()
	blocked.Pipeline("BLPOP {a}1 {a}2 0", "SET b behind")
	leaver.Pipeline("BLPOP c 0", "PING")
	awaitInfo(t, store.Primaries[2], "blocked_clients", 1)
	awaitInfo(t, store.Primaries[1], "blocked_clients", 1)
	_ = leaver.Close()
	awaitInfo(t, store.Primaries[1], "blocked_clients", 0)
	// On its own, since in one pipeline the push to another node could run first.
	c.Must("GET b", "nil")
	c.Pipeline("RPUSH {a}2 job", "RPUSH c job", "LLEN c", "WAIT 1 0")
	c.Expect("1", "1", "1", "1")
	blocked.Expect("[{a}2 job]", "OK")

	store.Replicas[1].Freeze()
	defer store.Replicas[1].Thaw()
	c.Pipeline("RPUSH c more", "WAIT 1 100")
	c.Expect("2", "0")
}

func TestPubSubOnACluster(t *testing.T) {
	p, _ := clustered(t)
	publisher := p.Dial()
	for protocol, push := range map[string]string{"2": "", "3": ">"} {
		c := p.Dial()
		c.Do("HELLO " + protocol)
		c.Pipeline("SUBSCRIBE news", "SSUBSCRIBE a", "SSUBSCRIBE b c")
		c.Expect(push+"[subscribe news 1]", push+"[ssubscribe a 1]", push+"[ssubscribe b 2]", push+"[ssubscribe c 3]")
		for _, publish := range []string{"PUBLISH news", "SPUBLISH a", "SPUBLISH b", "SPUBLISH c"} {
			publisher.Must(publish+" hello", "1")
			c.Expect(push + "[*message " + strings.Fields(publish)[1] + " hello]")
		}
		publisher.Must("PUBSUB SHARDNUMSUB a none", "[a 1 none 0]")
		c.Pipeline("GET a", "PING")
		if push == "" {
			c.Expect("-ERR Can't execute 'get'*", "[pong ]")
		} else {
			c.Expect("nil", "PONG")
		}
		c.Pipeline("SUNSUBSCRIBE b", "SUNSUBSCRIBE", "SUNSUBSCRIBE", "UNSUBSCRIBE", "RPUSH l"+protocol+" smessage a b", "LRANGE l"+protocol+" 0 -1")
		c.Expect(push+"[sunsubscribe b 2]", push+"[sunsubscribe a 1]", push+"[sunsubscribe c 0]", push+"[sunsubscribe nil 0]", push+"[unsubscribe news 0]", "3", "[smessage a b]")
	}
}

func TestTrackingOnACluster(t *testing.T) {
	p, _ := clustered(t)
	writer, optIn, broadcast := p.Dial(), p.Dial(), p.Dial()
	optIn.Pipeline("HELLO 3", "CLIENT TRACKING ON REDIRECT 1", "CLIENT TRACKING ON OPTIN", "GET b", "CLIENT CACHING YES", "GET a", "CLIENT CACHING YES", "MULTI", "GET c", "EXEC")
	optIn.Expect("*", ownError, "OK", "nil", "OK", "nil", "OK", "OK", "QUEUED", "[nil]")
	broadcast.Pipeline("HELLO 3", "CLIENT TRACKING ON BCAST")
	broadcast.Expect("*", "OK")
	for _, key := range []string{"b", "a", "c"} {
		writer.Must("SET "+key+" 1", "OK")
		if broadcast.Expect(">[invalidate [" + key + "]]"); key != "b" {
			optIn.Expect(">[invalidate [" + key + "]]")
		}
	}
}

func TestNoReplyLeadsAroundTheProxy(t *testing.T) {
	p, store := clustered(t)
	c := p.Dial()
	_, port, _ := net.SplitHostPort(p.Addr)
	c.Must("CLUSTER SLOTS", "[[0 16383 [127.0.0.1 "+port+" * []]]]")
	c.Must("EVAL return(redis.error_reply('MOVED\\32'..ARGV[1]..'\\32'..ARGV[2])) 1 a 15495 "+testenv.NewPort(t).Addr, "-ERR cacheproxy: *not in the Cluster")
	c.Pipeline("EVAL redis.call('incr',KEYS[1]);return(redis.error_reply('TRYAGAIN\\32later')) 1 a", "GET a")
	c.Expect("-TRYAGAIN later", "1")
	for _, question := range []string{"CLUSTER SHARDS", "CLUSTER NODES", "CLUSTER INFO", "CLUSTER REPLICAS x", "CLUSTER LINKS", "ROLE", "INFO replication"} {
		answer := c.Do(question)
		for _, node := range store.Nodes() {
			if _, port, _ := net.SplitHostPort(node.Addr); regexp.MustCompile(`\b` + port + `\b`).MatchString(answer) {
				t.Errorf("%s names a node: %s", question, answer)
			}
		}
	}
}

func TestReshardingUnderLoad(t *testing.T) {
	t.Parallel()
	store := proxytest.StoreOf(t, testenv.NewCluster(t))
	store.NeverFailOver()
	p := proxytest.Start(t, store.Config+"rules: [{prefix: '{a}cached:'}]")
	subscriber := p.Dial()
	subscriber.Must("SSUBSCRIBE a", "[ssubscribe a 1]")

	// Each client has counters of its own in one slot, so it knows every reply.
	workloads := map[string]func(c *proxytest.Conn, key string, round int){
		"pipelined": func(c *proxytest.Conn, key string, round int) {
			c.Pipeline(slices.Repeat([]string{"INCR " + key}, 10)...)
			for i := range 10 {
				c.Expect(strconv.Itoa(10*round + i + 1))
			}
		},
		"across nodes": func(c *proxytest.Conn, key string, round int) {
			c.Pipeline(slices.Repeat([]string{"INCR {b}across", "INCR " + key, "INCR {c}across"}, 5)...)
			for i := range 15 {
				c.Expect(strconv.Itoa(5*round + i/3 + 1))
			}
		},
		"several keys": func(c *proxytest.Conn, key string, round int) {
			n := strconv.Itoa(round + 1)
			c.Pipeline("INCR "+key, "INCR "+key+"2", fmt.Sprintf("MGET %s %[1]s2 other", key), "INCRBY "+key+" 5", "DECRBY "+key+" 5")
			c.Expect(n, n, "["+n+" "+n+" nil]", strconv.Itoa(round+6), n)
		},
		"transactions": func(c *proxytest.Conn, key string, round int) {
			c.Pipeline("MULTI", "INCR "+key, "INCR "+key+"2", "EXEC", "GET "+key)
			c.Expect("OK", "QUEUED", "QUEUED", fmt.Sprintf("[%d %[1]d]", round+1), strconv.Itoa(round+1))
		},
		"watched": func(c *proxytest.Conn, key string, round int) {
			for reply := "nil"; reply == "nil"; {
				c.Pipeline("WATCH "+key, "MULTI", "INCR "+key, "EXEC")
				c.Expect("OK", "OK", "QUEUED")
				if reply = c.Receive(); reply != "nil" && reply != fmt.Sprintf("[%d]", round+1) {
					t.Errorf("EXEC gave %s in round %d", reply, round)
				}
			}
		},
		"under a rule": func(c *proxytest.Conn, _ string, round int) {
			c.Pipeline("DEL {a}cached:k", "GET {a}cached:k", "SET {a}cached:k "+strconv.Itoa(round), "GET {a}cached:k")
			c.Expect(strconv.Itoa(min(round, 1)), "nil", "OK", strconv.Itoa(round))
		},
	}
	ctx, stop := context.WithCancel(t.Context())
	var load sync.WaitGroup
	var rounds []*atomic.Int64
	for name, workload := range workloads {
		c, key, done := p.Dial(), "{a}"+strings.ReplaceAll(name, " ", ""), new(atomic.Int64)
		rounds = append(rounds, done)
		load.Go(func() {
			for round := 0; ctx.Err() == nil && !t.Failed(); round++ {
				workload(c, key, round)
				done.Add(1)
			}
		})
	}
	missingRedirects := func() []string {
		stats := ""
		for _, node := range store.Primaries {
			stats += node.Client().Info(t.Context(), "errorstats").Val()
		}
		return slices.DeleteFunc([]string{"MOVED", "ASK", "TRYAGAIN"}, func(code string) bool { return strings.Contains(stats, "errorstat_"+code) })
	}
	// Which redirects a move causes is up to chance, so the moves go on until there have been all kinds.
	for move := 0; move < 12 || move < 300 && len(missingRedirects()) > 0; move++ {
		for _, done := range rounds {
			from := done.Load()
			testenv.Eventually(t, "the load runs", func() bool { return done.Load() > from+1 || t.Failed() })
		}
		if err := store.MoveSlot(command.Slot([]byte("a")), store.Primaries[(move+2)%3], store.Primaries[move%3]); err != nil {
			t.Error(err)
		}
	}
	stop()
	load.Wait()

	publisher := p.Dial()
	testenv.Eventually(t, "the subscription has followed its slot", func() bool { return publisher.Do("SPUBLISH a hello") == "1" })
	subscriber.Expect("[smessage a hello]")
	if missing := missingRedirects(); len(missing) > 0 {
		t.Errorf("no command was ever answered %s", missing)
	}
}

func TestCommandsKeepTheirOrderWhileASlotChangesHands(t *testing.T) {
	t.Parallel()
	store := proxytest.StoreOf(t, testenv.NewCluster(t))
	store.NeverFailOver()
	p := proxytest.Start(t, store.Config)
	c := p.Dial()

	t.Run("in the middle of a transaction", func(t *testing.T) {
		c.Pipeline("MULTI", "RPUSH a 1")
		c.Expect("OK", "QUEUED")
		if err := store.MoveSlot(command.Slot([]byte("a")), store.Primaries[2], store.Primaries[1]); err != nil {
			t.Fatal(err)
		}
		testenv.Eventually(t, "the proxy knows the new owner", func() bool {
			store.Primaries[2].Client().ConfigResetStat(t.Context())
			p.Dial().Must("LLEN a", "0")
			return !strings.Contains(store.Primaries[2].Client().Info(t.Context(), "errorstats").Val(), "MOVED")
		})
		c.Pipeline("EXEC", "RPUSH a 2", "LRANGE a 0 -1")
		c.Expect("[1]", "2", "[1 2]")
	})

	t.Run("while two nodes disagree", func(t *testing.T) {
		from, to := store.Primaries[0], store.Primaries[1]
		assign := fmt.Sprint("CLUSTER SETSLOT ", command.Slot([]byte("b")), " NODE ", to.ClusterID())
		proxytest.Dial(t, to.Addr).Must(fmt.Sprint("CLUSTER SETSLOT ", command.Slot([]byte("b")), " IMPORTING ", from.ClusterID()), "OK")
		to.Client().ConfigResetStat(t.Context())
		to.Freeze()
		proxytest.Dial(t, from.Addr).Must(assign, "OK")
		c.Pipeline(slices.Repeat([]string{"INCR b"}, 20)...)
		testenv.Eventually(t, "all are redirected", func() bool {
			return strings.Contains(from.Client().Info(t.Context(), "errorstats").Val(), "MOVED:count=20")
		})
		to.Thaw()
		testenv.Eventually(t, "they bounce", func() bool { return strings.Contains(to.Client().Info(t.Context(), "errorstats").Val(), "MOVED") })
		proxytest.Dial(t, to.Addr).Must(assign, "OK")
		for i := range 20 {
			c.Expect(strconv.Itoa(i + 1))
		}
	})
}

func TestNothingRunsBehindAMultiThatTheClusterCouldNotCheck(t *testing.T) {
	t.Parallel()
	store := proxytest.Cluster(t)
	p := proxytest.Start(t, withShortTimeout(store))
	c := p.Dial()
	c.Pipeline(append([]string{"MULTI", "EXEC"}, slices.Repeat([]string{"GET c"}, 300)...)...)
	c.Expect(append([]string{"OK", "[]"}, slices.Repeat([]string{"nil"}, 300)...)...)
	for _, primary := range store.Primaries {
		primary.Freeze()
	}
	c.Pipeline("MULTI", "INCR c", "DISCARD")
	c.Expect(ownError, proxytest.Closed)
	for _, primary := range store.Primaries {
		primary.Thaw()
	}
	proxytest.Dial(t, store.Primaries[1].Addr).Must("EXISTS c", "0")
}
