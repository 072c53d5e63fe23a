// Package aside protects keys that the application fills itself. It holds their readers while one of them loads,
// gives a hot key's reader an early nil, and drops a fill that may be older than a delete.
//
// It does each only where it has seen that this helps. What it learns of each key shape stays in this proxy (evidence.go).
// What is outstanding on each key is in Redis, where all proxies see it (record.lua).
package aside

import (
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/base"
	"github.com/cacheproxy/cacheproxy/internal/feature"
)

// Rule is one cache-aside rule of one configuration. Any goroutine may use it.
type Rule struct {
	*base.Runtime
	*learned
	// Expect, unless nil, is told of keys that the application is about to find absent, and so may fill.
	Expect func(keys ...[]byte) error

	store  Store
	memory *Memory
	id     feature.Key // tells its keys from those of other databases in Memory

	queues  queues
	sampler sampler
}

// learned is what a rule hands on at a reload.
type learned struct {
	shapes   shapeTable
	pools    pools
	timeouts timeouts

	locks          [4096]atomic.Uint64 // hashes of keys whose last write was NX; one may take another's place
	fixedDeadlines atomic.Bool
}

// New returns a rule. It goes on with what previous has learned, unless that is nil.
func New(rule *base.Runtime, store Store, memory *Memory, previous *Rule) *Rule {
	r := &Rule{Runtime: rule, store: store, memory: memory, id: feature.Key(rule.DB) << 1} //nolint:gosec // A database's number is not negative.
	if previous != nil {
		r.learned = previous.learned
	} else {
		r.learned = &learned{shapes: shapeTable{shapes: map[uint64]*evidence{}}}
	}
	r.shapes.reportTo(&rule.Stats.AsideStats)
	r.queues = queues{rule: r, byKey: map[string]*queue{}}
	return r
}

func (r *Rule) terms(e *evidence) Terms {
	t := Terms{Load: e.usual, Lease: r.Hold, Overlapped: e.overlapped, Drops: e.drops() && !e.keptFills, Pooled: e.pooled, Merges: e.merges()}
	if r.Hold == 0 || r.LearnsHold && e.samples > 0 {
		t.Lease = e.slow + max(e.slow/2, leaseMargin)
	}
	t.Window = max(min(max(windowLoads*e.slowest, shortestWindow), longestWindow), 2*t.Lease)
	return t
}

// patience returns how long a client may be held for a key with these terms.
func (r *Rule) patience(peer feature.Peer, terms Terms, now time.Time) time.Duration {
	limit := r.Hold
	if r.LearnsHold {
		// A reader may wait for a load that a delete has outdated, and then for the next.
		limit = min(libraries[libraryOf(peer)].patience, 2*terms.Lease)
	}
	return r.timeouts.patience(peer, limit, now)
}

// probeEvery is how often a miss of a shape that is never filled is followed all the same, to see whether that still holds.
const probeEvery = 100 * time.Millisecond

// noteMiss returns the evidence for a key that a reader has missed, and whether the miss is worth a record.
func (r *Rule) noteMiss(shape shapeID, now time.Time) (_ evidence, follow bool) {
	follow = KeepsRecords(r.Rule)
	e := r.shapes.update(shape, func(e *evidence) {
		e.noteNil(now, max(shortestWindow, r.Hold))
		if e.isFamily || r.LateFillTTL > 0 || !e.neverFilled(now) {
			return
		}
		if now.Sub(e.probedAt) < probeEvery {
			follow = false
		} else {
			e.probedAt = now
		}
	})
	return e, follow
}

// noteNil is called before the application is told that key is absent.
func (r *Rule) noteNil(clientID int, c *client, key []byte, shape shapeID, v verdict) {
	r.Stats.Loads.Inc()
	now := r.Now()
	if v.leased {
		r.shapes.update(shape, func(e *evidence) { e.leases.addAmong(leaseMemory, 0, 1) })
	}
	if !c.noteNil(givenNil{rule: r, key: key, until: now.Add(v.window)}, shape) && v.window > 0 {
		r.Tasks.Go(func() { r.endNils(c.conn, [][]byte{key}) })
	}
	use, locked := r.memory.recent().use(r.id, key)
	defer locked.Unlock()
	if now.Sub(use.nilAt) >= longestWindow {
		use.loaders = 1
	} else if use.nilClient != clientID {
		use.loaders++
	}
	use.nilAt, use.nilClient, use.nilEarly, use.reader = now, clientID, v.early, 0
}

// expectFills is called before the application is told that keys are absent.
func (r *Rule) expectFills(keys ...[]byte) {
	r.NoteLate(LateMiss, keys...)
	if r.Expect != nil {
		_ = r.Expect(keys...) // It is told of the fills too.
	}
}

// endNils is for the keys that a connection has closed on without a fill.
func (r *Rule) endNils(conn ID, keys [][]byte) {
	var events []Event
	for _, key := range keys {
		// A pool may close a spare connection while the caller who used it is still loading.
		if e := r.shapes.get(shapeOf(key)); !e.fillsOnAnyConnection {
			events = append(events, Event{Key: key, Name: "leave", Terms: r.terms(&e), Args: []string{conn.String()}})
		}
	}
	r.store.Run(events...) // If it fails, the nils expire.
	for _, event := range events {
		r.Wake(event.Key)
	}
}

// Wake has key's waiting readers look at Redis again, after a write through this proxy.
func (r *Rule) Wake(key []byte) { r.queues.wake(key) }

// NoteLate keeps late_fill_ttl's count on behalf of reads, which must not fail for it.
func (r *Rule) NoteLate(event LateEvent, keys ...[]byte) {
	if r.LateFillTTL == 0 {
		return
	}
	if err := r.store.NoteLate(event, keys...); err != nil {
		r.Warn("cannot keep the count for late_fill_ttl", err)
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

// NoteFixedDeadline is told when the application gives a key a point in time to expire at.
func (r *Rule) NoteFixedDeadline() { r.fixedDeadlines.Store(true) }

// DeadlineIdentifies reports whether a key's deadline tells its value from any later one, and that value is no lock.
// An application that sets deadlines itself may give the same one twice.
func (r *Rule) DeadlineIdentifies(key []byte) bool {
	return !r.fixedDeadlines.Load() && !r.MayBeLock(key)
}
