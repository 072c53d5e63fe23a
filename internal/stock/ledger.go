package stock

import (
	"cmp"
	"maps"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/rollback"
)

// generationKeys is the size of each of the ledger's two generations. The older is dropped when the newer is full.
const generationKeys = 50_000

// ledger remembers this proxy's last take of each key. Redis loses its newest writes first, so if it has the last take it has the earlier ones too.
type ledger struct {
	mu            sync.Mutex
	last          rollback.Serial
	recent, older map[takeKey]lastTake
	forgotten     rollback.Serial // the latest take that may have no entry
	olderUntil    rollback.Serial // the latest take in older
}

// takeKey names an entry of the ledger. A key has up to two: its last take, and the newest order that this proxy has answered as a retry.
// They are kept apart because the retried order may be older or newer than the last take.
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
	answered rollback.Serial // the number of this take
	latest   rollback.Serial // the highest number of any take of the key; it differs if replies have overtaken each other
}

// Latest implements rollback.Keeper.
func (l *ledger) Latest() rollback.Serial {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.last
}

// note records a take. sent is what Latest returned before the take was sent to Redis.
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

// noteRetry records a take that was answered from a remembered order. Of two orders, the one with the later deadline was taken later.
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

// notKept returns the takes that a primary may lack. incomplete says that there were more, which the ledger has forgotten.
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
