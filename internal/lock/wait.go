package lock

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// recheck bounds how long a lock stays free after a delete that nobody announces.
const recheck = time.Second

// wait returns the reply to LOCK.ACQUIRE with WAIT. As behind BLPOP, the
// client's later commands wait too: they are what the lock is to protect.
func (k *claim) wait(c feature.Client) []byte {
	c.Settle()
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

	reply := k.try(c, w, wake.Happened(w.first))
	for busy(reply) && k.pause(w, deadline.C) {
		reply = k.try(c, w, true)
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

// try makes one attempt. In turn, it leaves word of when the next is due, for whoever is first by then.
func (k *claim) try(c feature.Client, w *waiter, inTurn bool) []byte {
	if !inTurn {
		// Redis is asked only to check the client's rights, and whether it is the holder.
		if holder := w.queue.holder.Load(); holder != nil && holder.owner != k.owner && holder.identity.Login == k.identity.Login {
			return no
		}
		return k.confirm(k.runner.Ask(c, k.attempt(false)))
	}
	// The attempt will see every release that has been announced so far.
	wake.Happened(w.queue.released)
	w.queue.heard.Store(0)
	reply := k.confirm(k.runner.Ask(c, k.attempt(true)))
	var left time.Duration
	switch n, ok := resp.Int(reply); {
	case !ok:
	case n > 0:
		left, w.queue.granted, k.token = k.lease, n, n
		w.queue.holder.Store(k)
	case n == 0: // The holder has no expiry.
		left = recheck
	default:
		left = time.Duration(min(-n, maxMillis)) * time.Millisecond
	}
	w.queue.due = time.Now().Add(min(left, recheck))
	return reply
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
