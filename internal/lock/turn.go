package lock

import (
	"math"
	"sync/atomic"
	"time"
)

// A waiter on the releasing proxy asks right behind the release, so those on
// other proxies cannot win, and are not told. But after each turn with the lock,
// the release is announced and the waiters here stand back.
const (
	turnLength = 100 * time.Millisecond
	// They do so until the lock is released again: for at most standBack if another proxy
	// is known to wait, and for standBackUnsure if Redis cannot say.
	standBack, standBackUnsure = 20 * time.Millisecond, 5 * time.Millisecond
	// rememberedTurns bounds queues.turns, since a holder need not release its lock here.
	rememberedTurns = 10_000
)

// release is whom a LOCK.RELEASE is for.
type release uint8

const (
	forAnyone   release = iota // nobody waits here
	inTurn                     // the next waiter here
	endingATurn                // the other proxies
)

// uncounted stands for a number of listeners that is not known.
const uncounted = -1

var started = time.Now()

// handover is what a queue's waiters need to know of turns.
type handover struct {
	backUntil atomic.Int64 // since started
	// untold is true from a release that was not announced until the next grant here.
	untold atomic.Bool

	// queues.mu guards these.
	backBehind int64 // the token whose release ended the turn
	subscribed bool  // Redis has confirmed it
}

// standingBack returns how long the first waiter is still to hold off.
func (h *handover) standingBack() time.Duration {
	return time.Duration(h.backUntil.Load()) - time.Since(started)
}

func (h *handover) standBackLocked(d time.Duration, behind int64) {
	h.backUntil.Store(int64(time.Since(started) + d))
	h.backBehind = behind
}

// beginRelease is called before a release is sent. A turn outlasts its queue, which is empty whenever its only waiter has the lock.
func (qs *queues) beginRelease(channel string) release {
	if qs.any() {
		qs.mu.Lock()
		defer qs.mu.Unlock()
		if q := qs.byChannel[channel]; q != nil {
			if began, _ := qs.turns.SetIfAbsent(channel, time.Now()); time.Since(began) < turnLength {
				return inTurn
			}
			qs.turns.Invalidate(channel)
			// The announcement may get here before the reply does.
			q.standBackLocked(standBack, math.MaxInt64)
			return endingATurn
		}
	}
	qs.turns.Invalidate(channel)
	return forAnyone
}

// endTurn follows the reply to a release that ends a turn. token is 0 if it freed nothing.
// listeners is how many proxies heard of it, but a Cluster counts only those on one node.
func (qs *queues) endTurn(channel string, token, listeners int64) {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	switch q := qs.byChannel[channel]; {
	case q == nil:
	case listeners > 1:
		q.standBackLocked(standBack, token)
	case token == 0, listeners != uncounted && !qs.redis.Clustered() && (listeners == 0 || q.subscribed):
		q.standBackLocked(0, token)
	default:
		q.standBackLocked(standBackUnsure, token)
	}
}

// announceUnlessTaken follows a release in this proxy's turn. If all waiters here leave without the lock, the others must hear of it.
func (qs *queues) announceUnlessTaken(channel string) {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if q := qs.byChannel[channel]; q != nil {
		q.untold.Store(true)
	} else {
		qs.announce(channel)
	}
}

// announce tells every proxy, under this one's own user, that a lock may be free.
func (qs *queues) announce(channel string) {
	qs.tasks.Go(func() { qs.redis.Own(0).Publish(qs.tasks.Context(), channel, "") })
}
