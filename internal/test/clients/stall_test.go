package clients

import (
	"strings"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// These are the ways in which holding could stall an application. Where the hold is an hour, a
// scenario that ends has not waited for it. Where a hold must run out, no caller sits through two.

func TestASharedConnectionNeverWaitsOutAHold(t *testing.T) {
	t.Parallel()
	for scenario, want := range map[string]string{
		"loader needs a reply":    "page page page page",
		"callers need each other": "page page",
		"redlock":                 "excluded entered",
	} {
		t.Run(scenario, func(t *testing.T) {
			t.Parallel()
			run, server := node("shared.js", scenario), testenv.NewRedis(t)
			equal(t, "on plain Redis", run.output(t, testenv.NewRedis(t).Addr), want)
			equal(t, "through the proxy", run.output(t, startAside(t, server, "hold: 1h, jitter: 50%").Addr), want)
		})
	}
}

func TestTheHolderReadsItsOwnKeyAgain(t *testing.T) {
	t.Parallel()
	p := startAside(t, testenv.NewRedis(t), "hold: 1h")
	client := goRedisClient(t, &redis.Options{Addr: p.Addr})
	equal(t, "the result", getOrSet(t, client, "k", func() {
		equal(t, "the second read", show(client.Get(t.Context(), "k").Result()), "nil")
	}), page)
	equal(t, "holds", p.Metric(holds), 0)
}

func TestCallersWhoNeedEachOthersKeysWaitOneHold(t *testing.T) {
	t.Parallel()
	p := startAside(t, testenv.NewRedis(t), "hold: 500ms")
	keys := []string{"a", "b"}
	var bothLoading sync.WaitGroup
	bothLoading.Add(len(keys))
	together(t, len(keys), func(i int) string {
		client := goRedisClient(t, &redis.Options{Addr: p.Addr})
		return getOrSet(t, client, keys[i], func() {
			bothLoading.Done()
			bothLoading.Wait()
			for range 5 {
				if reply := show(client.Get(t.Context(), keys[1-i]).Result()); reply != "nil" && reply != page {
					t.Errorf("the other's key gave %s", reply)
				}
			}
		})
	})
	heldAtMost(t, p.Metric(lapsedHolds), len(keys))
}

func TestHeldReadsThatFillThePoolCostOneHold(t *testing.T) {
	t.Parallel()
	const callers, poolSize = 200, 20
	server := testenv.NewRedis(t)
	p := startAside(t, server, "hold: 1s")
	loads := loadsOf(t, goRedisPool(callers, poolSize), server, p.Addr, "page:home", callers)
	t.Logf("%d callers made %d loads", callers, loads)
	// A reader who came before the lease was granted leaves just before it lapses, and one more takes that place.
	heldAtMost(t, p.Metric(lapsedHolds), 2*poolSize-1)
}

func TestAHolderThatNeverFillsCostsOneHold(t *testing.T) {
	t.Parallel()
	p := startAside(t, testenv.NewRedis(t), "hold: 1s")
	equal(t, "the holder's read", p.Dial().Do("GET k"), "nil")
	client := goRedisClient(t, &redis.Options{Addr: p.Addr, PoolSize: callers})
	var all sync.WaitGroup
	for range callers {
		all.Go(func() {
			replies := each(make([]int, 3), func(int) string { return show(client.Get(t.Context(), "k").Result()) })
			equal(t, "a caller's reads", strings.Join(replies, " "), "nil nil nil")
		})
	}
	all.Wait()
	heldAtMost(t, p.Metric(lapsedHolds), callers)
}

func heldAtMost(t *testing.T, held, limit int) {
	t.Helper()
	if held < 1 || held > limit {
		t.Errorf("%d reads were held to the deadline, want 1 to %d", held, limit)
	}
}
