package backend

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"strings"

	"github.com/cacheproxy/cacheproxy/policy"
)

// errTimedOut is the cause of a context that the source's timeout has ended.
var errTimedOut = errors.New("timed out")

// interruption says where work stood when its context ended.
type interruption string

const (
	awaitingTurn   interruption = "waiting for a turn"
	awaitingAnswer interruption = "waiting for an answer"
)

func (i interruption) Error() string { return string(i) }

// gate bounds how much work is done at once on a source, and how long a caller waits for it.
type gate struct {
	settings *policy.Source
	lifetime context.Context // ends at Close
	share    *share
}

// timed gives do the source's timeout, and puts its error in the form that callers are promised.
func (g *gate) timed(caller context.Context, do func(context.Context) error) error {
	ctx, cancel := context.WithTimeoutCause(caller, g.settings.Timeout, errTimedOut)
	defer cancel()
	defer context.AfterFunc(g.lifetime, cancel)()

	err := do(ctx)
	doing, interrupted := errors.AsType[interruption](err)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, ErrNotFound):
		return ErrNotFound
	case !interrupted:
	case g.lifetime.Err() != nil:
		err = errClosed
	case caller.Err() != nil:
		err = caller.Err()
	case doing == awaitingTurn:
		err = timeoutError(fmt.Sprintf("timed out after %v %s (%d at once)", g.settings.Timeout, doing, g.share.of.size))
	default:
		err = timeoutError(fmt.Sprintf("timed out after %v %s", g.settings.Timeout, doing))
	}
	return &sourceError{g.settings.Name, err}
}

// run returns an interruption when ctx ends, whatever work does. The slot stays taken until work
// has returned, so that work which is slow to stop still counts against the limit.
func (g *gate) run(ctx context.Context, work func(context.Context) error) error {
	if !g.share.acquire(ctx) {
		return awaitingTurn
	}
	done := make(chan error, 1)
	go g.serve(ctx, work, done)
	select {
	case err := <-done:
		if err == nil || ctx.Err() == nil { // else it was cut short, even if it says "not found"
			return err
		}
	case <-ctx.Done():
	}
	return awaitingAnswer
}

func (g *gate) serve(ctx context.Context, work func(context.Context) error, done chan<- error) {
	err := errors.New("the loader ended its goroutine")
	defer func() {
		if cause := recover(); cause != nil {
			slog.Error("loader panicked", "source", g.settings.Name, "panic", cause, "stack", string(debug.Stack()))
			err = fmt.Errorf("the loader panicked: %v", cause)
		}
		g.share.release()
		done <- err
	}()
	// Checked with the slot taken: work either is seen by drain, or does not start.
	if g.lifetime.Err() != nil {
		err = errClosed
		return
	}
	err = work(ctx)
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
