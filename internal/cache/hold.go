package cache

import (
	"crypto/rand"
	_ "embed"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

const (
	// holdPoll is how often a fill through another proxy is looked for.
	holdPoll = 10 * time.Millisecond
	// After a lease lapses, its key is not held for so many times the hold.
	restFactor = 10

	// A rule stops holding while most of its recent contested leases have lapsed.
	lapseWeight, pauseAbove = 1.0 / 16, 0.75
)

var (
	//go:embed hold.lua
	holdLua    string
	holdScript = redis.NewScript(holdLua)
)

// verdict is how a hold on one key ends.
type verdict uint8

const (
	undecided verdict = iota
	mustFill          // the reader has the lease
	passes            // the reader gets its nil, and was not held
	filled            // the key is there now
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
	seat     int
	lookup   *lookup
	verdicts chan<- decision
}

type decision struct {
	lookup  *lookup
	verdict verdict
}

func (w waiter) decide(v verdict) { w.verdicts <- decision{w.lookup, v} }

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
	g.nudge()
}

func (g *gate) nudge() {
	select {
	case g.wake <- struct{}{}:
	default:
	}
}

// wake has key's gate look again, after a write through this proxy.
func (h *holds) wake(key []byte) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if g := h.gates[string(key)]; g != nil {
		g.nudge()
	}
}

// isHolder reports whether seat was told to fill key.
func (h *holds) isHolder(key []byte, seat int) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	g := h.gates[string(key)]
	return g != nil && g.holder == seat
}

// keep runs a gate until its key is filled or its lease lapses.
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
		}

		r.holds.mu.Lock()
		asking := len(g.waiters)
		r.holds.mu.Unlock()
		state, left := r.look(key, asking > 0, contested || time.Now().Before(deadline))
		deadline = time.Now().Add(left)

		r.holds.mu.Lock()
		if state == granted {
			g.holder, g.repeated, leasedAt = g.waiters[0].seat, false, time.Now()
			g.waiters[0].decide(mustFill)
			g.waiters = g.waiters[1:]
		}
		over := state == cached || left <= 0
		if !over {
			contested = r.sift(g) || contested
		} else {
			r.endLease(g, state == cached, contested)
			delete(r.holds.gates, key)
		}
		waiting = len(g.waiters) > 0
		r.holds.mu.Unlock()

		if over {
			if state == cached && !leasedAt.IsZero() {
				r.stats.loadTime.Observe(time.Since(leasedAt).Seconds())
			}
			return
		}
	}
}

// look asks Redis how key stands, and how long its readers may still be held.
// It asks for the lease only if there is a reader to give it to.
func (r *rule) look(key string, forReader, worthAsking bool) (state string, left time.Duration) {
	if forReader {
		return r.askForLease([]byte(key), "A", 0)
	}
	if worthAsking && r.set.redis.Own(r.DB).Exists(r.context(), key).Val() == 1 {
		return cached, 0
	}
	return leased, 0
}

// askForLease runs hold.lua. A failure holds nobody: a hold never ends in an error.
func (r *rule) askForLease(key []byte, kind string, refreshBelow time.Duration) (state string, left time.Duration) {
	// An early nil that is not answered is given again half way to the entry's end.
	rest := max(restFactor*r.Hold, r.refreshBelow/2, time.Millisecond)
	fields, err := holdScript.Run(r.context(), r.set.redis.Own(r.DB), []string{string(key), companion(key)},
		kind+rand.Text(), r.Hold.Milliseconds(), rest.Milliseconds(), refreshBelow.Milliseconds()).StringSlice()
	if err != nil {
		r.warn("cannot ask Redis for a lease", err)
		return refused, 0
	}
	ms, _ := resp.ParseInt([]byte(fields[1]))
	return fields[0], time.Duration(ms) * time.Millisecond
}

// sift lets go of the readers that must not be held, and reports whether there were any others.
func (r *rule) sift(g *gate) (contested bool) {
	held := g.waiters[:0]
	for _, w := range g.waiters {
		switch {
		case w.seat == g.holder && !g.repeated:
			// GET, lock, GET. Later reads on that connection are other callers, from a pool or a multiplexer.
			g.repeated = true
			w.decide(passes)
		case r.holds.lapses > pauseAbove:
			contested = true
			w.decide(passes)
		default:
			contested = true
			held = append(held, w)
		}
	}
	g.waiters = held
	return contested
}

func (r *rule) endLease(g *gate, wasFilled, contested bool) {
	end, lapse := passes, 1.0
	if wasFilled {
		end, lapse = filled, 0
	} else if contested {
		end = lapsed
	}
	for _, w := range g.waiters {
		w.decide(end)
	}
	g.waiters = nil
	if contested {
		r.holds.lapses += lapseWeight * (lapse - r.holds.lapses)
		paused := 0.0
		if r.holds.lapses > pauseAbove {
			paused = 1
		}
		r.stats.holdPaused.Set(paused)
	}
}
