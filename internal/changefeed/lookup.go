package changefeed

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/backend"
)

// lookupsAtOnce lets round trips overlap, and still leaves most of the source's permits to loads.
const lookupsAtOnce = 4

var errLookupsTooSlow = errors.New("the lookups that were waiting take longer than the source's timeout together")

func (a *applier) runLookups(ctx context.Context) error {
	for {
		changes, from := a.backlog.lookups.await(ctx)
		if changes == nil {
			return ctx.Err()
		}
		if err := a.apply(ctx, func() error { return a.lookUp(ctx, changes, from) }, a.backlog.lookups.done); err != nil {
			return err
		}
	}
}

// lookUp invalidates what each lookup finds. If a lookup fails, its rule is cleared and the rule's other lookups are skipped.
func (a *applier) lookUp(ctx context.Context, changes map[lookupID]backend.Change, from origin) error {
	f := a.follower
	var cleared sync.Map // by rule
	deadline := time.Now().Add(f.settings.Timeout)
	work, ctx := errgroup.WithContext(ctx)
	work.SetLimit(lookupsAtOnce)
	for _, change := range changes {
		work.Go(func() error {
			if _, skip := cleared.Load(change.Rule); skip || ctx.Err() != nil {
				return ctx.Err()
			}
			var found []backend.Change
			err := errLookupsTooSlow
			if time.Now().Before(deadline) {
				found, err = f.sources.Lookup(ctx, f.settings.Name, change)
			}
			if ctx.Err() != nil {
				return ctx.Err()
			}
			if err == nil {
				return a.invalidate(ctx, found)
			}
			if _, already := cleared.LoadOrStore(change.Rule, true); !already {
				f.warnings.Warn(f.log, "a lookup has failed, so its rule is cleared", "rule", change.Rule.Name, "error", err)
				a.backlog.addClear(change.Rule, from)
			}
			return nil
		})
	}
	return work.Wait()
}
