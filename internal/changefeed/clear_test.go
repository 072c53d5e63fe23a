package changefeed_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestClearTakesTheKeysOfItsRuleAndTheirDependentsOnly(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := feedOn(t, testenv.NewPostgres(t), store)
		s.start(`
  - prefix: 'a[1]*\:'
    params: "<id:int>"
    also_invalidate: ['a[1]*\:card:<id>', 'a[1]*\:page:<id>', 'a[1]*\:count']
    invalidate_on: [{source: shop, table: users}]
  - {prefix: 'a[1]*\:card:', params: "<id:int>"}
  - {prefix: 'a[1]*\:7', bypass: true}
  - {prefix: 'a[1]*\:8'}
  - {prefix: 'a[1]*\:page:9', bypass: true}`)
		outdated := []string{`a[1]*\:1`, `a[1]*\:-2`, `a[1]*\:card:3`, `a[1]*\:page:4`, `a[1]*\:count`}
		spared := []string{`a1x:1`, `a[1]*\:x`, `a[1]*\:70`, `a[1]*\:80`, `a[1]*\:page:lock`, `a[1]*\:page:9`, `a[1]*\:counter`}
		s.put(append(outdated, spared...)...)
		s.exec("UPDATE users SET name = 'Eve' WHERE id = 1")
		s.awaitGone(outdated...)
		s.kept(spared...)
	})
}

func TestClearStaysInItsDatabase(t *testing.T) {
	s := feedNew(t)
	c := s.start(`
  - {prefix: "list:", db: 3, hold: 0, invalidate_on: [{source: shop, table: users}]}`).Dial()
	s.put("list:1")
	c.Must("SELECT 3", "OK")
	c.Must("SET list:1 old", "OK")
	s.exec("DELETE FROM users")
	feedAwaitReply(t, c, "GET list:1", "nil")
	s.kept("list:1")
}

func TestClearTakesNegativeEntries(t *testing.T) {
	s := feedNew(t)
	c := s.start(`
  - prefix: "user:"
    params: "<name:text>"
    ttl: 1h
    negative_ttl: 1h
    load: {source: shop, as: raw, query: "SELECT id FROM users WHERE name = :name"}
    invalidate_on: [{source: shop, table: users}]`).Dial()
	c.Must("MGET user:Cy user:{a}b}", "[nil nil]")
	s.exec("INSERT INTO users VALUES (3, 'Cy'), (4, '{a}b}')")
	feedAwaitReply(t, c, "MGET user:Cy user:{a}b}", "[3 4]")
}

func TestClearDropsALateFillAndShortensTheLifeOfTheNext(t *testing.T) {
	s := feedNew(t)
	c := s.start(`
  - {prefix: "list:", hold: 0, late_fill_ttl: 20s, invalidate_on: [{source: shop, table: users}]}`).Dial()
	c.Must("GET list:1", "nil")
	s.exec("DELETE FROM users")
	s.drain()
	c.Must("SET list:1 old EX 3600", "OK")
	if s.has("list:1") {
		t.Error("the late fill was kept")
	}
	c.Must("GET list:1", "nil")
	c.Must("SET list:1 old EX 3600", "OK")
	if life := s.store.Direct.TTL(t.Context(), "list:1").Val(); life <= 0 || life > 20*time.Second {
		t.Errorf("the next fill lives for %v", life)
	}
}

func TestClearsAreShared(t *testing.T) {
	s := feedNew(t)
	p := s.start(`
  - {prefix: "list:", invalidate_on: [{source: shop, table: users}]}`)
	clears := func() int { return p.Metric(`cacheproxy_rule_clears_total{rule="list:`) }
	before, began := clears(), time.Now()
	for i := range 1000 {
		s.exec(fmt.Sprintf("UPDATE users SET name = '%d'", i))
	}
	s.put("list:1")
	s.exec("DELETE FROM users")
	s.awaitGone("list:1")
	s.drain()
	if n, most := clears()-before, int(time.Since(began)/(100*time.Millisecond))+1; n < 1 || n > most {
		t.Errorf("1,001 commits caused %d clears, want 1 to %d", n, most)
	}
}
