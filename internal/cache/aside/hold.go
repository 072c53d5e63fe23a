package aside

import (
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// maxDelay is how long another command's reply may wait behind a held one. It
// may be what the filler, or the renewal of a lock, is waiting for.
const maxDelay = 50 * time.Millisecond

// verdict is how a reader's wait for one key stands.
type verdict uint8

const (
	undecided verdict = iota
	mustFill          // the reader has the lease
	passes            // the reader gets its nil, and was not held
	filled            // the key is there now
	held              // the reader waits; another verdict follows
	lapsed            // the fill did not come in time
)

// Hold is one command's wait for its missing keys. One goroutine uses it at a time.
type Hold struct {
	clientID  int
	gone      <-chan struct{}
	signals   feature.HoldSignals
	decisions chan decision
	pending   int
	limit     time.Duration
	hurried   bool // it ended for the sake of a reply behind it
	leased    bool // it ended because the reader must fill one of its keys
}

// Waiter is one key of a Hold.
type Waiter struct {
	hold    *Hold
	verdict verdict // belongs to the hold's goroutine
	told    bool    // that it is held; belongs to the queue
}

type decision struct {
	waiter  *Waiter
	verdict verdict
}

// NewHold returns a hold for up to so many keys of the client with that clientID. gone is closed when the client leaves.
func NewHold(clientID int, gone <-chan struct{}, signals feature.HoldSignals, keys int) *Hold {
	return &Hold{clientID: clientID, gone: gone, signals: signals, decisions: make(chan decision, 2*keys)}
}

func (w *Waiter) decide(v verdict) { w.hold.decisions <- decision{w, v} }

// Wait returns when every key is decided, or the hold must end.
func (h *Hold) Wait() {
	limit := time.After(h.limit)
	var hurry <-chan time.Time
	for delaying := h.signals.Delaying; h.pending > 0 && !h.leased; {
		select {
		case d := <-h.decisions:
			d.waiter.verdict = d.verdict
			if d.verdict != held {
				h.pending--
			}
			// Waiting for other keys could mean waiting for a caller that waits for this one.
			h.leased = d.verdict == mustFill
		case <-delaying:
			delaying, hurry = nil, time.After(maxDelay)
		case <-hurry:
			h.hurried = true
			return
		case <-limit:
			h.hurried = hurry != nil
			return
		case <-h.signals.Overtaken:
			return
		case <-h.gone:
			return
		}
	}
}

// Conclude returns the answer to a miss once its hold has ended, or nil if the reader is to get its nil.
// w is nil for a reader that was not lined up. readAgain returns nil if the key is still absent.
func (r *Rule) Conclude(w *Waiter, key []byte, readAgain func() []byte) []byte {
	if w != nil {
		// The reply that hurried a hold may be the fill's own, which the queue has yet to see.
		if w.verdict == filled || w.hold.hurried && (w.verdict == held || w.verdict == undecided) {
			if reply := readAgain(); reply != nil && !wake.Happened(w.hold.signals.Overtaken) {
				r.Stats.HoldsFilled.Inc()
				r.Stats.Coalesced.Inc()
				return reply
			}
		}
		if w.verdict == lapsed || w.verdict == held && !w.hold.leased {
			r.Stats.HoldsLapsed.Inc()
		}
	}
	r.ExpectFill(key)
	return nil
}

const (
	// holdPoll is how often a fill through another proxy is looked for.
	holdPoll = 10 * time.Millisecond
	// A rule stops holding while most of its recent contested leases have lapsed.
	lapseWeight, pauseAbove = 1.0 / 16, 0.75
)

// queue is one key's readers on this proxy, in the order in which Redis answered them. The first gets the lease: on a shared
// connection, a later one's nil would be stuck behind the held replies. One goroutine serves it, and Rule.mu guards its fields.
type queue struct {
	waiters  []*Waiter
	wake     chan struct{}
	holder   int  // the clientID that has the lease, or 0
	repeated bool // the holder has had its one free repeat
}

// LineUp adds a missing key to a hold. It does not block, and must be called in the order in which Redis answered.
func (r *Rule) LineUp(h *Hold, key []byte) *Waiter {
	w := &Waiter{hold: h}
	h.pending, h.limit = h.pending+1, max(h.limit, r.Hold)
	r.mu.Lock()
	defer r.mu.Unlock()
	name := string(key)
	q := r.queues[name]
	if q == nil {
		q = &queue{wake: make(chan struct{}, 1)}
		r.queues[name] = q
		r.Tasks.Go(func() { r.serve([]byte(name), q) })
	}
	q.waiters = append(q.waiters, w)
	wake.Signal(q.wake)
	return w
}

// Wake has key's queue look at Redis again, after a write through this proxy.
func (r *Rule) Wake(key []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if q := r.queues[string(key)]; q != nil {
		wake.Signal(q.wake)
	}
}

// IsHolder reports whether clientID was told to fill key.
func (r *Rule) IsHolder(key []byte, clientID int) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	q := r.queues[string(key)]
	return q != nil && q.holder == clientID
}

// serve runs a queue until its key is filled or its lease lapses, and nobody is left in it.
func (r *Rule) serve(key []byte, q *queue) {
	var deadline, leasedAt time.Time
	contested := false
	for waiting := true; ; {
		pause := deadline.Sub(r.Now())
		if waiting {
			pause = min(pause, holdPoll)
		}
		select {
		case <-q.wake:
		case <-time.After(pause):
		case <-r.Tasks.Context().Done():
			deadline = time.Time{}
		}

		r.mu.Lock()
		q.waiters = slices.DeleteFunc(q.waiters, func(w *Waiter) bool { return wake.Happened(w.hold.gone) })
		// What Redis says next may be older than the miss of a reader who comes meanwhile.
		asking := len(q.waiters)
		r.mu.Unlock()

		var answer Answer
		if asking > 0 {
			answer = r.ask(Miss, key)
			deadline = r.Now().Add(answer.Left)
		} else if contested || r.Now().Before(deadline) {
			answer = r.ask(Present, key)
		}
		over := answer.Cached || !r.Now().Before(deadline)
		if answer.Cached && !leasedAt.IsZero() {
			r.Stats.LoadTime.Observe(r.Now().Sub(leasedAt).Seconds())
		}

		r.mu.Lock()
		if answer.Granted {
			q.holder, q.repeated, leasedAt = q.waiters[0].hold.clientID, false, r.Now()
			q.waiters[0].decide(mustFill)
			q.waiters, asking = q.waiters[1:], asking-1
		}
		if over {
			r.endLease(q.waiters[:asking], answer.Cached, contested)
			q.waiters, q.holder = q.waiters[asking:], 0
			deadline, leasedAt, contested = time.Time{}, time.Time{}, false
		} else {
			contested = r.holdOrPass(q) || contested
		}
		waiting = len(q.waiters) > 0
		if over && !waiting {
			delete(r.queues, string(key))
			r.mu.Unlock()
			return
		}
		r.mu.Unlock()
	}
}

// holdOrPass lets go of the readers that must not be held. It reports whether any but the holder wanted the key.
func (r *Rule) holdOrPass(q *queue) (contested bool) {
	q.waiters = slices.DeleteFunc(q.waiters, func(w *Waiter) bool {
		// The holder may do GET, lock, GET. Later reads on its connection are other callers, from a pool or a multiplexer.
		repeats := w.hold.clientID == q.holder && !q.repeated
		q.repeated, contested = q.repeated || repeats, contested || !repeats
		if repeats || r.lapses > pauseAbove {
			w.decide(passes)
			return true
		}
		if !w.told {
			w.told = true
			w.decide(held)
		}
		return false
	})
	return contested
}

func (r *Rule) endLease(waiters []*Waiter, wasFilled, contested bool) {
	for _, w := range waiters {
		switch {
		case wasFilled:
			w.decide(filled)
		case w.told:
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
	r.lapses += lapseWeight * (lapse - r.lapses)
	if r.lapses > pauseAbove {
		paused = 1
	}
	r.Stats.HoldPaused.Set(paused)
}
