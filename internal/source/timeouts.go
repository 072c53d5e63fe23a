package source

import (
	"context"
	"sync"
	"time"
)

// timeoutPrecision is the part of a timeout by which it may end late, so that work which starts at nearly the same moment shares a timer.
const timeoutPrecision = 1000

// timeouts makes the contexts that end a source's work.
type timeouts struct {
	mu     sync.Mutex
	latest *timeout // nil once it has no users
}

type timeout struct {
	context.Context
	caller    <-chan struct{} // tells one caller's context from another's, which need not be comparable
	openUntil time.Time
	users     int
	release   func()
}

// enter returns a context that ends with caller, with lifetime, or after length. It must be given to leave.
func (ts *timeouts) enter(caller, lifetime context.Context, length time.Duration) *timeout {
	now, done := time.Now(), caller.Done()
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t := ts.latest
	if t == nil || t.caller != done || now.After(t.openUntil) {
		t = &timeout{caller: done, openUntil: now.Add(length / timeoutPrecision)}
		ctx, cancel := context.WithDeadlineCause(caller, t.openUntil.Add(length), errTimedOut)
		stop := context.AfterFunc(lifetime, cancel)
		t.Context, t.release = ctx, func() {
			stop()
			cancel()
		}
		ts.latest = t
	}
	t.users++
	return t
}

func (ts *timeouts) leave(t *timeout) {
	ts.mu.Lock()
	t.users--
	unused := t.users == 0
	if unused && ts.latest == t {
		ts.latest = nil
	}
	ts.mu.Unlock()
	if unused {
		t.release()
	}
}
