package replyq

import (
	"sync"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// chargeStep is the unit in which memory is charged to the total, so that clients with little traffic never write to that
// shared counter.
const chargeStep = 16 << 10

// Budget bounds the memory that clients hold: unfinished requests, and replies that they have not read.
type Budget struct {
	PerClient, Total int

	used atomic.Int64

	mu     sync.Mutex // is taken before any Queue.Mutex
	queues map[*Queue]struct{}
}

// account is the memory that a client holds besides its Output. Queue.Mutex guards it.
type account struct {
	input   int // an unfinished request
	parked  int // replies that wait behind an unfinished one
	charged int // its share of Budget.used
}

// Used returns the bytes that count against Total.
func (b *Budget) Used() int64 { return b.used.Load() }

func (b *Budget) add(q *Queue) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.queues == nil {
		b.queues = map[*Queue]struct{}{}
	}
	b.queues[q] = struct{}{}
}

func (b *Budget) remove(q *Queue) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.queues, q)
}

// chargeLocked brings a client's share up to date and enforces PerClient. It reports whether the share grew.
func (b *Budget) chargeLocked(q *Queue) bool {
	a := &q.account
	held := a.input + a.parked + q.Output.Len()
	if q.phase.Load() == killed {
		held = 0
	}
	if held > b.PerClient {
		b.evictLocked(q, "client_buffer", b.PerClient)
		return false
	}
	change := held - held%chargeStep - a.charged
	if change != 0 {
		a.charged += change
		b.used.Add(int64(change))
	}
	return change > 0
}

// evictLocked disconnects a client that holds too much. The client gets an error that says why only if it has no reply
// outstanding, since the error would otherwise be mistaken for that reply or corrupt it.
func (b *Budget) evictLocked(q *Queue, setting string, limit int) {
	q.Evicted(setting, limit)
	if q.list.head != nil || q.Output.Len() > 0 || q.Stopped() {
		q.killLocked()
		return
	}
	q.account.input = 0
	q.Output.Append(resp.Errorf("the request is past limits.%s (%d)", setting, limit))
	q.stopLocked()
	b.chargeLocked(q)
}

// enforce disconnects the clients that hold the most until all together are within Total.
func (b *Budget) enforce() {
	if b.Used() <= int64(b.Total) {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.Used() > int64(b.Total) {
		var largest *Queue
		most := 0
		for q := range b.queues {
			q.Mutex.Lock()
			if q.account.charged > most {
				largest, most = q, q.account.charged
			}
			q.Mutex.Unlock()
		}
		if largest == nil {
			return
		}
		largest.Mutex.Lock()
		b.evictLocked(largest, "total_buffer", b.Total)
		largest.Mutex.Unlock()
	}
}
