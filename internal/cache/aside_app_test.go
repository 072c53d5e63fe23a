package cache_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// These tests play an unchanged application. The first are cases in which a proxy helps, and the rest are
// cases that plain Redis gets right and that a proxy could make worse.

// stampede has 60 callers on so many connections miss c:k together. It answers each nil with a fill, and returns how many there were.
func (w *asideWorld) stampede(connections int) (loads int) {
	const callers = 60
	misses, nils := w.sum(asideMisses), w.sum(asideLoads)
	conns := make([]*proxytest.Conn, connections)
	for i := range conns {
		conns[i] = w.dial([]*proxytest.Proxy{w.a, w.b}[i%2])
	}
	for _, c := range conns {
		c.Pipeline(slices.Repeat([]string{"GET c:k"}, callers/connections)...)
	}
	testenv.Eventually(w.t, "all callers to miss, and one to load", func() bool {
		return w.sum(asideMisses) >= misses+callers && w.sum(asideLoads) > nils
	})
	pool := w.dial(w.a)
	pool.Must("SET c:k v EX 3600", "OK")
	for i := range callers {
		if reply := conns[i%connections].Receive(); reply == "nil" {
			loads++
		} else if reply != "v" {
			w.t.Errorf("a caller got %s", reply)
		}
	}
	for range loads - 1 {
		pool.Must("SET c:k v EX 3600", "OK")
	}
	return loads
}

func TestEachDeleteOfAHotKeyCostsFewLoads(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		for _, settings := range []string{asideForever, asideRecomputable} {
			store.OnPrimaries(t, "FLUSHALL")
			w := newAsideWorld(t, store, settings, "PING")
			// On a shared connection, the holder's first repeat gets nil too.
			for _, c := range []struct{ connections, mostLoads int }{{60, 1}, {4, 3}, {60, 1}} {
				if loads := w.stampede(c.connections); loads < 1 || loads > c.mostLoads {
					t.Errorf("with %s, 60 callers on %d connections ran %d loads", settings, c.connections, loads)
				}
				w.dial(w.b).Must("DEL c:k", "1")
			}
		}
	})
}

func TestRecomputableSpreadsTheExpiryOfAWarmingJob(t *testing.T) {
	t.Parallel()
	w := newAsideWorld(t, proxytest.Standalone(t), asideRecomputable, "PING")
	c, perHour := w.dial(w.a), map[time.Duration]int{}
	for i := range 200 {
		key := fmt.Sprint("c:", i)
		c.Must("SETEX "+key+" 1000000 v", "OK")
		w.lives(key, asideGiven*9/10, asideGiven)
		perHour[w.life(key).Truncate(time.Hour)]++
	}
	if len(perHour) < 20 {
		t.Errorf("200 keys expire within %d of 28 hours", len(perHour))
	}
}

func TestABarePrefixKeepsEveryWriteAndTTL(t *testing.T) {
	asideRun(t, asideForever, func(_ *testing.T, w *asideWorld) {
		w.merges("c:0") // A merged miss must not make the proxy take the other keys for a cache.
		first, second := w.dial(w.a), w.dial(w.b)

		// A one-time code is replaced, or a loader saves a model whose hook deletes the key.
		first.Must("GET c:1", "nil")
		first.Must("DEL c:1", "0")
		first.Must("SET c:1 code EX 1000000", "OK")
		second.Must("GET c:1", "code")

		// A declined payment frees its idempotency key, and only the first retry may charge.
		first.Must("GET c:2", "nil")
		first.Must("DEL c:2", "0")
		second.Must("GET c:2", "nil")
		second.Must("SET c:2 charged EX 1000000", "OK")
		first.Must("GET c:2", "charged")

		// An NX fill comes behind a writer's own value.
		first.Must("GET c:3", "nil")
		second.Must("DEL c:3", "0")
		second.Must("SET c:3 new EX 1000000", "OK")
		first.Must("SET c:3 old NX EX 100", "nil")
		second.Must("GET c:3", "new")

		// A token is revoked, with and without a miss before.
		first.Must("GET c:4", "nil")
		first.Must("SET c:4 revoked EX 1000000", "OK")
		first.Must("SET c:5 revoked EX 1000000", "OK")

		for i := 1; i <= 5; i++ {
			w.lives(fmt.Sprint("c:", i), asideGiven, asideGiven)
		}
	})
}

func TestABarePrefixGivesNoEarlyNil(t *testing.T) {
	t.Parallel()
	w := newAsideWorld(t, proxytest.Standalone(t), asideForever, "PING")
	w.wantedFill("c:k", "GET $", asideSet(time.Second), 0)
	c := w.dial(w.a)
	awaitReply(t, c, "GET c:k", "nil")
	c.Must("EXISTS c:k", "0")
}

func TestByDefaultASlowLoadHoldsNoReaderUntilItsTimeout(t *testing.T) {
	t.Parallel()
	yaml := proxytest.Standalone(t).Config + "rules: [{prefix: 'c:'}]"
	if hold := proxytest.Config(t, yaml).Rules[0].Hold; hold >= 250*time.Millisecond {
		t.Errorf("hold is %v, and some client libraries time out after 250 ms", hold)
	}
	p := proxytest.Start(t, yaml)
	p.Dial().Must("GET c:k", "nil")
	p.Dial().Must("GET c:k", "nil")
}

func TestAPageThatIsNeverCachedIsNotHeldForTheSlowLoadsOfItsShape(t *testing.T) {
	asideRun(t, asideForever, func(_ *testing.T, w *asideWorld) {
		w.slowLease(w.a, "c:1").Must("SET c:1 report", "OK")
		w.lease(w.a, "c:2")
		w.age("c:2", time.Hour)
		w.lease(w.b, "c:2")
		w.counted(asideHolds, 0)
	})
}

func TestOfManyTagsThatAreReadTwiceAndNeverWrittenTwoAreHeld(t *testing.T) {
	asideRun(t, asideForever, func(_ *testing.T, w *asideWorld) {
		w.lapse("c:tag:red")
		w.lapse("c:tag:green")
		for _, tag := range []string{"blue", "black", "white"} {
			w.lease(w.a, "c:tag:"+tag)
			w.lease(w.b, "c:tag:"+tag)
		}
		w.counted(asideHolds, 2)
	})
}
