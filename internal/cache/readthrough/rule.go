// Package readthrough loads a missing key once for all its readers on all proxies, and stores it unless a write came in between.
//
// A miss takes these steps:
//
//  1. Package cache relays the read. A hit ends there, and so does an error from Redis, such as NOPERM.
//  2. One proxy's readers of the key join one flight (flight.go), which runs acquire.lua. That finds the value, a negative entry
//     or another's lease, or it takes the lease. The lease is a companion key: a DEL of the absent key itself would leave no
//     trace, so a write tells the loader by deleting the companion.
//  3. The holder's load waits in the source's queue, and is dropped if no reader is left. The lease is renewed throughout (leases.go).
//     Other proxies poll, and revoke a lease whose renewals have stopped (wait.go). If Redis refuses the lease, or one holder
//     after another fails to fill, the flight queries without a lease and stores nothing.
//  4. fill.lua stores the value only if the lease is still there and the key is as it was.
//  5. Every write deletes the companion before and after itself, and is acknowledged last. So a load that began before a
//     write cannot fill after it.
//  6. A reader takes a flight's result only if the query began, or the fill was accepted, after the reader arrived.
//     Otherwise it joins one more flight, which is always enough (Await).
//
// The scripts, renewals and polls that are ready at the same moment share a round trip (attempt.go).
// While most of a rule's misses meet negative entries, a GET of the companion answers them with no flight (negative.go).
package readthrough

import (
	"bytes"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/maypok86/otter/v2"
	"golang.org/x/sync/singleflight"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/cache/base"
	"github.com/cacheproxy/cacheproxy/internal/cache/batch"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// parallelRefreshes bounds a rule's refreshes. One that finds no room waits for the key's next read.
	parallelRefreshes = 512
	// incrementRounds bounds how often an increment loads an entry that keeps being deleted.
	incrementRounds = 4
)

// Rule is one read-through rule of one configuration. Any goroutine may use it.
type Rule struct {
	*base.Runtime
	store      Store
	loader     starter
	distrusted func(key []byte) bool

	flights    singleflight.Group
	readers    readers
	waits      atomic.Int32 // the flights that are behind another's lease
	leases     *leases
	negatives  negatives
	refreshing chan struct{}
	queried    *otter.Cache[feature.Key, time.Time] // under on_write: apply, when the query of each key's latest fill began

	// An attempt waits in these for its next step.
	peeks, acquires, refreshes, fills, releases *batch.Queue[*attempt]

	// A fill holds storing for reading, so that none lands once the rule is retired.
	storing sync.RWMutex
	retired bool
}

// starter is a loader that takes several loads at once, as a source's does.
type starter interface {
	Start(context.Context, ...source.Load)
}

// sideBySide is the starter for any other loader.
type sideBySide struct{ backend.Loader }

func (l sideBySide) Start(ctx context.Context, loads ...source.Load) {
	for _, load := range loads {
		go func() { load.Loaded(l.Load(ctx, load.Request)) }()
	}
}

// New returns a rule. If distrusted reports true for a key, the store's entry may be stale, and is deleted before the key is loaded.
func New(rule *base.Runtime, store Store, loader backend.Loader, distrusted func(key []byte) bool) *Rule {
	r := &Rule{
		Runtime: rule, store: store, loader: sideBySide{loader}, distrusted: distrusted,
		leases: newLeases(rule, store), readers: readers{newest: map[string]*waiter{}}, refreshing: make(chan struct{}, parallelRefreshes),
	}
	if several, ok := loader.(starter); ok {
		r.loader = several
	}
	r.peeks, r.fills, r.releases = batch.NewQueue(r.peek), batch.NewQueue(r.fill), batch.NewQueue(r.release)
	r.acquires = batch.NewQueue(func(all []*attempt) { r.acquire(0, all) })
	r.refreshes = batch.NewQueue(func(all []*attempt) { r.acquire(r.Due.Below, all) })
	r.negatives.checks = batch.NewQueue(r.checkNegatives)
	if r.OnWrite == policy.Apply {
		r.queried = otter.Must(&otter.Options[feature.Key, time.Time]{MaximumSize: base.RememberedKeys})
	}
	return r
}

// Retire marks a rule that a reload has replaced. Its loads still answer their readers, but store nothing.
func (r *Rule) Retire() {
	r.storing.Lock()
	defer r.storing.Unlock()
	r.retired = true
}

// Outcome is what became of a miss. Its readers share it, and it never changes.
type Outcome struct {
	Err     error
	Missing bool
	Value   backend.Value // of a hash or sorted set, only if this proxy loaded it

	Stored   bool          // the store held it at asOf
	Refused  bool          // the store would not take it. If neither is set for a loaded value, a write has voided the fill
	Deadline int64         // of the stored entry, in Unix milliseconds
	Life     time.Duration // the remaining life of an entry that was found in the store

	asOf    time.Time // the outcome reflects every write that was acknowledged before this time
	queried time.Time // when this proxy's query began; zero if there was none
	waited  bool      // the flight has waited for another proxy's load
	holder  string    // the token of another's lease that the attempt has met; no reader gets such an Outcome
	overdue bool      // that lease has missed its renewals
	scratch scratch
}

// Query runs the rule's loader, and stores nothing.
func (r *Rule) Query(key []byte) *Outcome { return r.newAttempt(key, nil).query() }

// RefreshIfDue reloads an entry in the background if it is near or past the end of its ttl.
func (r *Rule) RefreshIfDue(key []byte) {
	if !r.Due.Reached(key) {
		return
	}
	select {
	case r.refreshing <- struct{}{}:
	default:
		r.Due.Forget(key)
		return
	}
	a := r.newAttempt(bytes.Clone(key), nil)
	r.Tasks.Go(func() {
		defer func() { <-r.refreshing }()
		if found := a.run(r.refreshes); found.Life > 0 && found.Stored {
			r.Due.Learn(a.Key, found.Life)
		}
	})
}

// DropNegatives deletes the keys' negative entries, and reports which keys are leased instead.
func (r *Rule) DropNegatives(keys ...[]byte) (leased []bool, err error) {
	return r.store.DropNegatives(r.Tasks.Context(), keys...)
}

// Includes reports whether this proxy has cached key from a query that includes an increment which arrived at the given time.
// The application commits an increment before it sends it, so a query that began later has it. An earlier one probably has not.
func (r *Rule) Includes(key []byte, arrived time.Time) bool {
	if r.queried == nil {
		return false
	}
	queried, _ := r.queried.GetIfPresent(feature.KeyOf(key))
	return queried.After(arrived)
}

// Increment finishes an increment that found its key absent, and whose guard has removed what it created. It loads the key, and
// returns the load if that includes the increment. Otherwise it calls resend to apply the increment to the loaded entry,
// and returns nil once resend reports that it has met a cached key.
func (r *Rule) Increment(key []byte, arrived time.Time, clientID int, resend func() (done bool)) *Outcome {
	for range incrementRounds - 1 {
		switch out := r.Resolve(key, r.Now(), clientID); {
		case out.Err != nil || out.queried.After(arrived) || out.Stored && r.Includes(key, arrived):
			return out
		case out.Missing:
			_, _ = r.DropNegatives(key) // If the negative entry stays, the final query still gives the answer.
		case resend():
			return nil
		}
	}
	return r.Query(key)
}
