package lock

import (
	"math"
	"sync/atomic"
	"time"
)

// When a lock is released through a proxy that has a waiter, that waiter's attempt follows right behind the release. Waiters on other
// proxies cannot win, so the release is not announced. To keep them from starving, a proxy does this only for a handoffWindow. It then
// announces the next release, and its own waiters yield.
//
// The yield is short because the lock is idle meanwhile, and Redis's count of subscribers does not prove that anyone will take it. So a
// proxy whose round trip to Redis is longer than the yield can lose every time. Only a queue in Redis would be fair to it.
const (
	handoffWindow = 100 * time.Millisecond
	// The waiters yield until the lock is released again, or else for yieldToWaiter if another
	// proxy is known to wait, and for yieldIfUnsure if Redis cannot say.
	yieldToWaiter, yieldIfUnsure = 20 * time.Millisecond, 5 * time.Millisecond
	// maxWindows bounds queues.windows. An entry can be left behind, since a holder may release its lock elsewhere.
	maxWindows = 10_000
)

// successor says who is meant to get a lock after its release.
type successor uint8

const (
	anyWaiter    successor = iota // nobody waits on this proxy
	localWaiter                   // the handoff window is open
	remoteWaiter                  // the window has just closed
)

// unknownListeners stands for the number of proxies that heard of a release, when the script could not announce it.
const unknownListeners = -1

// handoff is the state with which a queue takes turns with the waiters of other proxies.
type handoff struct {
	// unannounced is true from a release that other proxies were not told of until the next grant on this one.
	unannounced atomic.Bool

	// queues.mu guards these.
	yieldUntil time.Time
	yieldToken int64 // the token whose release closed the window; the release of a later one ends the yielding
	subscribed bool  // Redis has confirmed the subscription
}

func (h *handoff) yieldLocked(d time.Duration, token int64) {
	h.yieldUntil, h.yieldToken = time.Now().Add(d), token
}

// yieldLeft returns how much longer a queue's first waiter must yield.
func (qs *queues) yieldLeft(q *queue) time.Duration {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	return time.Until(q.yieldUntil)
}

// chooseSuccessor is called before a release is sent. The window is kept apart
// from the queue, because that is deleted whenever its only waiter gets the lock.
func (qs *queues) chooseSuccessor(channel string) successor {
	if qs.anyWaiting() {
		qs.mu.Lock()
		defer qs.mu.Unlock()
		if q := qs.byChannel[channel]; q != nil {
			if opened, _ := qs.windows.SetIfAbsent(channel, time.Now()); time.Since(opened) < handoffWindow {
				return localWaiter
			}
			qs.windows.Invalidate(channel)
			// The yielding starts now, because the announcement may arrive before the script's reply.
			q.yieldLocked(yieldToWaiter, math.MaxInt64)
			return remoteWaiter
		}
	}
	qs.windows.Invalidate(channel)
	return anyWaiter
}

// adjustYield sets how long the local waiters yield, once a release for a remoteWaiter has its reply. token is 0 if nothing was released.
// listeners is how many proxies heard of the release, this one included. A Cluster counts only those on one node.
func (qs *queues) adjustYield(channel string, token, listeners int64) {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	q := qs.byChannel[channel]
	if q == nil {
		return
	}
	nobodyElse := listeners != unknownListeners && !qs.redis.Clustered() && (listeners == 0 || q.subscribed)
	switch {
	case listeners > 1:
		q.yieldLocked(yieldToWaiter, token)
	case token == 0 || nobodyElse:
		q.yieldLocked(0, token)
	default:
		q.yieldLocked(yieldIfUnsure, token)
	}
}

// announceUnlessTaken follows a release for a localWaiter. The release is announced after all if every local waiter leaves without the lock.
func (qs *queues) announceUnlessTaken(channel string) {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if q := qs.byChannel[channel]; q != nil {
		q.unannounced.Store(true)
	} else {
		qs.announce(channel)
	}
}

// announce tells every proxy that a lock may be free. It runs as the proxy's own user, since the client's user may have no channels.
func (qs *queues) announce(channel string) {
	qs.tasks.Go(func() { qs.redis.Own(0).Publish(qs.tasks.Context(), channel, "") })
}
