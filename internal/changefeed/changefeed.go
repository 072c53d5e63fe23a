// Package changefeed applies the changes of any backend.Feed to the cache. Of the proxies that share a Redis,
// one follows each feed. It records in Redis how far it has come, and reports how far behind it is.
package changefeed

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Invalidator deletes cached keys by the rules of one configuration, also after a reload has replaced it.
// Its methods return nil only once Redis has the deletes.
type Invalidator interface {
	// Invalidate deletes exactly these keys, with their negative entries, and voids their loads.
	Invalidate(ctx context.Context, db int, keys [][]byte) error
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
	env.Metrics.MustRegister(prometheus.CollectorFunc(all.collect))
	return all
}

// Configure implements feature.Feature. A follower whose source and deletes are unchanged keeps its stream.
func (all *Followers) Configure(cfg *policy.Config, sources *source.Set) {
	all.mu.Lock()
	defer all.mu.Unlock()
	inForce, before := target{cfg, all.invalidator()}, all.current
	running := slices.AppendSeq(all.outgoing, maps.Values(before))
	all.current, all.outgoing = map[string]*follower{}, nil
	for name, feed := range sources.Feeds() {
		settings, key := *cfg.Sources[name], markKey(cfg, name)
		settings.MaxConcurrent = 0 // the one setting that a feed does not use
		var f *follower
		if i := slices.IndexFunc(running, func(old *follower) bool { return old.mark.key == key }); i >= 0 {
			if running[i].settings == settings {
				f = running[i]
			} else {
				running[i].stop() // its successor needs the same stream
			}
			running = slices.Delete(running, i, i+1)
		}
		if f == nil {
			f = newFollower(all.env, settings, feed, key, cfg.Redis.DB, before[name])
			f.onProgress = all.release
			all.start(f, inForce)
		}
		f.targets.Store(&[]target{inForce})
		all.current[name] = f
	}
	for _, f := range running {
		// Proxies that still have the old configuration rely on this follower for their keys too.
		f.targets.Store(&[]target{(*f.targets.Load())[0], inForce})
	}
	all.outgoing = running
	all.stopOutgoing()
}

func (all *Followers) start(f *follower, first target) {
	f.targets.Store(&[]target{first})
	var ctx context.Context
	ctx, f.stop = context.WithCancel(all.tasks.Context())
	all.tasks.Go(func() { f.run(ctx) })
}

func (all *Followers) release() {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.stopOutgoing()
}

// stopOutgoing stops those that have never worked, or that no successor waits on any more. The caller holds mu.
func (all *Followers) stopOutgoing() {
	all.outgoing = slices.DeleteFunc(all.outgoing, func(old *follower) bool {
		successors := slices.Collect(maps.Values(all.current)) // its source may have been renamed
		if f := all.current[old.settings.Name]; f != nil {
			successors = []*follower{f}
		}
		needed := old.worked.Load() &&
			slices.ContainsFunc(successors, func(f *follower) bool { return !f.worked.Load() && !f.lacksRoom.Load() })
		if !needed {
			old.stop()
		}
		return !needed
	})
}

// Handle implements feature.Feature.
func (*Followers) Handle(feature.Client, *feature.Command) bool { return false }

// Close implements feature.Feature.
func (all *Followers) Close() { all.tasks.Close() }

// Health reports on each feed. One that another proxy follows is in order.
func (all *Followers) Health() (checks []feature.Check) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(all.current)) {
		checks = append(checks, feature.Check{Name: "feed " + name, Err: all.current[name].status.health()})
	}
	return checks
}

var (
	followingDesc = prometheus.NewDesc("cacheproxy_feed_following", "1 on the proxy that follows the source's changes.", []string{"source"}, nil)
	lagDesc       = prometheus.NewDesc("cacheproxy_feed_lag_seconds",
		"On the follower, how far the cache is behind the database; elsewhere, the time since a follower last reported.",
		[]string{"source"}, nil)
)

func (all *Followers) collect(out chan<- prometheus.Metric) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for name, f := range all.current {
		lag, following := f.status.lag()
		for _, old := range all.outgoing {
			if _, oldFollows := old.status.lag(); old.settings.Name == name && oldFollows {
				following = true
			}
		}
		value := 0.0
		if following {
			value = 1
		}
		out <- prometheus.MustNewConstMetric(followingDesc, prometheus.GaugeValue, value, name)
		out <- prometheus.MustNewConstMetric(lagDesc, prometheus.GaugeValue, lag.Seconds(), name)
	}
}
