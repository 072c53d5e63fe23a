package replyq

import (
	"errors"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// A finished call keeps buffers up to keptBytes for its next use, and a client keeps up to keptCalls calls.
const (
	keptBytes = 512
	keptCalls = 16
)

// Call is the place in the queue of one reply, or of a batch's replies. It is used again once they are in the Output.
type Call struct {
	q    *Queue
	next *Call

	// These are fixed before the request is sent.
	identity  *upstream.Identity
	state     feature.State
	pipeline  uint64
	hook      feature.Hook
	note      []byte
	writes    feature.Key
	flags     command.Flags
	onlyReads bool
	size      int // of the request

	// These belong to the reader of the connection to Redis.
	left    int // replies still to come
	partial []byte

	// Queue.Mutex guards these.
	order    uint64 // among the client's commands
	awaiting bool   // Redis has yet to answer
	finished bool
	muted    bool
	batch    *batch // nil unless it has replies to come here
	others   int    // how many more commands than one have their place here
	reply    []byte // kept only while an earlier call is unfinished
	pushes   []byte
	kept     int           // bytes that its hook holds on to until it is finished
	signal   chan struct{} // for a held reply: closed when it is overtaken
	keyRead
}

// Receive implements upstream.Receiver.
func (k *Call) Receive(reply []byte) upstream.Flusher {
	k.left--
	if k.left > 0 || len(k.partial) > 0 {
		k.partial = append(k.partial, reply...)
		if k.left > 0 {
			return nil
		}
		reply = k.partial
	}
	size := len(reply)
	if k.hook != nil {
		reply = k.hook.Replied(k, reply)
	}

	q := k.q
	q.Mutex.Lock()
	k.awaiting, q.Pushes.behind = false, k
	q.window.count(k, -1)
	q.window.resize(1, size)
	switch {
	case reply != nil:
		k.finishLocked(reply)
	case k.finished:
		q.advanceLocked() // Finish came first.
	default:
		k.kept = size + len(k.note)
		q.account.parked += k.kept
	}
	q.Mutex.Unlock()
	return q
}

// Fail implements upstream.Receiver.
func (k *Call) Fail(err error) upstream.Flusher {
	q := k.q
	q.Mutex.Lock()
	q.Losses.noteLocked(k.pipeline, k.onlyReads)
	switch {
	case errors.Is(err, upstream.ErrLogin):
		// Once it reconnects, the client hears from Redis what is wrong with its password.
		q.stopLocked()
	case errors.Is(err, upstream.ErrAbandoned):
		k.muted = k.muted || q.hungUp
	case k.onlyReads && errors.Is(err, upstream.ErrOutcomeUnknown):
		// Its reply may be what made Redis close the connection.
		q.window.bulky.Store(true)
	}
	q.Mutex.Unlock()
	return k.Receive(resp.Error(err))
}

// Finish implements feature.Call.
func (k *Call) Finish(reply []byte) {
	q := k.q
	q.Mutex.Lock()
	k.finishLocked(reply)
	q.flushAndUnlock()
}

func (k *Call) finishLocked(reply []byte) {
	q := k.q
	k.finished = true
	q.account.parked -= k.kept
	q.Losses.noteReplyLocked(reply, k.pipeline, k.onlyReads)
	q.Keys.finishedLocked(k)
	if !k.muted {
		q.giveLocked(k, reply)
	}
	q.advanceLocked()
}

// Hold implements feature.Call.
func (k *Call) Hold() feature.HoldSignals { return k.q.Keys.hold(k) }

// Client implements feature.Call.
func (k *Call) Client() feature.Client { return k.q.Client }

// Identity implements feature.Call.
func (k *Call) Identity() *upstream.Identity { return k.identity }

// State implements feature.Call.
func (k *Call) State() feature.State { return k.state }

// Note implements feature.Call.
func (k *Call) Note() []byte { return k.note }

// callList is the calls whose replies are not yet in the Output, oldest first.
type callList struct {
	head, tail *Call
	commands   int
	lastOrder  uint64
	spare      *Call
	spares     int
}

var calls = sync.Pool{New: func() any { return new(Call) }}

func (l *callList) add(q *Queue) *Call {
	k := l.insertAfter(l.tail, q)
	l.commands++
	l.lastOrder++
	k.order = l.lastOrder
	return k
}

// insertAfter links in a call that stands for no command yet. before is nil for an empty list.
func (l *callList) insertAfter(before *Call, q *Queue) *Call {
	k := l.spare
	if k != nil {
		l.spare, k.next = k.next, nil
		l.spares--
	} else {
		k = calls.Get().(*Call)
	}
	k.q = q
	if before == nil {
		l.head = k
	} else {
		k.next, before.next = before.next, k
	}
	if before == l.tail {
		l.tail = k
	}
	return k
}

func (l *callList) removeHead() {
	k := l.head
	l.head = k.next
	if l.head == nil {
		l.tail = nil
	}
	l.commands -= 1 + k.others

	*k = Call{note: emptied(k.note), partial: emptied(k.partial), reply: k.reply}
	if l.spares < keptCalls {
		k.next, l.spare = l.spare, k
		l.spares++
	} else {
		calls.Put(k)
	}
}

func emptied(b []byte) []byte {
	if cap(b) > keptBytes {
		return nil
	}
	return b[:0]
}
