package feature

import (
	"context"
	"sync"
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

// Close ends the Context and waits for the tasks.
func (t *Tasks) Close() {
	t.mu.Lock()
	t.cancel()
	t.mu.Unlock()
	t.running.Wait()
}
