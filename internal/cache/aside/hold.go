package aside

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// maxDelay is how long another command's reply may wait behind a held one. It
// may be what the filler, or the renewal of a lock, is waiting for.
const maxDelay = 50 * time.Millisecond

// noticeableDelay is longer than a reply waits when several holds on one connection end together.
const noticeableDelay = 20 * time.Millisecond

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
	peer      feature.Peer
	signals   feature.HoldSignals
	decisions chan decision
	pending   int
	limit     time.Duration
	ended     atomic.Bool // the queues read it

	waited  time.Duration
	delayed bool // it has noticeably kept back a reply behind it
	hurried bool // it ended for the sake of such a reply
	leased  bool // it ended because the reader must fill one of its keys
}

// Waiter is one key of a Hold.
type Waiter struct {
	hold     *Hold
	id       uint64    // of the nil that it may get
	deadline time.Time // its client is held no longer
	verdict  verdict   // belongs to the hold's goroutine
	told     bool      // that it is held; belongs to the queue
}

type decision struct {
	waiter  *Waiter
	verdict verdict
}

// NewHold returns a hold for up to so many keys of a client.
func NewHold(peer feature.Peer, signals feature.HoldSignals, keys int) *Hold {
	return &Hold{peer: peer, signals: signals, decisions: make(chan decision, 2*keys), limit: math.MaxInt64}
}

func (w *Waiter) decide(v verdict) { w.hold.decisions <- decision{w, v} }

// hasLeft reports whether the reader is to get no lease. One that has not been asked about may be a further key of an MGET.
func (w *Waiter) hasLeft() bool {
	return wake.Happened(w.hold.peer.Gone) || w.told && w.hold.ended.Load()
}

// Wait returns when every key is decided, or the hold must end.
func (h *Hold) Wait() {
	start, limit := time.Now(), time.After(h.limit)
	var hurry <-chan time.Time
	var delayedAt time.Time
	defer func() {
		h.ended.Store(true)
		h.waited, h.delayed = time.Since(start), hurry != nil && time.Since(delayedAt) > noticeableDelay
	}()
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
			delaying, hurry, delayedAt = nil, time.After(maxDelay), time.Now()
		case <-hurry:
			h.hurried = true
			return
		case <-limit:
			h.hurried = hurry != nil
			return
		case <-h.signals.Overtaken:
			return
		case <-h.peer.Gone:
			return
		}
	}
}

// Conclude returns the answer to a miss once its hold has ended, or nil if the reader is to get its nil.
// w is nil for a reader that was not lined up. readAgain returns nil if the key is still absent.
func (r *Rule) Conclude(peer feature.Peer, w *Waiter, key []byte, readAgain func() []byte) []byte {
	if w == nil {
		r.ExpectFill(peer, key)
		return nil
	}
	h := w.hold
	r.learnOfClient(w)
	// The reply that hurried a hold may be the fill's own, which the queue has yet to see.
	if w.verdict == filled || h.hurried && (w.verdict == held || w.verdict == undecided) && r.isFresh(w, key) {
		if reply := readAgain(); reply != nil && !wake.Happened(h.signals.Overtaken) {
			r.Stats.HoldsFilled.Inc()
			r.Stats.Coalesced.Inc()
			return reply
		}
	}
	if w.verdict == lapsed || w.verdict == held && !h.leased {
		r.Stats.HoldsLapsed.Inc()
	}
	// The lease has counted its own nil, and a write that has overtaken the read was no answer to it.
	r.expectFill(peer, key, w.id, w.verdict != mustFill && !wake.Happened(h.signals.Overtaken))
	return nil
}

// isFresh reports whether key has a value that no delete has put in doubt.
func (r *Rule) isFresh(w *Waiter, key []byte) bool {
	shape := r.shapeOf(key)
	e := r.shapes.get(shape)
	return r.follow(Look, shape, &e, r.missOf(key, w.hold.peer.ID, w.id, &e)).Cached
}

// learnOfClient takes what the end of a hold shows about the reader's connection.
func (r *Rule) learnOfClient(w *Waiter) {
	h, shortest := w.hold, shortestTimeout
	if !r.LearnsHold {
		// Who sets hold knows the clients, so a quick hang-up is more likely a cancelled request.
		shortest = defaultPatience
	}
	switch {
	case w.verdict == held && wake.Happened(h.peer.Gone) && h.waited >= shortest:
		r.clients.noteHangUp(h.peer, h.waited, r.Now())
	case h.delayed && w.verdict != mustFill && w.verdict != passes && w.verdict != undecided:
		r.clients.noteShared(h.peer)
	}
}
