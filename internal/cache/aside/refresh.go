package aside

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// shortestLead is the least time before its expiry at which a key is refreshed. Twice a quick load would be too little on a busy machine.
const shortestLead = 250 * time.Millisecond

// Refreshes reports whether the rule gives early nils: it tells one reader that a key is absent shortly before it expires.
func (r *Rule) Refreshes() bool { return r.Due != nil }

// expectExpiry schedules the early nil of a string that several callers have wanted, and that has life left.
func (r *Rule) expectExpiry(key []byte, life time.Duration) {
	if !r.Refreshes() || life <= 0 {
		return
	}
	lead := r.RefreshAhead
	if r.LearnsRefresh {
		lead = max(2*r.shapes.get(shapeOf(key)).load(), shortestLead)
	}
	// With a lead of more than half its life, a short-lived entry would hardly ever be hit.
	r.Due.Expect(key, life, min(lead, life/2))
}

// NoteExists ends early nils for key's shape. Code that asks EXISTS first does not expect a GET to find nothing.
func (r *Rule) NoteExists(key []byte) {
	if r.Refreshes() {
		r.shapes.update(shapeOf(key), func(s *knownShape) { s.usesExists = true })
	}
}

// IsDue reports whether a read that finds key should call GivesEarlyNil. After true, it reports false to other readers for a while.
func (r *Rule) IsDue(key []byte) bool {
	if !r.Due.Reached(key) {
		return false
	}
	if r.shapes.get(shapeOf(key)).usesExists {
		r.Due.Forget(key)
		return false
	}
	return true
}

// GivesEarlyNil reports whether this one reader is to be told that key is absent, because it is near its end.
func (r *Rule) GivesEarlyNil(peer feature.Peer, key []byte) (given bool) {
	lead, known := r.Due.Lead(key)
	if !known {
		return false
	}
	if r.places != nil {
		place := r.places.take(peer)
		if place == nil {
			return false
		}
		defer func() {
			if given {
				r.places.keep(place, peer, key, true)
			} else {
				place.Leave()
			}
		}()
	}
	shape := shapeOf(key)
	lasts := r.nilLife(r.shapes.get(shape).load())
	e := &Event{rule: r, what: event{dueEvent, always, key, []int64{
		int64(r.clients.conn(peer.ID)), lead.Milliseconds(), r.Hold.Milliseconds(), lasts.Milliseconds(),
	}}}
	done := make(chan struct{})
	e.Start(func(error) { close(done) })
	// The reader has its value already, so it waits no longer than a miss would.
	if wake.SleepUnless(r.Tasks.Context(), max(r.Hold, recordWait), done); !wake.Happened(done) {
		return false
	}
	if e.found.state != granted {
		if e.found.life > 2*lead {
			r.expectExpiry(key, e.found.life) // Another proxy has refreshed it.
		}
		return false
	}
	r.Stats.Refreshes.Inc()
	r.clients.noteNil(r, peer, key, shape, withLease)
	return true
}
