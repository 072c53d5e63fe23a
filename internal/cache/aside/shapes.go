package aside

import (
	"bytes"
	"slices"
	"sync"
	"time"

	keyshape "github.com/cacheproxy/cacheproxy/internal/shape"
)

const (
	maxShapes                = 1024
	evictionCandidates       = 4
	firstPause, longestPause = 30 * time.Second, time.Hour
)

// shapeOf returns the ID of a key's shape: the keys that differ only in their numbers and tokens, and so are probably loaded by the same code.
// A last part with no digit, such as a slug, is taken to vary too.
func shapeOf(key []byte) uint64 {
	if last, isWord := lastPart(key); isWord {
		return ^keyshape.Hash(key[:last])
	}
	return keyshape.Hash(key)
}

// lastPart returns where a key's last part starts, and whether that has no digit.
func lastPart(key []byte) (start int, isWord bool) {
	start = bytes.LastIndexAny(key, ":/|") + 1
	return start, !bytes.ContainsAny(key[start:], "0123456789")
}

// shape is what a proxy has learned about one family of keys, and acts on.
type shape struct {
	loads      [8]time.Duration // the latest first
	usesExists bool

	lapses      int // leases in a row that have ended with readers waiting
	lapsedAt    time.Time
	pause       time.Duration // the length of the latest pause, during which no reader is held
	pausedUntil time.Time
}

// load returns the slowest recent load's time, or 0.
func (s shape) load() time.Duration { return slices.Max(s.loads[:]) }

func (s *shape) noteLoad(took time.Duration) {
	copy(s.loads[1:], s.loads[:])
	s.loads[0] = took
}

// follows reports whether a lease began after the last lapse. Leases that overlap fail together, as when a process dies,
// and must count as one lapse. A lease's start is known only to within a poll, hence the margin.
func (s *shape) follows(since time.Time) bool { return since.Add(pollEvery).After(s.lapsedAt) }

// noteLapse counts a lease that has ended unfilled while readers waited, and reports whether that has paused the shape.
// It takes two in a row, since one crashed loader says nothing about the code. Each further pause is twice as long.
func (s *shape) noteLapse(since, now time.Time) (paused bool) {
	if !s.follows(since) || now.Before(s.pausedUntil) {
		return false
	}
	s.lapses, s.lapsedAt = s.lapses+1, now
	if s.lapses < 2 {
		return false
	}
	s.lapses, s.pause = 0, min(max(2*s.pause, firstPause), longestPause)
	s.pausedUntil = now.Add(s.pause)
	return true
}

func (s *shape) noteFilled(since time.Time) {
	if s.follows(since) {
		s.lapses, s.pause = 0, 0
	}
}

// knownShape is an entry of a rule's table of shapes.
type knownShape struct {
	shape
	usage   usage
	updates int // halved now and then, so that it measures recent use
}

// shapes is one rule's table. Any goroutine may use it.
type shapes struct {
	mu   sync.Mutex
	byID map[uint64]*knownShape
}

func (t *shapes) get(id uint64) shape {
	t.mu.Lock()
	defer t.mu.Unlock()
	if s := t.byID[id]; s != nil {
		return s.shape
	}
	return shape{}
}

func (t *shapes) update(id uint64, change func(*knownShape)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.byID[id]
	if s == nil {
		s = t.vacantLocked()
		t.byID[id] = s
	}
	s.updates++
	change(s)
}

// vacantLocked returns an empty entry. A full table gives up the least used of a few, so that keys
// which each have a shape of their own neither push out the shapes in use nor cost an allocation.
func (t *shapes) vacantLocked() *knownShape {
	if len(t.byID) < maxShapes {
		return &knownShape{}
	}
	var victimID uint64
	var victim *knownShape
	left := evictionCandidates
	for id, s := range t.byID {
		if s.updates /= 2; victim == nil || s.updates < victim.updates {
			victimID, victim = id, s
		}
		if left--; left == 0 {
			break
		}
	}
	delete(t.byID, victimID)
	*victim = knownShape{usage: usage{example: victim.usage.example[:0]}}
	return victim
}
