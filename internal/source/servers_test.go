package source

import (
	"context"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

// hostName is a driver whose new connections lead to its servers in turn. Every query gives the server's name.
type hostName struct {
	backend.Driver

	mu       sync.Mutex
	leadsTo  []string
	states   map[string]string // "writable", "gone", or else read-only
	dials    int
	stalling chan struct{} // if not nil, the next query waits for it
}

type namedConn struct {
	backend.Conn
	name   *hostName
	server string
}

func (h *hostName) change(do func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	do()
}

func (h *hostName) Dialer(*policy.Source) (backend.Dialer, error) {
	return func(context.Context) (conn backend.Conn, _ error) {
		h.change(func() { conn, h.dials = namedConn{name: h, server: h.leadsTo[h.dials%len(h.leadsTo)]}, h.dials+1 })
		return conn, nil
	}, nil
}

func (c namedConn) state() (state string) {
	c.name.change(func() { state = c.name.states[c.server] })
	return state
}

func (c namedConn) Server(context.Context) (backend.Server, error) {
	return backend.Server{ID: c.server, ReadOnly: c.state() != "writable"}, nil
}

func (c namedConn) Query(_ context.Context, _ backend.Statement, into backend.RowSink) error {
	var stall chan struct{}
	if c.name.change(func() { stall, c.name.stalling = c.name.stalling, nil }); stall != nil {
		<-stall
	}
	_ = into.SetColumns([]string{"server"})
	return into.AddRow([]backend.Cell{{Kind: backend.Text, Bytes: []byte(c.server)}})
}

func (c namedConn) Usable() bool { return c.state() != "gone" }
func (namedConn) Close()         {}

// behindName runs a scenario on a clock of its own.
func behindName(t *testing.T, h *hostName, scenario func(fixture)) {
	synctest.Test(t, func(t *testing.T) {
		scenario(setup{url: "mysql://app@localhost/shop", as: "raw", query: "SELECT :id"}.openWith(t, h))
	})
}

// outdates checks what has been reported after so long.
func (f fixture) outdates(after time.Duration, want ...string) {
	f.t.Helper()
	time.Sleep(after)
	ctx, cancel := context.WithTimeout(f.t.Context(), time.Millisecond)
	defer cancel()
	outdated, _ := f.sources.AwaitOutdated(ctx)
	var got []string
	for _, loaded := range outdated.Keys {
		got = append(got, loaded.Key)
	}
	if !slices.Equal(got, want) || outdated.Rules != nil {
		f.t.Errorf("%q and %d rules are outdated, want %q", got, len(outdated.Rules), want)
	}
}

func TestOnlyTheLoadsSinceAServerWasLastWritableAreOutdated(t *testing.T) {
	for _, fate := range []string{"read-only", "gone"} {
		h := &hostName{leadsTo: []string{"a"}, states: map[string]string{"a": "writable", "b": "writable"}}
		behindName(t, h, func(f fixture) {
			f.gives("1", "a")
			f.outdates(2500 * time.Millisecond)
			f.gives("2", "a")
			h.change(func() { h.leadsTo, h.states["a"] = []string{"b"}, fate })
			f.outdates(2*time.Second, "k:2")
			f.gives("3", "b")
			f.outdates(time.Minute)
		})
	}
}

func TestTheFirstLoadAfterAQuietFailoverGoesToTheNewServer(t *testing.T) {
	h := &hostName{leadsTo: []string{"a"}, states: map[string]string{"a": "writable", "b": "writable"}}
	behindName(t, h, func(f fixture) {
		f.gives("1", "a")
		time.Sleep(time.Minute)
		h.change(func() { h.leadsTo, h.states["a"] = []string{"b"}, "read-only" })
		f.gives("2", "b")
		f.outdates(time.Minute)
	})
}

func TestALoadThatOutlastsAFailoverIsOutdated(t *testing.T) {
	h := &hostName{leadsTo: []string{"a"}, states: map[string]string{"b": "writable"}}
	behindName(t, h, func(f fixture) {
		stall := make(chan struct{})
		h.change(func() { h.stalling = stall })
		slow := f.start(f.t.Context(), "1")
		synctest.Wait()
		h.change(func() { h.leadsTo = []string{"b"} })
		f.outdates(6 * time.Second)
		close(stall)
		must(f.t, <-slow)
		f.outdates(0, "k:1")
		f.gives("2", "b")
	})
}

func TestAPauseInWritingOutdatesNothing(t *testing.T) {
	h := &hostName{leadsTo: []string{"a"}, states: map[string]string{"a": "writable"}}
	behindName(t, h, func(f fixture) {
		for _, state := range []string{"writable", "read-only", "writable"} {
			h.change(func() { h.states["a"] = state })
			f.gives("1", "a")
			f.outdates(time.Minute)
		}
	})
}

func TestReplicasAndSeveralPrimariesKeepTheirConnectionsAndLoads(t *testing.T) {
	for state, mostDials := range map[string]int{"read-only": 2 + 60/5, "writable": 2} {
		h := &hostName{leadsTo: []string{"a", "b"}, states: map[string]string{"a": state, "b": state}}
		behindName(t, h, func(f fixture) {
			stall := make(chan struct{})
			h.change(func() { h.stalling = stall })
			first := f.start(f.t.Context(), "1")
			synctest.Wait()
			f.gives("2", "b")
			close(stall)
			must(f.t, <-first)
			for i := range 600 {
				must(f.t, <-f.start(f.t.Context(), strconv.Itoa(i)))
				f.outdates(99 * time.Millisecond)
			}
			var dials int
			if h.change(func() { dials = h.dials }); dials > mostDials {
				f.t.Errorf("%s servers got %d connections in a minute", state, dials)
			}
			time.Sleep(maxConnectionAge + time.Minute)
			h.change(func() { dials = h.dials })
			time.Sleep(time.Hour)
			if h.change(func() { dials = h.dials - dials }); dials != 0 {
				f.t.Errorf("%s servers got %d connections while they were not in use", state, dials)
			}
		})
	}
}

func TestAReplicaThatSharesItsNameWithThePrimaryIsLeftOnlyOnce(t *testing.T) {
	h := &hostName{leadsTo: []string{"a", "b"}, states: map[string]string{"b": "writable"}}
	behindName(t, h, func(f fixture) {
		f.gives("1", "a")
		f.outdates(time.Minute, "k:1")
		f.gives("2", "a")
		f.outdates(time.Minute)
		f.gives("3", "a")
	})
}

func TestWhatAReplicaLoadedLongAgoIsLeftToASweepOfItsRule(t *testing.T) {
	h := &hostName{leadsTo: []string{"a"}, states: map[string]string{"b": "writable"}}
	behindName(t, h, func(f fixture) {
		f.gives("1", "a")
		time.Sleep(2 * time.Minute)
		f.gives("2", "a")
		h.change(func() { h.leadsTo = []string{"b"} })
		got, err := f.sources.AwaitOutdated(f.t.Context())
		if err != nil || !slices.Equal(got.Keys, []LoadedKey{{f.rule, "k:2"}}) || !slices.Equal(got.Rules, f.rules) {
			f.t.Errorf("got %v, %v", got, err)
		}
	})
}
