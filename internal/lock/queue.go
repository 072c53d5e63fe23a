package lock

import (
	"container/list"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/maypok86/otter/v2"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// queues holds this proxy's waiters, in one queue for each lock.
type queues struct {
	redis      *upstream.Redis
	tasks      *feature.Tasks
	subscriber *subscriber
	windows    *otter.Cache[string, time.Time] // when each handoff window opened, by channel

	// These count the queues, so that commands on other keys need not take mu.
	count       atomic.Int32
	countByHash [1024]atomic.Int32

	mu        sync.Mutex // is taken before subscriber.mu
	byChannel map[string]*queue
}

// queue is the waiters for one lock, in order of arrival. Only the first asks Redis.
type queue struct {
	channel string
	counted *atomic.Int32 // its entry in countByHash
	handoff

	// queues.mu guards these.
	waiters   list.List
	listening bool

	lastReleased atomic.Int64              // the highest token released since the last attempt
	holder       atomic.Pointer[operation] // the waiter that was last granted the lock, until it is released

	// These belong to the first waiter.
	lastGranted int64
	released    chan struct{}
	due         time.Time // when to ask again if no release is announced
}

type waiter struct {
	queue *queue
	place *list.Element
	first chan struct{} // closed when nobody is ahead
}

func newQueues(redis *upstream.Redis, tasks *feature.Tasks) *queues {
	qs := &queues{
		redis: redis, tasks: tasks, byChannel: map[string]*queue{},
		windows: otter.Must(&otter.Options[string, time.Time]{MaximumSize: maxWindows}),
	}
	qs.subscriber = &subscriber{queues: qs, changed: make(chan struct{}, 1), pending: map[string]bool{}}
	return qs
}

func (qs *queues) anyWaiting() bool { return qs.count.Load() > 0 }

func (qs *queues) counterFor(key []byte) *atomic.Int32 {
	return &qs.countByHash[int(feature.KeyOf(key)>>48)%len(qs.countByHash)]
}

// mayAwait reports false if nobody waits for key. It may report true even so.
func (qs *queues) mayAwait(key []byte) bool { return qs.counterFor(key).Load() > 0 }

func (qs *queues) join(lock lockKey) *waiter {
	channel := lock.channel()
	qs.mu.Lock()
	defer qs.mu.Unlock()
	w := &waiter{queue: qs.byChannel[channel], first: make(chan struct{})}
	if w.queue == nil {
		w.queue = &queue{channel: channel, counted: qs.counterFor([]byte(lock.key)), released: make(chan struct{}, 1)}
		qs.byChannel[channel] = w.queue
		w.queue.counted.Add(1)
		qs.count.Add(1)
		close(w.first)
	}
	w.place = w.queue.waiters.PushBack(w)
	return w
}

func (qs *queues) leave(w *waiter) {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	q := w.queue
	wasFirst := q.waiters.Front() == w.place
	q.waiters.Remove(w.place)
	switch {
	case q.waiters.Len() == 0:
		delete(qs.byChannel, q.channel)
		q.counted.Add(-1)
		qs.count.Add(-1)
		if q.listening {
			qs.subscriber.set(q.channel, false)
		}
		if q.unannounced.Load() {
			qs.announce(q.channel)
		}
	case wasFirst:
		close(q.waiters.Front().Value.(*waiter).first)
	}
}

// anyToken stands for a release whose token is not known.
const anyToken = 0

// wake tells the first waiter on a channel, if there is one, that the lock with a token has been released.
func (qs *queues) wake(channel string, token int64) {
	if !qs.anyWaiting() {
		return
	}
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if q := qs.byChannel[channel]; q != nil {
		if token > q.yieldToken {
			q.yieldUntil = time.Time{}
		}
		if token <= 1 { // The token is unknown, or the lock was taken with a plain SET.
			token = math.MaxInt64
		}
		if token > q.lastReleased.Load() {
			q.lastReleased.Store(token)
		}
		if holder := q.holder.Load(); holder != nil && token >= holder.token {
			q.holder.Store(nil)
		}
		wake.Signal(q.released)
	}
}

// listen subscribes to a queue's channel. It is not done in join, because a lock that is free at the first attempt never needs it.
func (qs *queues) listen(q *queue) {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if !q.listening {
		q.listening = true
		qs.subscriber.set(q.channel, true)
	}
}

// subscriptionChanged also wakes the first waiter, which has missed any release from before the subscription or during a lost connection.
func (qs *queues) subscriptionChanged(channel string, subscribed bool) {
	qs.mu.Lock()
	if q := qs.byChannel[channel]; q != nil {
		q.subscribed = subscribed
	}
	qs.mu.Unlock()
	qs.wake(channel, anyToken)
}
