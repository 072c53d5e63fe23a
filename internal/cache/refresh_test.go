package cache_test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// age leaves an entry so many seconds to live.
func age(c *proxytest.Conn, key string, seconds int) {
	c.Must("EXPIRE "+key+" "+strconv.Itoa(seconds), "1")
}

func TestRefreshAheadReloadsBeforeTheEntryExpires(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newShop(t, store, "refresh_ahead: 30s")
		c, other := s.proxy().Dial(), s.proxy().Dial()
		for i, read := range []string{"GET row:1", "HGET hash:2 name", "MGET row:3", "ZSCORE {t}board:4 4"} {
			old, key := c.Do(read), strings.Fields(read)[1]
			s.db.Exec(t, "UPDATE items SET name = 'new', score = 0 WHERE id = $1", i+1)
			c.Must(read, old)
			age(c, key, 20)
			resume := s.pausedRead(c, read)
			c.Expect(old)
			other.Must(read, old)
			resume()
			testenv.Eventually(t, key+" is refreshed", func() bool { return other.Do(read) != old })
			expectTTL(t, c, key, 240, 330)
			s.expectQueries(2 * (i + 1))
		}
	})
}

// refreshedWithin returns the settings of a rule whose entries live for one and a half times lead, and are due for the last lead of that.
func refreshedWithin(lead time.Duration) string {
	return fmt.Sprintf("ttl: %v, refresh_ahead: %v", lead*3/2, lead)
}

func TestAKeyThatKeepsBeingReadNeverMisses(t *testing.T) {
	t.Parallel()
	testenv.WithEnoughTime(t, "four refreshes with no second miss", time.Second, func(lead time.Duration) bool {
		s := newShop(t, proxytest.Standalone(t), refreshedWithin(lead))
		p := s.proxy()
		c := p.Dial()
		testenv.Eventually(t, "the entry has been replaced four times", func() bool {
			c.Must("GET row:1", "old")
			return s.Count() >= 5
		})
		return p.Metric("cacheproxy_misses_total") == 1
	})
}

func TestAHitSendsRedisOnlyTheRead(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	s := newShop(t, store, "refresh_ahead: 30s", "stale_for: 1m")
	s.proxy().Dial().Must("GET row:1", "old")
	c := s.proxy().Dial()
	before := callsOf(t, store, "pttl")
	for range 500 {
		c.Must("GET row:1", "old")
	}
	if asked := callsOf(t, store, "pttl") - before; asked > 2 {
		t.Errorf("500 hits asked for the TTL %d times", asked)
	}
}

func TestADeleteVoidsAPausedRefresh_FusionCache628(t *testing.T) {
	t.Parallel()
	for _, writer := range []string{"a proxy", "Redis itself"} {
		for write, want := range map[string]string{"DEL row:1": "new", "SET row:1 mine KEEPTTL": "mine"} {
			s := newShop(t, proxytest.Standalone(t), "refresh_ahead: 30s")
			p := s.proxy()
			c, w := p.Dial(), p.Dial()
			if writer != "a proxy" {
				w = proxytest.Dial(t, s.store.Primaries[0].Addr)
			}
			c.Must("GET row:1", "old")
			age(c, "row:1", 20)
			resume := s.pausedRead(c, "GET row:1")
			c.Expect("old")
			s.renew(1)
			w.Do(write)
			resume()
			testenv.Eventually(t, "the refresh is voided", func() bool { return p.Metric("cacheproxy_voided_fills_total") == 1 })
			c.Must("GET row:1", want)
		}
	}
}

func TestStaleForOutlastsAFailingSourceButNotADelete(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newShop(t, store, "stale_for: 2m")
		p := s.proxy()
		c := p.Dial()
		c.Must("MGET row:1 row:2 row:3", "[old old old]")
		expectTTL(t, c, "row:1", 360, 450)
		s.db.Exec(t, "UPDATE items SET name = 'new'; DELETE FROM items WHERE id = 3; ALTER TABLE items RENAME TO away")
		for _, key := range []string{"row:1", "row:2", "row:3"} {
			age(c, key, 100)
		}
		c.Must("MGET row:1 row:2 row:3", "[old old old]")
		testenv.Eventually(t, "the refreshes have failed", func() bool { return p.Metric("cacheproxy_load_errors_total") >= 3 })
		c.Pipeline("GET row:1", "DEL row:2", "GET row:2")
		c.Expect("old", "1", ownError)

		s.db.Exec(t, "ALTER TABLE away RENAME TO items")
		testenv.Eventually(t, "the entries are refreshed", func() bool { return c.Do("MGET row:1 row:3") == "[new nil]" })
	})
}
