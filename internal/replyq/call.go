package replyq

import (
	"errors"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// keptBytes is the largest buffer that a finished call keeps for its next use.
const keptBytes = 512

// origin is what Losses needs to know about a command that is lost.
type origin struct {
	pipeline  uint64
	onlyReads bool
	unheard   bool // the client has turned its replies off
	// scriptSent is set once a client's script has been sent. A script can return any error text, even that of a loss, so from
	// then on only Call.Fail counts as a loss.
	scriptSent bool
}

// Call is a place in the queue, for one command's reply or for a batch's replies. It returns to a pool once they are in the
// Output, and must not be used after that.
type Call struct {
	q    *Queue
	next *Call

	// These are fixed before the request is sent.
	identity *upstream.Identity
	state    feature.State
	origin
	hook   feature.Hook
	note   []byte
	writes feature.Key
	flags  command.Flags
	size   int // of the request

	// These belong to the reader of the connection to Redis.
	left    int    // replies still to come
	partial []byte // the replies so far, if the request has several

	// Queue.Mutex guards these.
	order    uint64 // its position among the client's commands
	awaiting bool   // Redis has yet to answer
	finished bool
	muted    bool
	batch    *batch        // the batch whose remaining replies come here, or nil
	others   int           // how many commands it stands for, less one
	reply    []byte        // parked here while an earlier call is unfinished
	pushes   []byte        // frames that must follow the reply
	kept     int           // the bytes that its hook is taken to hold until the call is finished
	signal   chan struct{} // the Overtaken signal of a held reply
	keyRead
}

// Receive implements upstream.Receiver.
func (call *Call) Receive(reply []byte) upstream.Flusher {
	call.left--
	if call.left > 0 || len(call.partial) > 0 {
		call.partial = append(call.partial, reply...)
		if call.left > 0 {
			return nil
		}
		reply = call.partial
	}
	size := len(reply)
	if call.hook != nil {
		reply = call.hook.Replied(call, reply)
	}

	q := call.q
	q.Mutex.Lock()
	call.awaiting, q.Pushes.behind = false, call
	q.window.count(call, -1)
	q.window.resize(1, size)
	switch {
	case reply != nil:
		call.finishLocked(reply)
	case call.finished:
		q.advanceLocked() // The feature called Finish before its hook returned.
	default:
		call.kept = size + len(call.note)
		q.account.parked += call.kept
	}
	q.Mutex.Unlock()
	return q
}

// Fail implements upstream.Receiver.
func (call *Call) Fail(err error) upstream.Flusher {
	q := call.q
	q.Mutex.Lock()
	q.Losses.noteLocked(call.origin)
	switch {
	case errors.Is(err, upstream.ErrLogin):
		// The client is closed, so that it logs in again and gets Redis's own error for its password.
		q.stopLocked()
	case errors.Is(err, upstream.ErrAbandoned):
		call.muted = call.muted || q.hungUp
	case call.onlyReads && upstream.MayBeEvicted(err):
		q.window.bulky.Store(true)
	}
	q.Mutex.Unlock()
	return call.Receive(resp.Error(err))
}

// Finish implements feature.Call.
func (call *Call) Finish(reply []byte) {
	q := call.q
	q.Mutex.Lock()
	call.finishLocked(reply)
	q.flushAndUnlock()
}

func (call *Call) finishLocked(reply []byte) {
	q := call.q
	call.finished = true
	q.account.parked -= call.kept
	q.Losses.noteReplyLocked(reply, call.origin)
	q.Keys.finishedLocked(call)
	if !call.muted {
		q.giveLocked(call, reply)
	}
	q.advanceLocked()
}

// Hold implements feature.Call.
func (call *Call) Hold() feature.HoldSignals { return call.q.Keys.hold(call) }

// Peer implements feature.Call.
func (call *Call) Peer() feature.Peer {
	peer := call.q.Peer()
	peer.Pipeline = call.pipeline
	return peer
}

// Identity implements feature.Call.
func (call *Call) Identity() *upstream.Identity { return call.identity }

// State implements feature.Call.
func (call *Call) State() feature.State { return call.state }

// Note implements feature.Call.
func (call *Call) Note() []byte { return call.note }

// callList is the calls whose replies are not yet in the Output, oldest first.
type callList struct {
	head, tail *Call
	commands   int
	lastOrder  uint64
}

var calls = sync.Pool{New: func() any { return new(Call) }}

func (l *callList) add(q *Queue) *Call {
	call := l.insertAfter(l.tail, q)
	l.commands++
	l.lastOrder++
	call.order = l.lastOrder
	return call
}

// insertAfter links in a new call, without counting it in commands. before is nil for an empty list.
func (l *callList) insertAfter(before *Call, q *Queue) *Call {
	call := calls.Get().(*Call)
	call.q = q
	if before == nil {
		l.head = call
	} else {
		call.next, before.next = before.next, call
	}
	if before == l.tail {
		l.tail = call
	}
	return call
}

func (l *callList) removeHead() {
	call := l.head
	l.head = call.next
	if l.head == nil {
		l.tail = nil
	}
	l.commands -= 1 + call.others

	*call = Call{note: emptied(call.note), partial: emptied(call.partial), reply: call.reply}
	calls.Put(call)
}

// emptied returns b for reuse, or nil if it is too large to keep.
func emptied(b []byte) []byte {
	if cap(b) > keptBytes {
		return nil
	}
	return b[:0]
}
