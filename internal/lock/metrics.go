package lock

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type ruleMetrics struct {
	granted, busy, wokenByRelease, wokenByTimer     prometheus.Counter
	releases, lost, renewals, maxHeld, unreplicated prometheus.Counter
	waiters, watchdogs                              prometheus.Gauge
	waitTime                                        prometheus.Observer
}

// newMetrics registers the metrics, and returns a function that gives a rule its own.
func newMetrics(registry prometheus.Registerer) func(rule string) ruleMetrics {
	const prefix = "cacheproxy_lock_"
	factory, byRule := promauto.With(registry), []string{"rule"}
	counter := func(name, help string, labels ...string) func(...string) prometheus.Counter {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: prefix + name, Help: help}, append(labels, "rule")).WithLabelValues
	}
	gauge := func(name, help string) func(...string) prometheus.Gauge {
		return factory.NewGaugeVec(prometheus.GaugeOpts{Name: prefix + name, Help: help}, byRule).WithLabelValues
	}
	acquires := counter("acquires_total", "LOCK.ACQUIRE commands, by whether the lock was granted or busy.", "outcome")
	wakeups := counter("wakeups_total", "Attempts by a waiter, after word of a release or on a timer.", "cause")
	releases := counter("releases_total", "Locks that their owner released.")
	lost := counter("lost_total", "Extensions and releases by an owner who did not hold the lock.")
	renewals := counter("renewals_total", "Leases that a watchdog renewed.")
	maxHeld := counter("max_hold_total", "Watchdogs that gave up at max_hold.")
	unreplicated := counter("unreplicated_total", "Grants and extensions that too few replicas confirmed.")
	waiters := gauge("waiters", "Clients in LOCK.ACQUIRE with WAIT.")
	watchdogs := gauge("watchdogs", "Locks that are being renewed.")
	waitTime := factory.NewHistogramVec(prometheus.HistogramOpts{
		Name: prefix + "wait_seconds", Help: "Time that LOCK.ACQUIRE with WAIT took, whatever its outcome.",
		Buckets: prometheus.ExponentialBuckets(.001, 4, 9),
	}, byRule)
	return func(rule string) ruleMetrics {
		return ruleMetrics{
			granted:        acquires("granted", rule),
			busy:           acquires("busy", rule),
			wokenByRelease: wakeups("release", rule),
			wokenByTimer:   wakeups("timer", rule),
			releases:       releases(rule),
			lost:           lost(rule),
			renewals:       renewals(rule),
			maxHeld:        maxHeld(rule),
			unreplicated:   unreplicated(rule),
			waiters:        waiters(rule),
			watchdogs:      watchdogs(rule),
			waitTime:       waitTime.WithLabelValues(rule),
		}
	}
}
