package cache_test

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const asideHolds = "cacheproxy_holds_total"

func asideSkipped(reason string) string {
	return `cacheproxy_holds_skipped_total{reason="` + reason + `"`
}

func (w *asideWorld) sum(metric string) int { return w.a.Metric(metric) + w.b.Metric(metric) }

// callers returns 60 connections, spread over both proxies.
func (w *asideWorld) callers() (all []*proxytest.Conn) {
	for range 30 {
		all = append(all, w.dial(w.a), w.dial(w.b))
	}
	return all
}

// burst has all the callers want key at once, and returns how many loaded it.
func burst(callers []*proxytest.Conn, key string, load time.Duration) int {
	var loads atomic.Int32
	var all sync.WaitGroup
	for _, c := range callers {
		all.Go(func() {
			if c.Do("GET "+key) == "nil" {
				loads.Add(1)
				time.Sleep(load)
				c.Do("SETEX " + key + " 100 v")
			}
		})
	}
	all.Wait()
	return int(loads.Load())
}

func TestTheHoldIsLearnedFromTheLoadTime(t *testing.T) {
	t.Parallel()
	for _, load := range []time.Duration{50 * time.Millisecond, 500 * time.Millisecond} {
		t.Run(load.String(), func(t *testing.T) {
			asideBare(t, func(t *testing.T, w *asideWorld) {
				callers := w.callers()
				if loads := burst(callers, "other", 500*time.Millisecond); loads != len(callers) {
					t.Errorf("%d loads under no rule", loads)
				}
				w.learnsToHold(callers, load)
			})
		})
	}
}

// learnsToHold checks that one of the first four bursts makes two loads at most.
func (w *asideWorld) learnsToHold(callers []*proxytest.Conn, load time.Duration) {
	w.t.Helper()
	for i := 0; burst(callers, fmt.Sprint("c:page:", i), load) > 2; i++ {
		if i == 3 {
			w.t.Fatal("the fourth burst made more than two loads")
		}
	}
}

func TestASlowLoadHoldsOnlyClientsThatWaitLongEnough_redisVersions(t *testing.T) {
	asideBare(t, func(t *testing.T, w *asideWorld) {
		const load = 1500 * time.Millisecond
		unnamed := w.callers()
		burst(unnamed, "c:page:100", load)

		holds := w.sum(asideHolds)
		holder := w.lease(w.a, "c:page:101")
		w.lease(w.a, "c:page:101")
		w.lease(w.b, "c:page:101")
		w.counted(asideHolds, holds)
		if w.sum(asideSkipped("slow_load")) == 0 {
			t.Error("no read was counted as too slow")
		}
		_ = holder.Close()

		if w.dial(w.a).Do("CLIENT SETINFO LIB-NAME redis-py") != "OK" {
			t.Skip("this server has no CLIENT SETINFO")
		}
		w.greetings = []string{"CLIENT SETINFO LIB-NAME redis-py"}
		w.learnsToHold(w.callers(), load)
	})
}

func TestKeysThatNobodyFillsAreNotHeldAndTheirNeighboursAre(t *testing.T) {
	asideBare(t, func(t *testing.T, w *asideWorld) {
		first, second := w.dial(w.a), w.dial(w.a)
		for i := range 3 {
			first.Must(fmt.Sprint("GET c:missing:", i), "nil")
		}
		testenv.Eventually(t, "the shape to be known", func() bool { return w.a.Metric("cacheproxy_hold_paused") == 1 })
		for i := range 30 {
			first.Must(fmt.Sprint("GET c:missing:10", i), "nil")
			second.Must(fmt.Sprint("GET c:missing:10", i), "nil")
		}
		w.counted(asideHolds, 0)
		if w.sum(asideSkipped("unfilled")) == 0 {
			t.Error("no read was counted as unfilled")
		}
		w.learnsToHold(w.callers(), 50*time.Millisecond)
		w.counted("cacheproxy_hold_paused", 0)
	})
}

// teach shows a proxy a load of the shape c:page:N.
func (w *asideWorld) teach(p *proxytest.Proxy, load time.Duration) {
	w.direct("DEL c:page:1000")
	burst([]*proxytest.Conn{w.dial(p)}, "c:page:1000", load)
}

func TestAConnectionThatCarriesOtherCommandsIsHeldOnlyOnce(t *testing.T) {
	asideBare(t, func(t *testing.T, w *asideWorld) {
		shared := w.dial(w.a)
		// A busy machine may let a lease lapse before its reader comes.
		for i := 0; w.a.Metric(asideSkipped("shared_connection")) == 0; i++ {
			if i == 5 {
				t.Fatal("the connection is still held")
			}
			key := fmt.Sprint("c:", string(rune('p'+i)))
			w.lease(w.b, key)
			shared.Pipeline("GET "+key, "GET other")
			shared.Expect("nil", "nil")
		}
		if holds := w.sum(asideHolds); holds > 1 {
			t.Errorf("it was held %d times", holds)
		}
	})
}

func TestAClientThatHangsUpHasToldItsTimeout(t *testing.T) {
	asideBare(t, func(t *testing.T, w *asideWorld) {
		w.teach(w.a, 600*time.Millisecond)
		w.lease(w.a, "c:page:1")
		impatient := w.reader(w.a, "GET c:page:1")
		time.Sleep(100 * time.Millisecond) // its timeout
		_ = impatient.Close()
		testenv.Eventually(t, "its hold to end", func() bool { return w.a.Metric(asideLoads) == 3 })

		holds := w.sum(asideHolds)
		w.lease(w.a, "c:page:2")
		w.lease(w.a, "c:page:2")
		w.counted(asideHolds, holds)
	})
}

func TestHoldingBacksOffWhenItKeepsTheFillAway(t *testing.T) {
	asideBare(t, func(t *testing.T, w *asideWorld) {
		for range 8 {
			w.teach(w.a, 10*time.Millisecond)
		}
		holder, reader := w.dial(w.a), w.dial(w.a)
		// The reader has the pool's last connection, so the fill comes only when it is let go.
		for i := 0; w.a.Metric(asideSkipped("backoff")) == 0; i++ {
			if i == 8 {
				t.Fatal("the reader is still held")
			}
			key := fmt.Sprint("c:page:", i)
			holder.Must("GET "+key, "nil")
			reader.Must("GET "+key, "nil")
			reader.Must("SET "+key+" v", "OK")
			holder.Must("SET "+key+" v", "OK")
		}
		if lapsed := w.sum(asideLapsed); lapsed > 2 {
			t.Errorf("%d holds lapsed", lapsed)
		}
	})
}
