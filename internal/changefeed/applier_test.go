package changefeed

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

// lateStream gives its changes once the applier's other goroutines have ended.
type lateStream struct {
	backend.Stream
	stop    context.CancelFunc
	changes []backend.Change
}

func (s lateStream) Next(context.Context) (backend.Changes, error) {
	s.stop()
	synctest.Wait()
	return backend.Changes{List: s.changes}, nil
}

type stoppedInvalidator struct{ Invalidator }

func (stoppedInvalidator) InvalidateGroups(ctx context.Context, _ int, _ []policy.Group) error {
	return ctx.Err()
}

func TestAClearThatArrivesAfterTheLookupsHaveStoppedDoesNotPanic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		rule := &policy.Rule{Kind: policy.CacheAside}
		changes := []backend.Change{{Rule: rule}, {Rule: rule, Key: []byte("list:"), Group: true}}
		a := &applier{follower: &follower{status: &status{}}, stream: lateStream{stop: stop, changes: changes}, backlog: newBacklog()}
		a.follower.targets.Store(&[]target{{&policy.Config{Rules: []*policy.Rule{rule}}, stoppedInvalidator{}}})
		if err := a.run(ctx); !errors.Is(err, context.Canceled) {
			t.Errorf("the applier ended with %v", err)
		}
	})
}
