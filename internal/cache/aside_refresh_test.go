package cache_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const (
	asideAhead     = asideForever + ", jitter: 0, refresh_ahead: 1000s"
	asideRefreshes = "cacheproxy_refreshes_total"
)

// showFills lets both proxies see that misses of the shape c:N are filled.
func (w *asideWorld) showFills() {
	for i, p := range []*proxytest.Proxy{w.a, w.b} {
		key := fmt.Sprint("c:100", i)
		w.lease(p, key).Must("SET "+key+" v EX 1000000", "OK")
	}
}

// heat reads a key on two connections, so that the next read makes it hot.
func (w *asideWorld) heat(p *proxytest.Proxy, read, want string) {
	w.t.Helper()
	w.dial(p).Must(read, want)
	w.dial(p).Must(read, want)
}

func TestRefreshAheadGivesOneReaderOfAHotKeyAnEarlyNil(t *testing.T) {
	asideRun(t, asideAhead, func(t *testing.T, w *asideWorld) {
		w.showFills()
		for i, r := range asideReads {
			key := fmt.Sprint("c:", i)
			read := asideFor(r.read, key)
			w.direct(asideFor(r.fill, key))
			w.direct("EXPIRE " + key + " 50")
			w.heat(w.a, read, r.present)
			first := w.dial(w.a)
			first.Must(read, r.absent)
			w.heat(w.b, read, r.present)
			for _, c := range []*proxytest.Conn{first, w.dial(w.a), w.dial(w.b)} {
				c.Must(read, r.present)
			}
			asideSend(t, first, r.fill+";EXPIRE $ 1000000", key)
			first.Must(read, r.present)
		}
		w.counted(asideRefreshes, len(asideReads))
		w.counted(asideMisses, 2)
	})
}

func TestAnEarlyNilsFillOnAnotherConnectionIsNotTakenForASession(t *testing.T) {
	asideRun(t, asideAhead, func(_ *testing.T, w *asideWorld) {
		w.showFills()
		for i := range 4 {
			key := fmt.Sprint("c:", i)
			w.direct("SET " + key + " old EX 50")
			w.heat(w.a, "GET "+key, "old")
			w.dial(w.a).Must("GET "+key, "nil")
			other := w.dial(w.a)
			other.Must("GET "+key, "old")
			other.Must("SET "+key+" new EX 1000000", "OK")
		}
	})
}

func TestAKeyThatKeepsBeingReadComesDueWithTime(t *testing.T) {
	asideRun(t, asideAhead, func(t *testing.T, w *asideWorld) {
		w.showFills()
		first, second := w.dial(w.a), w.dial(w.a)
		w.direct("SET c:1 v PX 1000200")
		testenv.Eventually(t, "an early nil", func() bool { return first.Do("GET c:1") == "nil" || second.Do("GET c:1") == "nil" })
		w.lives("c:1", 1000*time.Second, 1000*time.Second)
	})
}

func TestRefreshAheadLeavesOtherReadsAlone(t *testing.T) {
	asideRun(t, asideAhead, func(t *testing.T, w *asideWorld) {
		w.showFills()
		for i, read := range []struct{ ttl, commands, want string }{
			{"EX 2000", "GET $", "v"}, {"", "GET $", "v"}, {"EX 900", "GETEX $ EX 900", "v"},
			{"EX 900", "MULTI;GET $;EXEC", "[v]"}, {"EX 900", "WATCH $;GET $", "v"}, {"EX 900", "CLIENT TRACKING ON;GET $", "v"},
		} {
			key := fmt.Sprint("c:", i)
			w.direct("SET " + key + " v " + read.ttl)
			w.heat(w.a, "GET "+key, "v")
			if got := asideSend(t, w.dial(w.a), read.commands, key); got != read.want {
				t.Errorf("%+v gave %s", read, got)
			}
		}
	})
}

func TestALoneReaderASessionAndACounterGetNoEarlyNil(t *testing.T) {
	asideRun(t, asideAhead, func(_ *testing.T, w *asideWorld) {
		w.showFills()
		w.direct("SET c:1 v EX 900")
		lone := w.dial(w.a)
		for range 10 {
			lone.Must("GET c:1", "v")
		}

		counter := w.lease(w.a, "c:count:1")
		counter.Must("SET c:count:1 1 EX 1000000", "OK")
		counter.Must("INCR c:count:1", "2")
		w.direct("EXPIRE c:count:1 900")
		for range 10 {
			w.dial(w.a).Must("GET c:count:1", "2")
		}

		// A new session looks like a fill. Then each request reads and rewrites it.
		c := w.lease(w.a, "c:session:1")
		c.Must("SETEX c:session:1 1000000 v", "OK")
		c.Must("GET c:session:1", "v")
		c.Must("SETEX c:session:1 1000000 v", "OK")
		w.direct("EXPIRE c:session:1 900")
		for range 10 {
			w.dial(w.a).Must("GET c:session:1", "v")
		}
	})
}

func TestAnEntryThatIsBornNearItsEndIsStillHit(t *testing.T) {
	asideRun(t, asideAhead, func(t *testing.T, w *asideWorld) {
		for i, fill := range []string{"SET $ v EX 900", "MULTI;MSET $ v;EXPIRE $ 100;EXEC"} {
			key := fmt.Sprint("c:", i)
			asideSend(t, w.lease(w.a, key), fill, key)
			for range 2 {
				w.heat(w.a, "GET "+key, "v")
			}
		}
	})
}

func TestAnUnansweredEarlyNilIsGivenAgain(t *testing.T) {
	asideRun(t, asideAhead, func(_ *testing.T, w *asideWorld) {
		w.showFills()
		w.direct("SET c:1 v EX 900")
		w.heat(w.a, "GET c:1", "v")
		w.lease(w.a, "c:1")
		w.age("c:1", 600*time.Second)
		w.heat(w.b, "GET c:1", "v")
		w.lease(w.b, "c:1").Must("GET c:1", "v")
	})
}

func TestAMissAfterAnEarlyNilWaitsForItsFill(t *testing.T) {
	asideRun(t, asideAhead, func(_ *testing.T, w *asideWorld) {
		w.showFills()
		w.direct("SET c:1 v EX 900")
		w.heat(w.a, "GET c:1", "v")
		holder := w.lease(w.a, "c:1")
		w.direct("DEL c:1")
		reader := w.reader(w.b, "GET c:1")
		holder.Must("SET c:1 new EX 1000000", "OK")
		reader.Expect("new")
	})
}

func TestAnNXFillLandsOnlyWhenItAnswersAnEarlyNil(t *testing.T) {
	asideRun(t, asideAhead+", nx_is_fill: true, ttl: 1000000s", func(t *testing.T, w *asideWorld) {
		w.showFills()
		for i, fill := range []struct{ commands, stored, refused string }{
			{"SET $ new NX EX 1000000", "OK", "nil"}, {"SETNX $ new", "1", "0"},
			{"SET $ new NX GET", "nil", "new"}, {"MULTI;SET $ new EX 1000000 NX;EXEC", "[OK]", "[nil]"},
		} {
			key, c := fmt.Sprint("c:", i), w.dial(w.b)
			w.direct("SET " + key + " old EX 900")
			w.heat(w.a, "GET "+key, "old")
			w.lease(w.a, key)
			if got := asideSend(t, c, fill.commands, key); got != fill.stored {
				t.Errorf("%s gave %s after an early nil", fill.commands, got)
			}
			c.Must("GET "+key, "new")
			w.lives(key, asideGiven, asideGiven)
			if got := asideSend(t, c, fill.commands, key); got != fill.refused {
				t.Errorf("%s gave %s the second time", fill.commands, got)
			}
		}
	})
}
