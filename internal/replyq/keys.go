package replyq

import (
	"iter"
	"slices"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/feature"
)

// Keys orders a client's reads and writes of one key. A feature may answer a read long after Redis
// did, so it must hear of the client's later writes, and of replies that wait behind one that it holds.
type Keys struct {
	q       *Queue
	writing atomic.Int32 // unfinished calls that write

	// Queue.Mutex guards these.
	reading    int // unfinished commands with a keyRead
	held       []heldCall
	lastParked uint64 // the order of the newest call whose reply has had to wait behind another
}

// keyRead is an unfinished read of a key, with what the client has written there since.
type keyRead struct {
	key       feature.Key
	overtaken bool // a later write must not show in its reply
	awaited   bool // a later write was the fill that it may be held for
}

// heldCall is a held reply that no other has yet had to wait behind.
type heldCall struct {
	order    uint64
	delaying chan struct{}
}

// Await waits until the client's earlier requests with that Key have their final replies.
func (ks *Keys) Await(key feature.Key) {
	ks.q.await(func() bool {
		for range ks.readsLocked(key) {
			// It may be held by choice, and the fill may be behind this command.
			ks.endHoldsLocked()
			return false
		}
		return true
	})
}

// Writing reports whether a command that may change a key is still unanswered.
func (ks *Keys) Writing(name []byte) bool {
	if ks.writing.Load() == 0 {
		return false
	}
	key := feature.KeyOf(name)
	ks.q.Mutex.Lock()
	defer ks.q.Mutex.Unlock()
	for k := ks.q.list.head; k != nil; k = k.next {
		if k.writes != 0 && !k.finished && k.writes.Matches(key) {
			return true
		}
	}
	return false
}

// MarkWritten tells the client's unfinished requests with that Key that a write has followed them.
// With filling, the write is the one that they may be held for, unless they came in its pipeline.
func (ks *Keys) MarkWritten(key feature.Key, filling bool) {
	q := ks.q
	q.Batcher.Send()
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	for read, k := range ks.readsLocked(key) {
		if read.overtaken || read.awaited {
			continue
		}
		read.awaited = filling && k.pipeline != q.pipeline
		read.overtaken = !read.awaited
		if read.overtaken && k.signal != nil {
			close(k.signal)
		}
	}
}

// readsLocked yields the unfinished reads of key, each with its call.
func (ks *Keys) readsLocked(key feature.Key) iter.Seq2[*keyRead, *Call] {
	return func(yield func(*keyRead, *Call) bool) {
		for k := ks.q.list.head; k != nil && ks.reading > 0; k = k.next {
			if k.key != 0 && !k.finished && k.key.Matches(key) && !yield(&k.keyRead, k) {
				return
			}
			if g := k.batch; g != nil {
				for i := g.nextFilter; i < len(g.filtered); i++ {
					if f := &g.filtered[i]; f.key.Matches(key) && !yield(&f.keyRead, k) {
						return
					}
				}
			}
		}
	}
}

// countLocked adds k to the unfinished calls or, with sign -1, takes it away.
func (ks *Keys) countLocked(k *Call, sign int) {
	if k.key != 0 {
		ks.reading += sign
	}
	if k.writes != 0 {
		ks.writing.Add(int32(sign))
	}
}

func (ks *Keys) hold(k *Call) feature.HoldSignals {
	q := ks.q
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	delaying := make(chan struct{})
	if ks.lastParked > k.order {
		close(delaying)
	} else {
		ks.held = append(ks.held, heldCall{k.order, delaying})
	}
	// With the queue full, the commands behind are not even read, and the fill may be among them.
	if q.list.commands >= maxQueued {
		ks.endHoldsLocked()
	}
	k.signal = make(chan struct{})
	if k.overtaken {
		close(k.signal)
	}
	return feature.HoldSignals{Delaying: delaying, Overtaken: k.signal}
}

// endHoldsLocked tells every reply that is held, or will be, that it delays another command.
func (ks *Keys) endHoldsLocked() {
	for _, h := range ks.held {
		close(h.delaying)
	}
	ks.held, ks.lastParked = nil, ks.q.list.lastOrder+1
}

// finishedLocked ends k's own hold. Unless it is muted, its reply now waits for those ahead.
func (ks *Keys) finishedLocked(k *Call) {
	ks.countLocked(k, -1)
	if k == ks.q.list.head && len(ks.held) == 0 {
		return
	}
	ks.held = slices.DeleteFunc(ks.held, func(h heldCall) bool { return h.order == k.order })
	if !k.muted {
		ks.parkedLocked(k)
	}
}

// parkedLocked tells the held replies ahead of k that a reply in k waits for them.
func (ks *Keys) parkedLocked(k *Call) {
	ks.lastParked = max(ks.lastParked, k.order)
	ks.held = slices.DeleteFunc(ks.held, func(h heldCall) bool {
		if h.order < k.order {
			close(h.delaying)
		}
		return h.order < k.order
	})
}
