package group_test

import (
	"fmt"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestEverySpellingThatLoadsARowIsInvalidatedWithIt_sqlVersions(t *testing.T) {
	t.Parallel()
	for name, engine := range map[string]struct {
		open      func(testing.TB) *testenv.Database
		schema    string
		spellings []string
	}{
		"mariadb":  {testenv.NewMariaDB, "CREATE TABLE items (slug VARCHAR(20) COLLATE utf8mb4_general_ci, price INT)", []string{"mug", "MUG", "múg", "Mug  "}},
		"postgres": {testenv.NewPostgres, "CREATE EXTENSION citext; CREATE TABLE items (slug citext, price int)", []string{"mug", "MUG", "Mug"}},
	} {
		t.Run(name, func(t *testing.T) {
			db := engine.open(t)
			db.Exec(t, engine.schema)
			c := proxytest.Start(t, proxytest.Standalone(t).Config+fmt.Sprintf(`
sources: {shop: {url: %q}}
rules:
  - {prefix: 'slug:', params: '<slug:text>', ttl: 1h, load: {source: shop, as: raw, query: 'SELECT price FROM items WHERE slug = :slug'}}
  - {prefix: 'edit:', params: '<slug:text>', also_invalidate: ['slug:<slug>']}`, db.URL)).Dial()
			expectAll := func(want string) {
				t.Helper()
				for _, spelling := range engine.spellings {
					c.Send("GET", "slug:"+spelling)
					c.Expect(want)
				}
			}
			expectAll("nil")
			db.Exec(t, "INSERT INTO items VALUES ('mug', 0)")
			expectAll("nil")
			price := 0
			for _, prefix := range []string{"slug:", "edit:"} {
				for _, spelling := range engine.spellings {
					price++
					db.Exec(t, fmt.Sprint("UPDATE items SET price = ", price))
					c.Send("DEL", prefix+spelling)
					c.Expect("*")
					expectAll(fmt.Sprint(price))
				}
			}
		})
	}
}

func TestAWriteOutdatesOtherSpellingsBeforeItsPipelineReadsThem(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newCatalogue(t, store)
		p := s.proxy(allRules)
		c, waiting := p.Dial(), p.Dial()
		c.Must("MGET slug:mug slug:MUG slug:Mug slug:NONE slug:mud", "[1 1 1 nil 1]")
		resume := s.pausedRead(waiting, "slug:múg")
		s.version.Store(2)
		c.Pipeline("SET slug:Mug mine", "DEL slug:none", "GET slug:MUG", "MGET slug:mug slug:Mug slug:NONE slug:mud")
		c.Expect("OK", "0", "2", "[2 mine 2 1]")
		resume()
		waiting.Expect("1")
		c.Must("GET slug:múg", "2")

		s.version.Store(3)
		c.Pipeline("MULTI", "DEL slug:mug", "EXEC", "MGET slug:Mug slug:múg")
		c.Expect("OK", "QUEUED", "[1]", "[3 3]")
	})
}

func TestDistinctKeysStayCachedAndPlainOnesNeedNoEntry(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	c := s.proxy(slugRule + `
  - {prefix: 'token:', params: '<token:text>', exact_keys: true, ttl: 1h, load: {source: code}}
  - {prefix: 'session:', params: '<id:text>'}`).Dial()
	c.Must("MSET session:aB a session:ab a", "OK")
	c.Must("MGET slug:aB slug:Ab slug:blue-mug token:aB token:ab", "[1 1 1 1 1]")
	s.version.Store(2)
	c.Must("DEL token:ab session:ab", "2")
	c.Must("MGET slug:aB slug:Ab slug:blue-mug token:aB session:aB", "[1 1 1 1 a]")
	if n := entries(t, s.store); n != 2 {
		t.Errorf("the index has %d entries, want those of slug:aB and slug:Ab", n)
	}
}

func TestAGroupTakesInTheSpellingsOfItsBeginning(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	c := s.proxy(`
  - {prefix: 'tag:', params: '<tag:text>:page:<page:int>', ttl: 1h, load: {source: code}}
  - {prefix: 'edit:', params: '<tag:text>', also_invalidate: ['tag:<tag>:page:*']}`).Dial()
	const read = "MGET tag:café:page:1 tag:CAFE:page:2 tag:a:b:page:1 tag:a:c:page:1 tag:cafes:page:1"
	c.Must(read, "[1 1 1 1 1]")
	s.version.Store(2)
	c.Pipeline("DEL edit:Cafe edit:a:b", read)
	c.Expect("0", "[2 2 2 1 1]")
}

func TestTheFeedInvalidatesGroupsAndSpellingsUnderBothKindsOfRule(t *testing.T) {
	t.Parallel()
	db := testenv.NewPostgres(t)
	db.Exec(t, "CREATE EXTENSION citext; CREATE TABLE items (slug citext PRIMARY KEY, price int); INSERT INTO items VALUES ('Mug', 1), ('cup', 1)")
	p := proxytest.Start(t, proxytest.Standalone(t).Config+fmt.Sprintf(`
sources: {shop: {url: %q}}
rules:
  - prefix: 'slug:'
    params: '<slug:text>:page:<page:int>'
    ttl: 1h
    load: {source: shop, as: raw, query: 'SELECT price FROM items WHERE slug = :slug'}
    invalidate_on: [{source: shop, table: items, key: 'slug:<slug>:page:*'}]
  - {prefix: 'card:', params: '<slug:text>', hold: 0, invalidate_on: [{source: shop, table: items, key: 'card:<slug>'}]}`, db.URL))
	testenv.Eventually(t, "the feed is followed", func() bool {
		status, _ := p.Get("/readyz")
		return status == 200
	})
	c := p.Dial()
	const read = "MGET slug:mug:page:1 slug:MUG:page:2 card:mug card:MUG slug:cup:page:1 card:cup"
	c.Pipeline("MSET card:mug a card:MUG a card:cup a", read, "DEL card:Mug", read)
	c.Expect("OK", "[1 1 a a 1 a]", "0", "[1 1 a a 1 a]")
	db.Exec(t, "UPDATE items SET price = 2 WHERE slug = 'mug'")
	testenv.Eventually(t, "the row's keys are gone", func() bool { return c.Do(read) == "[2 2 nil nil 1 a]" })
}
