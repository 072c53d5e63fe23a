package stock_test

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const stockRule = "rules: [{prefix: mug, stock: {}}]"

func ordersOf(key string) string { return command.Companion("orders", []byte(key)) }

// evictAllThatExpires puts Redis under memory pressure until a key with an expiry, the control, is gone with all its kind.
func evictAllThatExpires(t *testing.T, store *proxytest.Store) {
	t.Helper()
	store.Direct.Set(t.Context(), "control", "", time.Hour)
	store.OnPrimaries(t, "CONFIG SET maxmemory-policy volatile-lru maxmemory 1")
	testenv.Eventually(t, "no key with an expiry is left", func() bool {
		return strings.Contains(store.Direct.Info(t.Context(), "keyspace").Val(), "expires=0")
	})
	store.OnPrimaries(t, "CONFIG SET maxmemory 0")
}

func TestOrdersSurviveVolatileEviction_redisVersions(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	c := proxytest.Start(t, store.Config).Dial()
	c.Must("SET mug 100", "OK")
	for range 2 {
		for i := 1; i <= 50; i++ {
			c.Must(fmt.Sprint("STOCK.TAKE mug 1 ID o", i), fmt.Sprint(100-i))
		}
		evictAllThatExpires(t, store)
	}
	c.Must("STOCK.RETURN mug ID o1", "51")
}

func TestAFullRedisAcceptsReturnsAndRetriesButNoNewTake_redisVersions(t *testing.T) {
	t.Parallel()
	store, b := proxytest.Standalone(t), newBooks(t)
	c := proxytest.Start(t, store.Config+b.config()).Dial()
	c.Pipeline("SET stock:mug 5", "STOCK.TAKE stock:mug 2 ID a")
	c.Expect("OK", "3")
	store.OnPrimaries(t, "CONFIG SET maxmemory 1")
	c.Pipeline("STOCK.TAKE stock:mug 2 ID a", "STOCK.TAKE stock:mug 1 ID b", "STOCK.RETURN stock:mug ID a", "STOCK.RETURN stock:mug ID a", "GET stock:mug")
	c.Expect("3", "-OOM*", "5", "nil", "5")
	b.settled(store, "stock:mug a 2, stock:mug a -2")
}

// lapsedOrders stores orders whose deadline has passed.
func lapsedOrders(t *testing.T, store *proxytest.Store, key string, count int) {
	fields := map[string]string{}
	for i := range count {
		fields[fmt.Sprint("lapsed", i)] = "7 1 1000"
	}
	store.Direct.HSet(t.Context(), ordersOf(key), fields)
}

func TestTakesDeleteLapsedOrdersWithNoSweep(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t, "--rename-command", "SCAN", "")
	c := proxytest.Start(t, store.Config).Dial()
	lapsedOrders(t, store, "mug", 1000)
	c.Pipeline("SET mug 1000", "STOCK.RETURN mug ID lapsed1", "STOCK.TAKE mug 1 ID lapsed1")
	c.Expect("OK", "nil", "999")
	for i := range 300 {
		c.Must(fmt.Sprint("STOCK.TAKE mug 1 ID o", i), fmt.Sprint(998-i))
	}
	// Over half of the hash has lapsed for most of those takes, so each deletes about two orders for the one that it adds.
	if n := store.Direct.HLen(t.Context(), ordersOf("mug")).Val(); n > 800 {
		t.Errorf("the hash has %d orders", n)
	}
	c.Must("STOCK.TAKE mug 1 ID lapsed1", "999")
	for i := range 300 {
		c.Must(fmt.Sprint("STOCK.TAKE mug 1 ID o", i), fmt.Sprint(998-i))
	}
}

func TestTheSweepDeletesTheLapsedOrdersOfAnIdleKeyFromAFullRedis(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	lapsedOrders(t, store, "idle", 5000)
	// This key fails each sweep, and must not keep the other from being trimmed.
	store.Direct.Set(t.Context(), ordersOf("broken"), "no hash", 0)
	store.OnPrimaries(t, "CONFIG SET maxmemory 1")
	proxytest.Start(t, store.Config+stockRule)
	testenv.Eventually(t, "the orders are gone", func() bool { return store.Direct.Exists(t.Context(), ordersOf("idle")).Val() == 0 })
}

// format1Orders is what format 1 stored after takes from the keys 0 and {0}x, of which one was returned.
var format1Orders = map[string]string{
	"__cp:order{0}0:a:1":        "8 2",
	"__cp:order{0}0:b:1:}{:6":   "5 3",
	"__cp:order{0}0:c:1":        "4 0",
	"__cp:order{0}{0}x:a:1":     "9 1",
	"__cp:order{0}{0}x:later:5": "7 2",
}

func storeFormat1(t *testing.T, store *proxytest.Store) {
	store.Direct.MSet(t.Context(), "0", 5, "{0}x", 7)
	for name, value := range format1Orders {
		store.Direct.Set(t.Context(), name, value, time.Hour)
	}
}

func useFormat1Orders(c *proxytest.Conn) {
	c.Pipeline("STOCK.TAKE 0 2 ID a", "STOCK.TAKE 0 3 ID b:1:}{", "STOCK.TAKE 0 1 ID c", "STOCK.RETURN 0 ID c", "STOCK.RETURN 0 ID a",
		"STOCK.RETURN 0 ID a", "STOCK.TAKE {0}x 1 ID a", "STOCK.RETURN {0}x ID later", "STOCK.RETURN {0}x ID later")
	c.Expect("8", "5", returned, "nil", "7", "nil", "9", "9", "nil")
}

func TestOrdersOfFormat1AreFoundBeforeAnySweep(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t, "--rename-command", "SCAN", "")
	storeFormat1(t, store)
	useFormat1Orders(proxytest.Start(t, store.Config).Dial())
}

func TestOrdersOfFormat1AreMovedWithTheirDeadlines(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		storeFormat1(t, store)
		deadline := store.Direct.PExpireTime(t.Context(), "__cp:order{0}0:a:1").Val().Milliseconds()
		// This order was returned after the upgrade, and must stay so.
		returned := fmt.Sprint("3 0 ", deadline)
		store.Direct.Set(t.Context(), "__cp:order{0}0:d:1", "3 1", time.Hour)
		store.Direct.HSet(t.Context(), ordersOf("0"), "d", returned)

		c := proxytest.Start(t, store.Config+stockRule).Dial()
		testenv.Eventually(t, "no order is in format 1", func() bool { return ownKeys(t, store, "order{*") == nil })
		if got := store.Direct.HGetAll(t.Context(), "__cp:orders{0}0").Val(); len(got) != 4 || got["a"] != fmt.Sprint("8 2 ", deadline) || got["d"] != returned {
			t.Errorf("the orders are %v", got)
		}
		if store.Replicas == nil {
			evictAllThatExpires(t, store)
		}
		useFormat1Orders(c)
	})
}

func TestOrdersAndSalesOfFormat2OpenWhole(t *testing.T) {
	t.Parallel()
	store, b := proxytest.Standalone(t), newBooks(t)
	b.Exec(t, "ALTER TABLE sales ADD at bigint")
	const event = "00000000-0000-7000-8000-00000000000"
	direct := proxytest.Dial(t, store.Primaries[0].Addr)
	direct.Must("SET stock:mug 8", "OK")
	direct.Send("HSET", "__cp:orders{3727}stock:mug", "a", "8 2 9000000000000", "b", "5 0 9000000000000")
	direct.Pipeline("XADD __cp:sales{3727}stock:mug 1000-0 event "+event+"1 order b units 3",
		"XADD __cp:sales{3727}stock:mug 2000-0 event "+event+"2 order b units -3",
		"XADD __cp:rejected{3727}stock:mug 900-0 at 800 error bad event "+event+"0 order a units 2")
	direct.Expect("2", "1000-0", "2000-0", "900-0")

	c := proxytest.Start(t, store.Config+strings.NewReplacer("units) V", "units, at) V", ":units)", ":units, :at)").Replace(b.config())).Dial()
	c.Pipeline("STOCK.TAKE stock:mug 2 ID a", "STOCK.TAKE stock:mug 3 ID b", "STOCK.RETURN stock:mug ID b", "STOCK.RETURN stock:mug ID a")
	c.Expect("8", returned, "nil", "10")
	b.settled(store, "stock:mug b 3, stock:mug b -3, stock:mug a -2")
	if got := b.text("SELECT string_agg(event || ' ' || at, ' ' ORDER BY n) FROM sales WHERE order_id = 'b'"); got != event+"1 1000 "+event+"2 2000" {
		t.Errorf("the events and times are %s", got)
	}
	direct.Must("XRANGE __cp:rejected{3727}stock:mug - +", "[[900-0 [at 800 error bad event "+event+"0 order a units 2]]]")
}

func TestSalesOfFormat1AreRecordedFirst(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		b := newBooks(t)
		b.down(true)
		for i, key := range []string{"stock:{0}", "stock:{0}", "stock:{0}idle"} {
			event := fmt.Sprint("00000000-0000-7000-8000-00000000000", i)
			store.Direct.XAdd(t.Context(), &redis.XAddArgs{Stream: "__cp:sales{0}" + key, Values: []any{"event", event, "order", i, "units", 1}})
		}
		c := proxytest.Start(t, store.Config+b.config()).Dial()
		c.Pipeline("SET stock:{0} 5", "STOCK.TAKE stock:{0} 1 ID new")
		c.Expect("OK", "4")
		b.down(false)
		awaitTrimmed(t, store)
		if got := b.text("SELECT string_agg(order_id, ' ' ORDER BY length(sku), n) FROM sales"); got != "0 1 new 2" {
			t.Errorf("the rows are of the orders %s", got)
		}
	})
}

func TestStockWorksInASlotThatIsLeftMigrating_redisVersions(t *testing.T) {
	t.Parallel()
	store, b := proxytest.StoreOf(t, testenv.NewCluster(t)), newBooks(t)
	config := store.Config + b.config() + "  - {prefix: '{b}rate', limit: {rate: 5, per: 1h}}"
	c := proxytest.Start(t, config).Dial()
	for _, key := range []string{"{b}stays", "{b}moved", "{b}split", "stock:{b}"} {
		c.Pipeline("SET "+key+" 10", "STOCK.TAKE "+key+" 1 ID a")
		c.Expect("OK", "9")
	}
	c.Pipeline("SET {b}unsold 10", "SET {b}old 9", "RATE.TAKE {b}rate1", "RATE.TAKE {b}rate2")
	c.Expect("OK", "OK", "[1 4 0]", "[1 4 0]")
	b.settled(store, "stock:{b} a 1")
	store.Direct.Set(t.Context(), command.CompanionV1("order", []byte("{b}old"))+":a:1", "9 1", time.Hour)

	move := store.BeginMove(t, command.Slot([]byte("b")), store.Primaries[0], store.Primaries[1])
	move.Keys("{b}moved", ordersOf("{b}split"), "stock:{b}", "{b}old", "{b}rate2")
	// This proxy cannot sweep, so it has to find the order of format 1 by itself.
	store.OnPrimaries(t, "ACL SETUSER default -scan")
	c = proxytest.Start(t, config).Dial()

	c.Pipeline("SET {b}new 10", "STOCK.TAKE {b}new 1 ID a")
	c.Expect("OK", "9")
	working := []string{"{b}stays", "{b}moved", "{b}new", "{b}old", "stock:{b}"}
	for _, key := range working {
		c.Pipeline("STOCK.TAKE "+key+" 1 ID a", "STOCK.TAKE "+key+" 2 ID b", "GET "+key, "STOCK.RETURN "+key+" ID a", "STOCK.TAKE "+key+" 1")
		c.Expect("9", "7", "7", "8", "7")
	}
	b.settled(store, "stock:{b} a 1, stock:{b} b 2, stock:{b} a -1, stock:{b} NULL 1")
	c.Pipeline("RATE.TAKE {b}rate1", "RATE.TAKE {b}rate2", "RATE.TAKE {b}rate3")
	c.Expect("[1 3 0]", "[1 3 0]", "[1 4 0]")

	// The old node can neither read these keys' orders nor store a first one.
	const refused = "-ERR cacheproxy: the key's slot is being moved*was not run*"
	c.Pipeline("STOCK.TAKE {b}split 1 ID a", "STOCK.TAKE {b}unsold 1 ID a", "GET {b}split", "STOCK.TAKE {b}unsold 1")
	c.Expect(refused, refused, "9", "9")

	move.Finish()
	for _, key := range working {
		c.Pipeline("STOCK.TAKE "+key+" 2 ID b", "GET "+key)
		c.Expect("7", "7")
	}
	c.Pipeline("STOCK.TAKE {b}split 1 ID a", "GET {b}split")
	c.Expect("9", "9")
}

func TestEachOrderTakesOnceWhileItsSlotMovesBackAndForth(t *testing.T) {
	t.Parallel()
	const units = 1_000_000
	store := proxytest.StoreOf(t, testenv.NewCluster(t))
	p := proxytest.Start(t, store.Config)
	p.Dial().Must(fmt.Sprint("SET {b}mug ", units), "OK")
	var orders atomic.Int64
	var done atomic.Bool
	var buyers sync.WaitGroup
	for range 3 {
		c := p.Dial()
		take := func(order int64) (reply string) {
			testenv.Eventually(t, "the take runs", func() bool {
				reply = c.Do(fmt.Sprint("STOCK.TAKE {b}mug 1 ID o", order))
				return !strings.Contains(reply, "was not run")
			})
			return reply
		}
		buyers.Go(func() {
			for !done.Load() {
				order := orders.Add(1)
				if first, again := take(order), take(order); first != again || first[0] == '-' {
					t.Errorf("order %d got %s, and then %s", order, first, again)
				}
			}
		})
	}
	for move := range 10 {
		from := orders.Load()
		testenv.Eventually(t, "the buyers are at work", func() bool { return orders.Load() > from+10 })
		if err := store.MoveSlot(command.Slot([]byte("b")), store.Primaries[move%3], store.Primaries[(move+1)%3]); err != nil {
			t.Error(err)
		}
	}
	done.Store(true)
	buyers.Wait()
	p.Dial().Must("GET {b}mug", fmt.Sprint(units-orders.Load()))
}

func TestOrdersWorkWhereScriptsMayNotCallTIME(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t, "--rename-command", "TIME", "")
	lapsedOrders(t, store, "idle", 10)
	c := proxytest.Start(t, store.Config+stockRule).Dial()
	c.Pipeline("SET mug 5", "STOCK.TAKE mug 2 ID a", "STOCK.TAKE mug 2 ID a", "STOCK.RETURN mug ID a", "TTL mug")
	c.Expect("OK", "3", "3", "5", "-1")
	testenv.Eventually(t, "the lapsed orders are gone", func() bool { return store.Direct.Exists(t.Context(), ordersOf("idle")).Val() == 0 })
}
