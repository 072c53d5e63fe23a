package maintain_test

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/maintain"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/proxy"
)

func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }

// shop fills a database with three products, and returns the lines of a configuration. Each query ends with condition.
func shop(t *testing.T, db *testenv.Database, condition, settings string) string {
	db.Exec(t, "CREATE TABLE products (id int PRIMARY KEY, name text, price int)")
	db.Exec(t, "INSERT INTO products VALUES (1, 'mug', 5), (2, 'cup', 7), (3, 'jug', 9)")
	return fmt.Sprintf(`sources: {shop: {url: %q, timeout: 1m}}
rules:
  - prefix: "product:"
    params: "<id:int>"
    ttl: 1h
    negative_ttl: 1h
    also_invalidate: ["page:<id>"]
    load: {source: shop, query: "SELECT id, name FROM products WHERE id = :id AND %s"}
    %s
  - {prefix: "hash:", params: "<id:int>", ttl: 1h, load: {source: shop, as: hash, query: "SELECT price, name FROM products WHERE id = :id"}}
  - {prefix: "board", params: "", ttl: 1h, load: {source: shop, as: zset, query: "SELECT name, price FROM products"}}
  - {prefix: "page:"}
  - {prefix: "product:raw:", bypass: true}
`, db.URL, condition, settings)
}

type outcomes = map[string]maintain.Outcome

// expect runs one command, and checks what it reports.
func expect(t *testing.T, yaml string, want outcomes, run func(maintain.Keys, func(maintain.Result)) error, loaders ...proxytest.Loaders) {
	t.Helper()
	got, options := outcomes{}, proxy.Options{Logger: slog.New(slog.DiscardHandler)}
	if loaders != nil {
		options.Loaders = loaders[0]
	}
	err := proxy.Maintain(proxytest.Config(t, yaml), options, func(keys maintain.Keys) error {
		return run(keys, func(r maintain.Result) { got[r.Key] = r.Outcome })
	})
	if err != nil || !maps.Equal(got, want) {
		t.Fatalf("got %v, %v; want %v", got, err, want)
	}
}

func purge(glob string, dryRun bool) func(maintain.Keys, func(maintain.Result)) error {
	return func(k maintain.Keys, report func(maintain.Result)) error {
		return k.Purge(context.Background(), 0, glob, dryRun, report)
	}
}

func audit(repair bool) func(maintain.Keys, func(maintain.Result)) error {
	return func(k maintain.Keys, report func(maintain.Result)) error {
		return k.Audit(context.Background(), 0, "*", maintain.AuditOptions{Rate: 5000, Settle: time.Millisecond, Repair: repair}, report)
	}
}

func warm(rate int, names ...string) func(maintain.Keys, func(maintain.Result)) error {
	return func(k maintain.Keys, report func(maintain.Result)) error {
		keys := make(chan string, len(names))
		for _, name := range names {
			keys <- name
		}
		close(keys)
		return k.Warm(context.Background(), 0, keys, rate, report)
	}
}

func TestWarmAuditRepairAndPurge(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		db := testenv.NewSQLite(t)
		yaml := store.Config + shop(t, db, "true", "")
		conn := proxytest.Start(t, yaml).Dial()
		conn.Must(`SET product:3 {"name":"jug","id":3}`, "OK")
		expect(t, yaml, outcomes{
			"product:1": maintain.Loaded, "product:2": maintain.Loaded, "product:3": maintain.AlreadyCached, "product:4": maintain.NoRow,
			"hash:1": maintain.Loaded, "hash:2": maintain.Loaded, "board": maintain.Loaded, "page:1": maintain.Failed,
		}, warm(1000, "product:1", "product:2", "product:3", "product:4", "hash:1", "hash:2", "board", "page:1"))
		for _, key := range []string{"page:1", "page:2", "page:9", "product:raw:1", "product:x", "other"} {
			store.Direct.Set(t.Context(), key, "kept", 0)
		}
		all := outcomes{}
		for _, key := range []string{"product:1", "product:2", "product:3", "product:4", "hash:1", "hash:2", "board"} {
			all[key] = maintain.Same
		}
		expect(t, yaml, all, audit(false))

		db.Exec(t, "UPDATE products SET name = 'bowl' WHERE id = 1; INSERT INTO products VALUES (4, 'pot', 1)")
		for _, key := range []string{"product:1", "product:4", "hash:1", "board"} {
			all[key] = maintain.Stale
		}
		expect(t, yaml, all, audit(false))
		conn.Must("GET product:4", "nil")
		expect(t, yaml, all, audit(true))
		conn.Must("GET product:1", `{"id":1,"name":"bowl"}`)
		conn.Must("GET product:4", `{"id":4,"name":"pot"}`)
		conn.Must("GET product:5", "nil")
		db.Exec(t, "INSERT INTO products VALUES (5, 'pan', 2)")

		purged := outcomes{"product:5": maintain.PurgedCompanion}
		for id := 1; id <= 4; id++ {
			purged[fmt.Sprint("product:", id)] = maintain.Purged
		}
		expect(t, yaml, purged, purge("product:*", true))
		expect(t, yaml, purged, purge("product:*", false))
		expect(t, yaml, outcomes{}, purge("product:*", true))
		conn.Must("GET product:5", `{"id":5,"name":"pan"}`)
		for key, want := range map[string]int64{"page:1": 0, "page:2": 0, "page:9": 1, "product:raw:1": 1, "product:x": 1, "other": 1, "hash:2": 1} {
			if got := store.Direct.Exists(t.Context(), key).Val(); got != want {
				t.Errorf("EXISTS %s is %d", key, got)
			}
		}
	})
}

func TestPurgeVoidsARunningLoad(t *testing.T) {
	t.Parallel()
	db := testenv.NewPostgres(t)
	probe := db.Probe(t)
	yaml := proxytest.Standalone(t).Config + shop(t, db, probe.SQL, "")
	conn := proxytest.Start(t, yaml).Dial()
	resume := probe.PauseNext()
	conn.Send("GET", "product:1")
	probe.AwaitPaused(1)
	db.Exec(t, "UPDATE products SET name = 'bowl' WHERE id = 1")
	expect(t, yaml, outcomes{"product:1": maintain.PurgedCompanion}, func(k maintain.Keys, report func(maintain.Result)) error {
		if entry, err := k.Inspect(t.Context(), 0, "product:1"); err != nil || !entry.Loading || entry.HasValue {
			t.Errorf("inspect finds %+v, %v", entry, err)
		}
		return purge("product:[1]", false)(k, report)
	})
	resume()
	conn.Expect("*mug*")
	conn.Must("GET product:1", "*bowl*")
}

func TestWarmAndAuditUseBatchesAndKeepTheirPace(t *testing.T) {
	t.Parallel()
	db := testenv.NewPostgres(t)
	probe := db.Probe(t)
	yaml := proxytest.Standalone(t).Config + fmt.Sprintf(`sources: {shop: {url: %q, timeout: 1m}}
rules:
  - prefix: "n:"
    params: "<id:int>"
    ttl: 1h
    load:
      source: shop
      query: SELECT id FROM numbers WHERE id = :id AND %s
      batch_query: SELECT id FROM numbers WHERE id IN (:id) AND %[2]s
`, db.URL, probe.SQL)
	db.Exec(t, "CREATE TABLE numbers AS SELECT generate_series(1, 300) AS id")
	var keys []string
	loaded, same := outcomes{}, outcomes{}
	for id := 1; id <= 300; id++ {
		key := fmt.Sprint("n:", id)
		keys, loaded[key], same[key] = append(keys, key), maintain.Loaded, maintain.Same
	}
	began := time.Now()
	expect(t, yaml, loaded, warm(500, keys...))
	if took := time.Since(began); took < 500*time.Millisecond {
		t.Errorf("six bursts at 500 keys a second took only %v", took)
	}
	warming := probe.Count()
	expect(t, yaml, same, audit(false))
	if auditing := probe.Count() - warming; warming > 200 || auditing > 200 {
		t.Errorf("300 keys took %d queries to warm and %d to audit", warming, auditing)
	}
}

func TestAnAuditReportsNoKeyThatWasOnlyBeingChanged(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	yaml := store.Config + "sources: {app: {custom: true}}\nrules: [{prefix: 'k:', params: '<name:text>', ttl: 1h, load: {source: app}}]"
	queries := map[string]*atomic.Int64{}
	want := outcomes{"k:deleted": maintain.Changing, "k:refilled": maintain.Changing, "k:reverted": maintain.Same,
		"k:clock": maintain.Unstable, "k:twice": maintain.Stale, "k:broken": maintain.Failed}
	for key := range want {
		store.Direct.Set(t.Context(), key, "old", time.Hour)
		queries[key] = new(atomic.Int64)
	}
	// Each change lands at the last moment: during the audit's second query.
	loader := backend.LoaderFunc(func(ctx context.Context, req backend.Request) (backend.Value, error) {
		answer := "new"
		switch n := queries[req.Key].Add(1); {
		case req.Key == "k:broken":
			return backend.Value{}, backend.Reject(os.ErrInvalid)
		case req.Key == "k:clock", req.Key == "k:twice" && n == 1:
			answer = fmt.Sprint(n)
		case n == 1:
		case req.Key == "k:deleted":
			store.Direct.Del(ctx, req.Key)
		case req.Key == "k:refilled":
			store.Direct.Set(ctx, req.Key, "old", 2*time.Hour)
		case req.Key == "k:reverted":
			answer = "old"
		}
		return backend.Value{Bytes: []byte(answer)}, nil
	})
	expect(t, yaml, want, audit(true), proxytest.Loaders{"app": loader})
	if left := store.Direct.Exists(t.Context(), "k:refilled", "k:reverted", "k:clock", "k:broken").Val(); left != 4 {
		t.Errorf("the repair left %d of the four keys that were not stale", left)
	}
}

func TestTheSettingAuditCatchesADelThatBypassedTheProxy(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		t.Parallel()
		db := testenv.NewPostgres(t)
		probe := db.Probe(t)
		yaml := store.Config + shop(t, db, probe.SQL, "#audit")
		conn := proxytest.Start(t, yaml).Dial()

		// A DEL straight on Redis voids no running load, and removes no negative entry.
		conn.Must("GET product:4", "nil")
		resume := probe.PauseNext()
		conn.Send("GET", "product:1")
		probe.AwaitPaused(1)
		db.Exec(t, "UPDATE products SET name = 'bowl' WHERE id = 1; INSERT INTO products VALUES (4, 'pot', 1)")
		store.Direct.Del(t.Context(), "product:1")
		store.Direct.Del(t.Context(), "product:4")
		resume()
		conn.Expect("*mug*")
		conn.Must("GET product:1", "*mug*")
		conn.Must("GET product:4", "nil")

		auditing := proxytest.StartAs(t, "auditing", strings.Replace(yaml, "#audit", "audit: 20ms", 1))
		testenv.Eventually(t, "both keys to be found", func() bool { return auditing.Metric(`cacheproxy_audits_total{outcome="stale"`) == 2 })
		conn.Must("GET product:1", "*bowl*")
		conn.Must("GET product:4", "*pot*")
		testenv.Eventually(t, "the status page to say so", func() bool {
			_, report := auditing.Get("/status.json")
			return strings.Contains(report, "The audit has found stale keys of product:")
		})
	})
}

func TestAFleetAuditsOneKeyInEachPeriod(t *testing.T) {
	t.Parallel()
	const period = 50 * time.Millisecond
	yaml := proxytest.Standalone(t).Config + shop(t, testenv.NewSQLite(t), "true", "audit: "+period.String())
	began := time.Now()
	fleet := []*proxytest.Proxy{proxytest.Start(t, yaml), proxytest.Start(t, yaml), proxytest.Start(t, yaml)}
	fleet[0].Dial().Must("GET product:1", "*mug*")
	audits := 0
	testenv.Eventually(t, "twenty audits", func() bool {
		audits = 0
		for _, p := range fleet {
			audits += p.Metric(`cacheproxy_audits_total{outcome="same"`)
		}
		return audits >= 20
	})
	if periods := int(time.Since(began) / period); audits > periods+1 {
		t.Errorf("%d audits in %d periods", audits, periods)
	}
}

func TestTheSettingAuditWastesNoTurnOnKeysThatHaveGone(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	var keys []string
	for i := range 100 {
		keys = append(keys, fmt.Sprint("k:", i))
		store.Direct.Set(t.Context(), keys[i], "v", time.Hour)
	}
	// During the first audit, every key that the walk has found gives way to a new one.
	loader := backend.LoaderFunc(func(ctx context.Context, _ backend.Request) (backend.Value, error) {
		store.Direct.Del(ctx, keys...)
		store.Direct.SetNX(ctx, "k:100", "v", time.Hour)
		return backend.Value{Bytes: []byte("v")}, nil
	})
	p := proxytest.Start(t, store.Config+"sources: {app: {custom: true}}\nrules: [{prefix: 'k:', params: '<n:int>', ttl: 1h, audit: 5ms, load: {source: app}}]",
		proxytest.Loaders{"app": loader})
	testenv.Eventually(t, "a second audit", func() bool { return p.Metric(`cacheproxy_audits_total{outcome="same"`) >= 2 })
	if n := p.Metric(`cacheproxy_audits_total{outcome="changing"`); n != 0 {
		t.Errorf("%d turns went to keys that were gone", n)
	}
}

func TestInspectShowsACacheAsideReaderThatMayStillFill(t *testing.T) {
	t.Parallel()
	yaml := proxytest.Standalone(t).Config + "rules: [{prefix: 'page:', hold: 1m}]"
	conn := proxytest.Start(t, yaml).Dial()
	expect(t, yaml, outcomes{}, func(k maintain.Keys, _ func(maintain.Result)) error {
		loading := func() bool {
			entry, err := k.Inspect(t.Context(), 0, "page:1")
			return err == nil && entry.Loading
		}
		conn.Must("GET page:1", "nil")
		testenv.Eventually(t, "the nil to show", loading)
		conn.Must("SET page:1 v EX 60", "OK")
		if loading() {
			t.Error("the nil still shows after its fill")
		}
		return nil
	})
}

func TestWarmFailsOnlyAKeyThatRedisRefuses(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	yaml := store.Config + "sources: {app: {custom: true}}\nrules: [{prefix: 'k:', params: '<n:int>', ttl: 1h, load: {source: app}}]"
	var writer *proxytest.Conn
	loaders := proxytest.Loaders{"app": backend.LoaderFunc(func(ctx context.Context, req backend.Request) (backend.Value, error) {
		switch req.Key {
		case "k:1":
			writer.Do("SET k:1 written")
		case "k:2":
			writer.Do("DEL k:2")
		case "k:3":
			store.Direct.ConfigSet(ctx, "maxmemory", "1")
		}
		return backend.Value{Bytes: []byte("loaded")}, nil
	})}
	writer = proxytest.Start(t, yaml, loaders).Dial()
	// Redis refuses the fill of k:3, and the lease of k:4.
	for i, want := range []maintain.Outcome{maintain.Written, maintain.Written, maintain.Failed, maintain.Failed} {
		key := fmt.Sprint("k:", i+1)
		expect(t, yaml, outcomes{key: want}, warm(1000, key), loaders)
	}
	writer.Must("GET k:1", "written")
}
