package changefeed_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/proxy"
)

// A fifth of the ids and slugs have no row at first. More rows, whose own keys are not read, give each category a second page.
const shopIDs, shopBrands, shopCats, shopMoreRows = 50, 8, 5, 80

// shop is the manual's example, with its own schema and configuration.
type shop struct {
	anyFeed
	config  string
	random  *rand.Rand
	keys    []string
	proxies [2]*proxytest.Process
}

func newShop(s anyFeed) *shop {
	h := &shop{anyFeed: s, random: rand.New(rand.NewPCG(1, 2))}
	h.config = s.store.Config + proxytest.WithSource(proxytest.Block(s.t, "shop.md", "yaml"), s.db.URL)
	sql := []string{strings.TrimRight(proxytest.Block(s.t, "shop.md", "sql"), ";\n")}
	for id := range shopBrands {
		sql = append(sql, fmt.Sprintf("INSERT INTO brands VALUES (%d, 'brand %[1]d')", id))
	}
	for id := -shopMoreRows; id < shopIDs; id++ {
		if id < shopIDs*4/5 {
			sql = append(sql, fmt.Sprintf("INSERT INTO products VALUES (%d, 'mug-%[1]d', 'mug', %[1]d, %d, %d, 0)", id, (id+shopMoreRows)%shopBrands, (id+shopMoreRows)/8%shopCats))
		}
		if id >= 0 {
			h.keys = append(h.keys, fmt.Sprint("product:", id), fmt.Sprint("slug:mug-", id), fmt.Sprint("slug:MÚG-", id))
		}
	}
	for n := range shopCats * 3 {
		h.keys = append(h.keys, fmt.Sprintf("cat:%d:page:%d", n/3, n%3+1))
	}
	s.exec(strings.Join(sql, ";"))
	return h
}

// statement may break a constraint, and so change nothing.
func (h *shop) statement() string {
	n := h.random.IntN
	id, other, brand, cat := n(shopIDs), n(shopIDs), n(shopBrands), n(shopCats)
	choices := []string{
		fmt.Sprintf("UPDATE products SET price = %d WHERE id = %d", other, id),
		fmt.Sprintf("UPDATE products SET price = price + 7 WHERE brand = %d AND cat = %d", brand, cat),
		fmt.Sprintf("UPDATE products SET views = views + 1 WHERE cat = %d", cat),
		fmt.Sprintf("UPDATE products SET name = 'cup %d' WHERE id = %d", other, id),
		fmt.Sprintf("UPDATE products SET cat = %d WHERE id = %d", cat, id),
		fmt.Sprintf("UPDATE products SET brand = %d WHERE id = %d", brand, id),
		fmt.Sprintf("UPDATE products SET slug = 'mug-%d' WHERE id = %d", shopIDs-1-other/5, id),
		fmt.Sprintf("UPDATE products SET id = %d WHERE id = %d", shopIDs-1-other/5, id),
		fmt.Sprintf("INSERT INTO products VALUES (%d, 'mug-%[1]d', 'jug', %d, %d, %d, 0)", shopIDs-1-id/5, other, brand, cat),
		fmt.Sprintf("DELETE FROM products WHERE id = %d", id),
		fmt.Sprintf("UPDATE brands SET name = 'label %d' WHERE id = %d", other, brand),
	}
	if n(40) == 0 {
		return fmt.Sprintf("DELETE FROM brands WHERE id = %d", brand)
	}
	return choices[n(len(choices))]
}

// write runs a transaction, which is rolled back if a statement fails. It reports whether it committed.
func (h *shop) write() bool {
	statements := []string{h.statement(), h.statement()}[:1+h.random.IntN(2)]
	tx, err := h.db.DB.Begin()
	if err != nil {
		h.t.Fatal(err)
	}
	defer func() { _ = tx.Rollback() }()
	for _, sql := range statements {
		if _, err := tx.Exec(sql); err != nil {
			return false
		}
	}
	return tx.Commit() == nil
}

// read loads the keys through a proxy until ctx ends.
func (h *shop) read(ctx context.Context, client *redis.Client) {
	for ctx.Err() == nil {
		if err := client.MGet(h.t.Context(), h.keys...).Err(); err != nil {
			return // its proxy has been killed
		}
	}
}

// stale returns the cached keys that differ from their queries, and counts the others.
func (h *shop) stale(keys proxy.Maintenance) (stale []string, fresh int) {
	cfg := proxytest.Config(h.t, h.config)
	for _, key := range h.keys {
		entry, err := keys.Inspect(h.t.Context(), 0, key)
		if err != nil {
			h.t.Fatal(err)
		}
		if !entry.HasValue && !entry.Negative {
			continue
		}
		if want, err := keys.Query(h.t.Context(), cfg.Match(0, []byte(key)), key); err != nil {
			h.t.Fatal(err)
		} else if want.Equal(entry.Content) {
			fresh++
		} else {
			stale = append(stale, fmt.Sprintf("%s is %s, want %s", key, entry.Content.Text, want.Text))
		}
	}
	return stale, fresh
}

func (h *shop) passCheck() {
	if said := h.check(h.config); said != "ok" && h.onPostgres() {
		h.runAdvice(said)
	}
	for _, name := range []string{"feed", "rule", "lookup", "entries"} {
		if said := h.checkOf(name, h.config); said != "ok" {
			h.t.Fatalf("check says %s", said)
		}
	}
}

// shopByHand has the shop's rules again, under hand:, with entries that are written out.
func shopByHand(config string) string {
	_, rules, _ := strings.Cut(config, "rules:\n")
	for _, entries := range []string{
		`{source: shop, table: products, key: "hand:product:<id>", columns: [name, price, brand]},
		 {source: shop, table: brands, key: "hand:product:<id>", lookup: "SELECT id FROM products WHERE brand = :id"}`,
		`{source: shop, table: products, key: "hand:slug:<slug>", columns: [id]}`,
		`{source: shop, table: products, key: "hand:cat:<cat>:page:*", columns: [id, name, price, brand]},
		 {source: shop, table: brands, key: "hand:cat:<cat>:page:*", lookup: "SELECT DISTINCT cat FROM products WHERE brand = :id"}`,
	} {
		rules = strings.Replace(rules, "invalidate_on: auto", "invalidate_on: ["+strings.ReplaceAll(entries, "\n\t\t", "")+"]", 1)
	}
	return strings.ReplaceAll(rules, `prefix: "`, `prefix: "hand:`)
}

func TestTheShopIsAsExactAsByHand_sqlVersions(t *testing.T) {
	t.Parallel()
	eachDatabase(t, func(t *testing.T, newScene func(*testing.T) anyFeed) {
		h := newShop(newScene(t))
		h.passCheck()
		client := h.startWith(h.config + shopByHand(h.config)).Client()
		h.drain()
		var handKeys []string
		for _, key := range h.keys {
			handKeys = append(handKeys, "hand:"+key)
		}
		for sql, matters := range map[string]bool{
			"UPDATE products SET price = price + 1 WHERE id = 1":                                        true,
			"UPDATE products SET cat = cat + 1 WHERE id = 2":                                            true,
			"UPDATE products SET slug = 'mug-49' WHERE id = 3":                                          true,
			"UPDATE products SET views = views + 1":                                                     false,
			"UPDATE brands SET name = 'label' WHERE id = 4":                                             true,
			"DELETE FROM brands WHERE id = 5":                                                           true,
			"DELETE FROM products WHERE id = 6; INSERT INTO products VALUES (45, 'j', 'j', 1, 1, 1, 0)": true,
		} {
			var keys []string
			derived, written := client.MGet(t.Context(), h.keys...), client.MGet(t.Context(), handKeys...)
			if err := errors.Join(derived.Err(), written.Err()); err != nil {
				t.Fatal(err)
			}
			for i, key := range h.keys {
				// A load whose lease lapses in a stall is answered but not stored.
				if derived.Val()[i] != nil && written.Val()[i] != nil && h.has(key) && h.has("hand:"+key) {
					keys = append(keys, key)
				}
			}
			h.exec(sql)
			h.drain()
			deleted := slices.DeleteFunc(keys, h.has)
			if needless := slices.DeleteFunc(slices.Clone(deleted), func(key string) bool { return !h.has("hand:" + key) }); len(needless) > 0 || matters != (len(deleted) > 0) {
				t.Errorf("%s deletes %d keys, of which the entries by hand spare %v", sql, len(deleted), needless)
			}
		}
	})
}

func TestTheShopStaysFresh_sqlVersions(t *testing.T) {
	t.Parallel()
	eachDatabase(t, func(t *testing.T, newScene func(*testing.T) anyFeed) {
		h := newShop(newScene(t))
		h.passCheck()
		err := proxy.Maintain(proxytest.Config(t, h.config), proxy.Options{Logger: slog.New(slog.DiscardHandler)}, func(keys proxy.Maintenance) error {
			h.run(keys)
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
	})
}

// run compares after each of many short rounds, since a later change would hide a key that an earlier one left stale.
func (h *shop) run(keys proxy.Maintenance) {
	const rounds, writes = 4, 10
	t := h.t
	for i := range h.proxies {
		h.proxies[i] = proxytest.StartProcess(t, h.config)
	}
	testenv.Eventually(t, "a proxy to follow", func() bool { return h.markedPosition() != "" })
	committed, kept := 0, 0
	for round := range rounds {
		victim, survivor := round%2, proxytest.Client(t, h.proxies[1-round%2].Addr)
		if err := survivor.MGet(t.Context(), h.keys...).Err(); err != nil {
			t.Fatal(err)
		}
		ctx, stop := context.WithCancel(t.Context())
		var readers sync.WaitGroup
		for _, client := range []*redis.Client{survivor, proxytest.Client(t, h.proxies[victim].Addr)} {
			readers.Go(func() { h.read(ctx, client) })
		}
		killAt := h.random.IntN(writes)
		for n := range writes {
			if h.write() {
				committed++
			}
			if n == killAt {
				h.proxies[victim].Kill()
			}
		}
		stop()
		h.drain()
		readers.Wait()
		stale, fresh := h.stale(keys)
		if stale != nil {
			t.Fatalf("after round %d:\n%s", round, strings.Join(stale, "\n"))
		}
		kept += fresh
		h.proxies[victim] = proxytest.StartProcess(t, h.config)
	}
	// An empty cache would be fresh too.
	if committed < rounds*writes/2 || kept < rounds*len(h.keys)/2 {
		t.Errorf("only %d transactions committed, and %d cached keys were compared", committed, kept)
	}
}
