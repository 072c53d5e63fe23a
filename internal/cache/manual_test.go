package cache_test

import (
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestTheManualsLeaderboard(t *testing.T) {
	t.Parallel()
	db := testenv.NewPostgres(t)
	db.Exec(t, proxytest.Block(t, "leaderboards.md", "sql"))
	yaml := proxytest.WithSource(proxytest.Block(t, "leaderboards.md", "yaml"), db.URL)
	c := proxytest.Start(t, proxytest.Standalone(t).Config+yaml).Dial()
	play(t, c, strings.NewReplacer("\n> ", "\n", "\n", " => ").Replace("\n"+strings.TrimSpace(proxytest.Block(t, "leaderboards.md", "text"))))
}

func TestTheManualsUserIsEnoughForTheProxy(t *testing.T) {
	t.Parallel()
	// When Redis is slow, the proxy opens a spare connection as the client's user, and tries it with PING.
	store := proxytest.Standalone(t, strings.Fields("--user app on >pw ~row:* ~hash:* +@read +@write +ping")...)
	store.OnPrimaries(t, proxytest.Block(t, "security.md", "text"))
	store.Config = "redis: {url: 'redis://cacheproxy:PASSWORD@" + store.Primaries[0].Addr + "'}\n"
	p := newShop(t, store, "local: 1h").proxy()
	c := p.Dial()
	c.Pipeline("AUTH app pw", "HGET hash:1 name", "HSET hash:1 name mine", "DEL row:1", "LOCK.ACQUIRE row:lock me", "LOCK.RELEASE row:lock me")
	c.Expect("OK", "old", "0", "0", "1*", "1")
	warm(t, p, c, "GET row:1", "old")
	proxytest.Dial(t, store.Primaries[0].Addr).Must("ACL LOG", "[]")
}

func TestTheMissesOfOneCommandOrPipelineAreBatched(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newShop(t, store)
		batch := strconv.Quote("SELECT name, id FROM items WHERE id IN (:id) AND " + s.SQL)
		s.yaml = strings.Replace(s.yaml, "as: raw, ", "as: raw, batch_query: "+batch+", ", 1)
		c := s.proxy().Dial()
		mget, want := "MGET", ""
		for id := 1901; id <= 2100; id++ {
			mget += " row:" + strconv.Itoa(id)
			want += map[bool]string{true: " old", false: " nil"}[id <= 2000]
		}
		c.Must(mget, "["+want[1:]+"]")
		var gets []string
		for id := range 200 {
			gets = append(gets, "GET row:"+strconv.Itoa(id+1))
		}
		c.Pipeline(gets...)
		c.Expect(slices.Repeat([]string{"old"}, len(gets))...)
		// The size of a batch depends on how quickly the database answers.
		if queries := s.Count(); queries >= 400 {
			t.Errorf("400 misses took %d queries", queries)
		}
	})
}
