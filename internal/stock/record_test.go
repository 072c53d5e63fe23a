package stock_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// books is a table of sales, behind a link that can fail.
type books struct {
	*testenv.Database
	t    *testing.T
	link *testenv.Link
}

func newBooks(t *testing.T) books {
	db := testenv.NewPostgres(t)
	db.Exec(t, "CREATE TABLE sales (n serial, event uuid PRIMARY KEY, sku text NOT NULL, order_id varchar(20), units int NOT NULL)")
	return books{db, t, testenv.NewLink(t, db.Addr)}
}

func (b books) config() string {
	return fmt.Sprintf(`
sources: {shop: {url: %q, timeout: 2s}}
rules:
  - prefix: "stock:"
    stock:
      record:
        source: shop
        query: INSERT INTO sales (event, sku, order_id, units) VALUES (:event, :key, :order, :units) ON CONFLICT DO NOTHING
`, strings.Replace(b.URL, b.Addr, b.link.Addr, 1))
}

func (b books) down(down bool) {
	if b.link.Refuse(down); down {
		b.link.Cut()
	}
}

func (b books) text(query string) (text string) {
	b.t.Helper()
	if err := b.DB.QueryRow(query).Scan(&text); err != nil {
		b.t.Fatal(err)
	}
	return text
}

// settled waits until Redis holds no sale for SQL, and then checks the rows, in the order written.
func (b books) settled(store *proxytest.Store, want string) {
	b.t.Helper()
	awaitTrimmed(b.t, store)
	if got := b.text("SELECT coalesce(string_agg(concat_ws(' ', sku, coalesce(order_id, 'NULL'), units), ', ' ORDER BY n), '') FROM sales"); got != want {
		b.t.Errorf("the rows are %q, want %q", got, want)
	}
}

func awaitTrimmed(t *testing.T, store *proxytest.Store) {
	t.Helper()
	testenv.Eventually(t, "every sale has left Redis", func() bool { return len(ownKeys(t, store, "[sw]*")) == 0 })
}

func TestTakesAndReturnsReachSQLInOrder(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		b := newBooks(t)
		c := proxytest.Start(t, store.Config+b.config()).Dial()
		c.Pipeline("SET stock:mug 5", "STOCK.TAKE stock:mug 1", "STOCK.TAKE stock:mug 2 ID o'1", "STOCK.TAKE stock:mug 2 ID o'1",
			"STOCK.TAKE stock:mug 9 ID b", "MULTI", "STOCK.RETURN stock:mug ID o'1", "STOCK.RETURN stock:mug ID o'1", "EXEC")
		c.Expect("OK", "4", "2", "2", "nil", "OK", "QUEUED", "QUEUED", "[4 nil]")
		b.settled(store, "stock:mug NULL 1, stock:mug o'1 2, stock:mug o'1 -2")
	})
}

func TestASaleWaitsForItsForeignKeyAndHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	store, b := proxytest.Standalone(t), newBooks(t)
	b.Exec(t, "CREATE TABLE orders (id text PRIMARY KEY); ALTER TABLE sales ADD FOREIGN KEY (order_id) REFERENCES orders")
	p := proxytest.Start(t, store.Config+b.config())
	c := p.Dial()
	c.Must("SET stock:mug 1000", "OK")
	// More than a batch of sales lies before the one whose order comes first.
	const waiting = 150
	for i := 1; i <= waiting; i++ {
		c.Must(fmt.Sprint("STOCK.TAKE stock:mug 1 ID o", i), fmt.Sprint(1000-i))
	}
	c.Must("STOCK.TAKE stock:mug 1", "849")
	rows := func(want int) {
		t.Helper()
		testenv.Eventually(t, "the sales are written", func() bool { return b.text("SELECT count(*) FROM sales") == fmt.Sprint(want) })
	}
	rows(1)
	b.Exec(t, fmt.Sprintf("INSERT INTO orders VALUES ('o%d')", waiting))
	rows(2)
	if n := p.Metric(`cacheproxy_stock_records_total{outcome="deferred"`); n != waiting {
		t.Errorf("%d sales were deferred", n)
	}

	p.Stop()
	b.Exec(t, fmt.Sprintf("INSERT INTO orders SELECT 'o' || generate_series(1, %d)", waiting-1))
	proxytest.Start(t, store.Config+b.config())
	rows(waiting + 1)
	awaitTrimmed(t, store)
	if keys := ownKeys(t, store, "rejected*"); len(keys) > 0 {
		t.Errorf("sales were set aside in %v", keys)
	}
}

func TestADeferredSaleIsSetAsideInTheEnd(t *testing.T) {
	t.Parallel()
	store, b := proxytest.Standalone(t), newBooks(t)
	b.Exec(t, "CREATE TABLE orders (id text PRIMARY KEY); ALTER TABLE sales ADD FOREIGN KEY (order_id) REFERENCES orders")
	const sale = "event 00000000-0000-7000-8000-000000000000 order a units 2"
	direct, key := proxytest.Dial(t, store.Primaries[0].Addr), []byte("stock:mug")
	direct.Must("XADD "+command.Companion("sales-deferred", key)+" 2000-0 at 1000 error earlier "+sale, "2000-0")
	p := proxytest.Start(t, store.Config+b.config())
	b.settled(store, "")
	direct.Must("XRANGE "+command.Companion("rejected", key)+" - +", "*at 1000 error *foreign key*"+sale+"]]]")
	if n := p.Metric(`cacheproxy_stock_records_total{outcome="rejected"`); n != 1 {
		t.Errorf("%d rejections were counted", n)
	}
}

func TestARejectedRowIsSetAsideButAMissingTableIsWaitedFor(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		b := newBooks(t)
		b.Exec(t, "ALTER TABLE sales RENAME TO later")
		p := proxytest.Start(t, store.Config+b.config())
		c := p.Dial()
		long := strings.Repeat("x", 21)
		c.Pipeline("SET stock:mug 4000000005", "STOCK.TAKE stock:mug 1 ID a", "STOCK.TAKE stock:mug 1 ID "+long,
			"STOCK.TAKE stock:mug 4000000000 ID big", "STOCK.TAKE stock:mug 1 ID b")
		c.Expect("OK", "4000000004", "4000000003", "3", "2")
		testenv.Eventually(t, "a write has failed", func() bool { return p.Metric("cacheproxy_stock_record_errors_total") > 0 })
		if n := p.Metric("cacheproxy_stock_unrecorded_keys"); n != 1 {
			t.Errorf("%d keys are said to have a backlog", n)
		}

		// A full Redis must not keep the sales that fill it.
		store.OnPrimaries(t, "CONFIG SET maxmemory 1")
		defer store.OnPrimaries(t, "CONFIG SET maxmemory 0")
		b.Exec(t, "ALTER TABLE later RENAME TO sales")
		b.settled(store, "stock:mug a 1, stock:mug b 1")
		rejected := store.Direct.XRange(t.Context(), command.Companion("rejected", []byte("stock:mug")), "-", "+").Val()
		if len(rejected) != 2 || rejected[0].Values["order"] != long || rejected[1].Values["units"] != "4000000000" ||
			!strings.Contains(fmt.Sprint(rejected[0].Values["error"]), "too long") {
			t.Errorf("set aside: %v", rejected)
		}
		if n := p.Metric(`cacheproxy_stock_records_total{outcome="rejected"`); n != 2 {
			t.Errorf("%d rejections were counted", n)
		}
	})
}

// The proxy dies after SQL has the row and before Redis hears of it. Nobody touches the key again.
func TestAnotherProxyFinishesADeadOnesSalesWithTheSameEvents(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		b := newBooks(t)
		blocker, err := b.DB.Begin()
		if err != nil {
			t.Fatal(err)
		}
		if _, err := blocker.Exec("LOCK TABLE sales"); err != nil {
			t.Fatal(err)
		}
		doomed := proxytest.StartProcess(t, store.Config+b.config())
		c := proxytest.Dial(t, doomed.Addr)
		c.Pipeline("SET stock:mug 5", "STOCK.TAKE stock:mug 1", "STOCK.TAKE stock:mug 2")
		c.Expect("OK", "4", "2")
		testenv.Eventually(t, "the first INSERT waits", func() bool {
			return b.text("SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'sales'::regclass") != "0"
		})
		doomed.Kill()
		if err := blocker.Commit(); err != nil {
			t.Fatal(err)
		}
		proxytest.Start(t, store.Config+b.config())
		b.settled(store, "stock:mug NULL 1, stock:mug NULL 2")
	})
}

func TestShutdownLeavesUnwrittenSalesInRedisAndNothingRunning(t *testing.T) {
	store, b := proxytest.Standalone(t), newBooks(t)
	b.down(true)
	before := goleak.IgnoreCurrent()
	p := proxytest.Start(t, store.Config+b.config())
	c := p.Dial()
	c.Pipeline("SET stock:mug 5", "STOCK.TAKE stock:mug 1")
	c.Expect("OK", "4")
	testenv.Eventually(t, "a write has failed", func() bool { return p.Metric("cacheproxy_stock_record_errors_total") > 0 })
	p.Stop()
	goleak.VerifyNone(t, before)
	if keys := ownKeys(t, store, "sales*"); len(keys) != 1 || store.Direct.TTL(t.Context(), keys[0]).Val() != -1 {
		t.Errorf("the sale is in %v", keys)
	}
}

func TestAFlashSaleSellsExactlyItsStockThroughACrashAndAnOutage(t *testing.T) {
	const units, buyers, connections, together = 1000, 10000, 20, 25
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		b := newBooks(t)
		var proxies []*proxytest.Process
		for range 3 {
			proxies = append(proxies, proxytest.StartProcess(t, store.Config+b.config()))
		}
		store.Direct.Set(t.Context(), "stock:mug", units, 0)

		var mu sync.Mutex
		sold := map[string]string{} // order to the units left
		var served, unanswered atomic.Int32
		var group sync.WaitGroup
		for i := range connections {
			c, spare := proxytest.Dial(t, proxies[i%3].Addr), proxytest.Dial(t, proxies[1+i%2].Addr)
			random := rand.New(rand.NewPCG(3, uint64(i)))
			group.Go(func() {
				for first := i * together; first < buyers; first += connections * together {
					var orders []string
					for n := first; n < first+together; n++ {
						orders = append(orders, fmt.Sprint("o", n))
					}
					orders = append(orders, orders[random.IntN(together)]) // one buyer clicks twice
					replies := buy(c, orders)
					if slices.Contains(replies, proxytest.Closed) {
						unanswered.Add(1)
						c = spare
						replies = buy(c, orders)
					}
					mu.Lock()
					for j, reply := range replies {
						if earlier, again := sold[orders[j]]; again && reply != earlier {
							t.Errorf("%s was told %s, and then %s", orders[j], earlier, reply)
						} else if reply != "nil" {
							sold[orders[j]] = reply
						}
					}
					mu.Unlock()
					switch served.Add(together) {
					case units / 4:
						b.down(true)
					case units / 2:
						proxies[0].Kill()
					case buyers / 2:
						b.down(false)
					}
				}
			})
		}
		group.Wait()
		awaitTrimmed(t, store)

		var orders []string
		told := map[string]bool{}
		for order, left := range sold {
			orders, told[left] = append(orders, order), true
		}
		if left := store.Direct.Get(t.Context(), "stock:mug").Val(); len(sold) != units || len(told) != units || left != "0" {
			t.Errorf("%d orders got %d different answers, and %s units are left", len(sold), len(told), left)
		}
		slices.Sort(orders)
		if b.text(`SELECT string_agg(order_id, ' ' ORDER BY order_id COLLATE "C") FROM sales`) != strings.Join(orders, " ") {
			t.Errorf("the %s rows are not the orders that were sold", b.text("SELECT count(*) FROM sales"))
		}
		if unanswered.Load() == 0 {
			t.Error("the crash made nobody retry")
		}
	})
}

// buy sends the orders together. On a dead connection, the replies are Closed.
func buy(c *proxytest.Conn, orders []string) (replies []string) {
	var lines []byte
	for _, order := range orders {
		lines = fmt.Appendf(lines, "STOCK.TAKE stock:mug 1 ID %s\r\n", order)
	}
	_, _ = c.Write(lines)
	for range orders {
		replies = append(replies, c.Receive())
	}
	return replies
}
