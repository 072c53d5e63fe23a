package cache_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

var asideReads = []struct{ read, fill, absent, present string }{
	{"GET $", "SET $ v", "nil", "v"},
	{"GETEX $", "SET $ v", "nil", "v"},
	{"MGET $", "SET $ v", "[nil]", "[v]"},
	{"HGET $ f", "HSET $ f v", "nil", "v"},
	{"HMGET $ f g", "HSET $ f v", "[nil nil]", "[v nil]"},
	{"HGETALL $", "HSET $ f v", "[]", "[f v]"},
}

func TestEveryReadIsHeldForTheFirstReadersFill(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		for i, r := range asideReads {
			for j, p := range []*proxytest.Proxy{w.a, w.b} {
				key, holder, reader := fmt.Sprintf("c:%d:%d", i, j), w.dial(w.a), w.dial(p)
				holder.Must(asideFor(r.read, key), r.absent)
				// A read of a field is repeated only if it has waited, so it must be held before the fill.
				w.holdRead(p, reader, r.read, key)
				asideSend(t, holder, r.fill, key)
				reader.Expect(r.present)
			}
		}
		for _, metric := range []string{asideLoads, "cacheproxy_coalesced_total", asideFilled} {
			w.counted(metric, 2*len(asideReads))
		}
		w.counted(asideLapsed, 0)
	})
}

func TestAFillFromAnywhereEndsTheHold(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		for i, fill := range []string{
			"SET $ v NX EX 100", "SETEX $ 100 v", "MSET $ v", "MULTI;MSET $ v;EXPIRE $ 100;EXEC",
			"EVAL return(redis.call('SET',KEYS[1],'v')) 1 $",
		} {
			key := fmt.Sprint("c:", i)
			w.lease(w.a, key)
			reader := w.reader(w.a, "GET "+key)
			asideSend(t, w.dial(w.b), fill, key)
			reader.Expect("v")
		}
		w.lease(w.a, "c:k")
		reader := w.reader(w.a, "GET c:k")
		w.direct("SET c:k v")
		reader.Expect("v")
	})
}

func TestCommandsBehindAHeldReadRun(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		w.lease(w.b, "c:k")
		c := w.reader(w.a, "GET c:k")
		// Its reply may be what a loader, or a lock's renewal, is waiting for.
		c.Pipeline("INCR other")
		c.Expect("nil", "1")
	})
}

func TestAReadNeverSeesTheWriteThatWasSentWithIt(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		c := w.dial(w.a)
		c.Pipeline("GET c:free", "GET c:free", "GET c:free", "SET c:free v", "GET c:free")
		c.Expect("nil", "nil", "nil", "OK", "v")

		c = w.lease(w.a, "c:own")
		c.Pipeline("GET c:own", "GET c:own", "MGET c:own", "SET c:own v")
		c.Expect("nil", "nil", "[nil]", "OK")

		// On another's lease, it does not even see a write that is sent later.
		w.lease(w.b, "c:taken")
		c = w.reader(w.a, "GET c:taken")
		c.Pipeline("SET c:taken v")
		c.Expect("nil", "OK")
	})
}

func TestTheHoldersConnectionHasOneFreeRepeat(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		for i, between := range []string{"SET other-lock me NX", "EXPIRE $ 100"} {
			key := fmt.Sprint("c:", i)
			c := w.lease(w.a, key)
			asideSend(t, c, between, key)
			c.Must("GET "+key, "nil")
			// These are other callers on a shared connection, and the fill comes behind them.
			w.miss(w.a, c, "GET "+key, "GET "+key)
			c.Pipeline("SET " + key + " v")
			c.Expect("v", "v", "OK")
		}
	})
}

func TestAFullQueueOfHeldReadsDoesNotKeepTheFillOut(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		const callers = 1100
		c := w.lease(w.a, "c:k")
		c.Pipeline(append(slices.Repeat([]string{"GET c:k"}, callers), "SET c:k v")...)
		for range callers {
			if reply := c.Receive(); reply != "nil" {
				t.Fatalf("a read gave %s", reply)
			}
		}
		c.Expect("OK")
	})
}

func TestAReadNeverSeesALargeWriteThatWasSentWithIt(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		c := w.lease(w.a, "c:k")
		c.Must("GET c:k", "nil")
		c.Pipeline("GET c:k", "SET c:k "+strings.Repeat("v", 10_000))
		c.Expect("nil", "OK")
	})
}

func TestAnMGETThatGetsALeaseWaitsForNothing(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		w.direct("SET c:{x}cached old")
		first, second := w.lease(w.a, "c:{x}1"), w.dial(w.b)
		second.Must("MGET c:{x}1 c:{x}2 c:{x}cached", "[nil nil old]")
		// It may have been held for the first key until it got the lease of the second.
		lapsed := w.sum(asideLapsed)
		third := w.reader(w.a, "MGET c:{x}1 c:{x}cached other{x} c:{x}2")
		first.Must("SET c:{x}1 one", "OK")
		second.Must("SET c:{x}2 two", "OK")
		third.Expect("[one old nil two]")
		w.counted(asideLapsed, lapsed)
	})
}

func TestOneDeadlineServesAllReadersAndThenTheKeyRests(t *testing.T) {
	asideRun(t, asideForever, func(_ *testing.T, w *asideWorld) {
		w.lease(w.a, "c:k")
		readers := []*proxytest.Conn{w.held(w.a, "c:k"), w.reader(w.b, "GET c:k")}
		// The lease is an hour old, though its readers have only just come.
		w.age("c:k", time.Hour)
		for _, reader := range readers {
			reader.Expect("nil")
		}
		for _, p := range []*proxytest.Proxy{w.a, w.b, w.a, w.b} {
			w.lease(p, "c:k")
		}

		// A fill ends the rest.
		readers[0].Must("SET c:k v", "OK")
		w.direct("DEL c:k")
		holder := w.lease(w.a, "c:k")
		reader := w.reader(w.b, "GET c:k")
		holder.Must("SET c:k new", "OK")
		reader.Expect("new")
	})
}

func TestWhenTheHolderClosesOneReaderGetsItsLease(t *testing.T) {
	asideRun(t, asideForever, func(_ *testing.T, w *asideWorld) {
		holder := w.lease(w.a, "c:k")
		first := w.held(w.b, "c:k")
		second := w.reader(w.b, "GET c:k")
		_ = holder.Close()
		first.Expect("nil")
		first.Must("SET c:k v", "OK")
		second.Expect("v")
	})
}

func TestALaterRepeatOnTheHoldersConnectionFreesItForTheFill(t *testing.T) {
	asideRun(t, asideForever, func(_ *testing.T, w *asideWorld) {
		c := w.lease(w.a, "c:k")
		other := w.reader(w.b, "GET c:k")
		for range 3 {
			c.Must("GET c:k", "nil")
		}
		c.Must("SET c:k v", "OK")
		other.Expect("v")
		w.counted(asidePaused, 0)
	})
}

func TestNobodyWaitsForAFillThatADeleteHasOutdatedAndThatWillBeKept(t *testing.T) {
	asideRun(t, asideForever, func(_ *testing.T, w *asideWorld) {
		slow, reader, writer := w.lease(w.a, "c:k"), w.held(w.a, "c:k"), w.dial(w.b)
		writer.Must("DEL c:k", "0")
		writer.Must("GET c:k", "nil")
		reader.Expect("nil")
		slow.Must("SET c:k old", "OK")
		writer.Must("GET c:k", "old")
	})
}

// lapse has a reader on the second proxy wait for a lease in vain.
func (w *asideWorld) lapse(key string) {
	w.t.Helper()
	w.lease(w.a, key)
	reader := w.held(w.b, key)
	w.age(key, time.Hour)
	reader.Expect("nil")
}

// merges checks that a reader on the second proxy waits for a fill.
func (w *asideWorld) merges(key string) {
	w.t.Helper()
	holder, reader := w.lease(w.a, key), w.held(w.b, key)
	holder.Must("SET "+key+" v", "OK")
	reader.Expect("v")
}

func TestOnlyTwoLapsesInARowPauseAShapeAndOnlyThatShape(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		w.lapse("c:item:1")
		w.merges("c:item:2")
		w.dial(w.b).Must("INCR c:item:2", "-ERR value is not an integer*")
		w.lease(w.a, "c:item:3")
		loads := w.b.Metric(asideLoads)
		_ = w.held(w.b, "c:item:3").Close()
		testenv.Eventually(t, "the cancelled read to end", func() bool { return w.b.Metric(asideLoads) > loads })
		w.counted(asidePaused, 0)

		w.lapse("c:item:4")
		w.counted(asidePaused, 1)
		w.lease(w.a, "c:item:5")
		w.lease(w.b, "c:item:5")
		w.counted(`cacheproxy_holds_skipped_total{reason="paused"`, 1)
		w.merges("c:other:1")
	})
}

func TestAFrozenShardLeavesTheOthersProtected(t *testing.T) {
	t.Parallel()
	store := proxytest.Cluster(t)
	w := newAsideWorld(t, store, asideForever, "PING")
	frozen := proxytest.Dial(t, store.Primaries[0].Addr)
	var stuck, healthy []string
	for i := range 30 {
		if key := fmt.Sprint("c:", i); frozen.Do("GET "+key) == "nil" {
			stuck = append(stuck, key)
		} else {
			healthy = append(healthy, key)
		}
	}
	frozen.Must("CLIENT PAUSE 3600000 WRITE", "OK")
	defer frozen.Must("CLIENT UNPAUSE", "OK")
	for _, key := range stuck {
		w.reader(w.b, "GET "+key)
	}
	w.merges(healthy[0])
}

func TestLoadsThatOutlastHoldAreCountedAndLoggedOnce(t *testing.T) {
	t.Parallel()
	p := proxytest.Start(t, proxytest.Standalone(t).Config+"rules: [{prefix: 'c:', hold: 10ms}]")
	first, second := p.Dial(), p.Dial()
	for _, key := range []string{"c:1", "c:2"} {
		first.Must("GET "+key, "nil")
		second.Must("GET "+key, "nil")
		time.Sleep(20 * time.Millisecond) // the load
		first.Must("SET "+key+" v", "OK")
	}
	if n, log := p.Metric("cacheproxy_slow_loads_total"), p.Log(); n != 2 || strings.Count(log, "loads outlast hold") != 1 || !strings.Contains(log, " enough=") {
		t.Errorf("it has counted %d, and logged:\n%s", n, log)
	}
}

func TestAReadNeverSeesAScriptThatWasSentWithIt(t *testing.T) {
	asideRun(t, asideForever, func(_ *testing.T, w *asideWorld) {
		w.lease(w.b, "c:{k}")
		c := w.dial(w.a)
		c.Pipeline("GET c:{k}", "EVAL return(redis.call('SET','c:{k}','v')) 1 other{k}")
		c.Expect("nil", "OK")
	})
}

func TestNoHoldInMultiOrUnderWatchOrTracking(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		w.lease(w.b, "c:k")
		for commands, want := range map[string]string{
			"MULTI;GET $;MGET $;GETEX $ EX 100;EXEC": "[nil [nil] nil]",
			"WATCH $;GET $":                          "nil",
			"CLIENT TRACKING ON;GET $":               "nil",
		} {
			if got := asideSend(t, w.dial(w.a), commands, "c:k"); got != want {
				t.Errorf("%s gave %s, want %s", commands, got, want)
			}
		}
	})
}

func TestHoldZeroHoldsNobodyAndStoresNothing(t *testing.T) {
	asideRun(t, "hold: 0", func(t *testing.T, w *asideWorld) {
		w.lease(w.a, "c:k")
		w.lease(w.a, "c:k")
		if w.life(asideRecord("c:k")) > 0 {
			t.Error("there is a lease")
		}
	})
}

func TestAHoldEndsWithAnOrdinaryReplyWhenThingsGoWrong(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		w.lease(w.a, "c:type")
		reader := w.reader(w.a, "GET c:type")
		w.dial(w.b).Must("HSET c:type f v", "1")
		reader.Expect("nil")

		w.OnPrimaries(t, "CONFIG SET maxmemory 1")
		w.lease(w.a, "c:full")
		w.lease(w.b, "c:full")
		w.OnPrimaries(t, "CONFIG SET maxmemory 0")

		w.lease(w.a, "c:refused")
		reader = w.reader(w.a, "GET c:refused")
		w.OnPrimaries(t, "ACL SETUSER default -@scripting")
		reader.Expect("nil")
		w.OnPrimaries(t, "ACL SETUSER default +@all")
		reader.Must("PING", "PONG")
	})
}

func TestAHeldReadIsCheckedAgainstTheReadersRights(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		holder := w.lease(w.a, "c:k")
		w.OnPrimaries(t, "ACL SETUSER guest reset on >secret ~c:* +@all")
		w.greetings = append(w.greetings, "AUTH guest secret")
		reader := w.reader(w.a, "GET c:k")
		w.OnPrimaries(t, "ACL SETUSER guest resetkeys")
		holder.Must("SET c:k private", "OK")
		reader.Expect("nil")

		reader.Must("GET c:unread", "-NOPERM*")
		if w.life(asideRecord("c:unread")) > 0 {
			t.Error("a refused read took a lease")
		}
	})
}

func TestAMissDoesNotWaitOutAWritePause(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	c := proxytest.Start(t, store.Config+"rules: [{prefix: 'c:'}]").Dial()
	store.OnPrimaries(t, "CLIENT PAUSE 3600000 WRITE")
	c.Must("GET c:1", "nil")
	c.Must("MGET c:2 c:3", "[nil nil]")
	store.OnPrimaries(t, "CLIENT UNPAUSE")
}

func TestAGETEXWithOptionsIsNeverRunTwice(t *testing.T) {
	asideRun(t, asideForever, func(_ *testing.T, w *asideWorld) {
		w.lease(w.b, "c:k")
		c := w.dial(w.a)
		c.Must("GETEX c:k PERSIST", "nil")
		c.Pipeline("GETEX c:k PX 500", "SET c:k me NX EX 1000000")
		c.Expect("nil", "OK")
		w.lives("c:k", asideGiven, asideGiven)
	})
}

func TestAHeldMGETShowsItsKeysAsTheyWereAtOneMoment(t *testing.T) {
	asideRun(t, asideForever, func(_ *testing.T, w *asideWorld) {
		w.direct("SET c:{x}a 1")
		holder := w.lease(w.a, "c:{x}b")
		reader := w.reader(w.b, "MGET c:{x}a c:{x}b")
		holder.Must("MSET c:{x}a 2 c:{x}b 2", "OK")
		reader.Expect("[1 nil]")
	})
}

func TestRANDOMKEYFindsTheOneKeyAmongManyRecords(t *testing.T) {
	t.Parallel()
	c := proxytest.Start(t, proxytest.Standalone(t).Config+"rules: [{prefix: '', "+asideForever+"}]").Dial()
	c.Do("MGET " + numbered("k", 1, 2000))
	c.Must("RANDOMKEY", "nil")
	c.Must("SET only v", "OK")
	c.Must("RANDOMKEY", "only")
}

func TestARecordOutlastsItsFillForAMoment(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t, "--notify-keyspace-events", "Egx")
	events := proxytest.Dial(t, store.Primaries[0].Addr)
	events.Do("SUBSCRIBE __keyevent@0__:del")
	events.Do("SUBSCRIBE __keyevent@0__:expired")
	c := proxytest.Start(t, store.Config+"rules: [{prefix: 'c:', "+asideForever+"}]").Dial()
	c.Must("GET c:k", "nil")
	c.Must("SET c:k v", "OK")
	// It is kept for a reader who has just missed the fill, and not for as long as its nil would have lasted.
	events.Expect("[message __keyevent@0__:expired " + asideRecord("c:k") + "]")
}

func TestWhoeverWinsTheApplicationsLockIsNotHeldForOneWhoWaitsForIt(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		w.lease(w.a, "c:1")
		winner := w.dial(w.b)
		winner.Pipeline("GET c:1", "GET other")
		winner.Expect("nil", "nil")
		winner.Must("GET c:1", "nil")
		w.hold(w.b, winner, "c:1")
	})
}

func TestAKeyThatNobodyFillsIsPausedThoughEachRequestHasItsOwnConnection(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		holder := w.lease(w.a, "c:1")
		for range 2 {
			w.counted(asidePaused, 0)
			next := w.held(w.a, "c:1")
			holder.Close()
			next.Expect("nil")
			holder = next
		}
		w.counted(asidePaused, 1)
		w.dial(w.a).Must("GET c:1", "nil")
	})
}

func TestNobodyWaitsForTheReadBackOfADroppedFill(t *testing.T) {
	asideRun(t, asideRecomputable, func(t *testing.T, w *asideWorld) {
		for _, key := range []string{"c:1", "c:2"} {
			django := w.lease(w.a, key)
			w.dial(w.b).Must("DEL "+key, "0")
			django.Must("SET "+key+" old EX 3600 NX", "OK")
			django.Must("GET "+key, "nil")
			w.lease(w.b, key)
		}
		w.counted(asideDropped, 2)
	})
}
