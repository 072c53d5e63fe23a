// Package wake has the signals between goroutines that never block, and the waits that a context cuts short.
package wake

import (
	"context"
	"time"
)

// Signal puts a signal in a channel with a buffer of one, unless a signal is there already.
func Signal(waiter chan<- struct{}) {
	select {
	case waiter <- struct{}{}:
	default:
	}
}

// Happened reports whether event is closed or holds a signal. It takes the signal, and does not block.
func Happened(event <-chan struct{}) bool {
	select {
	case <-event:
		return true
	default:
		return false
	}
}

// Await returns work's result, or ctx's error if ctx ends first. work then goes on in the background.
func Await[T any](ctx context.Context, work func() T) (result T, _ error) {
	done := make(chan T, 1)
	go func() { done <- work() }()
	select {
	case result = <-done:
		return result, nil
	case <-ctx.Done():
		return result, ctx.Err()
	}
}

// Sleep waits for d. It reports false if ctx ends first.
func Sleep(ctx context.Context, d time.Duration) bool { return SleepUnless(ctx, d, nil) }

// SleepUnless is a Sleep that a signal cuts short.
func SleepUnless(ctx context.Context, d time.Duration, signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Every is for a loop whose body runs at once, and again after each pause, until ctx ends.
func Every(ctx context.Context, pause time.Duration) func(body func() bool) {
	return func(body func() bool) {
		for body() && Sleep(ctx, pause) {
		}
	}
}
