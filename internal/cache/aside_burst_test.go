package cache_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
)

// asideWindow is a little longer than a nil stays outstanding after a quick load.
const asideWindow = 2100 * time.Millisecond

// asideAlone is one proxy on one Redis, under a rule that is only a prefix.
func asideAlone(t *testing.T) *asideWorld {
	t.Parallel()
	store := proxytest.Standalone(t)
	config := store.Config + "rules: [{prefix: 'c:'}]"
	return &asideWorld{store, t, proxytest.Start(t, config), proxytest.Start(t, config), []string{"PING"}}
}

// burst gives each connection a nil for c:1. Under WATCH nobody is held.
func (w *asideWorld) burst(conns []*proxytest.Conn) {
	for _, c := range conns {
		asideSend(w.t, c, "WATCH other;GET $;UNWATCH", "c:1")
	}
}

func (w *asideWorld) dialMany(n int) (conns []*proxytest.Conn) {
	for range n {
		conns = append(conns, w.dial(w.a))
	}
	return conns
}

// afterRace returns what is read after a fill that is older than a delete.
func (w *asideWorld) afterRace() string {
	slow := w.lease(w.a, "c:2")
	w.dial(w.a).Must("DEL c:2", "0")
	slow.Must("SET c:2 old", "OK")
	return w.dial(w.a).Do("GET c:2")
}

// A stampede slows its own database, so one fill may come at once and the others after their nils have expired.
func TestTheLateFillsOfABurstLeaveItsShapeProtected(t *testing.T) {
	t.Parallel()
	for name, burst := range map[string]func(*asideWorld) (fillers []*proxytest.Conn){
		"a connection for each caller": func(w *asideWorld) []*proxytest.Conn {
			conns := w.dialMany(10)
			w.burst(conns)
			return conns
		},
		"a pool": func(w *asideWorld) []*proxytest.Conn {
			conns := w.dialMany(10)
			w.burst(conns)
			return slices.Repeat(conns[:1], len(conns))
		},
		"one connection for all callers": func(w *asideWorld) []*proxytest.Conn {
			w.showOverlap()
			conns := slices.Repeat(w.dialMany(1), 10)
			w.burst(conns)
			return conns
		},
		"nils that Redis could not record": func(w *asideWorld) []*proxytest.Conn {
			conns := w.dialMany(10)
			w.OnPrimaries(w.t, "CLIENT PAUSE 3600000 WRITE")
			for _, c := range conns {
				c.Must("GET c:1", "nil")
			}
			w.OnPrimaries(w.t, "CLIENT UNPAUSE")
			return conns
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := asideAlone(t)
			for i, c := range burst(w) {
				if i == 1 {
					time.Sleep(asideWindow) // the other loads
				}
				c.Must("SET c:1 v", "OK")
			}
			if got := w.afterRace(); got != "nil" {
				t.Errorf("the stale fill was kept: %s", got)
			}
		})
	}
}

func TestAShapeWhoseValuesAreReplacedUnaskedKeepsEveryWrite(t *testing.T) {
	w := asideAlone(t)
	w.showOverlap()
	// A poller's many nils are no burst.
	poller, writer := w.dial(w.a), w.lease(w.a, "c:404")
	w.burst(slices.Repeat([]*proxytest.Conn{poller}, 10))
	writer.Must("SET c:1 started", "OK")
	time.Sleep(asideWindow)
	for percent := range 5 {
		writer.Must(fmt.Sprint("SET c:1 ", percent), "OK")
	}
	if got := w.afterRace(); got != "old" {
		t.Errorf("the write was dropped: %s", got)
	}
}
