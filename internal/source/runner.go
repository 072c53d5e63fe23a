package source

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"

	"github.com/cacheproxy/cacheproxy/backend"
)

var errClosed = errors.New("closed")

// errTimedOut is the cause of a context that the source's timeout has ended.
var errTimedOut = errors.New("timed out")

// interruption says where work stood when its context ended.
type interruption string

const (
	awaitingTurn   interruption = "waiting for a turn"
	awaitingAnswer interruption = "waiting for an answer"
)

func (i interruption) Error() string { return string(i) }

// runner bounds how much of a rule's work runs at once on a source, and how long a caller waits for it.
type runner struct {
	*source
	share *share
}

// onConn runs do on one of the source's connections, within the limit and the timeout.
func (r runner) onConn(ctx context.Context, do func(context.Context, backend.Conn) error) error {
	return r.timed(ctx, func(ctx context.Context) error {
		return r.run(ctx, func(ctx context.Context) error { return r.pool.use(ctx, do) })
	})
}

// timed gives do the source's timeout, and puts its error in the form that callers are promised.
func (r runner) timed(caller context.Context, do func(context.Context) error) error {
	ctx := r.timeouts.enter(caller, r.lifetime, r.settings.Timeout)
	defer r.timeouts.leave(ctx)

	err := do(ctx.Context)
	doing, interrupted := errors.AsType[interruption](err)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, backend.ErrNotFound):
		return backend.ErrNotFound
	case !interrupted:
		return &sourceError{r.settings.Name, err}
	case r.lifetime.Err() != nil:
		err = errClosed
	case caller.Err() != nil:
		err = caller.Err()
	case doing == awaitingTurn:
		err = timeoutError(fmt.Sprintf("timed out after %v %s (%d at once)", r.settings.Timeout, doing, r.share.of.limit()))
	default:
		err = timeoutError(fmt.Sprintf("timed out after %v %s", r.settings.Timeout, doing))
	}
	return &sourceError{r.settings.Name, err}
}

// run returns an interruption when ctx ends, whatever work does. The permit stays taken until work
// has returned, so that work which is slow to stop still counts against the limit.
func (r runner) run(ctx context.Context, work func(context.Context) error) error {
	if !r.share.acquire(ctx) {
		return awaitingTurn
	}
	done := make(chan error, 1)
	go r.serve(ctx, work, done)
	select {
	case err := <-done:
		if err == nil || ctx.Err() == nil { // else it was cut short, even if it says "not found"
			return err
		}
	case <-ctx.Done():
	}
	return awaitingAnswer
}

func (r runner) serve(ctx context.Context, work func(context.Context) error, done chan<- error) {
	err := errors.New("the loader ended its goroutine")
	defer func() {
		if cause := recover(); cause != nil {
			r.log.Error("loader panicked", "source", r.settings.Name, "panic", cause, "stack", string(debug.Stack()))
			err = fmt.Errorf("the loader panicked: %v", cause)
		}
		r.share.release()
		done <- err
	}()
	// Checked with the permit taken: work either is seen by drain, or does not start.
	if r.lifetime.Err() != nil {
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
