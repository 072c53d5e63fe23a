package stock

import (
	"cmp"
	"maps"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/rollback"
)

// The ledger has two generations of so many keys, and drops the older when the newer is full.
const generationKeys = 50_000

// ledger remembers this proxy's last take of each key. Redis loses its newest writes first, so it has all of them if it has that one.
type ledger struct {
	mu            sync.Mutex
	last          rollback.Serial
	recent, older map[takeKey]lastTake
	forgotten     rollback.Serial // the latest take that may have no entry
	olderUntil    rollback.Serial // the latest take in older
}

// takeKey names a key's last take, or the newest of those that this proxy has acknowledged through a retry.
// A retry has an entry of its own, since it may be older or newer than the last take.
type takeKey struct {
	stockKey
	retried bool
}

type soldUnits struct {
	order  string // empty if it had none
	left   int64
	lapses time.Time // from when Redis may forget the order
}

type lastTake struct {
	soldUnits
	answered rollback.Serial
	// latest is that of any take of the key.
	latest rollback.Serial
}

// Latest implements rollback.Keeper.
func (l *ledger) Latest() rollback.Serial {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.last
}

// note records a take. sent is what Latest returned before it went to Redis.
func (l *ledger) note(at stockKey, s soldUnits, sent rollback.Serial) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.advance()
	take, known := l.recent[takeKey{at, false}]
	// Replies on different connections can overtake each other. Of two takes that overlapped, the later left less.
	if !known || take.answered <= sent || s.left < take.left {
		take = lastTake{soldUnits: s, answered: l.last}
	}
	take.latest = l.last
	l.recent[takeKey{at, false}] = take
}

// noteRetry records a take that was answered from its order. Orders lapse in the sequence in which they were taken.
func (l *ledger) noteRetry(at stockKey, s soldUnits) {
	l.mu.Lock()
	defer l.mu.Unlock()
	e := takeKey{at, true}
	known := cmp.Or(l.recent[e], l.older[e])
	if cmp.Or(s.lapses.Compare(known.lapses), cmp.Compare(known.left, s.left)) > 0 {
		l.advance()
		l.recent[e] = lastTake{soldUnits: s, latest: l.last}
	}
}

// advance numbers a take, and makes room for it.
func (l *ledger) advance() {
	if l.recent == nil || len(l.recent) >= generationKeys {
		l.forgotten, l.olderUntil = l.olderUntil, l.last
		l.older, l.recent = l.recent, map[takeKey]lastTake{}
	}
	l.last++
}

// notKept returns the takes that a primary may lack, and whether there were others.
func (l *ledger) notKept(loss *rollback.Loss) (takes map[takeKey]lastTake, incomplete bool) {
	takes = map[takeKey]lastTake{}
	l.mu.Lock()
	maps.Copy(takes, l.older)
	maps.Copy(takes, l.recent)
	incomplete = l.forgotten > loss.Kept
	l.mu.Unlock()
	maps.DeleteFunc(takes, func(at takeKey, take lastTake) bool { return take.latest <= loss.Kept || !loss.Covers([]byte(at.key)) })
	return takes, incomplete
}
