package aside

import (
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// holdPoll is how often a fill through another proxy is looked for.
const holdPoll = 10 * time.Millisecond

// queue is one key's readers on this proxy, in the order in which Redis answered them. The first gets the lease: on a shared
// connection, a later one's nil would be stuck behind the held replies. One goroutine serves it, and Rule.mu guards its fields.
type queue struct {
	waiters  []*Waiter
	wake     chan struct{}
	holder   int  // the client that has the lease, or 0
	repeated bool // the holder has had its one free repeat
}

// lease is what a queue's goroutine knows of the lease that it waits for.
type lease struct {
	deadline  time.Time
	granted   time.Time // zero if another proxy gave it
	timely    bool      // readers were held for it, and the shape's load time said that the fill would come
	outlasted bool      // a reader has waited as long as it may
}

// LineUp adds a missing key to a hold. It does not block, and must be called in the order in which Redis answered.
func (r *Rule) LineUp(h *Hold, key []byte) *Waiter {
	now, patience := r.Now(), r.Hold
	if r.LearnsHold {
		patience = libraries[libraryOf(h.peer)].patience
	}
	patience = r.clients.patience(h.peer, patience, now)
	w := &Waiter{hold: h, id: r.nils.Add(1), deadline: now.Add(patience)}
	h.pending, h.limit = h.pending+1, min(h.limit, patience)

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

// IsHolder reports whether the client was told to fill key.
func (r *Rule) IsHolder(key []byte, clientID int) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	q := r.queues[string(key)]
	return q != nil && q.holder == clientID
}

// serve runs a queue until its key is filled or its lease lapses, and nobody is left in it.
func (r *Rule) serve(key []byte, q *queue) {
	shape := r.shapeOf(key)
	var l lease
	for waiting := true; ; {
		pause := l.deadline.Sub(r.Now())
		if waiting {
			pause = min(pause, holdPoll)
		}
		select {
		case <-q.wake:
		case <-time.After(pause):
		case <-r.Tasks.Context().Done():
			l.deadline = time.Time{}
		}

		r.mu.Lock()
		l.outlasted = l.outlasted || slices.ContainsFunc(q.waiters, func(w *Waiter) bool { return w.told && !r.Now().Before(w.deadline) })
		q.waiters = slices.DeleteFunc(q.waiters, (*Waiter).hasLeft)
		// What Redis says next may be older than the miss of a reader who comes meanwhile.
		asking := slices.Clone(q.waiters)
		r.mu.Unlock()

		e, followed := r.shapes.get(shape), !l.deadline.IsZero()
		var answer Answer
		if len(asking) > 0 {
			answer = r.askForLease(key, shape, &e, asking)
			l.deadline = r.Now().Add(answer.Left)
		} else if followed {
			answer = r.ask(Present, key)
		}
		over := answer.Cached || !r.Now().Before(l.deadline)
		if over && followed && answer.Err == nil && !answer.Suspect {
			r.learnFrom(l, shape, answer.Cached)
		}

		r.mu.Lock()
		answered := len(asking)
		if answer.Granted {
			q.holder, q.repeated = q.waiters[0].hold.peer.ID, false
			l.granted, l.timely = r.Now(), false
			q.waiters[0].decide(mustFill)
			q.waiters, answered = q.waiters[1:], answered-1
		}
		if over {
			r.release(q.waiters[:answered], answer)
			q.waiters, q.holder, l = q.waiters[answered:], 0, lease{}
		} else {
			// What is left of a lease beyond the usual load time is its margin.
			expected := l.deadline.Add(e.load - r.holdFor(&e))
			l.timely = r.holdOrPass(q, answered, &e, expected) && e.load > 0 || l.timely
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

// askForLease asks on behalf of the first of the waiters. A failure holds nobody.
func (r *Rule) askForLease(key []byte, shape shapeID, e *evidence, waiters []*Waiter) Answer {
	first := waiters[0]
	miss := r.missOf(key, first.hold.peer.ID, first.id, e)
	miss.Overlapped = miss.Overlapped || slices.ContainsFunc(waiters, func(w *Waiter) bool { return w.hold.peer.ID != first.hold.peer.ID })
	return r.follow(Missed, shape, e, miss)
}

// learnFrom takes a lease that has been filled, or has lapsed.
func (r *Rule) learnFrom(l lease, shape shapeID, wasFilled bool) {
	now := r.Now()
	if wasFilled && !l.granted.IsZero() {
		r.Stats.LoadTime.Observe(now.Sub(l.granted).Seconds())
	}
	r.shapes.update(shape, func(e *evidence) {
		e.noteLease(wasFilled)
		if l.timely {
			e.noteHold(wasFilled && !l.outlasted, now)
		}
	})
}

// holdOrPass lets go of those among the first n readers that must not be held. It reports whether it holds any.
func (r *Rule) holdOrPass(q *queue, n int, e *evidence, expected time.Time) (holds bool) {
	stay := slices.DeleteFunc(q.waiters[:n], func(w *Waiter) bool {
		// The holder may do GET, lock, GET. Later reads on its connection are other callers, from a pool or a multiplexer.
		if w.hold.peer.ID == q.holder && !q.repeated {
			q.repeated = true
			w.decide(passes)
			return true
		}
		if reason := r.whyNotHold(w, e, expected); reason != nil {
			reason.Inc()
			w.decide(passes)
			return true
		}
		if !w.told {
			w.told = true
			w.decide(held)
		}
		return false
	})
	q.waiters = append(stay, q.waiters[n:]...)
	return len(stay) > 0
}

// whyNotHold returns the counter of the reason for which holding a reader would not help it, or nil.
func (r *Rule) whyNotHold(w *Waiter, e *evidence, expected time.Time) prometheus.Counter {
	switch skipped := &r.Stats.Skipped; {
	case e.load > 0 && (e.load > r.holdFor(e) || expected.After(w.deadline)):
		return skipped.SlowLoad
	case w.told:
		return nil
	case e.seldomFilled():
		return skipped.Unfilled
	case r.Now().Before(e.holdsFrom):
		return skipped.Backoff
	case r.LearnsHold && r.clients.isShared(w.hold.peer.ID):
		return skipped.SharedConnection
	}
	return nil
}

// release ends the wait of readers whose lease is over.
func (r *Rule) release(waiters []*Waiter, answer Answer) {
	for _, w := range waiters {
		switch {
		case answer.Cached:
			w.decide(filled)
		case w.told:
			w.decide(lapsed)
		default:
			if answer.Suspect {
				r.Stats.Skipped.Deleted.Inc()
			}
			w.decide(passes)
		}
	}
}
