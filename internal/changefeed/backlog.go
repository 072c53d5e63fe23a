package changefeed

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// maxWaitingLookups bounds the lookups that wait for their turn. One more clears its rule.
const maxWaitingLookups = 10_000

// backlog is the changes that a stream has given and whose deletes Redis does not have yet. Keys, lookups and clears finish
// at different times, so the position that may be stored is the one before the oldest unfinished change.
type backlog struct {
	clears  stage[*policy.Rule, *policy.Rule]
	lookups stage[lookupID, backend.Change]

	mu      sync.Mutex       // guards the stages too
	batches int              // that the stream has given
	deleted backend.Position // keys and groups are deleted up to here
	// The commit time of the oldest change that is not visible yet, and of the oldest key that is being deleted, or zero.
	heldSince, deletingSince time.Time
}

// lookupID is the same for two lookups that find the same keys.
type lookupID struct {
	query  *policy.Query
	values string
}

// origin is where in the stream some work came from. The zero origin is that of no work.
type origin struct {
	batch     int              // counts from 1
	after     backend.Position // what the batch before it had reached
	committed time.Time
}

func earlier(a, b origin) origin {
	if a.batch == 0 || b.batch != 0 && b.batch < a.batch {
		return b
	}
	return a
}

// stage is the waiting lookups or the waiting clears. One goroutine works through them in rounds.
// What arrives during a round goes into the next, where duplicates count once.
type stage[K comparable, V any] struct {
	mu   *sync.Mutex
	wake chan struct{} // signalled when work is added; closed when no more will be

	waiting                  map[K]V
	waitingFrom, runningFrom origin // of the oldest work in each
}

func newBacklog() *backlog {
	b := new(backlog)
	b.clears.init(&b.mu)
	b.lookups.init(&b.mu)
	return b
}

func (s *stage[K, V]) init(mu *sync.Mutex) {
	s.mu, s.wake, s.waiting = mu, make(chan struct{}, 1), map[K]V{}
}

// add queues work for the next round. The caller holds mu.
func (s *stage[K, V]) add(id K, work V, from origin) {
	s.waiting[id], s.waitingFrom = work, earlier(s.waitingFrom, from)
	wake.Signal(s.wake)
}

// close says that nothing more will be added.
func (s *stage[K, V]) close() { close(s.wake) }

// await begins a round. It returns no work once ctx has ended, or after close.
func (s *stage[K, V]) await(ctx context.Context) (work map[K]V, from origin) {
	for len(work) == 0 {
		select {
		case _, open := <-s.wake:
			if !open {
				return nil, origin{}
			}
		case <-ctx.Done():
			return nil, origin{}
		}
		s.mu.Lock()
		work, from = s.waiting, s.waitingFrom
		s.waiting, s.waitingFrom, s.runningFrom = map[K]V{}, origin{}, from
		s.mu.Unlock()
	}
	return work, from
}

// done ends a round.
func (s *stage[K, V]) done() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.runningFrom = origin{}
}

func (b *backlog) add(changes backend.Changes) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.batches++
	b.heldSince = changes.HeldSince
	for _, change := range changes.List {
		from := origin{b.batches, b.deleted, change.Committed}
		switch l := change.Lookup; {
		case change.Key != nil:
			b.deletingSince = cmp.Or(b.deletingSince, change.Committed)
		case l != nil && len(b.lookups.waiting) < maxWaitingLookups:
			b.lookups.add(lookupID{l.Query, fmt.Sprintf("%#v", l.Values)}, change, from)
		default:
			b.clears.add(change.Rule, change.Rule, from)
		}
	}
}

func (b *backlog) addClear(rule *policy.Rule, from origin) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.clears.add(rule, rule, from)
}

func (b *backlog) keysDeleted(reached backend.Position) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.deleted, b.deletingSince = reached, time.Time{}
}

// oldest returns the origin of the oldest unfinished lookup or clear. The caller holds mu.
func (b *backlog) oldest() origin {
	return earlier(earlier(b.clears.runningFrom, b.clears.waitingFrom), earlier(b.lookups.runningFrom, b.lookups.waitingFrom))
}

// position returns the place in the stream up to which Redis has every delete. It is empty if that is not known.
func (b *backlog) position() backend.Position {
	b.mu.Lock()
	defer b.mu.Unlock()
	if oldest := b.oldest(); oldest.batch != 0 {
		return oldest.after
	}
	return b.deleted
}

// age returns the time since the commit of the oldest change that is not yet applied, or zero.
func (b *backlog) age() (age time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, since := range []time.Time{b.heldSince, b.deletingSince, b.oldest().committed} {
		if !since.IsZero() {
			age = max(age, time.Since(since))
		}
	}
	return age
}
