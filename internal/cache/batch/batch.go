// Package batch gathers the work that is ready at the same moment, so that it can share a round trip. It never waits for more.
package batch

import (
	"runtime"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// maxItems keeps Redis busy for about a millisecond.
	maxItems = 256
	// maxSenders is how many batches may be under way to one node. With several, an item need not wait out another's round trip.
	maxSenders = 4
	// After a batch has taken stallTime, maxSenders no longer applies, so that the waiting batches do not time out one after another.
	stallTime = time.Second
)

// Queue hands items to a function in batches. Items for different nodes never share a batch, so a slow node delays no other.
// Any goroutine may use it.
type Queue[T any] struct {
	send func([]T)

	mu    sync.Mutex
	lanes map[string]*lane[T] // by node; a lane lasts while it has a sender
}

// lane is the part of a queue for one node. A sender is a goroutine that sends its batches.
type lane[T any] struct {
	node      string
	waiting   []T
	senders   int
	stalled   bool // the last batch took stallTime
	gathering bool // one of the senders is about to take what is waiting
}

// NewQueue returns a queue for send, which is called from several goroutines at once.
func NewQueue[T any](send func([]T)) *Queue[T] {
	return &Queue[T]{send: send, lanes: map[string]*lane[T]{}}
}

// Add queues an item. It does not block.
func (q *Queue[T]) Add(node string, item T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	l := q.lanes[node]
	if l == nil {
		l = &lane[T]{node: node}
		q.lanes[node] = l
	}
	l.waiting = append(l.waiting, item)
	if l.recruit() {
		go q.drain(l)
	}
}

// recruit counts one more sender if one is needed and allowed, and reports whether it did.
func (l *lane[T]) recruit() bool {
	if len(l.waiting) == 0 || l.gathering || l.senders >= maxSenders && !l.stalled {
		return false
	}
	l.senders++
	l.gathering = true
	return true
}

func (q *Queue[T]) drain(l *lane[T]) {
	wake.GrowStack()
	for more := true; more; {
		more = q.sendOne(l)
	}
}

// sendOne sends a batch, and reports whether its caller is still one of the senders.
func (q *Queue[T]) sendOne(l *lane[T]) (more bool) {
	runtime.Gosched() // Goroutines that are ready to run add their items first.
	q.mu.Lock()
	items := l.waiting
	l.waiting, l.gathering = nil, false
	if len(items) > maxItems {
		items, l.waiting = items[:maxItems:maxItems], items[maxItems:]
	}
	if l.recruit() {
		go q.drain(l)
	}
	q.mu.Unlock()

	began := time.Now()
	q.send(items)
	took := time.Since(began)

	q.mu.Lock()
	defer q.mu.Unlock()
	l.senders--
	l.stalled = took >= stallTime
	more = l.recruit()
	if l.senders == 0 {
		delete(q.lanes, l.node)
	}
	return more
}
