package ratelimit_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
)

func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }

var algorithms = []string{"fixed", "sliding", "bucket"}

// limits has a rule for each algorithm, whose name is its prefix.
func limits(store *proxytest.Store, settings string) string {
	yaml := store.Config + "rules:\n"
	for _, name := range algorithms {
		yaml += fmt.Sprintf("- {prefix: %q, limit: {algorithm: %[1]s, %s}}\n", name, settings)
	}
	return yaml
}

// verdict is a reply to RATE.TAKE, with the time before and after it. Redis runs on this machine's clock.
type verdict struct {
	allowed          bool
	remaining, retry int
	from, to         int64 // milliseconds
}

func take(t *testing.T, c *proxytest.Conn, key string, units int) (v verdict) {
	t.Helper()
	v.from = time.Now().UnixMilli()
	reply := c.Do(fmt.Sprint("RATE.TAKE ", key, " ", units))
	v.to = time.Now().UnixMilli()
	if _, err := fmt.Sscanf(reply, "[%t %d %d]", &v.allowed, &v.remaining, &v.retry); err != nil {
		t.Fatalf("RATE.TAKE gave %s", reply)
	}
	return v
}

func TestThreeProxiesTogetherAdmitExactlyTheLimit(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		var proxies []*proxytest.Proxy
		for range 3 {
			proxies = append(proxies, proxytest.Start(t, limits(store, "rate: 100, per: 1000h")))
		}
		for _, key := range algorithms {
			var admitted [100]atomic.Int32 // by the remaining units that they were told
			var callers sync.WaitGroup
			for i := range 12 {
				c := proxies[i%3].Dial()
				callers.Go(func() {
					for range 40 {
						var remaining int
						if reply := c.Do("RATE.TAKE " + key); !proxytest.Matches(reply, "[0 0 *]") {
							if _, err := fmt.Sscanf(reply, "[1 %d 0]", &remaining); err != nil {
								t.Errorf("%s: %s", key, reply)
							}
							admitted[remaining].Add(1)
						}
					}
				})
			}
			callers.Wait()
			for remaining := range admitted {
				if n := admitted[remaining].Load(); n != 1 {
					t.Errorf("%s: %d callers were admitted with %d remaining", key, n, remaining)
				}
			}
			if ttl := store.Direct.PTTL(t.Context(), key).Val(); ttl <= 0 || ttl > 1000*time.Hour {
				t.Errorf("%s lives for %v", key, ttl)
			}
		}
		for outcome, want := range map[string]int{"allowed": 300, "denied": 3 * 380} {
			for _, p := range proxies {
				want -= p.Metric(`cacheproxy_rate_takes_total{outcome="` + outcome)
			}
			if want != 0 {
				t.Errorf("the count of %s is off by %d", outcome, want)
			}
		}
	})
}

// One unit opens the window, the rest come late in it, and a full burst follows just past its end.
func TestOnlyTheFixedWindowHasADoubleBurstAtItsBoundary(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	const per = 1500
	c := proxytest.Start(t, limits(store, "rate: 10, per: 1500ms")).Dial()
	for attempt := range 5 {
		fixed, sliding := fmt.Sprint("fixed", attempt), fmt.Sprint("sliding", attempt)
		first := take(t, c, fixed, 1)
		opened := take(t, c, sliding, 1)
		time.Sleep(time.Until(time.UnixMilli(first.from + per/2)))
		late := take(t, c, sliding, 9)
		lateFixed := take(t, c, fixed, 9)
		time.Sleep(time.Until(time.UnixMilli(opened.to + per + 1)))
		admitted, end := map[string]int{}, int64(0)
		for range 10 {
			for _, key := range []string{fixed, sliding} {
				v := take(t, c, key, 1)
				if end = v.to; v.allowed {
					admitted[key]++
				}
			}
		}
		if lateFixed.to >= first.from+per || end >= late.from+per {
			continue // The machine stalled, and the takes missed their windows.
		}
		if !late.allowed || !lateFixed.allowed || admitted[fixed] != 10 || admitted[sliding] != 1 {
			t.Errorf("after %+v and %+v, the second burst got %v", late, lateFixed, admitted)
		}
		return
	}
	t.Error("every attempt stalled")
}

// Whatever the machine's pace, each denial names a moment. A retry that ran
// wholly before it must be denied, and one that ran wholly after it allowed.
func TestRetryAfterIsExactAndNoWindowHoldsMoreThanTheLimit(t *testing.T) {
	t.Parallel()
	for _, rate := range []int{7, 7000} {
		t.Run(strconv.Itoa(rate), func(t *testing.T) {
			t.Parallel()
			store := proxytest.Standalone(t)
			p := proxytest.Start(t, limits(store, fmt.Sprintf("rate: %d, per: 100ms", rate)))
			for _, key := range algorithms {
				checkRetries(t, p.Dial(), key, rate)
			}
		})
	}
}

func checkRetries(t *testing.T, c *proxytest.Conn, key string, rate int) {
	random := rand.New(rand.NewPCG(1, 2))
	type grant struct {
		verdict
		units int
	}
	var grants []grant
	for denials := 0; denials < 10; {
		units := 1 + random.IntN(rate/(1+random.IntN(4)))
		denied := take(t, c, key, units)
		v := denied
		for !v.allowed {
			if v.retry <= 0 || v.remaining >= units {
				t.Fatalf("%s: %d units were denied with %+v", key, units, v)
			}
			v = take(t, c, key, units)
			early, due := v.to < denied.from+int64(denied.retry), v.from >= denied.to+int64(denied.retry)
			if early && v.allowed || due && !v.allowed {
				t.Fatalf("%s: %d units got %+v, and then %+v", key, units, denied, v)
			}
		}
		if !denied.allowed {
			denials++
		}
		grants = append(grants, grant{v, units})
	}
	for i, first := range grants {
		sum := 0
		for _, g := range grants[i:] {
			span := int(g.to - first.from)
			sum += g.units
			if key == "sliding" && span < 100 && sum > rate || key == "bucket" && sum > rate+rate*span/100 {
				t.Fatalf("%s admitted %d units in %d ms", key, sum, span)
			}
		}
	}
}

func TestABucketHoldsItsBurstAndRefillsAtItsRate(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		c := proxytest.Start(t, store.Config+"rules: [{prefix: b, limit: {algorithm: bucket, rate: 3, per: 1h, burst: 10}}]").Dial()
		emptied, denied := take(t, c, "b", 10), take(t, c, "b", 2)
		const twoUnits = 40 * 60 * 1000
		if !emptied.allowed || denied.retry > twoUnits || int64(denied.retry) < twoUnits-(denied.to-emptied.from) {
			t.Errorf("got %+v, and then %+v", emptied, denied)
		}
	})
}

func TestAHighSlidingLimitKeepsAShortList(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		c := proxytest.Start(t, limits(store, "rate: 2000, per: 1000h")).Dial()
		// The running total is about to wrap.
		store.Direct.RPush(t.Context(), "sliding", fmt.Sprintf("sliding 1 0 %d", 1<<40-100))
		for i := range 500 {
			c.Must("RATE.TAKE sliding 4", fmt.Sprintf("[1 %d 0]", 1996-4*i))
		}
		c.Must("RATE.TAKE sliding", "[0 0 *]")
		if n := store.Direct.LLen(t.Context(), "sliding").Val(); n > 2 {
			t.Errorf("the list has %d entries", n)
		}
	})
}

func TestAKeyCanBeResetAndOutlivesAChangeOfAlgorithm(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		conns := map[string]*proxytest.Conn{}
		for _, name := range algorithms {
			conns[name] = proxytest.Start(t, store.Config+"rules: [{prefix: k, limit: {rate: 5, per: 1h, algorithm: "+name+"}}]").Dial()
		}
		for name := range strings.FieldsSeq("fixed sliding bucket fixed bucket sliding fixed") {
			conns[name].Must("RATE.TAKE k 4", "[1 1 0]")
			conns[name].Must("RATE.TAKE k 2", "[0 1 *]")
			conns[name].Must("DEL k", "1")
			conns[name].Must("RATE.TAKE k 5", "[1 0 0]")
		}

		// INCR, and a crash before EXPIRE.
		conns["fixed"].Must("SET k 9", "OK")
		conns["fixed"].Must("RATE.TAKE k", "[0 0 3600000]")
		if ttl := store.Direct.PTTL(t.Context(), "k").Val(); ttl <= 0 {
			t.Errorf("the counter lives for %v", ttl)
		}
	})
}

func TestMistakesChangeNothing(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		c := proxytest.Start(t, limits(store, "rate: 5, per: 1h")).Dial()
		c.Must("RATE.TAKE", "-ERR cacheproxy: wrong number of arguments for 'rate.take' command")
		c.Must("RATE.TAKE other", "-ERR cacheproxy: no limit rule covers this key")
		for _, key := range algorithms {
			c.Must("RATE.TAKE "+key+" 1 2", "-ERR*wrong number of arguments*")
			for units := range strings.FieldsSeq("0 -1 1.5 x 6 9223372036854775808") {
				c.Must("RATE.TAKE "+key+" "+units, "-ERR*not an integer or out of range: units must be from 1 to 5")
			}
			c.Must("EXISTS "+key, "0")
			for write, want := range map[string]string{
				"RPUSH %s mine": "-WRONGTYPE*value", "HSET %s a b": "-WRONGTYPE*value", "SET %s mine": "-ERR value is not an integer*",
			} {
				c.Do(fmt.Sprintf(write, key))
				before := c.Do("DUMP " + key)
				c.Must("RATE.TAKE "+key, want)
				c.Must("DUMP "+key, before)
				c.Must("DEL "+key, "1")
			}
		}
	})
}
