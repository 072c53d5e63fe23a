package cache

import (
	"crypto/rand"
	_ "embed"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// holdPoll is how often a fill through another proxy is looked for.
	holdPoll = 10 * time.Millisecond
	// After a lease lapses, its key is not held for so many times the hold.
	restFactor = 10

	// A rule stops holding while most of its recent contested leases have lapsed.
	lapseWeight, pauseAbove = 1.0 / 16, 0.75
)

// The events of hold.lua.
const (
	leaseMiss  = "miss"
	leaseDue   = "due"   // a hit that may be near the entry's end
	leaseClaim = "claim" // an NX fill that may answer an early nil
)

var (
	//go:embed hold.lua
	holdLua string
	//go:embed written.lua
	writtenLua string
	holdScript = redis.NewScript(holdLua)
)

// verdict is how a hold on one key stands.
type verdict uint8

const (
	undecided verdict = iota
	mustFill          // the reader has the lease
	passes            // the reader gets its nil, and was not held
	filled            // the key is there now
	held              // the reader waits; another verdict follows
	lapsed            // the fill did not come in time
)

// holds is a cache-aside rule's keys that readers on this proxy are waiting for.
type holds struct {
	mu     sync.Mutex
	gates  map[string]*gate
	lapses float64 // moving share of contested leases that were not filled in time
}

// gate is one key's readers, in the order in which Redis answered them. The
// first gets the lease: on a shared connection, a later one's nil would be stuck
// behind the held replies. One goroutine runs it; holds.mu guards its fields.
type gate struct {
	waiters  []waiter
	wake     chan struct{}
	holder   int  // the seat that has the lease, or 0
	repeated bool // the holder has had its one free repeat
}

type waiter struct {
	client   feature.Client
	lookup   *lookup
	verdicts chan<- decision
	held     bool
}

type decision struct {
	lookup  *lookup
	verdict verdict
}

func (w waiter) decide(v verdict) { w.verdicts <- decision{w.lookup, v} }

func (w waiter) gone() bool { return wake.Happened(w.client.Gone()) }

// enter adds a reader to key's gate.
func (r *rule) enter(w waiter) {
	h, key := &r.holds, string(w.lookup.key)
	h.mu.Lock()
	defer h.mu.Unlock()
	g := h.gates[key]
	if g == nil {
		if h.gates == nil {
			h.gates = map[string]*gate{}
		}
		g = &gate{wake: make(chan struct{}, 1)}
		h.gates[key] = g
		r.set.tasks.Go(func() { r.keep(key, g) })
	}
	g.waiters = append(g.waiters, w)
	wake.Signal(g.wake)
}

// wake has key's gate look again, after a write through this proxy.
func (h *holds) wake(key []byte) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if g := h.gates[string(key)]; g != nil {
		wake.Signal(g.wake)
	}
}

// isHolder reports whether seat was told to fill key.
func (h *holds) isHolder(key []byte, seat int) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	g := h.gates[string(key)]
	return g != nil && g.holder == seat
}

// keep runs a gate until its key is filled or its lease lapses, and nobody is left at it.
func (r *rule) keep(key string, g *gate) {
	var deadline, leasedAt time.Time
	contested := false
	for waiting := true; ; {
		pause := time.Until(deadline)
		if waiting {
			pause = min(pause, holdPoll)
		}
		select {
		case <-g.wake:
		case <-time.After(pause):
		case <-r.context().Done():
			deadline = time.Time{}
		}

		r.holds.mu.Lock()
		g.waiters = slices.DeleteFunc(g.waiters, waiter.gone)
		// What Redis says next may be older than the miss of a reader who comes meanwhile.
		asking := len(g.waiters)
		r.holds.mu.Unlock()

		state := leased
		if asking > 0 {
			var left time.Duration
			state, left = r.askForLease(leaseMiss, []byte(key))
			deadline = time.Now().Add(left)
		} else if (contested || time.Now().Before(deadline)) && r.set.redis.Own(r.DB).Exists(r.context(), key).Val() == 1 {
			state = cached
		}
		over := state == cached || !time.Now().Before(deadline)
		if state == cached && !leasedAt.IsZero() {
			r.stats.loadTime.Observe(time.Since(leasedAt).Seconds())
		}

		r.holds.mu.Lock()
		if state == granted {
			g.holder, g.repeated, leasedAt = g.waiters[0].client.Seat(), false, time.Now()
			g.waiters[0].decide(mustFill)
			g.waiters, asking = g.waiters[1:], asking-1
		}
		if over {
			r.endLease(g.waiters[:asking], state == cached, contested)
			g.waiters, g.holder = g.waiters[asking:], 0
			deadline, leasedAt, contested = time.Time{}, time.Time{}, false
		} else {
			contested = r.sift(g) || contested
		}
		if waiting = len(g.waiters) > 0; over && !waiting {
			delete(r.holds.gates, key)
			r.holds.mu.Unlock()
			return
		}
		r.holds.mu.Unlock()
	}
}

// askForLease runs hold.lua. A failure holds nobody: a hold never ends in an error.
func (r *rule) askForLease(event string, key []byte) (state string, left time.Duration) {
	fields, err := r.runPaired(holdScript, []string{string(key), companion(key)},
		event, rand.Text(), r.Hold.Milliseconds(), (restFactor * r.Hold).Milliseconds(), r.RefreshAhead.Milliseconds()).StringSlice()
	if err != nil {
		r.warn("cannot ask Redis for a lease", err)
		return refused, 0
	}
	ms, _ := resp.ParseInt([]byte(fields[1]))
	return fields[0], time.Duration(ms) * time.Millisecond
}

// sift lets go of the readers that must not be held, and reports whether there were any others.
func (r *rule) sift(g *gate) (contested bool) {
	staying := g.waiters[:0]
	for _, w := range g.waiters {
		switch {
		case w.client.Seat() == g.holder && !g.repeated:
			// GET, lock, GET. Later reads on that connection are other callers, from a pool or a multiplexer.
			g.repeated = true
			w.decide(passes)
		case r.holds.lapses > pauseAbove:
			contested = true
			w.decide(passes)
		default:
			if contested = true; !w.held {
				w.held = true
				w.decide(held)
			}
			staying = append(staying, w)
		}
	}
	g.waiters = staying
	return contested
}

func (r *rule) endLease(waiters []waiter, wasFilled, contested bool) {
	for _, w := range waiters {
		switch {
		case wasFilled:
			w.decide(filled)
		case w.held:
			w.decide(lapsed)
		default:
			w.decide(passes)
		}
	}
	if !contested {
		return
	}
	lapse, paused := 1.0, 0.0
	if wasFilled {
		lapse = 0
	}
	if r.holds.lapses += lapseWeight * (lapse - r.holds.lapses); r.holds.lapses > pauseAbove {
		paused = 1
	}
	r.stats.holdPaused.Set(paused)
}
