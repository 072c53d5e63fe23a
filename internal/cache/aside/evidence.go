package aside

import (
	"slices"
	"time"
)

const (
	// A lease lasts one and a half usual loads, and leaves at least leaseMargin for a busy machine.
	leaseMargin = 150 * time.Millisecond
	// A nil is outstanding for windowLoads times the slowest recent load, within these bounds.
	windowLoads, shortestWindow, longestWindow = 4, 2 * time.Second, time.Minute

	// Three leases in a row that others wanted and nobody filled stop the holding of a shape. One that is filled starts it again.
	unfilledWeight, unfilledAbove, unfilledAtMost = 0.25, 0.5, 0.6
	// After so many nils, a shape that has seen no write for a whole window is never filled.
	nilsToJudge = 3

	// A hold that is filled earns a shape one credit. One that lapses, although its load is quick enough, costs two.
	maxCredit, lapseCost, minCredit = 8, 2, -4
	firstBackoff, longestBackoff    = 30 * time.Second, time.Hour
)

// share is how often something has happened among its recent chances.
type share struct{ times, chances float32 }

const shareMemory = 32

func (s *share) add(times, chances int) {
	s.times, s.chances = s.times+float32(times), s.chances+float32(chances)
	if s.chances > shareMemory {
		s.times, s.chances = s.times*shareMemory/s.chances, shareMemory
	}
}

func (s share) above(part float32) bool { return s.times > part*s.chances }

// habits is what the application does with the keys of one shape. A new shape starts with those of its family.
type habits struct {
	loads                 [8]time.Duration // the latest load times, as a ring
	samples               int
	usual, slow, slowest  time.Duration // their median, upper quartile and maximum; 0 until there is one
	overlapped            bool          // two callers have wanted one missing key at once
	sharesConnections     bool          // two callers have loaded one key for nils on one connection
	fillsOnAnyConnection  bool          // a fill has come on another connection than its nil
	keptFills             bool          // the latest fill was of a kind that is never dropped
	rewrites              share         // writes that replaced a value and answered no nil
	renewals              share         // reads that their connection followed with a write
	unansweredAfterOthers share         // nils that got no fill once another nil had
}

// evidence is what this proxy has seen of one shape.
type evidence struct {
	habits
	isFamily bool

	fills    int  // that answered a nil
	written  bool // at all
	locks    bool // a write may have taken a lock
	ttl      time.Duration
	nils     int
	judgedAt time.Time // when the shape is taken to be never filled, unless it is written
	probedAt time.Time
	unfilled float64 // moving share of leases that others wanted and nobody filled

	credit    int
	backoff   time.Duration
	holdsFrom time.Time
}

func (e *evidence) noteFill(took time.Duration) {
	if e.fills == 0 {
		e.unfilled = 0 // The leases were only too short.
	}
	e.fills++
	e.loads[e.samples%len(e.loads)] = min(max(took, time.Millisecond), longestWindow)
	e.samples++
	sorted := e.loads
	known := sorted[:min(e.samples, len(sorted))]
	slices.Sort(known)
	e.usual, e.slow, e.slowest = known[(len(known)-1)/2], known[len(known)*3/4], known[len(known)-1]
}

// latest returns the median of the last three load times.
func (e *evidence) latest() time.Duration {
	var last []time.Duration
	for i := max(e.samples-3, 0); i < e.samples; i++ {
		last = append(last, e.loads[i%len(e.loads)])
	}
	if last == nil {
		return 0
	}
	slices.Sort(last)
	return last[len(last)/2]
}

func (e *evidence) noteNil(now time.Time, window time.Duration) {
	e.nils++
	if e.nils == nilsToJudge {
		e.judgedAt = now.Add(window)
	}
}

func (e *evidence) noteLease(filled bool) {
	switch {
	case filled:
		e.unfilled *= 1 - unfilledWeight
	case e.fills == 0:
		e.unfilled = unfilledAtMost
	default:
		e.unfilled = min(e.unfilled+unfilledWeight*(1-e.unfilled), unfilledAtMost)
	}
}

// noteHold backs off where holding itself may keep the fill away.
// The fills that come while nobody is held prove nothing about that, so only time ends it.
func (e *evidence) noteHold(filled bool, now time.Time) {
	switch {
	case filled:
		e.credit = min(e.credit+1, maxCredit)
		if e.credit == maxCredit {
			e.backoff = 0
		}
	case now.After(e.holdsFrom):
		e.credit -= lapseCost
		if e.credit <= minCredit {
			e.backoff = min(max(2*e.backoff, firstBackoff), longestBackoff)
			e.credit, e.holdsFrom = minCredit+lapseCost, now.Add(e.backoff)
		}
	}
}

func (e *evidence) neverFilled(now time.Time) bool {
	return e.fills == 0 && !e.written && (e.unfilled > 0 || e.nils >= nilsToJudge && now.After(e.judgedAt))
}

func (e *evidence) seldomFilled(now time.Time) bool {
	return e.unfilled > unfilledAbove || e.neverFilled(now)
}

// sessions reports whether the keys are rewritten by those who have just read them.
func (e *evidence) sessions() bool { return e.renewals.above(0.25) }

// holdsState reports whether a write may be the only copy of its value.
func (e *evidence) holdsState() bool { return e.sessions() || e.rewrites.above(0.25) }

func (e *evidence) merges() bool {
	return e.unansweredAfterOthers.chances >= 4 && e.unansweredAfterOthers.above(0.75)
}
