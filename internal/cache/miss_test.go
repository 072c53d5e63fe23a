package cache_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// readsOf returns a command for each id from first to last.
func readsOf(format string, first, last int) (commands []string) {
	for id := first; id <= last; id++ {
		commands = append(commands, fmt.Sprintf(format, id))
	}
	return commands
}

func expectAll(c *proxytest.Conn, commands []string, want string) {
	c.Pipeline(commands...)
	for range commands {
		c.Expect(want)
	}
}

func TestAnAbsentFieldOfACachedKeyNeedsNoLookup(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newShop(t, store)
		c := s.proxy().Dial()
		for read, want := range map[string]string{"HGET hash:1 nickname": "nil", "HEXISTS hash:2 nickname": "0", "ZSCORE {t}board:3 9": "nil"} {
			c.Must(read, want)
			scripts := callsOf(t, store, "evalsha")
			for range 20 {
				c.Must(read, want)
			}
			if n := callsOf(t, store, "evalsha") - scripts; n > 0 {
				t.Errorf("%s ran %d scripts on a cached key", read, n)
			}
		}
		s.expectQueries(3)

		// The same read of a key that is not cached still loads it.
		c.Must("ZSCORE {t}board:9 9", "19")
		c.Must("DEL {t}board:9", "1")
		c.Must("ZSCORE {t}board:9 9", "19")
		s.expectQueries(5)

		// A read is sent with two probes until 256 have found their member. The proxy's background scripts add a few of their own.
		const hits = 256
		probesOfHits := func() int {
			before := callsOf(t, store, "pexpiretime")
			for range hits {
				c.Must("ZSCORE {t}board:9 9", "19")
			}
			return callsOf(t, store, "pexpiretime") - before
		}
		if first, later := probesOfHits(), probesOfHits(); first < hits || later >= hits {
			t.Errorf("%d hits had %d probes, and the next as many had %d", hits, first, later)
		}
	})
}

func TestAUserWhoMayNotAskForADeadlineStillReadsAnAbsentField(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	store.OnPrimaries(t, "ACL SETUSER narrow on >secret ~hash:* +hget")
	c := newShop(t, store).proxy().Dial()
	c.Must("AUTH narrow secret", "OK")
	for range 3 {
		c.Must("HGET hash:1 nickname", "nil")
	}
	if denied := store.Direct.Do(t.Context(), "ACL", "LOG").String(); strings.Contains(denied, "pexpiretime") {
		t.Errorf("Redis logged a refusal: %s", denied)
	}
}

func TestACrawlersNegativeHitsRunFewScriptsAndHideNoNewRow(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newShop(t, store, "negative_value: none, negative_ttl: 5m")
		p, other := s.proxy(), s.proxy().Dial()
		c, crawl := p.Dial(), readsOf("GET row:%d", 3001, 3100)
		expectAll(c, crawl, "none")
		expectAll(c, crawl, "none")
		scripts := callsOf(t, store, "evalsha")
		expectAll(c, crawl, "none")
		if n := callsOf(t, store, "evalsha") - scripts; n > len(crawl)/2 {
			t.Errorf("%d negative hits ran %d scripts", len(crawl), n)
		}
		if n := p.Metric("cacheproxy_negative_hits_total"); n != 2*len(crawl) {
			t.Errorf("%d negative hits were counted, want %d", n, 2*len(crawl))
		}

		s.db.Exec(t, "INSERT INTO items VALUES (3050, 'new', 1)")
		other.Must("DEL row:3050", "0")
		c.Pipeline("GET row:3049", "GET row:3050", "STRLEN row:3051", "GET row:1")
		c.Expect("none", "new", "0", "old")
		s.expectQueries(len(crawl) + 2)
	})
}

func TestManyWaitersOnAnotherProxyRunNoScriptsAndNoQueries(t *testing.T) {
	t.Parallel()
	const keys = 24
	store := proxytest.Standalone(t)
	s := newShop(t, store)
	holder, waiter, reads := s.proxy().Dial(), s.proxy().Dial(), readsOf("GET row:%d", 1, keys)
	s.Pause()
	holder.Pipeline(reads...)
	s.AwaitPaused(keys)
	waiter.Pipeline(reads...)

	// Each attempt at a lease runs one SET.
	pollFor := func(rounds int) {
		polls := callsOf(t, store, "get")
		testenv.Eventually(t, "the waiters to poll", func() bool { return callsOf(t, store, "get") > polls+rounds*keys })
	}
	testenv.Eventually(t, "every waiter's first attempt", func() bool { return callsOf(t, store, "set") >= 2*keys })
	pollFor(3)
	attempts := callsOf(t, store, "set")
	pollFor(10)
	if n := callsOf(t, store, "set") - attempts; n > keys {
		t.Errorf("ten rounds of polls made %d attempts at a lease", n)
	}
	s.Resume()
	for range keys {
		holder.Expect("old")
		waiter.Expect("old")
	}
	s.expectQueries(keys)
}
