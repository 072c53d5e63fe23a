package base

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Stats are one rule's series. Those that do not apply to its kind are nil.
type Stats struct {
	Hits, NegativeHits, LocalHits          *stats.Counter
	Misses, Coalesced, Loads, Refreshes    prometheus.Counter
	Voided, Refused, Errors, Invalidations prometheus.Counter
	AsideStats
	LoadTime prometheus.Observer
	Cleared  func() // its series starts at the first call, unless the rule has invalidate_on
}

// AsideStats are the series that only a cache-aside rule has.
type AsideStats struct {
	HoldsFilled, HoldsLapsed     prometheus.Counter
	Skipped                      struct{ Unfilled, SlowLoad, SharedConnection, Pool, Backoff, Deleted prometheus.Counter }
	HoldPaused, LearnedLoad      prometheus.Gauge
	FilledShapes, UnfilledShapes prometheus.Gauge
}

// NewStats registers the metrics of all cache rules, and returns the function that gives one rule's.
func NewStats(registry prometheus.Registerer) func(*policy.Rule) Stats {
	factory := promauto.With(registry)
	counter := func(name, help string, labels ...string) func(...string) prometheus.Counter {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, append([]string{"rule"}, labels...)).WithLabelValues
	}
	hits := stats.NewPerRule(registry, "cacheproxy_hits_total", "Reads that found their key cached.")
	negativeHits := stats.NewPerRule(registry, "cacheproxy_negative_hits_total", "Reads answered by a negative entry.")
	localHits := stats.NewPerRule(registry, "cacheproxy_local_hits_total", "Hits and negative hits that were answered from the proxy's memory.")
	misses := counter("cacheproxy_misses_total", "Reads that found neither a value nor a negative entry.")
	coalesced := counter("cacheproxy_coalesced_total", "Misses that were answered by another reader's load.")
	loads := counter("cacheproxy_loads_total", "Loads from a source; under cache-aside, nils given to the application.")
	refreshes := counter("cacheproxy_refreshes_total", "Loads that began while the entry was still cached.")
	voided := counter("cacheproxy_voided_fills_total", "Loads that were not stored because their key was written meanwhile.")
	refused := counter("cacheproxy_refused_fills_total", "Loads that were not stored because Redis refused, as when out of memory.")
	failed := counter("cacheproxy_load_errors_total", "Loads that failed.")
	invalidations := counter("cacheproxy_invalidations_total", "Keys deleted by also_invalidate, invalidate_on or Proxy.Invalidate.")
	holds := counter("cacheproxy_holds_total", "Cache-aside reads that were held, by whether the fill came in time.", "outcome")
	clears := counter("cacheproxy_rule_clears_total", "Times that every key of the rule was deleted, by invalidate_on or because Redis had lost invalidations.")
	skipped := counter("cacheproxy_holds_skipped_total", "Cache-aside reads that got nil during another's load, by why they were not held.", "reason")
	gauge := func(name, help string, labels ...string) func(...string) prometheus.Gauge {
		return factory.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, append([]string{"rule"}, labels...)).WithLabelValues
	}
	holdPaused := gauge("cacheproxy_hold_paused", "1 while every key shape that a rule knows is seldom filled in time.")
	shapes := gauge("cacheproxy_learned_shapes", "Key shapes of a cache-aside rule, by whether their misses are filled.", "state")
	learnedLoad := gauge("cacheproxy_learned_load_seconds", "The usual load time of the key shape that a cache-aside rule last saw filled.")
	loadTime := factory.NewHistogramVec(prometheus.HistogramOpts{
		Name: "cacheproxy_load_seconds", Help: "Time that loads took, queueing included; under cache-aside, from a nil to its fill.",
		Buckets: []float64{.0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10},
	}, []string{"rule"})

	return func(rule *policy.Rule) Stats {
		name := rule.Name
		s := Stats{
			Hits: hits.For(name), Misses: misses(name), Coalesced: coalesced(name), Loads: loads(name), Refreshes: refreshes(name),
			Invalidations: invalidations(name), LoadTime: loadTime.WithLabelValues(name), Cleared: func() { clears(name).Inc() },
		}
		if rule.InvalidateOn != nil {
			clears(name)
		}
		if rule.Local > 0 {
			s.LocalHits = localHits.For(name)
		}
		if rule.Kind == policy.ReadThrough {
			s.NegativeHits, s.Voided, s.Refused, s.Errors = negativeHits.For(name), voided(name), refused(name), failed(name)
		} else {
			s.HoldsFilled, s.HoldsLapsed, s.HoldPaused = holds(name, "filled"), holds(name, "lapsed"), holdPaused(name)
			s.Voided, s.LearnedLoad = voided(name), learnedLoad(name)
			s.FilledShapes, s.UnfilledShapes = shapes(name, "filled"), shapes(name, "unfilled")
			s.Skipped.Unfilled, s.Skipped.SlowLoad = skipped(name, "unfilled"), skipped(name, "slow_load")
			s.Skipped.SharedConnection, s.Skipped.Pool = skipped(name, "shared_connection"), skipped(name, "pool")
			s.Skipped.Backoff, s.Skipped.Deleted = skipped(name, "backoff"), skipped(name, "deleted")
		}
		return s
	}
}
