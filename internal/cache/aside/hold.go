package aside

import (
	"slices"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// releaseGrace is how long a reader who can wait no longer still waits for its nil to be entered in Redis.
	releaseGrace = 50 * time.Millisecond
	// maxRounds is how often a key may vanish between its fill and a reader's second read.
	maxRounds = 3
)

// Read is a client's command that has missed cache-aside keys. One goroutine uses it at a time.
type Read interface {
	Peer() feature.Peer
	// Signals is called at most once.
	Signals() feature.HoldSignals
	// Repeat reads the keys at these places again, and returns the places for which there is still no value.
	// That is all of them if overtaken is closed by the end. final is set unless their keys have vanished again.
	Repeat(places []int, overtaken <-chan struct{}) (absent []int, final bool)
	// Finish answers the client, with nil for each key that Repeat has not found.
	Finish()
}

// Miss is one key of a Read.
type Miss struct {
	Rule *Rule
	Key  []byte // must not change
}

// hold is a Read's wait for its missing keys.
type hold struct {
	read    Read
	misses  []Miss
	peer    feature.Peer
	client  *client
	arrived time.Time
	fills   int64 // that the client had sent by then
	signals func() feature.HoldSignals

	mu      sync.Mutex
	round   int
	pending int
	cached  []int     // the places of the keys that are there now
	held    []*waiter // in this round
	settled chan struct{}
	wasHeld bool
	leaving bool // nobody may be held any more
}

// waiter is one key of a hold.
type waiter struct {
	hold  *hold
	place int
	shape shapeID

	// queues.mu guards these.
	queue      *queue
	mode       Mode
	held       bool
	settled    bool
	askedAgain bool // after a lost reply
}

// Follow sees a Read through to its Finish. It does not block, and must be called in the order in which Redis answered.
// With final, the reply must stand as Redis gave it, so the nils are only recorded.
func Follow(read Read, misses []Miss, final bool) {
	peer, first := read.Peer(), misses[0].Rule
	h := &hold{read: read, misses: misses, peer: peer, client: first.memory.client(peer), arrived: first.Now()}
	h.signals, h.fills = sync.OnceValue(read.Signals), h.client.fills.Load()
	mode := Waits
	if final {
		mode = IsNil
	}
	// One more than there are keys, so that the hold does not end before all are lined up.
	h.pending = len(misses) + 1
	waiters := make([]waiter, len(misses))
	for place, miss := range misses {
		r, w := miss.Rule, &waiters[place]
		*w = waiter{hold: h, place: place, shape: shapeOf(miss.Key), mode: mode}
		r.Stats.Misses.Inc()
		if e, follow := r.noteMiss(w.shape, h.arrived); follow && (final || !h.isAnswered(miss)) {
			r.queues.add(w, r.terms(&e))
		} else {
			h.settle(w, verdict{})
		}
	}
	h.countDown()
}

// isAnswered reports whether the client has stored the key right behind this read, and so is not about to load it.
func (h *hold) isAnswered(miss Miss) bool {
	use, locked := miss.Rule.memory.recent().use(miss.Rule.id, miss.Key)
	stored := use.write == Stores && use.writer == h.peer.ID
	locked.Unlock()
	return stored && wake.Happened(h.signals().Overtaken)
}

// Record returns once the nils that a client is about to get are in their keys' records.
func Record(peer feature.Peer, misses []Miss) {
	if len(misses) > 0 {
		read := recordedRead{peer: peer, done: make(chan struct{})}
		Follow(read, misses, true)
		<-read.done
	}
}

// recordedRead is a Read whose reply is final, and so is neither held nor repeated.
type recordedRead struct {
	Read
	peer feature.Peer
	done chan struct{}
}

func (r recordedRead) Peer() feature.Peer { return r.peer }
func (r recordedRead) Finish()            { close(r.done) }

// verdict is how a reader's wait for one key has ended.
type verdict struct {
	cached bool          // the key is there now; else the reader gets nil
	leased bool          // others will wait for this reader's fill
	early  bool          // the key is there, but is due for a refresh
	window time.Duration // for which the nil is outstanding; 0 if it was not recorded
}

func (h *hold) settle(w *waiter, v verdict) {
	miss := h.misses[w.place]
	if v.cached {
		h.mu.Lock()
		h.cached = append(h.cached, w.place)
		h.mu.Unlock()
	} else {
		miss.Rule.noteNil(h.peer.ID, h.client, miss.Key, w.shape, v)
	}
	if v.leased && len(h.misses) > 1 {
		// Waiting for other keys could mean waiting for a caller that waits for this one.
		h.leave()
	}
	h.countDown()
}

func (h *hold) countDown() {
	h.mu.Lock()
	h.pending--
	if h.pending > 0 {
		h.mu.Unlock()
		return
	}
	if h.settled != nil {
		close(h.settled)
	}
	cached := h.cached
	h.cached, h.held, h.settled = nil, nil, nil
	h.mu.Unlock()
	if cached == nil {
		h.read.Finish()
	} else {
		h.misses[0].Rule.Tasks.Go(func() { h.repeat(cached) })
	}
}

// repeat reads the keys that have been filled. One that has vanished again is a new miss.
func (h *hold) repeat(places []int) {
	absent, final := h.read.Repeat(places, h.signals().Overtaken)
	h.mu.Lock()
	h.round++
	h.pending = len(absent) + 1
	lastRound, wasHeld := h.round == maxRounds, h.wasHeld
	h.mu.Unlock()

	vanished := make(map[int]bool, len(absent))
	for _, place := range absent {
		vanished[place] = true
		miss := h.misses[place]
		w := &waiter{hold: h, place: place, shape: shapeOf(miss.Key), mode: Waits}
		if final || lastRound {
			w.mode = IsNil
		}
		e := miss.Rule.shapes.get(w.shape)
		miss.Rule.queues.add(w, miss.Rule.terms(&e))
	}
	for _, place := range places {
		if stats := &h.misses[place].Rule.Stats; !vanished[place] {
			stats.Coalesced.Inc()
			if wasHeld {
				stats.HoldsFilled.Inc()
			}
		}
	}
	h.countDown()
}

// keep holds the reader for w's key until deadline at most, or reports that it cannot be held. It is called with queues.mu held.
func (h *hold) keep(w *waiter, deadline time.Time) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.leaving {
		return false
	}
	h.held, h.wasHeld = append(h.held, w), true
	if h.settled == nil {
		settled, signals, r := make(chan struct{}), h.signals(), h.misses[w.place].Rule
		h.settled = settled
		r.Tasks.Go(func() { h.watch(r, signals, settled, deadline) })
	}
	return true
}

// leave ends the wait for every key. It returns the waiters that were still being held.
func (h *hold) leave() (released []*waiter) {
	h.mu.Lock()
	held := h.held
	h.leaving = true
	h.mu.Unlock()
	for _, w := range held {
		if h.misses[w.place].Rule.queues.release(w) {
			released = append(released, w)
		}
	}
	return released
}

// isHeld reports false once the wait is over for every key, even if the reply has yet to be given.
func (h *hold) isHeld() bool {
	h.mu.Lock()
	held := h.held
	h.mu.Unlock()
	return slices.ContainsFunc(held, func(w *waiter) bool { return h.misses[w.place].Rule.queues.holds(w) })
}

// watch ends a hold that the client or its connection cannot bear any longer.
func (h *hold) watch(r *Rule, signals feature.HoldSignals, settled <-chan struct{}, deadline time.Time) {
	select {
	case <-settled:
	case <-signals.Overtaken:
		h.leave()
	case <-r.Tasks.Context().Done():
		h.leave()
	case <-h.peer.Gone:
		// Who sets hold knows the clients, so a quick hang-up is more likely a cancelled request.
		if waited := r.Now().Sub(h.arrived); waited >= defaultPatience || r.LearnsHold && waited >= shortestTimeout {
			r.timeouts.noteHangUp(h.peer, waited, r.Now())
		}
		h.leave()
	case <-signals.Delaying:
		// The reply that waits may be that to the fill, which is no reason to distrust the connection.
		if signals.Multiplexed() && h.client.fills.Load() == h.fills && h.isHeld() {
			h.client.shared.Store(true)
		}
		h.leave()
	case <-time.After(deadline.Sub(r.Now())):
		released := h.leave()
		select {
		case <-settled:
		case <-time.After(releaseGrace):
			for _, w := range released {
				h.misses[w.place].Rule.queues.giveNil(w)
			}
		}
	}
}
