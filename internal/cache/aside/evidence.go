package aside

import (
	"slices"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/base"
)

const (
	// maxShapes bounds what one rule learns.
	maxShapes = 1024

	// Three leases in a row that nobody fills stop the holding of a shape.
	unfilledWeight, unfilledAbove = 1.0 / 4, 0.5
	// A shape is taken for sessions while over a quarter of about 16 recent writes replaced a value that nobody had missed.
	rewriteMemory, rewrittenAbove = 16, 0.25

	// A hold that is filled earns a shape one credit. One that lapses, although the load is known to be quick enough, costs two.
	maxCredit, lapseCost, minCredit = 8, 2, -4
	firstBackoff, longestBackoff    = 30 * time.Second, time.Hour
)

// evidence is what this proxy has seen of one shape.
type evidence struct {
	loads   [8]time.Duration // the latest load times, as a ring
	samples int
	load    time.Duration // their upper quartile; 0 until there is one

	unfilled   float64 // moving share of leases that nobody filled in time
	rewrites   float64 // moving share of writes that replaced a value and answered no nil
	writes     int     // up to rewriteMemory
	overlapped bool    // two connections have wanted one missing key at once
	kept       bool    // the latest fill was of a kind that is never dropped

	credit    int
	backoff   time.Duration
	holdsFrom time.Time
}

func (e *evidence) noteLoad(took time.Duration) {
	e.loads[e.samples%len(e.loads)] = max(took, time.Millisecond)
	e.samples++
	sorted := e.loads
	known := sorted[:min(e.samples, len(sorted))]
	slices.Sort(known)
	e.load = known[len(known)*3/4]
}

func (e *evidence) noteLease(filled bool) {
	e.unfilled += unfilledWeight * (oneIf(!filled) - e.unfilled)
}

func (e *evidence) noteWrite(rewrite bool) {
	e.writes = min(e.writes+1, rewriteMemory)
	e.rewrites += (oneIf(rewrite) - e.rewrites) / float64(e.writes)
}

// noteHold backs off where holding itself may keep the fill away, as when held readers use up their pool.
// The fills that come while nobody is held prove nothing about that, so only time ends it.
func (e *evidence) noteHold(filled bool, now time.Time) {
	if filled {
		e.credit = min(e.credit+1, maxCredit)
		if e.credit == maxCredit {
			e.backoff = 0
		}
		return
	}
	if now.Before(e.holdsFrom) {
		return
	}
	e.credit -= lapseCost
	if e.credit <= minCredit {
		e.backoff = min(max(2*e.backoff, firstBackoff), longestBackoff)
		e.credit, e.holdsFrom = minCredit+lapseCost, now.Add(e.backoff)
	}
}

func (e *evidence) seldomFilled() bool { return e.unfilled > unfilledAbove }

func (e *evidence) rewritten() bool { return e.rewrites > rewrittenAbove }

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}

// shapeTable is one rule's evidence. Any goroutine may use it.
type shapeTable struct {
	stats *base.AsideStats

	mu               sync.Mutex
	shapes           map[shapeID]*evidence
	filled, unfilled int // how many shapes are known to be either
}

func (t *shapeTable) get(id shapeID) evidence {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.shapes[id]; e != nil {
		return *e
	}
	return evidence{}
}

func (t *shapeTable) update(id shapeID, change func(*evidence)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.shapes[id]
	if e == nil {
		if len(t.shapes) == maxShapes {
			t.evict()
		}
		e = &evidence{}
		t.shapes[id] = e
	}
	t.count(e, -1)
	samples := e.samples
	change(e)
	t.count(e, 1)

	if e.samples != samples {
		t.stats.LearnedLoad.Set(e.load.Seconds())
	}
	t.stats.FilledShapes.Set(float64(t.filled))
	t.stats.UnfilledShapes.Set(float64(t.unfilled))
	t.stats.HoldPaused.Set(oneIf(t.unfilled > 0 && t.filled == 0))
}

func (t *shapeTable) count(e *evidence, sign int) {
	switch {
	case e.seldomFilled():
		t.unfilled += sign
	case e.samples > 0:
		t.filled += sign
	}
}

// evict drops the least known of a few shapes, so that keys with no common shape push out each other.
func (t *shapeTable) evict() {
	known := func(e *evidence) float64 {
		return float64(e.samples+e.writes) + 4*e.unfilled/unfilledWeight*oneIf(e.seldomFilled())
	}
	var victim shapeID
	looked := 0
	for id, e := range t.shapes {
		if looked == 0 || known(e) < known(t.shapes[victim]) {
			victim = id
		}
		looked++
		if looked == 8 {
			break
		}
	}
	t.count(t.shapes[victim], -1)
	delete(t.shapes, victim)
}
