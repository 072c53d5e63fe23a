package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
)

var (
	errClosed = errors.New("closed")
	errExited = errors.New("the loader ended its goroutine")
)

// interruption is the error of work whose context ended first. It holds the context's cause.
type interruption struct{ error }

func (i interruption) Unwrap() error { return i.error }

// runner bounds how much of a rule's work runs at once on a source, and for how long.
type runner struct {
	*source
	share *share
}

// onConn runs do on one of the source's connections. Unlike a load, it has one timeout for its turn and its statement together.
func (r runner) onConn(ctx context.Context, do func(context.Context, backend.Conn) error) error {
	return r.named(r.run(ctx, r.settings.Timeout, func(ctx context.Context) error { return r.pool.use(ctx, do) }))
}

// run waits for a permit, and spends it on work.
func (r runner) run(caller context.Context, timeout time.Duration, work func(context.Context) error) error {
	left, leave := context.WithCancelCause(r.lifetime)
	defer leave(nil)
	defer context.AfterFunc(caller, func() { leave(caller.Err()) })()
	ctx, cancel := context.WithTimeoutCause(left, timeout, r.timedOut)
	defer cancel()

	var refused error
	for caller.Err() == nil && r.share.acquire(ctx) {
		done := make(chan error, 1)
		go r.spend(ctx, work, func(err error) { done <- err })
		if refused = <-done; !r.waitsForConnection(refused) {
			return refused
		}
	}
	return cmp.Or(context.Cause(left), caller.Err(), refused, r.noTurn(timeout))
}

func (r runner) noTurn(waited time.Duration) error {
	return timeoutError(fmt.Sprintf("timed out after %v waiting for a turn (%d at once)", waited, r.share.of.limit()))
}

// waitsForConnection reports whether the database had no room for the work's connection, so that the work must wait for
// another permit. A health check does not wait, but reports the refusal.
func (r runner) waitsForConnection(err error) bool {
	return r.share.of == r.shared.loads && errors.Is(err, backend.ErrTooManyConnections)
}

// spend runs work with a permit that the caller has taken, and calls done once. If ctx ends first, done gets an interruption
// at once. The permit stays taken until work has returned, so that work which is slow to stop still counts against the limit.
func (r runner) spend(ctx context.Context, work func(context.Context) error, done func(error)) {
	stop := context.AfterFunc(ctx, func() { done(interruption{context.Cause(ctx)}) })
	err := errExited
	defer func() {
		if cause := recover(); cause != nil {
			r.log.Error("loader panicked", "source", r.settings.Name, "panic", cause, "stack", string(debug.Stack()))
			err = fmt.Errorf("the loader panicked: %v", cause)
		}
		if err != nil && hasEnded(ctx) { // It was cut short, even if it says "not found".
			err = interruption{context.Cause(ctx)}
		}
		if r.waitsForConnection(err) {
			r.share.of.narrow()
		}
		r.share.release()
		if stop() {
			done(err)
		}
	}()
	// This is checked while the permit is held, so that Registry.Close either waits for the work or keeps it from starting.
	if r.lifetime.Err() != nil {
		err = errClosed
		return
	}
	err = work(ctx)
}

// hasEnded reports whether ctx has ended. Work that keeps the deadline itself may return before the context's timer has fired,
// so past the deadline it waits for that timer.
func hasEnded(ctx context.Context) bool {
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		<-ctx.Done()
	}
	return ctx.Err() != nil
}

// named adds the source's name to an error, unless it is [backend.ErrNotFound].
func (src *source) named(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, backend.ErrNotFound):
		return backend.ErrNotFound
	}
	return &sourceError{src.settings.Name, err}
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
