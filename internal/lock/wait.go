package lock

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/script"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// recheck is the longest pause between a waiter's attempts. It bounds how long a lock stays free after a delete that nobody announces.
const recheck = time.Second

// wait returns the reply to LOCK.ACQUIRE with WAIT. The client's later commands wait too, as they do behind BLPOP, since they may be the
// work that the lock protects.
func (op *operation) wait(c feature.Client) []byte {
	if err := c.Drain(); err != nil {
		return resp.Error(err)
	}
	began := time.Now()
	deadline := time.NewTimer(op.maxWait)
	defer deadline.Stop()
	w := op.queues.join(op.lockKey)
	op.stats.waiters.Inc()
	defer func() {
		op.queues.leave(w)
		op.stats.waiters.Dec()
		op.stats.waitTime.Observe(time.Since(began).Seconds())
	}()

	attempt := op.attempt(true) // It is encoded once, so that no retry is delayed by that.
	reply := op.tryOnArrival(c, w, attempt)
	for busy(reply) && op.awaitChance(w, deadline.C) {
		reply = op.try(c, w, attempt)
		if token, granted := tokenIn(reply); granted && wake.Happened(op.gone) {
			op.abandon(token)
			return op.answer(no)
		}
	}
	return op.answer(reply)
}

func busy(reply []byte) bool {
	n, ok := resp.Int(reply)
	return ok && n <= 0
}

// tryOnArrival is a waiter's first attempt, which it makes even if others are ahead of it.
func (op *operation) tryOnArrival(c feature.Client, w *waiter, attempt script.Request) []byte {
	if wake.Happened(w.first) {
		return op.try(c, w, attempt)
	}
	// A waiter behind others asks Redis only to learn whether its user may use the lock, and whether it holds the lock already. Both
	// answers are known if another owner with the same login holds the lock.
	if holder := w.queue.holder.Load(); holder != nil && holder.owner != op.owner && holder.identity.Login == op.identity.Login {
		return no
	}
	return op.confirm(op.runner.Ask(c, op.attempt(false)))
}

// try is an attempt by the first waiter. It notes in the queue when the next attempt is due, since another waiter may be first by then.
func (op *operation) try(c feature.Client, w *waiter, attempt script.Request) []byte {
	// The attempt will see every release that has been announced so far.
	wake.Happened(w.queue.released)
	w.queue.lastReleased.Store(0)
	reply := op.confirm(op.runner.Ask(c, attempt))
	var left time.Duration
	switch n, ok := resp.Int(reply); {
	case !ok:
	case n > 0:
		left = op.lease
		op.token, w.queue.lastGranted = n, n
		w.queue.unannounced.Store(false)
		w.queue.holder.Store(op)
	case n == 0: // The holder has no expiry.
		left = recheck
	default:
		left = time.Duration(min(-n, maxMillis)) * time.Millisecond
	}
	w.queue.due = time.Now().Add(min(left, recheck))
	return reply
}

// awaitChance waits until w is first in its queue and the lock may be free. It reports false if the client will not wait that long.
func (op *operation) awaitChance(w *waiter, deadline <-chan time.Time) bool {
	op.queues.listen(w.queue)
	first := w.first
	var released <-chan struct{}
	var due <-chan time.Time
	for {
		select {
		case <-first:
			first, released, due = nil, w.queue.released, time.After(time.Until(w.queue.due))
			continue
		case <-released:
			if w.queue.lastReleased.Load() < w.queue.lastGranted {
				continue // That release came before the last grant.
			}
			if left := op.queues.yieldLeft(w.queue); left > 0 {
				// If this waiter gives up meanwhile, the next must not wait for another release.
				due, w.queue.due = time.After(left), time.Now().Add(left)
				continue
			}
			op.stats.wokenByRelease.Inc()
		case <-due:
			op.stats.wokenByTimer.Inc()
		case <-deadline:
			return false
		case <-op.gone:
			return false
		}
		return true
	}
}
