package cache_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const asideAhead = asideForever + ", jitter: 0, refresh_ahead: 1000s"

func TestRefreshAheadGivesOneReaderAnEarlyNil(t *testing.T) {
	asideRun(t, asideAhead, func(t *testing.T, w *asideWorld) {
		for i, r := range asideReads {
			key := fmt.Sprint("c:", i)
			read := asideFor(r.read, key)
			w.direct(asideFor(r.fill, key))
			w.direct("EXPIRE " + key + " 50")
			first := w.dial(w.a)
			first.Must(read, r.absent)
			for _, c := range []*proxytest.Conn{first, w.dial(w.a), w.dial(w.b)} {
				c.Must(read, r.present)
			}
			asideSend(t, first, r.fill+";EXPIRE $ 1000000", key)
			first.Must(read, r.present)
		}
		w.counted("cacheproxy_refreshes_total", len(asideReads))
		w.counted(asideMisses, 0)
	})
}

func TestAKeyThatKeepsBeingReadComesDueWithTime(t *testing.T) {
	asideRun(t, asideAhead, func(t *testing.T, w *asideWorld) {
		c := w.dial(w.a)
		w.direct("SET c:k v PX 1000200")
		testenv.Eventually(t, "an early nil", func() bool { return c.Do("GET c:k") == "nil" })
		w.lives("c:k", 1000*time.Second, 1000*time.Second)
	})
}

func TestRefreshAheadLeavesOtherReadsAlone(t *testing.T) {
	asideRun(t, asideAhead, func(t *testing.T, w *asideWorld) {
		for i, read := range []struct{ ttl, commands, want string }{
			{"EX 2000", "GET $", "v"}, {"", "GET $", "v"}, {"EX 900", "GETEX $ EX 900", "v"},
			{"EX 900", "MULTI;GET $;EXEC", "[v]"}, {"EX 900", "WATCH $;GET $", "v"}, {"EX 900", "CLIENT TRACKING ON;GET $", "v"},
		} {
			key := fmt.Sprint("c:", i)
			w.direct("SET " + key + " v " + read.ttl)
			if got := asideSend(t, w.dial(w.a), read.commands, key); got != read.want {
				t.Errorf("%+v gave %s", read, got)
			}
		}
	})
}

func TestAnEntryThatIsBornNearItsEndIsStillHit(t *testing.T) {
	asideRun(t, asideAhead+", late_fill_ttl: 100s", func(t *testing.T, w *asideWorld) {
		for i, fill := range []string{"SET $ v EX 900", "MULTI;MSET $ v;EXPIRE $ 900;EXEC", "DEL $;SET $ v EX 1000000"} {
			key := fmt.Sprint("c:", i)
			c := w.lease(w.a, key)
			asideSend(t, c, fill, key)
			c.Must("GET "+key, "v")
			w.dial(w.b).Must("GET "+key, "v")
		}
	})
}

func TestAnUnansweredEarlyNilIsGivenAgain(t *testing.T) {
	asideRun(t, asideAhead, func(_ *testing.T, w *asideWorld) {
		w.direct("SET c:k v EX 900")
		w.lease(w.a, "c:k")
		w.direct("EXPIRE c:k 300")
		w.lease(w.b, "c:k").Must("GET c:k", "v")
	})
}

func TestAMissAfterAnUnansweredEarlyNilStartsALease(t *testing.T) {
	asideRun(t, asideAhead, func(t *testing.T, w *asideWorld) {
		w.direct("SET c:k v EX 900")
		w.lease(w.a, "c:k")
		w.direct("PEXPIRE c:k 1")
		testenv.Eventually(t, "the entry to expire", func() bool { return w.life("c:k") == -2 })
		holder := w.lease(w.a, "c:k")
		reader := w.reader(w.b, "GET c:k")
		holder.Must("SET c:k new EX 1000000", "OK")
		reader.Expect("new")
	})
}

func TestAnNXFillLandsOnlyWhenItAnswersAnEarlyNil(t *testing.T) {
	asideRun(t, asideAhead+", nx_is_fill: true, ttl: 1000000s", func(t *testing.T, w *asideWorld) {
		for i, fill := range []struct{ commands, stored, refused string }{
			{"SET $ new NX EX 1000000", "OK", "nil"}, {"SETNX $ new", "1", "0"},
			{"SET $ new NX GET", "nil", "new"}, {"MULTI;SET $ new EX 1000000 NX;EXEC", "[OK]", "[nil]"},
		} {
			key, c := fmt.Sprint("c:", i), w.dial(w.b)
			w.direct("SET " + key + " old EX 900")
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
