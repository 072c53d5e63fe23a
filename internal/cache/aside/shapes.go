package aside

import (
	"bytes"
	"cmp"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/base"
	"github.com/cacheproxy/cacheproxy/internal/shape"
)

// maxShapes bounds what one rule learns.
const maxShapes = 1024

// shapeID stands for the keys that differ only in their numbers and tokens, and so are probably loaded by the same code.
// One key cannot show whether a word varies, so one that ends in words, as a slug does, has a shape of its own.
// Its family is the keys that start alike.
type shapeID struct{ own, family uint64 }

func shapeOf(key []byte) shapeID {
	id := shapeID{own: shape.Hash(key)}
	if start := bytes.LastIndexByte(key, ':') + 1; !bytes.ContainsAny(key[start:], "0123456789") {
		id.family = ^shape.Hash(key[:start])
	}
	return id
}

func (id shapeID) bit() uint64 { return 1 << (cmp.Or(id.family, id.own) >> 7 % 64) }

// shapeTable is one rule's evidence. Any goroutine may use it.
type shapeTable struct {
	mu               sync.Mutex
	stats            *base.AsideStats
	shapes           map[uint64]*evidence
	filled, unfilled int // how many shapes are known to be either
}

func (t *shapeTable) get(id shapeID) evidence {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.shapes[id.own]; e != nil {
		return *e
	}
	return t.inherited(id)
}

func (t *shapeTable) inherited(id shapeID) evidence {
	if family := t.shapes[id.family]; family != nil {
		return evidence{habits: family.habits}
	}
	return evidence{}
}

// update changes the evidence of a shape and of its family, and returns the shape's.
func (t *shapeTable) update(id shapeID, change func(*evidence)) evidence {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.shapes[id.own]
	if e == nil {
		e = t.add(id.own, t.inherited(id))
	}
	usual, filled, unfilled := e.usual, t.filled, t.unfilled
	t.count(e, -1)
	change(e)
	t.count(e, 1)
	if id.family != 0 {
		family := t.shapes[id.family]
		if family == nil {
			family = t.add(id.family, evidence{isFamily: true})
		}
		change(family)
	}

	if e.usual != usual {
		t.stats.LearnedLoad.Set(e.usual.Seconds())
	}
	if t.filled != filled || t.unfilled != unfilled {
		t.publish()
	}
	return *e
}

// reportTo is for the rule that takes the table over at a reload.
func (t *shapeTable) reportTo(stats *base.AsideStats) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stats = stats
	t.publish()
}

func (t *shapeTable) publish() {
	t.stats.FilledShapes.Set(float64(t.filled))
	t.stats.UnfilledShapes.Set(float64(t.unfilled))
	paused := 0.0
	if t.unfilled > 0 && t.filled == 0 {
		paused = 1
	}
	t.stats.HoldPaused.Set(paused)
}

func (t *shapeTable) count(e *evidence, sign int) {
	switch {
	case e.isFamily:
	case e.seldomFilled(time.Time{}):
		t.unfilled += sign
	case e.fills > 0:
		t.filled += sign
	}
}

// add makes room by dropping the least known of a few shapes, so that keys with no common shape push out each other.
func (t *shapeTable) add(id uint64, e evidence) *evidence {
	if len(t.shapes) == maxShapes {
		const candidates = 8
		victim, looked := uint64(0), 0
		for id, e := range t.shapes {
			if looked == 0 || e.isLessKnownThan(t.shapes[victim]) {
				victim = id
			}
			looked++
			if looked == candidates {
				break
			}
		}
		t.count(t.shapes[victim], -1)
		delete(t.shapes, victim)
	}
	t.shapes[id] = &e
	return &e
}
