package base

import (
	"sync"

	"github.com/prometheus/client_golang/prometheus"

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
	LastLoad *stats.LastLoad
	Cleared  func() // counts a clear of the rule; without invalidate_on, the first call creates the series
}

// AsideStats are the series that only a cache-aside rule has.
type AsideStats struct {
	HoldsFilled, HoldsLapsed, SlowLoads prometheus.Counter
	Skipped                             struct{ SharedConnection, Paused, Deleted prometheus.Counter }
	PausedShapes                        prometheus.Gauge
	// These are nil without max_loads.
	QueuedLoads  prometheus.Gauge
	RefusedLoads prometheus.Counter
}

// NewStats registers the metrics of all cache rules, and returns the function that gives one rule's.
func NewStats(m stats.Metrics) func(*policy.Rule) Stats {
	hits := m.HotCounter("cacheproxy_hits_total", "Reads that found their key cached. A read that is held for another client's fill counts as a miss.")
	negativeHits := m.HotCounter("cacheproxy_negative_hits_total", "Reads answered by a negative entry, which records that the source has no row for the key.")
	localHits := m.HotCounter("cacheproxy_local_hits_total", "Hits and negative hits that were answered from the proxy's memory.")
	misses := m.Counter("cacheproxy_misses_total", "Reads that found neither a value nor a negative entry.", "rule")
	coalesced := m.Counter("cacheproxy_coalesced_total", "Misses that another reader's load answered, so that they needed no load of their own.", "rule")
	loads := m.Counter("cacheproxy_loads_total", "Loads from a source. Under cache-aside, nils given to the application, which then loads the key.", "rule")
	refreshes := m.Counter("cacheproxy_refreshes_total", "Loads that began while the entry was still cached. Under cache-aside, nils given before the key expired.", "rule")
	voided := m.Counter("cacheproxy_voided_fills_total", "Loads that were not stored because their key was written meanwhile. Under cache-aside, the application's fills that were dropped for that reason.", "rule")
	refused := m.Counter("cacheproxy_refused_fills_total", "Loads that were not stored because Redis refused, as when out of memory.", "rule")
	failed := m.Counter("cacheproxy_load_errors_total", "Loads from a source that failed.", "rule")
	invalidations := m.Counter("cacheproxy_invalidations_total", "Keys deleted by also_invalidate, invalidate_on or Proxy.Invalidate.", "rule")
	holds := m.Counter("cacheproxy_holds_total", "Cache-aside reads that waited for another client's fill. outcome is filled, or lapsed if no fill came in time.", "rule", "outcome")
	clears := m.Counter("cacheproxy_rule_clears_total", "Times that every key of the rule was deleted: by invalidate_on, or because Redis lost invalidations in a restart or a failover.", "rule")
	skipped := m.Counter("cacheproxy_holds_skipped_total", "Cache-aside reads that got nil at once although another client was loading their key. reason is shared_connection (a wait would have delayed other commands), paused (readers of such keys had waited in vain) or deleted (the key was deleted during the load).", "rule", "reason")
	paused := m.Gauge("cacheproxy_paused_shapes", "Key shapes of a cache-aside rule whose readers are not held, since they have waited in vain.", "rule")
	slow := m.Counter("cacheproxy_slow_loads_total", "Cache-aside loads that took longer than hold while several readers wanted their key.", "rule")
	queued := m.Gauge("cacheproxy_queued_misses", "Cache-aside misses that are waiting because max_loads loads are running.", "rule")
	turnedAway := m.Counter("cacheproxy_refused_misses_total", "Cache-aside misses that got an error, or whose client hung up, while they waited because max_loads loads were running.", "rule")
	loadTime := m.Histogram("cacheproxy_load_seconds", "Time that a load took, queueing included. Under cache-aside, the time from a key's latest nil to its fill.",
		[]float64{.0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10})

	var lastLoads sync.Map

	return func(rule *policy.Rule) Stats {
		name := rule.Name
		s := Stats{
			Hits: hits(name), Misses: misses(name), Coalesced: coalesced(name), Loads: loads(name), Refreshes: refreshes(name),
			Invalidations: invalidations(name), LoadTime: loadTime(name), Cleared: func() { clears(name).Inc() },
		}
		if rule.InvalidateOn != nil {
			clears(name)
		}
		if rule.MaxLoads > 0 {
			s.QueuedLoads, s.RefusedLoads = queued(name), turnedAway(name)
		}
		if rule.Local > 0 {
			s.LocalHits = localHits(name)
		}
		if rule.Kind == policy.ReadThrough {
			s.NegativeHits, s.Voided, s.Refused, s.Errors = negativeHits(name), voided(name), refused(name), failed(name)
			last, _ := lastLoads.LoadOrStore(name, new(stats.LastLoad))
			s.LastLoad = last.(*stats.LastLoad)
		} else {
			s.HoldsFilled, s.HoldsLapsed, s.SlowLoads = holds(name, "filled"), holds(name, "lapsed"), slow(name)
			s.Voided, s.PausedShapes = voided(name), paused(name)
			s.Skipped.SharedConnection, s.Skipped.Paused = skipped(name, "shared_connection"), skipped(name, "paused")
			s.Skipped.Deleted = skipped(name, "deleted")
		}
		return s
	}
}
