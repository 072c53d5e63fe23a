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
	// Many leases may be waiting for their fills at once, so their share is of so many.
	leaseMemory = 1024
	// After so many nils, a shape that has seen no write for a whole window is never filled.
	nilsToJudge = 3

	// A hold that is filled earns a shape one credit. One that lapses, although its load is quick enough, costs two.
	maxCredit, lapseCost, minCredit = 8, 2, -4
	firstBackoff, longestBackoff    = 30 * time.Second, time.Hour
)

// share is how often something has happened among its recent chances.
type share struct{ times, chances float32 }

func (s *share) add(times, chances int) { s.addAmong(32, times, chances) }

func (s *share) addAmong(memory float32, times, chances int) {
	s.times, s.chances = s.times+float32(times), s.chances+float32(chances)
	if s.chances > memory {
		s.times, s.chances = s.times*memory/s.chances, memory
	}
}

func (s share) above(part float32) bool { return s.times > part*s.chances }

// habits is what the application does with the keys of one shape. A new shape starts with those of its family.
type habits struct {
	loads                 [8]time.Duration // the latest load times, as a ring
	samples               int
	usual, slow, slowest  time.Duration // their median, upper quartile and maximum; 0 until there is one
	overlapped            bool          // a fill has come while another caller wanted its key
	sharesConnections     bool          // two callers have loaded one key for nils on one connection
	pooled                bool          // a connection has been seen not to be one caller's from its nil to its fill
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

	fills    int   // that answered a nil
	written  bool  // at all
	locks    bool  // a write may have taken a lock
	counts   bool  // a write has changed a part of a value, as an increment does
	leases   share // that were filled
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
	e.leases.addAmong(leaseMemory, 1, 0)
	e.loads[e.samples%len(e.loads)] = min(max(took, time.Millisecond), longestWindow)
	e.samples++
	sorted := e.loads
	known := sorted[:min(e.samples, len(sorted))]
	slices.Sort(known)
	e.usual, e.slow, e.slowest = known[(len(known)-1)/2], known[len(known)*3/4], known[len(known)-1]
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

// isLessKnownThan puts last what would cost loads or waits to learn again, however many nils another shape has had.
func (e *evidence) isLessKnownThan(other *evidence) bool {
	costly := func(e *evidence) bool { return e.fills > 1 || e.unfilled > 0 }
	seen := func(e *evidence) float32 { return float32(e.fills+e.nils) + e.rewrites.chances + e.renewals.chances }
	if costly(e) != costly(other) {
		return costly(other)
	}
	return seen(e) < seen(other)
}

func (e *evidence) neverFilled(now time.Time) bool {
	return e.fills == 0 && !e.written && (e.unfilled > 0 || e.nils >= nilsToJudge && now.After(e.judgedAt))
}

func (e *evidence) seldomFilled(now time.Time) bool {
	return e.unfilled > unfilledAbove || e.neverFilled(now)
}

// keepsTTLs reports whether the keys are counters, or sessions, which are rewritten by those who have just read them.
func (e *evidence) keepsTTLs() bool { return e.counts || e.renewals.above(0.25) }

// holdsState reports whether a write may be the only copy of its value.
func (e *evidence) holdsState() bool { return e.keepsTTLs() || e.rewrites.above(0.25) }

// drops reports whether a write may be taken for a fill. Where most misses lead to none, the keys are more like flags or messages.
func (e *evidence) drops() bool {
	return !e.holdsState() && (e.leases.chances < 16 || e.leases.above(0.5))
}

func (e *evidence) merges() bool {
	return e.unansweredAfterOthers.chances >= 4 && e.unansweredAfterOthers.above(0.75)
}
