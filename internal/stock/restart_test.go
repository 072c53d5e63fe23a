package stock_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const withdrawn = "-ERR cacheproxy: the stock was withdrawn because Redis lost sales*"

func restart(p *proxytest.Proxy, server *testenv.Redis) *proxytest.Conn {
	server.Kill()
	server.Start()
	p.FirstAnswer("EXISTS mug")
	return p.Dial()
}

func TestUnitsThatRedisForgotAreNotSoldAgain_redisVersions(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	p := proxytest.Start(t, store.Config)
	c := p.Dial()
	c.Pipeline("MSET mug 5 cup 5 jug 5", "EXPIRE mug 3600", "STOCK.TAKE jug 1")
	c.Expect("OK", "1", "4")
	proxytest.AwaitCounter(t, store.Primaries[0])
	c.Pipeline("SAVE", "STOCK.TAKE mug 5", "STOCK.TAKE cup 2 ID a")
	c.Expect("OK", "0", "3")

	// The second restart loses the withdrawal as well.
	for range 2 {
		c = restart(p, store.Primaries[0])
		for _, c := range []*proxytest.Conn{c, proxytest.Start(t, store.Config).Dial()} {
			c.Pipeline("STOCK.TAKE mug 1", "STOCK.TAKE cup 2 ID a", "STOCK.TAKE cup 1 ID b", "STOCK.RETURN cup ID a", "INCRBY mug 1", "MGET mug jug")
			c.Expect(withdrawn, withdrawn, withdrawn, withdrawn, "-ERR value is not an integer*", "[00 4]")
		}
		c.Pipeline("PERSIST mug", "SET mug 5", "STOCK.TAKE mug 1")
		c.Expect("1", "OK", "4")
	}
	testenv.Eventually(t, "only the cups are reported", func() bool { return p.Metric("cacheproxy_stock_withdrawn_keys") == 1 })
	if want := `\"cup\" is refused until it is set anew: Redis had 5, and this proxy's last take left 3`; !strings.Contains(p.Log(), want) {
		t.Errorf("the log lacks %s", want)
	}
	if _, page := p.Get("/status.json"); !strings.Contains(page, `"Redis has lost sales"`) || !strings.Contains(page, "is refused until it is set anew") {
		t.Errorf("the page has %s", page)
	}
}

func TestAProxyWithNoTrafficWithdrawsWhatItSold(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	c := proxytest.Start(t, store.Config).Dial()
	c.Pipeline("SET mug 5", "SAVE", "STOCK.TAKE mug 5")
	c.Expect("OK", "OK", "0")
	store.Primaries[0].Kill()
	store.Primaries[0].Start()
	testenv.Eventually(t, "the stock is withdrawn", func() bool { return store.Direct.Get(t.Context(), "mug").Val() == "00" })
}

func TestARestartThatLosesNothingStopsNoSale(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	p := proxytest.Start(t, store.Config)
	c := p.Dial()
	c.Pipeline("MSET mug 1000 cup 5 jug 5", "STOCK.TAKE jug 5", "SET jug 9")
	c.Expect("OK", "0", "OK")
	proxytest.AwaitCounter(t, store.Primaries[0])

	// The counter cannot follow these, as if they came just before the restart.
	store.OnPrimaries(t, "ACL SETUSER default resetkeys ~mug ~cup ~__cp:order* ~__cp:sales*")
	c.Pipeline("STOCK.TAKE cup 2 ID a", "INCRBY cup 10")
	c.Expect("3", "13")
	for i := range 100 {
		c.Must("STOCK.TAKE mug 1", fmt.Sprint(999-i))
	}
	c.Must("SAVE", "OK")
	c = restart(p, store.Primaries[0])
	c.Pipeline("STOCK.TAKE mug 1", "STOCK.TAKE cup 1", "STOCK.TAKE jug 1")
	c.Expect("899", "12", "8")
}

func TestAKeyStaysOffSaleWhileRedisRefusesItsWithdrawal(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t, strings.Fields("--user default on nopass ~* &* +@all -set")...)
	p := proxytest.Start(t, store.Config)
	c := p.Dial()
	c.Pipeline("MSET mug 5", "SAVE", "STOCK.TAKE mug 2")
	c.Expect("OK", "OK", "3")
	c = restart(p, store.Primaries[0])
	// Another proxy's sales bring the count down to what the lost take left.
	c.Pipeline("STOCK.TAKE mug 1", "DECRBY mug 2")
	c.Expect(withdrawn, "3")
	store.OnPrimaries(t, "ACL SETUSER default +set")
	testenv.Eventually(t, "the stock is withdrawn", func() bool { return c.Do("GET mug") == "00" })
	testenv.Eventually(t, "it can be set anew", func() bool { return c.Do("SET mug 5")+c.Do("STOCK.TAKE mug 1") == "OK4" })
}

func TestALapsedOrderIsNoLostSale(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	p := proxytest.Start(t, store.Config+"rules: [{prefix: mug, stock: {remember_ids: 1s}}]")
	c := p.Dial()
	// No counter can be stored, so the take is in doubt after the restart.
	store.OnPrimaries(t, "ACL SETUSER default resetkeys ~mug ~__cp:order* ~__cp:sales*")
	c.Pipeline("SET mug 5", "STOCK.TAKE mug 1 ID a")
	c.Expect("OK", "4")
	testenv.Eventually(t, "the order is forgotten", func() bool { return len(ownKeys(t, store, "orders*")) == 0 })
	c.Must("SAVE", "OK")
	restart(p, store.Primaries[0]).Must("STOCK.TAKE mug 1", "3")
}

func TestTheCounterOutlastsEvictionButNotItsProxy(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t, "--maxmemory-policy", "volatile-lru")
	p := proxytest.Start(t, store.Config)
	c, direct := p.Dial(), proxytest.Dial(t, store.Primaries[0].Addr)
	direct.Send("HSET", "__cp:acked", "dead", "7 1000", "living", "7 9000000000000")
	direct.Expect("2")
	c.Pipeline("SET mug 5", "STOCK.TAKE mug 5", "SET mug 9")
	c.Expect("OK", "0", "OK")
	testenv.Eventually(t, "the dead proxy's counter is gone", func() bool { return direct.Do("HEXISTS __cp:acked dead") == "0" })
	direct.Must("HEXISTS __cp:acked living", "1")
	proxytest.AwaitCounter(t, store.Primaries[0])
	direct.Pipeline("CONFIG SET maxmemory 1", "SET full 1", "SAVE")
	direct.Expect("OK", "-OOM*", "OK")
	restart(p, store.Primaries[0]).Must("STOCK.TAKE mug 1", "8")
}

func TestASaleThatARetryAcknowledgedIsNotLostUnseen(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	first, p := proxytest.Start(t, store.Config), proxytest.Start(t, store.Config)
	c, other := p.Dial(), first.Dial()
	c.Pipeline("MSET mug 5 cup 5", "STOCK.TAKE mug 1 ID old", "STOCK.TAKE cup 4 ID old", "SET cup 9", "SAVE")
	c.Expect("OK", "4", "1", "OK", "OK")
	other.Must("STOCK.TAKE mug 1 ID new", "3")
	other.Close()
	first.Stop()
	// A retry of an order that Redis keeps hides neither a newer retry nor a newer take.
	c.Pipeline("STOCK.TAKE mug 1 ID new", "STOCK.TAKE mug 1 ID old", "STOCK.TAKE cup 1 ID new", "STOCK.TAKE cup 4 ID old")
	c.Expect("3", "4", "8", "1")
	restart(p, store.Primaries[0]).Must("MGET mug cup", "[00 00]")
}

func TestOtherSalesDoNotHideALostTakeWithNoID(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	p := proxytest.Start(t, store.Config)
	c := p.Dial()
	// The snapshot has the count that other proxies' sales would leave after the restart.
	c.Pipeline("SET mug 3", "SAVE", "SET mug 5", "STOCK.TAKE mug 2")
	c.Expect("OK", "OK", "OK", "3")
	proxytest.AwaitCounter(t, store.Primaries[0])
	// The proxy stores a counter only after it has read the reply to the one before.
	c.Pipeline("SET cup 1", "STOCK.TAKE cup 1")
	c.Expect("OK", "0")
	stored := func() bool { return proxytest.Matches(c.Do("HVALS __cp:acked"), "[2 *") }
	testenv.Eventually(t, "the next counter is stored", stored)
	restart(p, store.Primaries[0]).Must("STOCK.TAKE mug 1", withdrawn)
}

func TestAFailoverWithdrawsOnlyTheStockThatLostSales(t *testing.T) {
	t.Parallel()
	store := proxytest.StoreOf(t, testenv.NewCluster(t))
	p, primary, replica := proxytest.Start(t, store.Config), store.Primaries[0], store.Replicas[0]
	c, direct := p.Dial(), proxytest.Dial(t, primary.Addr)
	c.Pipeline("MSET {b}lost 5 {b}kept 5", "SET {a}elsewhere 5", "STOCK.TAKE {b}kept 1 ID a")
	c.Expect("OK", "OK", "4")
	testenv.Eventually(t, "the replica is in step", func() bool {
		direct.Pipeline("SET {b}x y", "WAIT 1 1000")
		return direct.Receive()+direct.Receive() == "OK1"
	})
	proxytest.Dial(t, replica.Addr).Must("CONFIG SET masterauth wrong", "OK")
	direct.Must("CLIENT KILL TYPE replica", "1")
	c.Pipeline("STOCK.TAKE {b}lost 1 ID a", "STOCK.TAKE {a}elsewhere 1", "INCRBY {a}elsewhere 5")
	c.Expect("4", "4", "9")
	primary.Kill()
	proxytest.Dial(t, replica.Addr).Must("CLUSTER FAILOVER TAKEOVER", "OK")

	p.FirstAnswer("GET {b}x")
	c = p.Dial()
	c.Pipeline("STOCK.TAKE {b}lost 1 ID b", "STOCK.TAKE {b}kept 1 ID b", "STOCK.TAKE {a}elsewhere 1")
	c.Expect(withdrawn, "3", "8")
}
