package cache

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/feature"
)

var (
	followingDesc = prometheus.NewDesc("cacheproxy_feed_following", "1 on the proxy that follows the source's changes.", []string{"source"}, nil)
	lagDesc       = prometheus.NewDesc("cacheproxy_feed_lag_seconds",
		"On the follower, the age of the oldest commit whose keys are not deleted yet; elsewhere, the time since a follower last reported.",
		[]string{"source"}, nil)
)

// followers runs a follower for each feed of the rules in force, and reports on them.
type followers struct {
	clears *prometheus.CounterVec

	mu       sync.Mutex
	bySource map[string]*follower
	tasks    *feature.Tasks
}

func newFollowers(registry prometheus.Registerer) *followers {
	all := &followers{tasks: feature.NewTasks(), clears: promauto.With(registry).NewCounterVec(prometheus.CounterOpts{
		Name: "cacheproxy_rule_clears_total", Help: "Times that invalidate_on deleted every key of the rule.",
	}, []string{"rule"})}
	registry.MustRegister(all)
	return all
}

// start replaces the followers with those of s. Where the rules delete the same keys, the new one goes on from the old one's mark.
func (all *followers) start(s *ruleset) {
	all.stop()
	all.mu.Lock()
	defer all.mu.Unlock()
	old, tasks := all.bySource, feature.NewTasks()
	all.bySource, all.tasks = map[string]*follower{}, tasks
	for source, feed := range backend.Feeds(s.config) {
		f := newFollower(s, source, feed)
		if before := old[source]; before != nil {
			f.problem = before.problem // a reload must not make a ready proxy unready
		}
		all.bySource[source] = f
		tasks.Go(func() { f.run(tasks.Context()) })
	}
	for _, r := range s.config.Rules {
		if r.InvalidateOn != nil {
			all.clears.WithLabelValues(r.Name)
		}
	}
}

func (all *followers) stop() {
	all.mu.Lock()
	tasks := all.tasks
	all.mu.Unlock()
	tasks.Close()
}

func (all *followers) running() map[string]*follower {
	all.mu.Lock()
	defer all.mu.Unlock()
	return all.bySource
}

// Health reports on each feed. One that another proxy follows is in order.
func (c *Cache) Health() (checks []feature.Check) {
	running := c.followers.running()
	for _, source := range slices.Sorted(maps.Keys(running)) {
		f := running[source]
		f.mu.Lock()
		checks = append(checks, feature.Check{Name: "feed " + source, Err: cmp.Or(f.problem, f.silence())})
		f.mu.Unlock()
	}
	return checks
}

// Describe implements prometheus.Collector.
func (all *followers) Describe(out chan<- *prometheus.Desc) {
	out <- followingDesc
	out <- lagDesc
}

// Collect implements prometheus.Collector.
func (all *followers) Collect(out chan<- prometheus.Metric) {
	for source, f := range all.running() {
		f.mu.Lock()
		following, lag := 0.0, time.Since(f.heard)
		if f.current != nil {
			following, lag = 1, f.current.backlog.lag()
		}
		f.mu.Unlock()
		out <- prometheus.MustNewConstMetric(followingDesc, prometheus.GaugeValue, following, source)
		out <- prometheus.MustNewConstMetric(lagDesc, prometheus.GaugeValue, lag.Seconds(), source)
	}
}
