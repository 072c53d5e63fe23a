// Package replyq keeps one client's replies in the order of its commands, and bounds what the
// client may have outstanding. It knows no socket: bytes leave through an Output, and requests through a Route.
//
// One goroutine, the client's dispatcher, adds commands. Replies come from the readers of the
// connections to Redis and from features, on any goroutine and in any order.
package replyq

import (
	"bytes"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// eagerFlush is how much output may gather while the dispatcher is still working through its input.
	eagerFlush = 256 << 10
	// worthAWrite is how much output is written even though more replies to the same pipeline are on their way.
	worthAWrite = 16 << 10
	// blockGrace is how long a command that may block, from a client that has left, gets
	// to answer before it is taken to be blocked and the commands behind it are dropped.
	blockGrace = 100 * time.Millisecond
	// noPipeline is the number of no pipeline.
	noPipeline = ^uint64(0)
)

// Output takes the client's bytes, as wire.Outbox does. Its methods are called with Queue.Mutex held.
type Output interface {
	Append(b []byte)
	Len() int
	Flush()
	Pause(paused bool)
	Close()
}

// Route is the client's way to Redis. Only the dispatcher calls it.
type Route interface {
	// SendBatch queues a batch on the shared connection.
	SendBatch(upstream.Batch, upstream.BatchReceiver)
	// Flush writes the requests that are queued.
	Flush()
	// Unblock ends the command that blocks on the private connection. With abandon, every other one there fails too. It must not block.
	Unblock(abandon bool)
}

// Config connects a Queue with its client.
type Config struct {
	ClientID int
	Client   feature.Client
	Command  *feature.Command // the one that is being dispatched
	Output   Output
	Route    Route
	Budget   *Budget
	// These are called with Queue.Mutex held, and must not block.
	Disconnect func(now bool) // ends the dispatcher's reading and, with now, all writing
	Evicted    func(setting string, limit int)
}

// phase is how far a client is on its way out.
type phase = int32

const (
	open     phase = iota
	stopping       // nothing more is dispatched, and the client is closed after the outstanding replies
	killed         // those replies are dropped
)

// Queue is one client's replies. Methods are for the dispatcher unless they say otherwise.
type Queue struct {
	Config
	Batcher Batcher
	Keys    Keys
	Pushes  Pushes
	Losses  Losses

	current *Call // the place of the current command's reply, once it has one
	muted   bool  // the current command's reply is dropped

	gone, closed chan struct{}
	left         atomic.Bool
	phase        atomic.Int32 // changes under Mutex

	// Mutex guards the rest, and the parts above where they say so. It is never held while sending to Redis.
	Mutex   sync.Mutex
	changed sync.Cond // wakes the dispatcher
	waiting bool
	hungUp  bool // the client has closed its sending side
	list    callList
	window  window
	account account
	// A pipeline is what the client has sent together. They are numbered as they come.
	pipeline, outPipeline uint64 // the current one, and that of the newest reply in the Output
}

// New returns an empty Queue. Its client must call Close.
func New(config Config) *Queue {
	q := &Queue{Config: config, gone: make(chan struct{}), closed: make(chan struct{})}
	q.changed.L = &q.Mutex
	q.Batcher.q, q.Keys.q, q.Pushes.q, q.Losses.q = q, q, q, q
	q.window.init()
	q.Budget.add(q)
	return q
}

// Begin starts on a new command, whose reply has no place in the queue yet.
func (q *Queue) Begin(muted bool) { q.current, q.muted = nil, muted }

// Unmute lets the client have the current command's reply after all.
func (q *Queue) Unmute() {
	q.muted = false
	if q.current != nil {
		q.Mutex.Lock()
		defer q.Mutex.Unlock()
		q.current.muted = false
	}
}

// Reply gives the current command its reply.
func (q *Queue) Reply(reply []byte) {
	q.Batcher.Send()
	q.Mutex.Lock()
	if q.list.head != nil {
		q.currentLocked().finishLocked(reply)
	} else {
		q.Losses.noteReplyLocked(reply, q.origin())
		if !q.muted {
			q.outPipeline = q.pipeline
			q.Output.Append(reply)
		}
	}
	full := q.Output.Len()+q.account.parked > eagerFlush
	q.Mutex.Unlock()
	if full {
		q.Flush()
	}
}

// Expect returns the receiver for the replies to a request, which the caller must send.
// With hookOnly they are for its hook alone, and the current command's own reply is still to come.
func (q *Queue) Expect(request feature.Request, hookOnly bool) *Call {
	q.Batcher.Send()
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	q.awaitWindowLocked()
	call := q.currentLocked()
	if hookOnly {
		call = q.enqueueLocked(true)
	}
	hasCommand := func(raw []byte) bool { return bytes.Contains(raw, q.Command.Raw) }
	if q.Command.Spec.Is(command.Script) && (hasCommand(request.Raw) || slices.ContainsFunc(request.Commands, hasCommand)) {
		call.scriptSent, q.current.scriptSent = true, true
	}
	call.hook, call.key, call.note = request.Hook, request.Key, append(call.note, request.Note...)
	call.left, call.size = request.Size()
	call.flags, call.awaiting = q.Command.Spec.Flags, true
	if call.state&feature.InMulti != 0 {
		call.flags = 0 // It is only being queued.
	}
	// Nobody knows which keys a blocking or administrative command changes.
	if call.writes = request.Writes; call.flags&command.Shared == 0 {
		call.writes = feature.AnyKey
	}
	q.Keys.countLocked(call, 1)
	q.window.count(call, 1)
	return call
}

func (q *Queue) origin() origin {
	return origin{pipeline: q.pipeline, onlyReads: q.Command.Spec != nil && q.Command.Spec.OnlyReads(), unheard: q.muted}
}

func (q *Queue) currentLocked() *Call {
	if q.current == nil {
		q.awaitPlaceLocked()
		q.current = q.enqueueLocked(q.muted)
	}
	return q.current
}

func (q *Queue) enqueueLocked(muted bool) *Call {
	call := q.list.add(q)
	call.identity, call.state = q.Client.Identity(), q.Client.State()
	call.muted, call.origin = muted, q.origin()
	return call
}

// giveLocked puts a reply in the Output or, if call is not the first in the queue, keeps it in call.
func (q *Queue) giveLocked(call *Call, reply []byte) {
	switch {
	case q.phase.Load() == killed:
	case call == q.list.head:
		q.Output.Append(reply)
	default:
		call.reply = append(call.reply, reply...)
		q.account.parked += len(reply)
	}
}

// advanceLocked moves replies from the head of the queue to the Output.
func (q *Queue) advanceLocked() {
	for call := q.list.head; call != nil; call = q.list.head {
		// A batch's first replies may wait in a call that is unfinished.
		if len(call.reply) > 0 {
			q.Output.Append(call.reply)
			q.account.parked -= len(call.reply)
			call.reply = emptied(call.reply)
		}
		if !call.finished || call.awaiting {
			return
		}
		if len(call.pushes) > 0 {
			q.Output.Append(call.pushes)
			q.account.parked -= len(call.pushes)
		}
		q.outPipeline = call.pipeline
		if q.Pushes.behind == call {
			q.Pushes.behind = nil
		}
		q.list.removeHead()
	}
}

// Flush writes the replies that are ready. Any goroutine may call it, and one does after each change that the dispatcher may be waiting for.
func (q *Queue) Flush() {
	q.Mutex.Lock()
	q.flushAndUnlock()
}

func (q *Queue) flushAndUnlock() {
	// Like Redis, the proxy answers a pipeline in one write, so it waits for a reply that Redis is about to give.
	call := q.list.head
	restComing := call != nil && call.awaiting && call.pipeline == q.outPipeline && call.flags&command.Shared != 0
	if !restComing || q.Output.Len() >= worthAWrite {
		q.Output.Flush()
	}
	grew := q.Budget.chargeLocked(q)
	if q.waiting {
		q.changed.Signal()
	}
	q.Mutex.Unlock()
	if grew {
		q.Budget.enforce()
	}
}

// Input describes one read from the client, after its whole commands have been dispatched.
type Input struct {
	Commands, Bytes int  // that were dispatched
	Unfinished      int  // the memory that a part of a request takes
	More            bool // the pipeline goes on in the next read
}

// EndInput ends the dispatcher's work on a read. Losses.BeginInput starts it.
func (q *Queue) EndInput(input Input) {
	q.Mutex.Lock()
	q.Losses.endInputLocked(input)
	if !input.More {
		q.pipeline++
	}
	q.account.input = input.Unfinished
	q.flushAndUnlock()
}

// Wrote must be called, with Mutex held, after each write of the Output that had to wait or that failed.
func (q *Queue) Wrote(err error) {
	if err != nil {
		// Its replies are dropped from now on, but what it has sent still runs.
		q.hangUpLocked()
	}
	q.Budget.chargeLocked(q)
	q.Pushes.wakeLocked()
	q.changed.Signal()
}

// Drain waits until Redis has answered all that the client has sent.
func (q *Queue) Drain() { q.await(func() bool { return q.window.inflight == 0 }) }

// AwaitReplies waits until every command so far has its reply in the Output.
func (q *Queue) AwaitReplies() { q.await(func() bool { return q.list.head == nil }) }

// AwaitWritten waits until the Output is empty.
func (q *Queue) AwaitWritten() { q.await(func() bool { return q.Output.Len() == 0 }) }

func (q *Queue) awaitPlaceLocked() {
	if q.list.commands >= maxQueued {
		q.awaitLocked(func() bool { return q.list.commands <= maxQueued/2 })
	}
}

func (q *Queue) awaitWindowLocked() {
	if q.window.full() {
		q.awaitLocked(q.window.halfEmpty)
	}
}

func (q *Queue) await(done func() bool) {
	q.Batcher.Send()
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	q.awaitLocked(done)
}

// awaitLocked blocks the dispatcher until done, which is called with Mutex held.
// Every outstanding reply comes in the end, if only as an error, provided that
// a client that has left does not go on blocking in Redis.
func (q *Queue) awaitLocked(done func() bool) {
	if done() {
		return
	}
	q.Mutex.Unlock()
	q.Route.Flush()
	q.Flush()
	q.Mutex.Lock()
	for !done() {
		if q.phase.Load() == killed {
			q.Route.Unblock(true)
		} else if q.window.blocked > 0 && (q.hungUp || q.Stopped()) {
			if grace := blockGrace - time.Since(q.window.blockedAt); grace > 0 && !q.Stopped() {
				time.AfterFunc(grace, q.Flush)
			} else {
				q.stopLocked()
				q.Route.Unblock(false)
			}
		}
		q.waiting = true
		q.changed.Wait()
		q.waiting = false
	}
}

// Patient reports whether a command is outstanding for which Redis may take as long as it likes. Any goroutine may ask.
func (q *Queue) Patient() bool {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	return q.window.blocked+q.window.slow > 0
}

// Bulky is set when the client's replies are too large for a shared connection. The dispatcher clears it.
func (q *Queue) Bulky() *atomic.Bool { return &q.window.bulky }

// Peer describes the client. Any goroutine may call it.
func (q *Queue) Peer() feature.Peer {
	return feature.Peer{ID: q.ClientID, Gone: q.gone, Closed: q.closed, Left: &q.left}
}

// Stopped reports whether the client is being disconnected. Any goroutine may ask.
func (q *Queue) Stopped() bool { return q.phase.Load() != open }

// HangUp notes that the client will send nothing more. Like Redis, the proxy still answers
// what it has sent, but nothing waits on its behalf. Any goroutine may call it.
func (q *Queue) HangUp() {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	q.hangUpLocked()
}

func (q *Queue) hangUpLocked() {
	q.hungUp = true
	q.left.Store(true)
	q.leaveLocked()
}

// Stop disconnects the client after the replies that are outstanding. Any goroutine may call it.
func (q *Queue) Stop() {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	q.stopLocked()
}

func (q *Queue) stopLocked() {
	if q.phase.CompareAndSwap(open, stopping) {
		q.Disconnect(false)
		q.leaveLocked()
	}
}

// Kill disconnects the client now. Any goroutine may call it.
func (q *Queue) Kill() {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	q.killLocked()
}

func (q *Queue) killLocked() {
	q.phase.Store(killed)
	q.left.Store(true)
	q.Disconnect(true)
	q.Output.Close()
	q.Budget.chargeLocked(q)
	q.leaveLocked()
}

func (q *Queue) leaveLocked() {
	if !wake.Happened(q.gone) {
		close(q.gone)
	}
	q.changed.Signal()
}

// Finish is called once the client's input has ended. It waits for the outstanding replies, and reports whether they are still wanted.
func (q *Queue) Finish() (wanted bool) {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	q.hungUp, q.account.input = true, 0
	if q.phase.CompareAndSwap(open, stopping) {
		q.left.Store(true)
	}
	q.leaveLocked()
	q.Output.Pause(false)
	q.awaitLocked(func() bool { return q.list.head == nil })
	return q.phase.Load() != killed
}

// Close drops whatever is still unwritten, and gives the client's memory back to the Budget.
func (q *Queue) Close() {
	q.Kill()
	q.Budget.remove(q)
	close(q.closed)
}
