package replyq

import (
	"iter"
	"slices"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/feature"
)

// Keys orders a client's reads and writes of one key. A feature may answer a read long after Redis did, for example after a
// load or a hold. Keys tells the feature when the client has since written that key, and when a held reply delays other
// replies.
type Keys struct {
	q       *Queue
	writing atomic.Int32 // how many unfinished calls write

	// Queue.Mutex guards these.
	reading    int // how many unfinished commands have a keyRead
	held       []heldCall
	lastParked uint64 // the order of the newest call whose reply has been parked
}

// keyRead is an unfinished read of a key, and what the client has written to that key since.
type keyRead struct {
	key       feature.Key
	overtaken bool // the client has written the key since, and this read must not return that write
	awaited   bool // the client has since sent the fill for which this read may be held
}

// heldCall is a reply that a feature holds back, and that delays no other reply yet.
type heldCall struct {
	order    uint64
	delaying chan struct{}
}

// Await implements feature.Keys.
func (ks *Keys) Await(key feature.Key) {
	ks.q.await(func() bool {
		for range ks.readsLocked(key) {
			// The read may be held for a fill that this client has pipelined behind the current command, so the hold must end.
			ks.endHoldsLocked()
			return false
		}
		return true
	})
}

// Writing implements feature.Keys.
func (ks *Keys) Writing(name []byte) bool {
	if ks.writing.Load() == 0 {
		return false
	}
	key := feature.KeyOf(name)
	ks.q.Mutex.Lock()
	defer ks.q.Mutex.Unlock()
	for call := ks.q.list.head; call != nil; call = call.next {
		if call.writes != 0 && !call.finished && call.writes.Matches(key) {
			return true
		}
	}
	return false
}

// MarkWritten implements feature.Keys.
func (ks *Keys) MarkWritten(key feature.Key, filling bool) {
	q := ks.q
	q.Batcher.Send()
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	for read, call := range ks.readsLocked(key) {
		if read.overtaken || read.awaited && filling {
			continue
		}
		read.awaited = filling && call.pipeline != q.pipeline
		read.overtaken = !read.awaited
		if read.overtaken && call.signal != nil {
			close(call.signal)
		}
	}
}

// readsLocked yields the unfinished reads of key, each with its call.
func (ks *Keys) readsLocked(key feature.Key) iter.Seq2[*keyRead, *Call] {
	return func(yield func(*keyRead, *Call) bool) {
		for call := ks.q.list.head; call != nil && ks.reading > 0; call = call.next {
			if call.key != 0 && !call.finished && call.key.Matches(key) && !yield(&call.keyRead, call) {
				return
			}
			if b := call.batch; b != nil {
				for i := b.nextFilter; i < len(b.filtered); i++ {
					if f := &b.filtered[i]; f.key.Matches(key) && !yield(&f.keyRead, call) {
						return
					}
				}
			}
		}
	}
}

// countLocked adds call to the unfinished calls or, with sign -1, takes it away.
func (ks *Keys) countLocked(call *Call, sign int) {
	if call.key != 0 {
		ks.reading += sign
	}
	if call.writes != 0 {
		ks.writing.Add(int32(sign))
	}
}

func (ks *Keys) hold(call *Call) feature.HoldSignals {
	q := ks.q
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	delaying := make(chan struct{})
	if ks.lastParked > call.order {
		close(delaying)
	} else {
		ks.held = append(ks.held, heldCall{call.order, delaying})
	}
	// While the queue is full no further commands are read, and the awaited fill may be among them.
	if q.list.commands >= maxQueued {
		ks.endHoldsLocked()
	}
	call.signal = make(chan struct{})
	if call.overtaken {
		close(call.signal)
	}
	return feature.HoldSignals{Delaying: delaying, Overtaken: call.signal}
}

// endHoldsLocked signals Delaying to every call now in the queue that is held, or is held later.
func (ks *Keys) endHoldsLocked() {
	for _, h := range ks.held {
		close(h.delaying)
	}
	ks.held, ks.lastParked = nil, ks.q.list.lastOrder+1
}

// finishedLocked ends call's own hold. Unless call is muted, the held replies ahead of it are told that they delay it.
func (ks *Keys) finishedLocked(call *Call) {
	ks.countLocked(call, -1)
	if call == ks.q.list.head && len(ks.held) == 0 {
		return
	}
	ks.held = slices.DeleteFunc(ks.held, func(h heldCall) bool { return h.order == call.order })
	if !call.muted {
		ks.parkedLocked(call)
	}
}

// parkedLocked tells the held replies ahead of call that a reply in call waits for them.
func (ks *Keys) parkedLocked(call *Call) {
	ks.lastParked = max(ks.lastParked, call.order)
	ks.held = slices.DeleteFunc(ks.held, func(h heldCall) bool {
		if h.order < call.order {
			close(h.delaying)
		}
		return h.order < call.order
	})
}
