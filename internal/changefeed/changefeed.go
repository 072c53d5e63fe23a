// Package changefeed applies the changes of any backend.Feed to the cache.
//
// Of the proxies that share a Redis and the same invalidation rules, one follows each feed: whichever the database gives
// the stream to. The others try for it twice a second. The follower notes its position in Redis, in the mark, only once
// its deletes are there, so its successor misses nothing. Where a stream cannot go on from the mark, the rules are cleared.
package changefeed

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/changefeed/derived"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Invalidator deletes cached keys by the rules of one configuration, also after a reload has replaced it.
// Its methods return nil only once Redis has the deletes.
type Invalidator interface {
	// Invalidate deletes these keys and their dependents, with their negative entries, and voids their loads.
	Invalidate(ctx context.Context, db int, keys [][]byte) error
	// InvalidateGroups does the same for every member of the groups.
	InvalidateGroups(ctx context.Context, db int, groups []policy.Group) error
	// Clear invalidates every key of the rules, and all that also_invalidate reaches from them.
	Clear(ctx context.Context, rules []*policy.Rule) error
}

// Followers runs a follower for each feed of the rules in force. It is a feature that handles no command.
type Followers struct {
	env         feature.Env
	invalidator func() Invalidator
	tasks       *feature.Tasks

	mu      sync.Mutex // taken before any follower's
	current map[string]*follower
	// outgoing are followers of earlier configurations. Changed rules need a new stream, which can take long to
	// create, so each goes on until its successor works.
	outgoing []*follower
}

// New takes a function that returns the Invalidator of the configuration that Configure is about to get.
func New(env feature.Env, invalidator func() Invalidator) *Followers {
	all := &Followers{env: env, invalidator: invalidator, tasks: feature.NewTasks()}
	all.perSource("cacheproxy_feed_following", "1 on the one proxy that follows the source's changes for invalidate_on, and 0 on the others.", func(f *follower) float64 {
		follows := func(other *follower) bool { return other.settings.Name == f.settings.Name && other.status.following() }
		return stats.OneIf(follows(f) || slices.ContainsFunc(all.outgoing, follows))
	})
	all.perSource("cacheproxy_feed_lag_seconds", "On the proxy that follows the source's changes, how far the cache is behind the database. On the others, the time since the follower last reported, which it does once a second. Alert on the maximum over all proxies.",
		func(f *follower) float64 { return f.status.lag().Seconds() })
	return all
}

// Configure implements feature.Service. A follower whose source and deletes are unchanged keeps its stream.
func (all *Followers) Configure(cfg *policy.Config, sources *source.Set) {
	all.mu.Lock()
	defer all.mu.Unlock()
	inForce, before := target{cfg, all.invalidator()}, all.current
	running := slices.AppendSeq(all.outgoing, maps.Values(before))
	all.current, all.outgoing = map[string]*follower{}, nil
	for name := range sources.Feeds() {
		settings, key := *cfg.Sources[name], markKey(cfg, name)
		settings.MaxConcurrent = 0 // the one setting that a feed does not use
		i := slices.IndexFunc(running, func(old *follower) bool { return old.mark.key == key })
		if i >= 0 && running[i].settings == settings {
			all.current[name] = running[i]
			running[i].targets.Store(&[]target{inForce})
		} else {
			all.current[name] = all.start(newFollower(all.env, settings, sources, key, inForce, before[name]))
			if i >= 0 && running[i].settings.URL == settings.URL {
				running[i].cancel(nil) // Its successor needs the same stream, so nothing is removed.
			} else if i >= 0 {
				running[i].cancel(errRetired) // The new URL may lead to another database, which would leave this one's slot unused.
			}
		}
		if i >= 0 {
			running = slices.Delete(running, i, i+1)
		}
	}
	for _, f := range running {
		// Proxies that still have the old configuration rely on this follower for their keys too.
		f.targets.Store(&[]target{(*f.targets.Load())[0], inForce})
	}
	all.outgoing = running
	all.stopOutgoing()
}

func (all *Followers) start(f *follower) *follower {
	ctx, cancel := context.WithCancelCause(all.tasks.Context())
	f.cancel = cancel
	f.onProgress = func() {
		all.mu.Lock()
		defer all.mu.Unlock()
		all.stopOutgoing()
	}
	all.tasks.Go(func() {
		defer f.feed.Close()
		f.run(ctx)
		if errors.Is(context.Cause(ctx), errRetired) {
			f.remove(all.tasks.Context())
		}
	})
	return f
}

// stopOutgoing stops each outgoing follower that has never worked, or whose successors work or have found no room for
// their own streams. The caller holds mu.
func (all *Followers) stopOutgoing() {
	all.outgoing = slices.DeleteFunc(all.outgoing, func(old *follower) bool {
		successors := slices.Collect(maps.Values(all.current)) // If its source has been renamed, any follower may be its successor.
		if f := all.current[old.settings.Name]; f != nil {
			successors = []*follower{f}
		}
		needed := old.worked.Load() &&
			slices.ContainsFunc(successors, func(f *follower) bool { return !f.worked.Load() && !f.lacksRoom.Load() })
		if !needed {
			old.cancel(errRetired)
		}
		return !needed
	})
}

// Close implements feature.Service.
func (all *Followers) Close() { all.tasks.Close() }

// Health reports on each feed. One that another proxy follows is in order.
func (all *Followers) Health() (checks []feature.Check) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(all.current)) {
		f := all.current[name]
		problem := cmp.Or(f.status.lastProblem(), f.status.silence())
		if feed, derives := f.feed.(*derived.Feed); derives && problem == nil {
			problem = feed.Problem()
		}
		checks = append(checks, feature.Check{Name: "feed " + name, Err: problem})
	}
	return checks
}

// perSource registers a gauge. value is called with mu held.
func (all *Followers) perSource(name, help string, value func(*follower) float64) {
	all.env.Metrics.Func(name, help, func(emit stats.Emit) {
		all.mu.Lock()
		defer all.mu.Unlock()
		for source, f := range all.current {
			emit(value(f), source)
		}
	}, "source")
}
