package lock

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/script"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// recheck bounds how long a lock stays free after a delete that nobody announces.
	recheck = time.Second
	// While a lock changes hands within briskHold, everyone in line waits for the
	// holder's round trips, and most of each is the time that cores take to wake.
	briskHold = time.Millisecond
)

// wait returns the reply to LOCK.ACQUIRE with WAIT. As behind BLPOP, the
// client's later commands wait too: they are what the lock is to protect.
func (k *claim) wait(c feature.Client) []byte {
	if err := c.Settle(); err != nil {
		return resp.Error(err)
	}
	began := time.Now()
	deadline := time.NewTimer(k.patience)
	defer deadline.Stop()
	w := k.queues.join(k.name)
	k.stats.waiters.Inc()
	defer func() {
		k.queues.leave(w)
		k.stats.waiters.Dec()
		k.stats.waitTime.Observe(time.Since(began).Seconds())
	}()

	attempt := k.attempt(true) // made now, so that the lock does not lie free meanwhile
	reply := k.tryEarly(c, w, attempt)
	for busy(reply) && k.pause(w, deadline.C) {
		reply = k.try(c, w, attempt)
		if token, granted := tokenIn(reply); granted && wake.Happened(k.gone) {
			k.abandon(token)
			return k.answer(no)
		}
	}
	return k.answer(reply)
}

func busy(reply []byte) bool {
	n, ok := resp.Int(reply)
	return ok && n <= 0
}

// tryEarly is a waiter's first attempt, for which others may be ahead of it.
func (k *claim) tryEarly(c feature.Client, w *waiter, attempt script.Request) []byte {
	if wake.Happened(w.first) {
		return k.try(c, w, attempt)
	}
	// Redis is asked only to check the client's rights, and whether it is the holder.
	if holder := w.queue.holder.Load(); holder != nil && holder.owner != k.owner && holder.identity.Login == k.identity.Login {
		return no
	}
	return k.confirm(k.runner.Ask(c, k.attempt(false)))
}

// try is an attempt by the first waiter. It leaves word of when the next is due, for whoever is first by then.
func (k *claim) try(c feature.Client, w *waiter, attempt script.Request) []byte {
	// The attempt will see every release that has been announced so far.
	wake.Happened(w.queue.released)
	w.queue.heard.Store(0)
	reply := k.confirm(k.runner.Ask(c, attempt))
	var left time.Duration
	switch n, ok := resp.Int(reply); {
	case !ok:
	case n > 0:
		left = k.lease
		k.takeOver(w.queue, n)
	case n == 0: // The holder has no expiry.
		left = recheck
	default:
		left = time.Duration(min(-n, maxMillis)) * time.Millisecond
	}
	w.queue.due = time.Now().Add(min(left, recheck))
	return reply
}

// takeOver notes that the first waiter has been granted the lock.
func (k *claim) takeOver(q *queue, token int64) {
	now := time.Now()
	if now.Sub(q.grantedAt) < briskHold {
		k.vigil.Keep(briskHold)
	}
	q.untold.Store(false)
	k.token, q.granted, q.grantedAt = token, token, now
	q.holder.Store(k)
}

// pause waits until w is first in its queue and the lock may be free. It reports false if the client will not wait that long.
func (k *claim) pause(w *waiter, deadline <-chan time.Time) bool {
	k.queues.listen(w.queue)
	first := w.first
	var released <-chan struct{}
	var due <-chan time.Time
	for {
		select {
		case <-first:
			first, released, due = nil, w.queue.released, time.After(time.Until(w.queue.due))
			continue
		case <-released:
			if w.queue.heard.Load() < w.queue.granted {
				continue // That release came before the last grant.
			}
			if back := w.queue.standingBack(); back > 0 {
				// If this waiter gives up meanwhile, the next must not wait for another release.
				due, w.queue.due = time.After(back), time.Now().Add(back)
				continue
			}
			k.stats.wokenByRelease.Inc()
		case <-due:
			k.stats.wokenByTimer.Inc()
		case <-deadline:
			return false
		case <-k.gone:
			return false
		}
		return true
	}
}
