package lock

import (
	"container/list"
	"math"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/maypok86/otter/v2"
	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// queues holds this proxy's waiters, and hears of releases on their behalf.
type queues struct {
	redis *upstream.Redis
	tasks *feature.Tasks

	// These let other commands pass without taking mu.
	count  atomic.Int32
	hashed [1024]atomic.Int32 // queues, by their key's hash

	turns *otter.Cache[string, time.Time] // when each began, by channel

	start   sync.Once
	changes chan struct{} // changed is not empty

	mu        sync.Mutex
	byChannel map[string]*queue
	changed   map[string]bool // channels to subscribe to (true) or to leave
}

// queue is the waiters for one lock, in order of arrival. Only the first asks Redis.
type queue struct {
	channel   string
	hashed    *atomic.Int32
	waiters   list.List
	listening bool
	handover

	heard  atomic.Int64          // the highest token released since the last attempt
	holder atomic.Pointer[claim] // of the last grant to a waiter, until the next release

	// These belong to the first waiter.
	granted   int64 // the last token
	grantedAt time.Time
	released  chan struct{}
	due       time.Time // when to ask again if no release is announced
}

type waiter struct {
	queue *queue
	place *list.Element
	first chan struct{} // closed when nobody is ahead
}

func newQueues(redis *upstream.Redis, tasks *feature.Tasks) *queues {
	return &queues{
		redis: redis, tasks: tasks, turns: otter.Must(&otter.Options[string, time.Time]{MaximumSize: rememberedTurns}),
		changes: make(chan struct{}, 1), byChannel: map[string]*queue{}, changed: map[string]bool{},
	}
}

func (qs *queues) any() bool { return qs.count.Load() > 0 }

func (qs *queues) hashOf(key []byte) *atomic.Int32 {
	return &qs.hashed[int(feature.KeyOf(key)>>48)%len(qs.hashed)]
}

// mayAwait is false if nobody waits for key.
func (qs *queues) mayAwait(key []byte) bool { return qs.hashOf(key).Load() > 0 }

func (qs *queues) join(lock name) *waiter {
	channel := lock.channel()
	qs.mu.Lock()
	defer qs.mu.Unlock()
	w := &waiter{queue: qs.byChannel[channel], first: make(chan struct{})}
	if w.queue == nil {
		w.queue = &queue{channel: channel, hashed: qs.hashOf([]byte(lock.key)), released: make(chan struct{}, 1)}
		qs.byChannel[channel] = w.queue
		w.queue.hashed.Add(1)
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
		q.hashed.Add(-1)
		qs.count.Add(-1)
		qs.setListeningLocked(q, false)
		if q.untold.Load() {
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
	if !qs.any() {
		return
	}
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if q := qs.byChannel[channel]; q != nil {
		if token > q.backBehind {
			q.backUntil.Store(0)
		}
		if token <= 1 {
			token = math.MaxInt64
		}
		if token > q.heard.Load() {
			q.heard.Store(token)
		}
		if holder := q.holder.Load(); holder != nil && token >= holder.token {
			q.holder.Store(nil)
		}
		wake.Signal(q.released)
	}
}

// listen subscribes to a queue's channel. A lock that is free at the first attempt never needs it.
func (qs *queues) listen(q *queue) {
	qs.start.Do(func() { qs.tasks.Go(qs.subscribe) })
	qs.mu.Lock()
	defer qs.mu.Unlock()
	qs.setListeningLocked(q, true)
}

func (qs *queues) setListeningLocked(q *queue, listening bool) {
	if q.listening != listening {
		q.listening, qs.changed[q.channel] = listening, listening
		wake.Signal(qs.changes)
	}
}

// subscribe keeps one connection subscribed to the channels that are wanted.
// go-redis remembers them through any failure, and subscribes again when it reconnects.
func (qs *queues) subscribe() {
	ctx := qs.tasks.Context()
	subscriber := qs.redis.Own(0).Subscribe(ctx)
	defer subscriber.Close()
	qs.tasks.Go(func() { qs.hear(subscriber) })
	for {
		select {
		case <-qs.changes:
		case <-ctx.Done():
			return
		}
		qs.mu.Lock()
		changed := qs.changed
		qs.changed = map[string]bool{}
		qs.mu.Unlock()
		for channel, wanted := range changed {
			if wanted {
				_ = subscriber.Subscribe(ctx, channel)
			} else {
				_ = subscriber.Unsubscribe(ctx, channel)
			}
		}
	}
}

// hear takes a new subscription for a release too, as one may have come just before it, or while the connection was down.
func (qs *queues) hear(subscriber *redis.PubSub) {
	for event := range subscriber.ChannelWithSubscriptions() {
		switch event := event.(type) {
		case *redis.Message:
			token, _ := strconv.ParseInt(event.Payload, 10, 64)
			qs.wake(event.Channel, token)
		case *redis.Subscription:
			qs.mu.Lock()
			if q := qs.byChannel[event.Channel]; q != nil {
				q.subscribed = event.Kind == "subscribe"
			}
			qs.mu.Unlock()
			qs.wake(event.Channel, anyToken)
		}
	}
}
