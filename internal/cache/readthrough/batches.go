package readthrough

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/base"
	"github.com/cacheproxy/cacheproxy/internal/cache/batch"
)

const (
	// A lease lapses this soon after its holder dies.
	leaseTTL   = time.Second
	renewEvery = leaseTTL / 4
	// A lease that is younger than this can wait for the next round of renewals, and will mostly have ended by then.
	youngLease = renewEvery / 5
	// A value past largeFill goes alone, so that no other waits while it is sent.
	largeFill = 64 << 10
)

// batches lets the keys of one rule share their round trips to the Store.
type batches struct {
	rule  *base.Runtime
	store Store

	acquires, refreshes batch.Calls[Lease, Finding]
	fills               batch.Calls[Fill, Filled]
	peeks               batch.Calls[[]byte, Finding]
	releases            batch.Calls[Lease, struct{}]
	renewals            *batch.Queue[*heldLease]

	mu       sync.Mutex
	held     map[*heldLease]struct{}
	renewing bool // a round of renewals is scheduled
}

// heldLease is the lease of a load that is running.
type heldLease struct {
	Lease
	since  time.Time
	queued atomic.Bool // its last renewal is still under way
}

func newBatches(rule *base.Runtime, store Store) *batches {
	ctx := rule.Tasks.Context()
	return &batches{
		rule: rule, store: store, held: map[*heldLease]struct{}{},
		acquires:  batch.NewCalls(func(leases []Lease) []Finding { return store.Acquire(ctx, 0, leases...) }),
		refreshes: batch.NewCalls(func(leases []Lease) []Finding { return store.Acquire(ctx, rule.Due.Below, leases...) }),
		fills:     batch.NewCalls(func(fills []Fill) []Filled { return store.Fill(ctx, fills...) }),
		peeks:     batch.NewCalls(func(keys [][]byte) []Finding { return store.Peek(ctx, keys...) }),
		releases: batch.NewCalls(func(leases []Lease) []struct{} {
			// This also works during shutdown, and is not worth more time than the leases have left.
			ctx, cancel := context.WithTimeout(context.Background(), leaseTTL)
			defer cancel()
			store.Renew(ctx, 0, leases...)
			return make([]struct{}, len(leases))
		}),
		renewals: batch.NewQueue(func(held []*heldLease) {
			store.Renew(ctx, leaseTTL, each(held, func(h *heldLease) Lease { return h.Lease })...)
			for _, h := range held {
				h.queued.Store(false)
			}
		}),
	}
}

func (b *batches) acquire(l Lease) Finding { return b.acquires.Do(b.store.Node(l.Key), l) }
func (b *batches) refresh(l Lease) Finding { return b.refreshes.Do(b.store.Node(l.Key), l) }
func (b *batches) peek(key []byte) Finding { return b.peeks.Do(b.store.Node(key), key) }

// release lets other proxies load at once.
func (b *batches) release(l Lease) { b.releases.Do(b.store.Node(l.Key), l) }

func (b *batches) fill(f Fill) Filled {
	if len(f.Value) > largeFill {
		return b.store.Fill(b.rule.Tasks.Context(), f)[0]
	}
	return b.fills.Do(b.store.Node(f.Key), f)
}

// keep renews a lease until letGo. One timer serves all leases.
func (b *batches) keep(l Lease) *heldLease {
	h := &heldLease{Lease: l, since: b.rule.Now()}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.held[h] = struct{}{}
	if !b.renewing {
		b.renewing = true
		time.AfterFunc(renewEvery, b.renew)
	}
	return h
}

func (b *batches) letGo(h *heldLease) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.held, h)
}

func (b *batches) renew() {
	now := b.rule.Now()
	var due []*heldLease
	b.mu.Lock()
	for h := range b.held {
		if now.Sub(h.since) >= youngLease && h.queued.CompareAndSwap(false, true) {
			due = append(due, h)
		}
	}
	if b.renewing = len(b.held) > 0; b.renewing {
		time.AfterFunc(renewEvery, b.renew)
	}
	b.mu.Unlock()
	for _, h := range due {
		b.renewals.Add(b.store.Node(h.Key), h)
	}
}
