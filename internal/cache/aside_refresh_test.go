package cache_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const (
	asideAhead     = asideRecomputable + ", jitter: 0, refresh_ahead: 1h"
	asideRefreshes = "cacheproxy_refreshes_total"
)

// wantedFill stores a value that two callers have missed, through the first proxy, after a load of at least that time.
func (w *asideWorld) wantedFill(key, read, fill string, load time.Duration) {
	w.t.Helper()
	c := w.dial(w.a)
	asideSend(w.t, c, read, key)
	asideSend(w.t, w.dial(w.b), "MULTI;"+read+";EXEC", key)
	time.Sleep(load)
	asideSend(w.t, c, fill+";"+fill, key)
}

func asideSet(life time.Duration) string { return fmt.Sprint("SET $ old PX ", life.Milliseconds()) }

// asideAging runs a scenario once on each topology.
func asideAging(t *testing.T, scenario func(*testing.T, *asideWorld)) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) { scenario(t, newAsideWorld(t, store, asideAhead, "PING")) })
}

// readUntilNil reads a key on the first proxy until it gets nil, and reports whether the key was still there.
// If so, the key then lasts for the rest of the test.
func (w *asideWorld) readUntilNil(read, key string) (_ *proxytest.Conn, early bool) {
	w.t.Helper()
	c := w.dial(w.a)
	testenv.Eventually(w.t, "a nil", func() bool { return strings.Contains(c.Do(asideFor(read, key)), "nil") })
	return c, w.Direct.Expire(w.t.Context(), key, time.Hour).Val()
}

// earlyNil fills a key that two callers want, and returns the connection that has got an early nil for it.
func (w *asideWorld) earlyNil(read, key string) (c *proxytest.Conn) {
	w.t.Helper()
	testenv.WithEnoughTime(w.t, "an early nil", 600*time.Millisecond, func(life time.Duration) (early bool) {
		w.OnPrimaries(w.t, "FLUSHALL")
		// Without refresh_ahead, the key is due for two load times, and so for half of its life.
		w.wantedFill(key, "GET $", asideSet(life), life/4)
		c, early = w.readUntilNil(read, key)
		return early
	})
	return c
}

func TestRecomputableAloneRefreshesAHotKeyWithOneLoad(t *testing.T) {
	t.Parallel()
	w := newAsideWorld(t, proxytest.Standalone(t), asideRecomputable, "PING")
	loader := w.earlyNil("GET $", "c:k")
	for _, p := range []*proxytest.Proxy{w.a, w.b} {
		w.dial(p).Must("GET c:k", "old")
	}
	loader.Must("SET c:k new EX 3600", "OK")
	w.dial(w.b).Must("GET c:k", "new")
}

func TestOneReaderOfAWantedKeyGetsAnEarlyNilAndItsFillReplacesTheEntry(t *testing.T) {
	asideAging(t, func(t *testing.T, w *asideWorld) {
		cases := []struct{ read, fill, stored string }{
			{"GET $", "SET $ new EX 1000000", "OK"}, {"MGET $", "SET $ new NX EX 1000000", "OK"}, {"GETEX $", "MULTI;SETNX $ new;EXEC", "[1]"},
		}
		for i, c := range cases {
			key := fmt.Sprint("c:", i)
			loader := w.earlyNil(c.read, key)
			for _, other := range []*proxytest.Conn{loader, w.dial(w.a), w.dial(w.b)} {
				other.Must("GET "+key, "old")
			}
			if got := asideSend(t, w.dial(w.b), c.fill, key); got != c.stored {
				t.Errorf("%s gave %s", c.fill, got)
			}
			loader.Must("SET "+key+" third NX", "nil")
			loader.Must("GET "+key, "new")
		}
	})
}

func TestAMissAfterAnEarlyNilWaitsForItsFill(t *testing.T) {
	asideAging(t, func(_ *testing.T, w *asideWorld) {
		holder := w.earlyNil("GET $", "c:1")
		w.direct("DEL c:1")
		reader := w.reader(w.b, "GET c:1")
		holder.Must("SET c:1 new", "OK")
		reader.Expect("new")
	})
}

func TestNoOtherReadGetsAnEarlyNil(t *testing.T) {
	asideAging(t, func(t *testing.T, w *asideWorld) {
		testenv.WithEnoughTime(t, "reading the keys while they are due", time.Second, func(life time.Duration) bool {
			w.OnPrimaries(t, "FLUSHALL")
			asideSend(t, w.lease(w.a, "c:lone:1"), asideSet(life), "c:lone:1")
			w.wantedFill("c:hash:1", "HGETALL $", fmt.Sprint("HSET $ f old;PEXPIRE $ ", life.Milliseconds()), 0)
			for _, key := range []string{"c:exists:1", "c:state:1", "c:control:1"} {
				w.wantedFill(key, "GET $", asideSet(life), 0)
			}
			w.dial(w.a).Must("EXISTS c:exists:2", "0")
			before := w.sum(asideRefreshes)
			if _, early := w.readUntilNil("GET $", "c:control:1"); !early {
				return false
			}
			for _, read := range []struct{ key, commands string }{
				{"c:lone:1", "GET $"}, {"c:hash:1", "HGETALL $"}, {"c:exists:1", "GET $"},
				{"c:state:1", "MULTI;GET $;EXEC"}, {"c:state:1", "WATCH $;GET $"}, {"c:state:1", "CLIENT TRACKING ON;GET $"}, {"c:state:1", "GETEX $ PX 500"},
			} {
				asideSend(t, w.dial(w.a), read.commands, read.key)
			}
			w.counted(asideRefreshes, before+1)
			return w.life("c:lone:1") > 0 // It is the first to expire.
		})
	})
}
