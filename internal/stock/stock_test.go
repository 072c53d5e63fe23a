package stock_test

import (
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }

const returned = "-ERR cacheproxy: the order with this ID was returned*"

// ownKeys leaves out the counters, which belong to no stock.
func ownKeys(t *testing.T, store *proxytest.Store, pattern string) (keys []string) {
	for _, server := range store.Primaries {
		keys = append(keys, server.Client().Keys(t.Context(), "__cp:"+pattern).Val()...)
	}
	return slices.DeleteFunc(keys, func(key string) bool { return strings.HasPrefix(key, "__cp:acked") })
}

func TestAnOrderTakesAndReturnsOnce(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		p := proxytest.Start(t, store.Config)
		c := p.Dial()
		for _, step := range [][2]string{
			{"STOCK.TAKE mug 1", "-ERR cacheproxy: the stock is not set*"},
			{"SET mug 10 EX 3600", "OK"},
			{"STOCK.TAKE mug 3", "7"},
			{"STOCK.TAKE mug 8", "nil"},
			{"STOCK.TAKE mug 8 ID a", "nil"},
			{"INCRBY mug 3", "10"},
			{"STOCK.TAKE mug 8 ID a", "2"},
			{"STOCK.TAKE mug 2 ID b", "0"},
			{"STOCK.TAKE mug 8 ID a", "2"},
			{"STOCK.TAKE mug 1", "nil"},
			{"STOCK.RETURN mug ID c", "nil"},
			{"STOCK.RETURN mug ID a", "8"},
			{"STOCK.RETURN mug ID a", "nil"},
			{"STOCK.TAKE mug 8 ID a", returned},
			{"STOCK.TAKE mug 3 ID b", "-ERR cacheproxy: the order with this ID took 2, not 3*"},
			{"GET mug", "8"},
			{"PERSIST mug", "1"},
			{"DEL mug", "1"},
			{"STOCK.TAKE mug 2 ID b", "0"},
			{"STOCK.RETURN mug ID b", "-ERR cacheproxy: the stock is not set*"},

			// Key and ID do not run together.
			{"MSET {s}a 5 {s}a:1 9", "OK"},
			{"STOCK.TAKE {s}a 1 ID 1:2", "4"},
			{"STOCK.TAKE {s}a:1 1 ID 2", "8"},
		} {
			c.Must(step[0], step[1])
		}
		c.Pipeline("STOCK.TAKE {s}a 1 ID 1:2")
		if reply, _ := c.Frame(); string(reply) != ":4\r\n" {
			t.Errorf("a repeated answer is %q", reply)
		}
		var orders []string
		for _, key := range ownKeys(t, store, "*") {
			orders = append(orders, store.Direct.HVals(t.Context(), key).Val()...)
		}
		for _, order := range orders {
			deadline, _ := strconv.ParseInt(strings.Fields(order)[2], 10, 64)
			if life := time.Until(time.UnixMilli(deadline)); life < 23*time.Hour || life > 24*time.Hour {
				t.Errorf("the order %q lives for %v", order, life)
			}
		}
		if keys := ownKeys(t, store, "*"); len(orders) != 4 || len(keys) != 3 {
			t.Errorf("four orders on three keys left %v in %v", orders, keys)
		}
		for series, want := range map[string]int{
			`takes_total{outcome="taken"`: 5, `takes_total{outcome="short"`: 3, `takes_total{outcome="repeated"`: 3, "returns_total": 1,
		} {
			if got := p.Metric("cacheproxy_stock_" + series); got != want {
				t.Errorf("%s is %d, want %d", series, got, want)
			}
		}
	})
}

func TestAnOrderIsForgottenAfterRememberIDs(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	c := proxytest.Start(t, store.Config+"rules: [{prefix: mug, stock: {remember_ids: 50ms}}]").Dial()
	c.Pipeline("SET mug 10", "STOCK.TAKE mug 1 ID a")
	c.Expect("OK", "9")
	testenv.Eventually(t, "the order is forgotten", func() bool { return len(ownKeys(t, store, "*")) == 0 })
	c.Must("STOCK.TAKE mug 1 ID a", "8")
}

func TestMistakesChangeNothing(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		c := proxytest.Start(t, store.Config).Dial()
		c.Pipeline("SET k 9007199254740991", "STOCK.TAKE k 9007199254740990 ID a", "SET k 2")
		c.Expect("OK", "1", "OK")
		for want, commands := range map[string]string{
			"wrong number":   "TAKE k,TAKE k 1 ID b c,RETURN k,RETURN k a",
			"syntax error":   "TAKE k 1 ID,TAKE k 1 ORDER b,RETURN k ORDER a",
			"not an integer": "TAKE k 0,TAKE k -1,TAKE k 1.0,TAKE k x,TAKE k 9007199254740992,TAKE k 9223372036854775808",
			"would overflow": "RETURN k ID a",
		} {
			for command := range strings.SplitSeq(commands, ",") {
				c.Must("STOCK."+command, "-ERR *"+want+"*")
			}
		}
		c.Send("STOCK.TAKE", "k", "1", "ID", "")
		c.Expect("-ERR cacheproxy: the ID is empty*")
		c.Must("GET k", "2")

		uses := []string{"STOCK.TAKE k 1", "STOCK.TAKE k 5000", "STOCK.TAKE k 1 ID b", "STOCK.RETURN k ID a"}
		for _, value := range []string{"", "x", "1.5", "1e3", "0x10", " 5", "05", "-0", "nan", "inf", "9007199254740992"} {
			store.Direct.Set(t.Context(), "k", value, 0)
			for _, command := range uses {
				c.Must(command, "-ERR value is not an integer or out of range")
			}
			c.Must("GET k", value)
		}
		c.Pipeline("DEL k", "RPUSH k 5")
		c.Expect("1", "1")
		for _, command := range uses {
			c.Must(command, "-WRONGTYPE Operation against a key holding the wrong kind of value")
		}
		c.Pipeline("SET k -1", "STOCK.TAKE k 1 ID b", "STOCK.RETURN k ID a")
		c.Expect("OK", "nil", "9007199254740989")
	})
}
