package source

import (
	"fmt"
	"sync"
	"time"
)

const (
	failuresToOpen = 10
	// probeInterval is the time from a failure to the next probe. While a probe is unanswered, the next waits twice as long.
	probeInterval = 500 * time.Millisecond
	// probeWait is how long other loads wait for a probe's result. Without that wait, the first burst
	// after an outage would get errors for every key but the probe's.
	probeWait = 100 * time.Millisecond
	// failureMemory is the time after the last failure at which the count starts again.
	failureMemory = 10 * time.Second
)

// breaker is a rule's circuit breaker. After failuresToOpen failures in a row it is open, and refuses loads at once.
// It then lets one load through now and then as a probe, whose success closes it.
//
// Only what says that the source is unhealthy counts as a failure, such as a lost connection or a missing table.
// A timeout or a [backend.ErrRejected] does not, so that no choice of keys can shut out the others.
// A database that hangs is found by [Loader.checkSilence] instead.
type breaker struct {
	mu          sync.Mutex
	failures    int // in a row
	lastFailure error
	failedAt    time.Time
	// While the breaker is open, loads are refused at once from shutFrom until nextProbe. Before shutFrom they wait for a probe.
	shutFrom, nextProbe time.Time
}

// refusal returns nil while the breaker is closed. The caller holds mu.
func (b *breaker) refusal() error {
	if b.failures > 0 && time.Since(b.failedAt) > failureMemory {
		b.failures = 0
	}
	if b.failures < failuresToOpen {
		return nil
	}
	return refusal(fmt.Sprintf("not tried, as this rule's loads keep failing (circuit breaker open): %v", b.lastFailure))
}

// check returns a refusal while the breaker is open.
func (b *breaker) check() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.refusal()
}

// admit returns a refusal for a new load that can neither be a probe nor wait for one.
func (b *breaker) admit() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.refusal(); err != nil && !time.Now().Before(b.shutFrom) && time.Now().Before(b.nextProbe) {
		return err
	}
	return nil
}

// allow reports whether a query may be sent now, and whether as a probe.
func (b *breaker) allow() (allowed, probe bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.refusal() == nil {
		return true, false
	}
	now := time.Now()
	if now.Before(b.nextProbe) {
		return false, false
	}
	b.shutFrom, b.nextProbe = now.Add(probeWait), now.Add(2*probeInterval)
	return true, true
}

// answered closes the breaker after a success. A rejected key says nothing of the source, so the next probe may go at once.
func (b *breaker) answered(success bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.nextProbe = (time.Time{}); success {
		b.failures = 0
	}
}

// failed adds times to the count of failures, and keeps err for the refusals.
func (b *breaker) failed(err error, times int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	_ = b.refusal() // It forgets old failures.
	now := time.Now()
	b.failures, b.lastFailure, b.failedAt = b.failures+times, err, now
	b.shutFrom, b.nextProbe = now, now.Add(probeInterval)
}
