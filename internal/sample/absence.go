package sample

import (
	"maps"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// fillWindow is how long after a miss a write still counts as its fill.
	fillWindow    = 30 * time.Second
	maxOpenMisses = 1 << 15
)

// absences pairs the misses of each key with the writes that answer them.
type absences struct {
	byKey map[key]*absence
	open  int // the misses in all of them
}

// absence is the misses of one key since it went missing, and the time of its first fill.
type absence struct {
	misses   []openMiss // those with no fill yet, the oldest first
	filledAt time.Time
	took     time.Duration // the load that ended at filledAt
}

type openMiss struct {
	client  client
	at      time.Time
	readers float64 // how many reads this sampled miss stands for
}

// missed reports false if there is no room for the miss.
func (all *absences) missed(e *event) bool {
	if all.open == maxOpenMisses {
		return false
	}
	a := all.byKey[e.key]
	if a == nil {
		a = &absence{}
		all.byKey[e.key] = a
	}
	// A miss that was sent after the fill shows that the key has gone again.
	if !a.filledAt.IsZero() && e.at.After(a.filledAt) {
		all.open -= len(a.misses)
		*a = absence{}
	}
	a.misses = append(a.misses, openMiss{e.client, e.at, e.repeats})
	all.open++
	return true
}

// fill is a write that answers a miss.
type fill struct {
	repeated bool          // another fill of the key came first
	took     time.Duration // from the miss to the write
}

// written pairs a write with the miss that it answers. It prefers a miss on the same connection. Otherwise it takes one on any
// connection that is still open, since a client with a pool may read on one connection and write on another.
func (all *absences) written(e *event) (_ fill, isFill bool) {
	a := all.byKey[e.key]
	if a == nil {
		return fill{}, false
	}
	at := slices.IndexFunc(a.misses, func(m openMiss) bool { return m.client == e.client })
	if at < 0 {
		at = slices.IndexFunc(a.misses, func(m openMiss) bool { return !wake.Happened(m.client) })
	}
	if at < 0 {
		return fill{}, false
	}
	took := max(e.at.Sub(a.misses[at].at), 0) // Two clients' events may come out of order.
	if a.misses[at].readers -= e.repeats; a.misses[at].readers <= 0 {
		a.misses = slices.Delete(a.misses, at, at+1)
		all.open--
	}
	if a.filledAt.IsZero() {
		a.filledAt, a.took = e.at, took
		return fill{took: took}, true
	}
	// A caller that reads twice leaves one miss open, which a much later update would answer. Capping the time at that of the first
	// load keeps such an update from counting as a slow load.
	return fill{repeated: true, took: min(took, a.took)}, true
}

func (all *absences) expire(now time.Time) {
	maps.DeleteFunc(all.byKey, func(_ key, a *absence) bool {
		all.open -= len(a.misses)
		a.misses = slices.DeleteFunc(a.misses, func(m openMiss) bool { return now.Sub(m.at) > fillWindow })
		all.open += len(a.misses)
		return len(a.misses) == 0
	})
}
