package lock

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/stats"
)

type ruleMetrics struct {
	granted, busy, wokenByRelease, wokenByTimer     prometheus.Counter
	releases, lost, renewals, maxHeld, unreplicated prometheus.Counter
	waiters, watchdogs                              prometheus.Gauge
	waitTime                                        prometheus.Observer
}

// newMetrics registers the metrics, and returns a function that gives a rule its own.
func newMetrics(m stats.Metrics) func(rule string) ruleMetrics {
	acquires := m.Counter("cacheproxy_lock_acquires_total", "LOCK.ACQUIRE commands, by whether the lock was granted or busy.", "outcome", "rule")
	wakeups := m.Counter("cacheproxy_lock_wakeups_total", "Attempts by a waiter, after word of a release or on a timer.", "cause", "rule")
	releases := m.Counter("cacheproxy_lock_releases_total", "Locks that their owner released.", "rule")
	lost := m.Counter("cacheproxy_lock_lost_total", "Extensions and releases by an owner who did not hold the lock.", "rule")
	renewals := m.Counter("cacheproxy_lock_renewals_total", "Leases that a watchdog renewed.", "rule")
	maxHeld := m.Counter("cacheproxy_lock_max_hold_total", "Watchdogs that gave up at max_hold.", "rule")
	unreplicated := m.Counter("cacheproxy_lock_unreplicated_total", "Grants and extensions that too few replicas confirmed.", "rule")
	waiters := m.Gauge("cacheproxy_lock_waiters", "Clients in LOCK.ACQUIRE with WAIT.", "rule")
	watchdogs := m.Gauge("cacheproxy_lock_watchdogs", "Locks that are being renewed.", "rule")
	waitTime := m.Histogram("cacheproxy_lock_wait_seconds", "Time that LOCK.ACQUIRE with WAIT took, whatever its outcome.", prometheus.ExponentialBuckets(.001, 4, 9))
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
			waitTime:       waitTime(rule),
		}
	}
}
