package cache_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
)

func shownKeys(reply string) []string {
	return strings.Fields(strings.NewReplacer("[", "", "]", "").Replace(reply))
}

// scanAll follows a SCAN to its end, and calls between after each page.
func scanAll(c *proxytest.Conn, scan, options string, between func()) (keys []string) {
	for cursor := "0"; ; between() {
		page := shownKeys(c.Do(scan + " " + cursor + " " + options))
		if cursor, keys = page[0], append(keys, page[1:]...); cursor == "0" || cursor[0] == '-' {
			return keys
		}
	}
}

func TestListingAndDeletingLeavesNothingStale_springDataRedis1721_redisVersions(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		addNarrowUsers(t, store)
		s := newShop(t, store)
		loading, clearing := s.proxy(), s.proxy()
		lists := map[string]func(*proxytest.Conn) []string{
			"KEYS": func(c *proxytest.Conn) []string { return shownKeys(c.Do("KEYS *row:*")) },
			"SCAN": func(c *proxytest.Conn) []string { return scanAll(c, "SCAN", "MATCH *row:* TYPE string", func() {}) },
		}
		if !store.Clustered {
			lists["KEYS in MULTI"] = func(c *proxytest.Conn) []string {
				c.Pipeline("AUTH keys pw", "MULTI", "KEYS *row:*", "EXEC")
				c.Expect("OK", "OK", "QUEUED")
				return shownKeys(c.Receive())
			}
		} else if has(t, store, "CLUSTERSCAN") {
			lists["CLUSTERSCAN"] = func(c *proxytest.Conn) []string { return scanAll(c, "CLUSTERSCAN", "MATCH *row:*", func() {}) }
		}
		for name, list := range lists {
			s.db.Exec(t, "UPDATE items SET name = 'old'; DELETE FROM items WHERE id = 0")
			reader, c := loading.Dial(), clearing.Dial()
			reader.Pipeline("FLUSHALL", "MGET row:0 {t}row:0 row:1", "HGET hash:0 name")
			reader.Expect("OK", "[nil nil old]", "nil")
			resume := s.pausedRead(reader, "GET {t}row:2")
			s.db.Exec(t, "INSERT INTO items VALUES (0, '', 0); UPDATE items SET name = 'new'")

			c.Must("AUTH plain pw", "OK")
			keys := list(c)
			if slices.Sort(keys); !slices.Equal(keys, []string{"row:1", "{t}row:2"}) {
				t.Errorf("%s lists %s", name, keys)
			}
			c.Must("DEL "+strings.Join(keys, " "), "1")
			resume()
			reader.Expect("old")
			reader.Pipeline("MGET row:0 {t}row:0 row:1 {t}row:2", "HGET hash:0 name")
			reader.Expect("[new new new new]", "nil") // The hash was not asked for.
		}
	})
}

func TestALoadThatEndsAtAnyPageOfAScanIsListed(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	store.OnPrimaries(t, "DEBUG POPULATE 35000")
	s := newShop(t, store)
	p := s.proxy()
	reader, c := p.Dial(), p.Dial()
	for last, ended := 1, true; ended; last++ {
		for _, key := range strings.Fields(numbered("row:", 1, 4)) {
			resume, pages := s.pausedRead(reader, "GET "+key), 0
			keys := scanAll(c, "SCAN", "MATCH row:* COUNT 999", func() {
				if pages++; pages == (last-1)*4+1 {
					resume()
					reader.Expect("old")
				}
			})
			if ended = pages >= (last-1)*4+1; !ended {
				resume()
				reader.Expect("old")
			}
			if !slices.Contains(keys, key) {
				t.Fatalf("a load that ended after page %d of %d is not listed", (last-1)*4+1, pages)
			}
			c.Must("DEL "+key, "1")
		}
	}
}

func TestAListingTouchesOnlyWhatItMayAndWhatItAsksFor(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t, strings.Fields("--user blind on >pw ~* +@all -keys -scan")...)
	s := newShop(t, store)
	p := s.proxy()
	c, blind, waiting := p.Dial(), p.Dial(), p.Dial()
	c.Must("MGET row:0 {t}row:0", "[nil nil]")
	resume := s.pausedRead(waiting, "GET {t}row:1")
	blind.Pipeline("AUTH blind pw", "KEYS *", "SCAN 0")
	blind.Expect("OK", "-NOPERM*", "-NOPERM*")
	c.Pipeline("KEYS row:1*", "KEYS row:[^0]", "SCAN 0 TYPE hash", "KEYS {t}row:1", "KEYS", "SCAN 0 MATCH other* COUNT 0", "SCAN x")
	c.Expect("[]", "[]", "[0 []]", "[{t}row:1]", "-ERR wrong number*", "-ERR syntax error", "-ERR invalid cursor")
	resume()
	waiting.Expect("old")
	c.Must("MGET row:0 {t}row:0 {t}row:1", "[nil nil old]")
	s.expectQueries(3)
}
