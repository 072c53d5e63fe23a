package lock

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	acquires, wakeups                               *prometheus.CounterVec
	releases, lost, renewals, maxHeld, unreplicated *prometheus.CounterVec
	waiters, watchdogs                              *prometheus.GaugeVec
	waitTime                                        *prometheus.HistogramVec
}

type ruleMetrics struct {
	granted, busy, wokenByRelease, wokenByTimer     prometheus.Counter
	releases, lost, renewals, maxHeld, unreplicated prometheus.Counter
	waiters, watchdogs                              prometheus.Gauge
	waitTime                                        prometheus.Observer
}

func newMetrics(registry prometheus.Registerer) *metrics {
	const prefix = "cacheproxy_lock_"
	factory, byRule := promauto.With(registry), []string{"rule"}
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: prefix + name, Help: help}, append(labels, "rule"))
	}
	gauge := func(name, help string) *prometheus.GaugeVec {
		return factory.NewGaugeVec(prometheus.GaugeOpts{Name: prefix + name, Help: help}, byRule)
	}
	return &metrics{
		acquires:     counter("acquires_total", "LOCK.ACQUIRE commands, by whether the lock was granted or busy.", "outcome"),
		wakeups:      counter("wakeups_total", "Attempts by a waiter, after word of a release or on a timer.", "cause"),
		releases:     counter("releases_total", "Locks that their owner released."),
		lost:         counter("lost_total", "Extensions and releases by an owner who did not hold the lock."),
		renewals:     counter("renewals_total", "Leases that a watchdog renewed."),
		maxHeld:      counter("max_hold_total", "Watchdogs that gave up at max_hold."),
		unreplicated: counter("unreplicated_total", "Grants and extensions that too few replicas confirmed."),
		waiters:      gauge("waiters", "Clients in LOCK.ACQUIRE with WAIT."),
		watchdogs:    gauge("watchdogs", "Locks that are being renewed."),
		waitTime: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: prefix + "wait_seconds", Help: "Time that LOCK.ACQUIRE with WAIT took, whatever its outcome.",
			Buckets: prometheus.ExponentialBuckets(.001, 4, 9),
		}, byRule),
	}
}

func (m *metrics) forRule(name string) ruleMetrics {
	return ruleMetrics{
		granted:        m.acquires.WithLabelValues("granted", name),
		busy:           m.acquires.WithLabelValues("busy", name),
		wokenByRelease: m.wakeups.WithLabelValues("release", name),
		wokenByTimer:   m.wakeups.WithLabelValues("timer", name),
		releases:       m.releases.WithLabelValues(name),
		lost:           m.lost.WithLabelValues(name),
		renewals:       m.renewals.WithLabelValues(name),
		maxHeld:        m.maxHeld.WithLabelValues(name),
		unreplicated:   m.unreplicated.WithLabelValues(name),
		waiters:        m.waiters.WithLabelValues(name),
		watchdogs:      m.watchdogs.WithLabelValues(name),
		waitTime:       m.waitTime.WithLabelValues(name),
	}
}
