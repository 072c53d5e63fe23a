package source

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/sony/gobreaker/v2"
)

const (
	failuresToOpen = 10
	// probeInterval is how long the breaker stays open, and how long an unanswered probe puts off the next.
	probeInterval = 500 * time.Millisecond
	// probeWait is how long other loads wait for a probe's verdict, so that the first burst
	// after an outage is not refused but for one key.
	probeWait = 100 * time.Millisecond
	// failureMemory is how long failures count when nothing has been tried since.
	failureMemory = 10 * time.Second
)

// errNoVerdict is the outcome of a load that says nothing of the source's health.
var errNoVerdict = errors.New("no verdict")

// breaker refuses a rule's loads while they keep failing, but for a probe now and then.
type breaker struct {
	mu          sync.Mutex
	circuit     *gobreaker.TwoStepCircuitBreaker[struct{}]
	lastFailure error // nil since the last reset
	failedAt    time.Time
	probing     context.Context // ends when the latest probe is no longer worth waiting for
}

func newBreaker() *breaker {
	b := &breaker{}
	b.reset()
	return b
}

func (b *breaker) reset() {
	b.lastFailure = nil
	b.circuit = gobreaker.NewTwoStepCircuitBreaker[struct{}](gobreaker.Settings{
		Timeout:     probeInterval,
		ReadyToTrip: func(counts gobreaker.Counts) bool { return counts.ConsecutiveFailures >= failuresToOpen },
		IsExcluded:  func(err error) bool { return errors.Is(err, errNoVerdict) },
	})
}

// state forgets old failures first. The caller holds mu.
func (b *breaker) state() gobreaker.State {
	if b.lastFailure != nil && time.Since(b.failedAt) > failureMemory {
		b.reset()
	}
	return b.circuit.State()
}

// check returns a refusal unless the breaker is closed.
func (b *breaker) check() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.state() == gobreaker.StateClosed {
		return nil
	}
	return b.refusal()
}

func (b *breaker) refusal() error {
	return refusal(fmt.Sprintf("not tried, as this rule's loads keep failing (circuit breaker open): %v", b.lastFailure))
}

// attempt is one query that the breaker has let through.
type attempt struct {
	isProbe bool
	// report takes the outcome: nil, errNoVerdict or the failure.
	report func(outcome error)
}

func (b *breaker) allow(ctx context.Context) (attempt, error) {
	a, probing, err := b.try()
	if probing == nil {
		return a, err
	}
	select {
	case <-probing.Done():
	case <-ctx.Done():
		return a, awaitingTurn
	}
	a, _, err = b.try()
	return a, err
}

// try also returns the running probe, if that is what stands in the way.
func (b *breaker) try() (_ attempt, probing context.Context, _ error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.state()
	done, err := b.circuit.Allow()
	switch {
	case errors.Is(err, gobreaker.ErrTooManyRequests):
		return attempt{}, b.probing, b.refusal()
	case err != nil:
		return attempt{}, nil, b.refusal()
	case b.circuit.State() == gobreaker.StateClosed:
		return attempt{report: func(outcome error) { b.record(done, outcome) }}, nil, nil
	}
	return b.probe(done), nil, nil
}

// probe counts a query that hangs as failed after probeInterval, so that the next probe need not wait
// for its timeout. If the query was only slow, its success still closes the breaker.
func (b *breaker) probe(done func(error)) attempt {
	var dismiss context.CancelFunc
	b.probing, dismiss = context.WithTimeout(context.Background(), probeWait)
	overdue := time.AfterFunc(probeInterval, func() { b.record(done, errors.New("the last probe has had no answer")) })
	return attempt{isProbe: true, report: func(outcome error) {
		defer dismiss()
		if overdue.Stop() {
			b.record(done, outcome)
		} else if outcome == nil {
			b.mu.Lock()
			defer b.mu.Unlock()
			b.reset()
		}
	}}
}

func (b *breaker) record(done func(error), outcome error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if outcome != nil && !errors.Is(outcome, errNoVerdict) {
		b.lastFailure, b.failedAt = outcome, time.Now()
	}
	done(outcome)
}
