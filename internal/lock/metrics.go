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
	acquires := m.Counter("cacheproxy_lock_acquires_total", "LOCK.ACQUIRE commands. outcome is granted or busy. rule is empty for a lock under no rule.", "outcome", "rule")
	wakeups := m.Counter("cacheproxy_lock_wakeups_total", "Further attempts to take a lock by clients in LOCK.ACQUIRE with WAIT. cause is release (one was announced, or the proxy has just subscribed to the announcements) or timer.", "cause", "rule")
	releases := m.Counter("cacheproxy_lock_releases_total", "Locks that their owner released.", "rule")
	lost := m.Counter("cacheproxy_lock_lost_total", "Extensions and releases by an owner who did not hold the lock. They are a sign that the lock's ttl is too short.", "rule")
	renewals := m.Counter("cacheproxy_lock_renewals_total", "Renewals of a lock by its watchdog.", "rule")
	maxHeld := m.Counter("cacheproxy_lock_max_hold_total", "Watchdogs that stopped renewing their lock because it had been held for max_hold.", "rule")
	unreplicated := m.Counter("cacheproxy_lock_unreplicated_total", "Grants and extensions of a lock that fewer replicas confirmed than the rule's setting replicas asks for.", "rule")
	waiters := m.Gauge("cacheproxy_lock_waiters", "Clients that are waiting in LOCK.ACQUIRE with WAIT.", "rule")
	watchdogs := m.Gauge("cacheproxy_lock_watchdogs", "Locks that a watchdog is renewing for their owner.", "rule")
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
