package cache

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/cacheproxy/cacheproxy/internal/local"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/policy"
)

type metrics struct {
	hits, negativeHits, localHits          *stats.PerRule
	misses, coalesced, loads, refreshes    *prometheus.CounterVec
	voided, refused, errors, invalidations *prometheus.CounterVec
	holds, clears                          *prometheus.CounterVec
	holdPaused                             *prometheus.GaugeVec
	loadTime                               *prometheus.HistogramVec
}

type ruleMetrics struct {
	hits, negativeHits, localHits          *stats.Counter
	misses, coalesced, loads, refreshes    prometheus.Counter
	voided, refused, errors, invalidations prometheus.Counter
	holdsFilled, holdsLapsed               prometheus.Counter
	holdPaused                             prometheus.Gauge
	loadTime                               prometheus.Observer
}

func newMetrics(registry prometheus.Registerer) *metrics {
	factory := promauto.With(registry)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, append([]string{"rule"}, labels...))
	}
	return &metrics{
		hits:          stats.NewPerRule(registry, "cacheproxy_hits_total", "Reads that found their key cached."),
		negativeHits:  stats.NewPerRule(registry, "cacheproxy_negative_hits_total", "Reads answered by a negative entry."),
		localHits:     stats.NewPerRule(registry, "cacheproxy_local_hits_total", "Hits and negative hits that were answered from the proxy's memory."),
		misses:        counter("cacheproxy_misses_total", "Reads that found neither a value nor a negative entry."),
		coalesced:     counter("cacheproxy_coalesced_total", "Misses that were answered by another reader's load."),
		loads:         counter("cacheproxy_loads_total", "Loads from a source; under cache-aside, nils given to the application."),
		refreshes:     counter("cacheproxy_refreshes_total", "Loads that began while the entry was still cached."),
		voided:        counter("cacheproxy_voided_fills_total", "Loads that were not stored because their key was written meanwhile."),
		refused:       counter("cacheproxy_refused_fills_total", "Loads that were not stored because Redis refused, as when out of memory."),
		errors:        counter("cacheproxy_load_errors_total", "Loads that failed."),
		invalidations: counter("cacheproxy_invalidations_total", "Keys deleted by also_invalidate or invalidate_on."),
		holds:         counter("cacheproxy_holds_total", "Cache-aside reads that were held, by whether the fill came in time.", "outcome"),
		clears:        counter("cacheproxy_rule_clears_total", "Times that every key of the rule was deleted, by invalidate_on or because Redis had lost invalidations."),
		holdPaused: factory.NewGaugeVec(prometheus.GaugeOpts{
			Name: "cacheproxy_hold_paused", Help: "1 while a rule holds nobody because its leases are seldom filled.",
		}, []string{"rule"}),
		loadTime: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "cacheproxy_load_seconds", Help: "Time that loads took, queueing included; under cache-aside, from a lease to its fill.",
			Buckets: []float64{.0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10},
		}, []string{"rule"}),
	}
}

func (m *metrics) forRule(rule *policy.Rule) ruleMetrics {
	name := rule.Name
	r := ruleMetrics{
		hits:          m.hits.For(name),
		misses:        m.misses.WithLabelValues(name),
		coalesced:     m.coalesced.WithLabelValues(name),
		loads:         m.loads.WithLabelValues(name),
		refreshes:     m.refreshes.WithLabelValues(name),
		invalidations: m.invalidations.WithLabelValues(name),
		loadTime:      m.loadTime.WithLabelValues(name),
	}
	if rule.InvalidateOn != nil {
		m.clears.WithLabelValues(name)
	}
	if rule.Local > 0 {
		r.localHits = m.localHits.For(name)
	}
	if rule.Kind == policy.ReadThrough {
		r.negativeHits = m.negativeHits.For(name)
		r.voided, r.refused, r.errors = m.voided.WithLabelValues(name), m.refused.WithLabelValues(name), m.errors.WithLabelValues(name)
	} else {
		r.holdsFilled, r.holdsLapsed = m.holds.WithLabelValues(name, "filled"), m.holds.WithLabelValues(name, "lapsed")
		r.holdPaused = m.holdPaused.WithLabelValues(name)
		r.holdPaused.Set(0)
	}
	return r
}

func (c *Cache) registerCopyMetrics(registry prometheus.Registerer) {
	gauge := func(name, help string, value func(*local.Copies) float64) {
		promauto.With(registry).NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 {
			if copies := c.copies.Load(); copies != nil {
				return value(copies)
			}
			return 0
		})
	}
	gauge("cacheproxy_local_bytes", "Memory that local copies take, as counted against local_memory.", (*local.Copies).Bytes)
	gauge("cacheproxy_local_tracking", "Share of the primaries that report their changes. The others' keys have no local copies.", (*local.Copies).Following)
}
