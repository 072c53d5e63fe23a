package backend

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"strings"

	"golang.org/x/sync/semaphore"

	"github.com/cacheproxy/cacheproxy/policy"
)

// gate bounds how much work a source does at once, and how long its caller waits for it.
type gate struct {
	settings *policy.Source
	lifetime context.Context // ends at Close
	size     int
	slots    *semaphore.Weighted
}

// run returns at the timeout, whatever work does. The slot stays taken until work has returned,
// so that work which is slow to stop still counts against the limit.
func (g *gate) run(caller context.Context, work func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(caller, g.settings.Timeout)
	defer cancel()
	defer context.AfterFunc(g.lifetime, cancel)()

	if g.slots.Acquire(ctx, 1) != nil {
		return g.interrupted(caller, fmt.Sprintf("waiting for a turn (%d at once)", g.size))
	}
	done := make(chan error, 1)
	go g.serve(ctx, work, done)
	select {
	case err := <-done:
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil: // whatever work says, even "not found", it was cut short
		case errors.Is(err, ErrNotFound):
			return ErrNotFound
		default:
			return &sourceError{g.settings.Name, err}
		}
	case <-ctx.Done():
	}
	return g.interrupted(caller, "waiting for an answer")
}

func (g *gate) serve(ctx context.Context, work func(context.Context) error, done chan<- error) {
	err := errors.New("the loader ended its goroutine")
	defer func() {
		if cause := recover(); cause != nil {
			slog.Error("loader panicked", "source", g.settings.Name, "panic", cause, "stack", string(debug.Stack()))
			err = fmt.Errorf("the loader panicked: %v", cause)
		}
		g.slots.Release(1)
		done <- err
	}()
	// Checked with the slot taken: work either is seen by drain, or does not start.
	if g.lifetime.Err() != nil {
		err = errClosed
		return
	}
	err = work(ctx)
}

func (g *gate) interrupted(caller context.Context, doing string) error {
	cause := caller.Err()
	switch {
	case g.lifetime.Err() != nil:
		cause = errClosed
	case cause == nil:
		cause = timeoutError(fmt.Sprintf("timed out after %v %s", g.settings.Timeout, doing))
	}
	return &sourceError{g.settings.Name, cause}
}

// drain waits until no work is running.
func (g *gate) drain() {
	if g.slots.Acquire(context.Background(), int64(g.size)) == nil {
		g.slots.Release(int64(g.size))
	}
}

type timeoutError string

func (e timeoutError) Error() string { return string(e) }
func (timeoutError) Unwrap() error   { return context.DeadlineExceeded }

type sourceError struct {
	name  string
	cause error
}

// Error is one line, as it ends up in a Redis error reply.
func (e *sourceError) Error() string {
	return "source " + e.name + ": " + strings.Join(strings.Fields(e.cause.Error()), " ")
}

func (e *sourceError) Unwrap() error { return e.cause }
