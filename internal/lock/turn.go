package lock

import (
	"sync/atomic"
	"time"
)

// A waiter on the releasing proxy asks right behind the release, so those on
// other proxies cannot win, and are not told. But after each turn with the lock,
// the release is announced and the waiters here stand back for a moment.
const turnLength, standBack = 100 * time.Millisecond, 2 * time.Millisecond

var started = time.Now()

// turn is a queue's time with the lock.
type turn struct {
	ends      time.Time    // zero until it begins; queues.mu guards it
	backUntil atomic.Int64 // since started
	// untold is true from a release that was not announced until the next grant here.
	untold atomic.Bool
}

// standingBack returns how long the first waiter is still to hold off.
func (t *turn) standingBack() time.Duration {
	return time.Duration(t.backUntil.Load()) - time.Since(started)
}

// keepsTurn reports whether a release that is about to be sent is for the waiters here alone.
func (qs *queues) keepsTurn(channel string) bool {
	if !qs.any() {
		return false
	}
	qs.mu.Lock()
	defer qs.mu.Unlock()
	q, now := qs.byChannel[channel], time.Now()
	switch {
	case q == nil:
		return false
	case q.turn.ends.IsZero():
		q.turn.ends = now.Add(turnLength)
	case now.After(q.turn.ends):
		q.turn.ends = time.Time{}
		q.turn.backUntil.Store(int64(now.Sub(started) + standBack))
		return false
	}
	return true
}

// stopStandingBack is for a release that only one proxy heard. If there are waiters here, it was this one.
func (qs *queues) stopStandingBack(channel string) {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if q := qs.byChannel[channel]; q != nil {
		q.turn.backUntil.Store(0)
	}
}

// announceUnlessTaken follows a release in this proxy's turn. If all waiters here leave without the lock, the others must hear of it.
func (qs *queues) announceUnlessTaken(channel string) {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if q := qs.byChannel[channel]; q != nil {
		q.turn.untold.Store(true)
	} else {
		qs.announce(channel)
	}
}

// announce tells every proxy, under this one's own user, that a lock may be free.
func (qs *queues) announce(channel string) {
	qs.tasks.Go(func() { qs.redis.Own(0).Publish(qs.tasks.Context(), channel, "") })
}
