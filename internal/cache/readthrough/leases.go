package readthrough

import (
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/base"
	"github.com/cacheproxy/cacheproxy/internal/cache/batch"
)

const (
	// A lease outlasts a pause of its holder or of Redis, so that the load is still stored. Waiters end a dead holder's lease sooner (wait.go).
	leaseTTL   = 5 * time.Second
	renewEvery = 250 * time.Millisecond
	// A lease is overdue once it has gone this long without a renewal.
	overdueAfter = 2 * renewEvery
	// A lease that is younger than youngLease skips a round of renewals. Most such loads end before the next round.
	youngLease = renewEvery / 5
)

// leases renews the leases of a rule's loads, queued or running. One timer serves them all.
type leases struct {
	rule     *base.Runtime
	store    Store
	renewals *batch.Queue[*attempt]

	mu       sync.Mutex
	held     map[*attempt]struct{}
	renewing bool // a round of renewals is scheduled
}

func newLeases(rule *base.Runtime, store Store) *leases {
	return &leases{rule: rule, store: store, held: map[*attempt]struct{}{}, renewals: batch.NewQueue(func(due []*attempt) {
		store.Renew(rule.Tasks.Context(), leaseTTL, each(due, (*attempt).lease)...)
		for _, a := range due {
			a.renewing.Store(false)
		}
	})}
}

// keep renews an attempt's lease until letGo.
func (l *leases) keep(a *attempt) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.held[a] = struct{}{}
	if !l.renewing {
		l.renewing = true
		time.AfterFunc(renewEvery, l.renew)
	}
}

func (l *leases) letGo(a *attempt) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.held, a)
}

func (l *leases) renew() {
	now := l.rule.Now()
	var due []*attempt
	l.mu.Lock()
	for a := range l.held {
		if now.Sub(a.began) >= youngLease && a.renewing.CompareAndSwap(false, true) {
			due = append(due, a)
		}
	}
	if l.renewing = len(l.held) > 0; l.renewing {
		time.AfterFunc(renewEvery, l.renew)
	}
	l.mu.Unlock()
	for _, a := range due {
		a.queueIn(l.renewals)
	}
}
