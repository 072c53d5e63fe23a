package changefeed

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// backlog is what a stream has given and Redis does not have yet.
type backlog struct {
	wake chan struct{} // signalled when a rule is added to wanted; closed when no more will be

	mu      sync.Mutex
	wanted  map[*policy.Rule]bool // the rules for the next clear
	deleted backend.Position      // single keys are deleted up to here
	done    backend.Position      // single keys are deleted, and rules are cleared, up to here
	// The commit time of the oldest change in each stage, or zero if it has none.
	heldSince, deletingSince, wantedSince, clearingSince time.Time
}

func newBacklog() *backlog {
	return &backlog{wake: make(chan struct{}, 1), wanted: map[*policy.Rule]bool{}}
}

func (b *backlog) add(changes backend.Changes) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.heldSince = changes.HeldSince
	for _, change := range changes.List {
		if change.Key != nil {
			b.deletingSince = cmp.Or(b.deletingSince, change.Committed)
			continue
		}
		b.wanted[change.Rule], b.wantedSince = true, cmp.Or(b.wantedSince, change.Committed)
		wake.Signal(b.wake)
	}
}

// close says that nothing more will be added.
func (b *backlog) close() { close(b.wake) }

func (b *backlog) keysDeleted(reached backend.Position) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.deleted, b.deletingSince = reached, time.Time{}
}

// awaitRules returns the rules to clear, and the position that is done when they are. It returns none once ctx has ended, or after close.
func (b *backlog) awaitRules(ctx context.Context) (rules []*policy.Rule, reached backend.Position) {
	for rules == nil {
		select {
		case _, open := <-b.wake:
			if !open {
				return nil, ""
			}
		case <-ctx.Done():
			return nil, ""
		}
		b.mu.Lock()
		rules, reached = slices.Collect(maps.Keys(b.wanted)), b.deleted
		b.clearingSince, b.wantedSince = b.wantedSince, time.Time{}
		clear(b.wanted)
		b.mu.Unlock()
	}
	return rules, reached
}

func (b *backlog) rulesCleared(reached backend.Position) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.done, b.clearingSince = cmp.Or(reached, b.done), time.Time{}
}

// position is how far Redis has everything. It is empty until that is known.
func (b *backlog) position() backend.Position {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.wantedSince.IsZero() && b.clearingSince.IsZero() {
		b.done = b.deleted
	}
	return b.done
}

// age is that of the oldest change.
func (b *backlog) age() (age time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, since := range []time.Time{b.heldSince, b.deletingSince, b.wantedSince, b.clearingSince} {
		if !since.IsZero() {
			age = max(age, time.Since(since))
		}
	}
	return age
}
