package cache_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

const asideHolds = "cacheproxy_holds_total"

func asideSkipped(reason string) string {
	return `cacheproxy_holds_skipped_total{reason="` + reason + `"`
}

func (w *asideWorld) sum(metric string) int { return w.a.Metric(metric) + w.b.Metric(metric) }

func TestALoneReaderOfAKeyThatNobodyFillsIsNeverHeld(t *testing.T) {
	asideBare(t, func(_ *testing.T, w *asideWorld) {
		c := w.dial(w.a)
		for range 5 {
			c.Must("GET c:404", "nil")
		}
		w.counted(asideHolds, 0)
	})
}

func TestAShapeThatNobodyFillsIsNotHeldUntilItIsFilled(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		w.lease(w.b, "c:missing:0")
		reader := w.reader(w.a, "GET c:missing:0")
		w.overlap("c:missing:0")
		w.age("c:missing:0", time.Hour)
		reader.Expect("nil")
		w.counted("cacheproxy_hold_paused", 1)

		for i := range 10 {
			key := fmt.Sprint("c:missing:1", i)
			w.lease(w.b, key)
			reader.Must("GET "+key, "nil")
		}
		w.counted(asideHolds, 1)
		if w.sum(asideSkipped("unfilled")) == 0 {
			t.Error("no read was counted as unfilled")
		}

		for _, key := range []string{"c:neighbour:1", "c:missing:99"} {
			holder := w.lease(w.b, key)
			w.miss(w.a, reader, "GET "+key)
			holder.Must("SET "+key+" v", "OK")
			reader.Expect("v")
			reader.Must("SET c:missing:19 v", "OK")
		}
		w.counted("cacheproxy_hold_paused", 0)
	})
}

func TestAConnectionThatCarriesOtherCommandsIsHeldOnlyOnce(t *testing.T) {
	asideRun(t, asideForever, func(_ *testing.T, w *asideWorld) {
		shared := w.dial(w.a)
		// One caller's pipeline is not held either, but says nothing about its connection.
		w.lease(w.b, "c:1")
		shared.Pipeline("GET c:1", "GET other")
		shared.Expect("nil", "nil")
		w.counted(asideSkipped("shared_connection"), 0)

		w.lease(w.b, "c:2")
		w.miss(w.a, shared, "GET c:2")
		shared.Pipeline("GET other")
		shared.Expect("nil", "nil")

		w.lease(w.b, "c:3")
		shared.Must("GET c:3", "nil")
		w.counted(asideSkipped("shared_connection"), 1)
	})
}

func TestAClientThatHangsUpHasToldItsTimeout(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		if w.greetings[0] != "PING" {
			t.Skip("it takes two seconds, and does not depend on the greeting")
		}
		w.lease(w.b, "c:1")
		impatient := w.reader(w.a, "GET c:1")
		time.Sleep(time.Second) // its timeout
		_ = impatient.Close()
		testenv.Eventually(t, "its hold to end", func() bool { return w.a.Metric(asideLoads) == 1 })

		w.lease(w.b, "c:2")
		w.dial(w.a).Must("GET c:2", "nil")

		// Another library keeps its own patience.
		holder, named := w.lease(w.b, "c:3"), w.dial(w.a)
		named.Do("CLIENT SETINFO LIB-NAME redis-py")
		w.miss(w.a, named, "GET c:3")
		w.dial(w.a).Must("GET c:3", "nil")
		holder.Must("SET c:3 v", "OK")
		named.Expect("v")
	})
}

func TestWhatARuleHasLearnedOutlivesAReload(t *testing.T) {
	asideBare(t, func(t *testing.T, w *asideWorld) {
		const filled = `cacheproxy_learned_shapes{rule="c:*",state="filled"}`
		w.lease(w.a, "c:1").Must("SET c:1 v", "OK")
		w.counted(filled, 1)
		changed := proxytest.Config(t, w.Config+"rules: [{prefix: 'c:', jitter: 5%}]")
		if err := w.a.Reload(func() (*policy.Config, error) { return changed, nil }); err != nil {
			t.Fatal(err)
		}
		w.counted(filled, 1)
	})
}
