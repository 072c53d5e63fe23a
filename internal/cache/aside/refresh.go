package aside

import (
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

const (
	// A rule looks at up to about samplesPerPeriod reads in each samplingPeriod, but at one in 1<<maxSkip at least.
	samplesPerPeriod, samplingPeriod, maxSkip = 256, 100 * time.Millisecond, 6
	// A key is hot after hotStreak reads that each came within the lead of the one before.
	hotStreak = 3
	// shortestLead leaves a quick load time for a busy machine.
	shortestLead = 250 * time.Millisecond
	// lookLimit is how long a reader that has its value waits to hear whether it is to get an early nil instead.
	lookLimit = 50 * time.Millisecond
)

// sampler picks the reads that a rule learns from, so that most hits of a busy rule cost nothing.
type sampler struct {
	skip  atomic.Uint32 // one read in 1<<skip is taken
	taken atomic.Int32
	since atomic.Int64 // in Unix nanoseconds
}

func (s *sampler) count(now time.Time) {
	taken, elapsed := s.taken.Add(1), time.Duration(now.UnixNano()-s.since.Load())
	switch skip := s.skip.Load(); {
	case elapsed < samplingPeriod && taken < samplesPerPeriod:
		return
	case elapsed < samplingPeriod:
		s.skip.Store(min(skip+1, maxSkip))
	case taken < samplesPerPeriod/4:
		s.skip.Store(skip / 2)
	}
	s.taken.Store(0)
	s.since.Store(now.UnixNano())
}

// Samples reports whether NoteRead wants a read, given the command's Draw.
func (r *Rule) Samples(draw uint64) bool { return draw>>(64-r.sampler.skip.Load()) == 0 }

// lead returns how long before its expiry an entry is refreshed, or 0 if the shape's keys never are.
func (r *Rule) lead(e *evidence) time.Duration {
	lead := r.RefreshAhead
	if r.LearnsRefresh {
		lead = max(2*e.slow, shortestLead)
		if !e.overlapped || e.unfilled > unfilledAbove {
			return 0
		}
	}
	// An early nil is harmless only to code that takes it for an eviction, and whose fill then replaces the entry.
	if e.fills == 0 || e.locks || e.holdsState() {
		return 0
	}
	if e.ttl > 0 {
		// Otherwise a short-lived entry would hardly ever be hit.
		lead = min(lead, e.ttl/2)
	}
	return lead
}

// NoteRead learns from a read that is about to be sent. It reports whether GivesEarlyNil is worth asking if the read finds its key.
func (r *Rule) NoteRead(clientID int, key []byte) (due bool) {
	now := r.Now()
	r.sampler.count(now)
	if c := r.memory.known(clientID); c != nil {
		c.reads.Add(1)
	}
	e := r.shapes.update(shapeOf(key), func(e *evidence) { e.renewals.add(0, 1) })
	lead := r.lead(&e)
	use, locked := r.memory.recent().use(r.id, key)
	defer locked.Unlock()
	if now.Sub(use.readAt) < lead {
		use.streak, use.several = use.streak+1, use.several || use.reader != clientID && use.reader != 0
	} else {
		use.streak, use.several = 1, false
	}
	use.readAt, use.reader = now, clientID
	if use.streak < hotStreak || !use.several && !e.sharesConnections || now.Before(use.nextLook) {
		return false
	}
	use.nextLook = now.Add(min(lead/4, time.Second))
	return true
}

// GivesEarlyNil reports whether this one reader of a hot key is to be told that it is absent, because it is near its end.
func (r *Rule) GivesEarlyNil(peer feature.Peer, key []byte) bool {
	e := r.shapes.get(shapeOf(key))
	terms, lead, c := r.terms(&e), r.lead(&e), r.memory.client(peer)
	if lead == 0 || r.MayBeLock(key) {
		return false
	}
	// An early nil that has had no fill is given again after this pause.
	pause, limit := lead/2, lookLimit
	if r.LearnsRefresh {
		pause = max(pause, terms.Lease)
	} else if !r.LearnsHold {
		limit = max(limit, r.Hold)
	}
	event := Event{Key: key, Name: "due", Terms: terms, Args: []string{c.conn.String(), c.host.String(), resp.Millis(lead), resp.Millis(pause)}}
	replies := make(chan [10]int64)
	gaveUp := make(chan struct{})
	defer close(gaveUp)
	r.Tasks.Go(func() {
		reply := numbers(resp.Elements(r.store.Run(event)[0]))
		select {
		case replies <- reply:
		case <-gaveUp:
			if reply[0] == 1 {
				r.store.Run(Event{Key: key, Name: "leave", Terms: terms, Args: []string{c.conn.String()}})
			}
		}
	})
	select {
	case reply := <-replies:
		if reply[0] == 0 {
			r.lookAgain(key, milliseconds(reply[1]), lead)
			return false
		}
	case <-time.After(limit):
		return false
	}
	r.Stats.Refreshes.Inc()
	r.expectFills(key)
	r.noteNil(peer.ID, c, key, shapeOf(key), verdict{leased: true, early: true, window: terms.Window})
	return true
}

// lookAgain notes when a key that has so long to live is next worth asking about.
func (r *Rule) lookAgain(key []byte, life, lead time.Duration) {
	const longestPause = time.Minute
	wait := life - lead
	switch {
	case life == -time.Millisecond:
		wait = longestPause // It does not expire.
	case wait <= 0:
		return
	case wait > lead/2:
		wait /= 2 // Another proxy may replace the entry with a shorter-lived one.
	}
	use, locked := r.memory.recent().use(r.id, key)
	defer locked.Unlock()
	use.nextLook = r.Now().Add(min(wait, longestPause))
}

// ClaimsEarlyNil reports whether an NX write is the first since an early nil, and so may replace the entry.
func (r *Rule) ClaimsEarlyNil(key []byte) bool {
	e := r.shapes.get(shapeOf(key))
	if !r.LearnsRefresh && r.RefreshAhead == 0 {
		return false
	}
	return numbers(resp.Elements(r.store.Run(Event{Key: key, Name: "claim", Terms: r.terms(&e)})[0]))[0] == 1
}
