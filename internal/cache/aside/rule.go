// Package aside protects keys that the application fills itself: it holds their
// readers while one of them loads, gives early nils, and keeps track of late fills.
package aside

import (
	"sync"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/cache/base"
	"github.com/cacheproxy/cacheproxy/internal/feature"
)

// Rule is one cache-aside rule of one configuration. Any goroutine may use it.
type Rule struct {
	*base.Runtime
	store Store

	locks          [4096]atomic.Uint64 // hashes of keys whose last write was NX; one may take another's place
	fixedDeadlines atomic.Bool

	mu     sync.Mutex
	queues map[string]*queue
	lapses float64 // moving share of contested leases that were not filled in time
}

// New returns a rule.
func New(rule *base.Runtime, store Store) *Rule {
	return &Rule{Runtime: rule, store: store, queues: map[string]*queue{}}
}

// ask logs a failure, which holds nobody: a hold never ends in an error.
func (r *Rule) ask(question Question, key []byte) Answer {
	answer := r.store.Ask(r.Tasks.Context(), question, r.Random.Token(), key)[0]
	if answer.Err != nil {
		r.Warn("cannot ask Redis for a lease", answer.Err)
	}
	return answer
}

// GivesEarlyNil reports whether this one reader of an entry near its end is to be told that the key is absent.
func (r *Rule) GivesEarlyNil(key []byte) bool {
	if r.MayBeLock(key) {
		return false
	}
	answer := r.ask(Due, key)
	if answer.Cached && answer.Left > 0 {
		r.Due.Learn(key, answer.Left)
	}
	if answer.Granted {
		r.Stats.Refreshes.Inc()
		r.ExpectFill(key)
	}
	return answer.Granted
}

// ClaimsEarlyNil reports whether an NX write is the first since an early nil, and so may replace the entry.
func (r *Rule) ClaimsEarlyNil(key []byte) bool { return r.ask(Claim, key).Granted }

// ExpectFill is called before the application is told that key is absent.
func (r *Rule) ExpectFill(key []byte) {
	r.Stats.Loads.Inc()
	r.NoteLate(LateMiss, key)
}

// NoteLate keeps late_fill_ttl's record on behalf of a read, which must not fail for it.
func (r *Rule) NoteLate(event LateEvent, key []byte) {
	if r.LateFillTTL == 0 {
		return
	}
	if err := r.store.NoteLate(event, key); err != nil {
		r.Warn("cannot keep the record for late_fill_ttl", err)
	}
}

func (r *Rule) lockPlace(key []byte) (*atomic.Uint64, uint64) {
	hash := uint64(feature.KeyOf(key))
	return &r.locks[hash>>1%uint64(len(r.locks))], hash
}

// MayBeLock reports whether this proxy remembers that key was last stored as a lock is.
func (r *Rule) MayBeLock(key []byte) bool {
	place, hash := r.lockPlace(key)
	return place.Load() == hash
}

// NoteStored is told of each write of a whole value.
func (r *Rule) NoteStored(key []byte, mayBeLock bool) {
	if place, hash := r.lockPlace(key); mayBeLock {
		place.Store(hash)
	} else {
		place.CompareAndSwap(hash, 0)
	}
}

// NoteFixedDeadline is told when the application gives a key a point in time to expire at.
func (r *Rule) NoteFixedDeadline() { r.fixedDeadlines.Store(true) }

// DeadlineIdentifies reports whether a key's deadline tells its value from any later one, and that value is no lock.
// An application that sets deadlines itself may give the same one twice.
func (r *Rule) DeadlineIdentifies(key []byte) bool {
	return !r.fixedDeadlines.Load() && !r.MayBeLock(key)
}
