package hold

import (
	"context"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
)

const (
	// TickInterval is how often a stream inspects its database.
	TickInterval = time.Second
	// While changes are held, the database is asked whether they are visible. The pause doubles from firstPoll to lastPoll.
	firstPoll, lastPoll = time.Millisecond, 20 * time.Millisecond
)

// Log is the part of a stream that differs between databases. E is an event that its reader has read.
type Log[E any] interface {
	// Take adds the event's changes to the queue.
	Take(event E)
	// Paused says that Take must wait until Release has emptied the queue.
	Paused() bool
	// Ended returns why the reader has stopped.
	Ended() error
	// Inspect looks for what the events do not tell, such as how far the log goes.
	Inspect(ctx context.Context) error
	// CaughtUp reports whether, since the last call, the stream has passed a place that Inspect saw as the end of the log.
	CaughtUp() bool
	// Release asks the database which transactions are visible, and takes their changes from the queue.
	Release(ctx context.Context) (backend.Changes, error)
}

// Next implements [backend.Stream.Next] for a log whose reader closes events when it stops.
func Next[E, C any](ctx context.Context, log Log[E], q *Queue[C], events <-chan E, ticks <-chan time.Time) (backend.Changes, error) {
	mayTake := func() bool { return !q.full() && !log.Paused() }
	for pause := firstPoll; ; pause = min(2*pause, lastPoll) {
		var poll <-chan time.Time
		if q.held > 0 {
			poll = time.After(pause)
		}
		open, ticked := events, false
		if !mayTake() {
			open = nil
		}
		select {
		case e, ok := <-open:
			if !ok {
				return backend.Changes{}, log.Ended()
			}
			log.Take(e)
			for n := len(events); n > 0 && mayTake(); n-- {
				log.Take(<-events)
			}
		case <-poll:
		case <-ticks:
			ticked = true
			if err := log.Inspect(ctx); err != nil {
				return backend.Changes{}, err
			}
		case <-ctx.Done():
			return backend.Changes{}, ctx.Err()
		}
		caughtUp := log.CaughtUp()
		if changes, err := log.Release(ctx); err != nil || ticked || caughtUp || len(changes.List) > 0 {
			return changes, err
		}
	}
}
