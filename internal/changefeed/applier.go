package changefeed

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// A follower that Redis has failed for this long leaves the stream to a proxy that may have a better link.
	redisRetryLimit = 5 * time.Second
	redisRetryPause = 100 * time.Millisecond
	// clearPause is the least time between two clears. What arrives meanwhile shares the next.
	clearPause = 100 * time.Millisecond
)

// errSettling makes the proxy unready from when a clear waits for applier.settled until the next position is confirmed.
var errSettling = errors.New("the feed has a gap, so its rules are about to be cleared")

// applier takes the changes of one stream to Redis, and confirms them to the database.
type applier struct {
	follower *follower
	stream   backend.Stream
	backlog  *backlog
	// settled is the time by which the other proxies have seen the new follower, and have opened their connections anew.
	// No clear runs earlier. Otherwise:
	//
	//  1. the feed moves to a new server, and clears its rules;
	//  2. another proxy loads a row from the old server, and caches it;
	//  3. the row has already changed on the new server, so nothing deletes its key again.
	settled time.Time

	mu      sync.Mutex // keeps checkpoints in order
	written mark
	lacking error // the stream's last Changes.Lacking
}

// run gives clears and lookups a goroutine each, so that neither a long scan nor a slow query delays a single key.
func (a *applier) run(ctx context.Context) error {
	var streamErr error
	work, ctx := errgroup.WithContext(ctx)
	work.Go(func() error { return a.clearRules(ctx) })
	work.Go(func() error {
		// After an error the stream may still add clears, until the context ends them all.
		err := a.runLookups(ctx)
		if err == nil {
			a.backlog.clears.close() // Only now can no lookup fail and ask for a clear.
		}
		return err
	})
	work.Go(func() error {
		if streamErr = a.invalidateKeys(ctx); !errors.Is(streamErr, backend.ErrReopen) {
			return streamErr
		}
		a.backlog.lookups.close() // Waiting lookups and clears run on, or none would finish while streams keep reopening.
		return nil
	})
	return cmp.Or(work.Wait(), streamErr)
}

func (a *applier) invalidateKeys(ctx context.Context) error {
	for {
		changes, err := a.stream.Next(ctx)
		if err != nil {
			return err
		}
		a.mu.Lock()
		a.lacking = changes.Lacking
		a.mu.Unlock()
		a.backlog.add(changes)
		a.follower.explain(changes.List)
		a.follower.status.setCaughtUp(changes.CaughtUp)
		deletes := func() error { return a.invalidate(ctx, changes.List) }
		if err := a.apply(ctx, deletes, func() { a.backlog.keysDeleted(changes.Reached) }); err != nil {
			return err
		}
	}
}

func (a *applier) clearRules(ctx context.Context) error {
	for {
		wanted, _ := a.backlog.clears.await(ctx)
		rules := slices.Collect(maps.Values(wanted))
		if rules == nil {
			return ctx.Err()
		}
		if time.Now().Before(a.settled) {
			a.follower.status.setProblem(errSettling)
			wake.Sleep(ctx, time.Until(a.settled))
		}
		began := time.Now()
		deletes := func() error { return a.eachTarget(func(t target) error { return t.clear(ctx, rules) }) }
		if err := a.apply(ctx, deletes, a.backlog.clears.done); err != nil {
			return err
		}
		wake.Sleep(ctx, max(clearPause, time.Since(began))) // A clear scans the whole database, so clears get at most half of the time.
	}
}

// apply runs deletes, then done, and then a checkpoint. After a failure it repeats all three, for up to redisRetryLimit.
func (a *applier) apply(ctx context.Context, deletes func() error, done func()) error {
	try := func() error {
		if err := deletes(); err != nil {
			return err
		}
		done()
		return a.checkpoint()
	}
	err := try()
	giveUp := time.Now().Add(redisRetryLimit)
	for err != nil && !errors.Is(err, errMarkLost) && time.Now().Before(giveUp) && wake.Sleep(ctx, redisRetryPause) {
		err = try()
	}
	return err
}

func (a *applier) invalidate(ctx context.Context, changes []backend.Change) error {
	return a.eachTarget(func(t target) error { return t.invalidate(ctx, changes) })
}

func (a *applier) eachTarget(deletes func(target) error) error {
	for _, t := range *a.follower.targets.Load() {
		if err := deletes(t); err != nil {
			return err
		}
	}
	return nil
}

// checkpoint confirms a position only once Redis has the deletes up to it, and has recorded that.
func (a *applier) checkpoint() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	f, done := a.follower, a.backlog.position()
	written, err := f.mark.write(a.written, a.written.follower, cmp.Or(done, a.written.position))
	if err != nil {
		return err
	}
	a.written = written
	if done != "" {
		a.stream.Confirm(done)
		f.report(a.lacking)
		f.raise(&f.worked)
	}
	return nil
}
