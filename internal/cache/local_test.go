package cache_test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/proxy"
)

const localHits = "cacheproxy_local_hits_total"

// warm repeats a read until it is answered from the proxy's memory.
func warm(t *testing.T, p *proxytest.Proxy, c *proxytest.Conn, read, want string) {
	t.Helper()
	testenv.Eventually(t, read+" has a local copy", func() bool {
		before := p.Metric(localHits)
		c.Must(read, want)
		return p.Metric(localHits) > before || t.Failed()
	})
}

func awaitReply(t *testing.T, c *proxytest.Conn, read, want string) {
	t.Helper()
	testenv.Eventually(t, read+" gives "+want, func() bool { return proxytest.Matches(c.Do(read), want) })
}

func TestHotReadsDoNotReachRedis(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		p := newShop(t, store, "local: 1h").proxy()
		c := p.Dial()
		for read, want := range map[string]string{
			"GET row:1": "old", "GET row:0": "nil", "MGET row:2 row:3 row:0": "[old old nil]", "HGETALL hash:1": "[name old score 10]",
			"HGET hash:0 name": "nil", "ZREVRANGE {t}board:3 0 1": "[3 2]",
		} {
			name := strings.ToLower(strings.Fields(read)[0])
			// The notices of the load itself may still drop the first copies.
			testenv.Eventually(t, "100 of "+read+" stay in the proxy", func() bool {
				before := callsOf(t, store, name)
				for range 100 {
					c.Must(read, want)
				}
				return callsOf(t, store, name) == before || t.Failed()
			})
		}
	})
}

func TestCopiesFollowEveryonesWrites(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newShop(t, store, "local: 1h")
		s.yaml += "  - {prefix: 'page:', local: 1h}\n"
		p := s.proxy()
		c, other := p.Dial(), s.proxy().Dial()

		warm(t, p, c, "GET row:1", "old")
		s.renew(1)
		other.Must("DEL row:1", "1")
		awaitReply(t, c, "GET row:1", "new")

		warm(t, p, c, "GET row:0", "nil")
		s.db.Exec(t, "INSERT INTO items VALUES (0, 'new', 0)")
		other.Must("DEL row:0", "0")
		awaitReply(t, c, "GET row:0", "new")

		for i := range 6 {
			key := "page:" + strconv.Itoa(i)
			store.Direct.Set(t.Context(), key, "first", 0)
			warm(t, p, c, "GET "+key, "first")
			store.Direct.Set(t.Context(), key, "second", 0)
			awaitReply(t, c, "GET "+key, "second")
		}
		warm(t, p, c, "GET page:0", "second")
		store.OnPrimaries(t, "FLUSHALL")
		awaitReply(t, c, "GET page:0", "nil")
	})
}

func linkedLocal(t *testing.T, args ...string) (*proxytest.Proxy, *testenv.Redis, *testenv.Link) {
	server := testenv.NewRedis(t, args...)
	link := testenv.NewLink(t, server.Addr)
	return proxytest.Start(t, "redis: {url: 'redis://"+link.Addr+"', timeout: 30s}\nrules: [{prefix: 'page:', local: 1h, hold: 0, jitter: 0s}]"), server, link
}

func TestAClientAlwaysReadsItsOwnWrites(t *testing.T) {
	t.Parallel()
	p, _, link := linkedLocal(t)
	c, neighbour := p.Dial(), p.Dial()
	c.Must("SET page:1 0", "OK")
	warm(t, p, c, "GET page:1", "0")
	defer link.HoldRepliesAfter("TRACKING")()
	for write, want := range map[string]string{
		"SET page:1 mine": "mine", "MSET page:2 x page:1 mine": "mine", "APPEND page:1 x": "0x", "DEL page:1": "nil", "FLUSHDB": "nil", "SWAPDB 0 1": "nil",
		"PEXPIRE page:1 0": "nil", "MULTI;SET page:1 mine;EXEC": "mine", "MULTI;FLUSHALL;EXEC": "nil", "EVAL redis.call('set',KEYS[1],'mine') 1 page:1": "mine",
	} {
		c.Pipeline("FLUSHALL", "SET page:1 0")
		c.Expect("OK", "OK")
		warm(t, p, c, "GET page:1", "0")
		commands := strings.Split(write, ";")
		c.Pipeline(append(commands, "GET page:1")...)
		for range commands {
			c.Receive()
		}
		if got := c.Receive() + " " + neighbour.Do("GET page:1"); got != want+" "+want {
			t.Errorf("after %s the writer and another client read %s", write, got)
		}
	}
}

func TestANoticeOvertakesTheValue_lettuce3481(t *testing.T) {
	t.Parallel()
	p, server, link := linkedLocal(t)
	slow, c, direct := p.Dial(), p.Dial(), proxytest.Dial(t, server.Addr)
	direct.Must("MSET page:1 old page:2 old", "OK")
	warm(t, p, c, "GET page:2", "old")
	slow.Pipeline("BLPOP private 0.001", "STRLEN page:1")
	slow.Expect("nil", "3")

	release := link.HoldRepliesAfter("BLPOP")
	slow.Pipeline("GET page:1")
	link.AwaitHeld("old")
	direct.Must("SET page:1 new", "OK")
	direct.Must("SET page:2 new", "OK")
	awaitReply(t, c, "GET page:2", "new")
	release()
	slow.Expect("old")
	slow.Must("GET page:1", "new")
}

func TestACopyOutlivesNeitherItsKeyNorLocal(t *testing.T) {
	t.Parallel()
	p, server, link := linkedLocal(t)
	c := p.Dial()
	testenv.WithEnoughTime(t, "a copy of a key that expires", 500*time.Millisecond, func(life time.Duration) (copied bool) {
		c.Must(fmt.Sprint("SET page:1 v PX ", life.Milliseconds()), "OK")
		before := p.Metric(localHits)
		testenv.Eventually(t, "a local hit or the key's end", func() bool {
			reply := c.Do("GET page:1")
			copied = reply == "v" && p.Metric(localHits) > before
			return copied || reply == "nil"
		})
		return copied
	})
	release := link.HoldRepliesAfter("TRACKING")
	testenv.Eventually(t, "the key has expired", func() bool { return server.Client().Exists(t.Context(), "page:1").Val() == 0 })
	c.Must("GET page:1", "nil")
	release()

	// SWAPDB sends no notice.
	brief := proxytest.Start(t, proxytest.On(server)+"rules: [{prefix: 'page:', local: 300ms, hold: 0}]")
	c = brief.Dial()
	c.Must("SET page:1 v", "OK")
	warm(t, brief, c, "GET page:1", "v")
	proxytest.Dial(t, server.Addr).Must("SWAPDB 0 1", "OK")
	time.Sleep(300 * time.Millisecond)
	c.Must("GET page:1", "nil")
}

func TestACopyIsForOneUserDatabaseAndProtocol(t *testing.T) {
	t.Parallel()
	p, server, _ := linkedLocal(t, strings.Fields("--user narrow on >pw ~other +@all --user app on >pw ~* +@all")...)
	c := p.Dial()
	c.Must("HSET page:1 f v", "1")
	warm(t, p, c, "HGETALL page:1", "[f v]")
	for preamble, want := range map[string]string{"AUTH narrow pw": "-NOPERM", "SELECT 1": "*0", "HELLO 3": "%1"} {
		other := p.Dial()
		other.Do(preamble)
		other.Pipeline("HGETALL page:1")
		if got, _ := other.Frame(); !strings.HasPrefix(string(got), want) {
			t.Errorf("after %s: %q", preamble, got)
		}
	}

	c.Must("AUTH app pw", "OK")
	warm(t, p, c, "HGETALL page:1", "[f v]")
	p.Dial().Must("ACL SETUSER app -hgetall", "OK")
	c.Must("HGETALL page:1", "-NOPERM*")
	warm(t, p, c, "HGET page:1 f", "v")
	proxytest.Dial(t, server.Addr).Must("ACL SETUSER app -hget", "OK")
	awaitReply(t, c, "HGET page:1 f", "-NOPERM*")
}

func TestThereAreNoCopiesWithoutTracking(t *testing.T) {
	t.Parallel()
	server := testenv.NewRedis(t, strings.Fields("--user proxy on >pw ~* +@all")...)
	p := proxytest.Start(t, "redis: {url: 'redis://proxy:pw@"+server.Addr+"'}\nrules: [{prefix: 'page:', local: 1h}]")
	c, direct := p.Dial(), proxytest.Dial(t, server.Addr)
	direct.Must("SET page:1 old", "OK")
	warm(t, p, c, "GET page:1", "old")
	direct.Pipeline("MULTI", "ACL SETUSER proxy -client", "CLIENT KILL USER proxy", "SET page:1 new", "EXEC")
	direct.Expect("OK", "QUEUED", "QUEUED", "QUEUED", "[OK * OK]")
	testenv.Eventually(t, "the loss is noticed", func() bool { return p.Metric("cacheproxy_local_tracking") == 0 })
	awaitReply(t, c, "GET page:1", "new")
	for i := range 10 {
		direct.Must("SET page:1 "+strconv.Itoa(i), "OK")
		c.Must("GET page:1", strconv.Itoa(i))
	}
	direct.Must("ACL SETUSER proxy +client", "OK")
	warm(t, p, c, "GET page:1", "9")
}

func TestCopiesStayWithinTheirBudgetAndFavourHotKeys(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	value := strings.Repeat("v", 10_000)
	for i := range 1000 {
		store.Direct.Set(t.Context(), "page:"+strconv.Itoa(i), value, 0)
	}
	p := proxytest.Start(t, store.Config+"local_memory: 1MB\nrules: [{prefix: 'page:', local: 1h}]")
	c := p.Dial()
	warm(t, p, c, "GET page:0", value)
	before := p.Metric(localHits)
	for i := 1; i < 1000; i++ {
		cold := "GET page:" + strconv.Itoa(i)
		c.Pipeline(cold, cold, "GET page:0")
		c.Expect(value, value, value)
	}
	if hits := p.Metric(localHits) - before; hits < 990 {
		t.Errorf("%d local hits", hits)
	}
	testenv.Eventually(t, "the copies fit the budget", func() bool { return p.Metric("cacheproxy_local_bytes") <= 1<<20 })
}

func TestALocalCopyDoesNotHideADueRefresh(t *testing.T) {
	t.Parallel()
	testenv.WithEnoughTime(t, "a refresh with no second miss", time.Second, func(lead time.Duration) bool {
		s := newShop(t, proxytest.Standalone(t), refreshedWithin(lead), "local: 1h")
		p := s.proxy()
		c := p.Dial()
		warm(t, p, c, "GET row:1", "old")
		s.renew(1)
		awaitReply(t, c, "GET row:1", "new")
		return p.Metric("cacheproxy_misses_total") == 1
	})
}

func TestAServerWithoutTrackingIsNamedOnce(t *testing.T) {
	t.Parallel()
	server := testenv.NewRedis(t, strings.Fields("--user proxy on >pw ~* +@all -client|tracking")...)
	link := testenv.NewLink(t, server.Addr)
	yaml := "redis: {url: 'redis://proxy:pw@" + link.Addr + "'}\nrules: [{prefix: 'page:', local: 1h, hold: 0}]"
	p := proxytest.Start(t, yaml)
	p.Dial().Must("GET page:1", "nil")
	awaitTries := func(n int64) {
		testenv.Eventually(t, "the proxy tries again", func() bool {
			for _, entry := range server.Client().ACLLog(t.Context(), 10).Val() {
				if entry.Object == "client|tracking" {
					return entry.Count >= n
				}
			}
			return false
		})
	}
	awaitTries(2)
	connections := link.Accepted()
	awaitTries(4)
	if n, named := link.Accepted()-connections, strings.Count(p.Log(), "CLIENT TRACKING"); n > 0 || named != 1 {
		t.Errorf("%d new connections, and %d warnings", n, named)
	}

	failed := func() (names []string) {
		for _, finding := range proxy.Check(t.Context(), proxytest.Config(t, yaml), proxy.Options{}) {
			if finding.Err != nil {
				names = append(names, finding.Err.Error())
			}
		}
		return names
	}
	if names := failed(); len(names) != 1 || !strings.Contains(names[0], "CLIENT TRACKING") {
		t.Errorf("check finds %q", names)
	}
	proxytest.Dial(t, server.Addr).Must("ACL SETUSER proxy +client|tracking", "OK")
	if names := failed(); names != nil {
		t.Errorf("check finds %q", names)
	}
}
