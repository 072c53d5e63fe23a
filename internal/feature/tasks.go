package feature

import (
	"context"
	"sync"
	"time"
)

// Tasks is a feature's background work, which Close cancels and waits for.
type Tasks struct {
	ctx     context.Context
	cancel  context.CancelFunc
	mu      sync.RWMutex // orders Add before Wait
	running sync.WaitGroup
}

// NewTasks returns an empty set.
func NewTasks() *Tasks {
	t := &Tasks{}
	t.ctx, t.cancel = context.WithCancel(context.Background())
	return t
}

// Context ends at Close.
func (t *Tasks) Context() context.Context { return t.ctx }

// Track makes Close wait until done is called. After Close it does nothing.
func (t *Tasks) Track() (done func()) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if t.ctx.Err() != nil {
		return func() {}
	}
	t.running.Add(1)
	return t.running.Done
}

// Go runs task in a goroutine. After Close it still does, with the Context ended.
func (t *Tasks) Go(task func()) {
	done := t.Track()
	go func() {
		defer done()
		task()
	}()
}

// Sleep reports false if Close came first.
func (t *Tasks) Sleep(d time.Duration) bool { return t.SleepUnless(d, nil) }

// SleepUnless is a Sleep that a signal on wake cuts short.
func (t *Tasks) SleepUnless(d time.Duration, wake <-chan struct{}) bool {
	select {
	case <-wake:
		return true
	case <-time.After(d):
		return true
	case <-t.ctx.Done():
		return false
	}
}

// Close ends the Context and waits for the tasks.
func (t *Tasks) Close() {
	t.mu.Lock()
	t.cancel()
	t.mu.Unlock()
	t.running.Wait()
}
