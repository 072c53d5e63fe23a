// Package replyq keeps one client's replies in the order of its commands, and bounds what the client may have outstanding. It
// uses no socket: replies leave through an Output, and requests through a Route.
//
// One goroutine, the client's dispatcher, adds commands. Each takes a place in the queue, which is a Call. Replies come from
// the readers of the connections to Redis and from features, on any goroutine and in any order. A reply is parked in its Call
// until all earlier ones are in the Output.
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
	// worthAWrite is the amount of output that is written without waiting for the rest of its pipeline's replies.
	worthAWrite = 16 << 10
	// blockGrace is how long a blocking command may still take after its client has hung up. After that it counts as blocked:
	// it is ended, and the commands behind it are dropped.
	blockGrace = 100 * time.Millisecond
	// noPipeline is the pipeline number of a push, which belongs to no pipeline.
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
	// Unblock ends the command that is blocked on the private connection. With abandon it closes that connection, so all its
	// outstanding commands fail. It must not block.
	Unblock(abandon bool)
}

// Config connects a Queue with its client.
type Config struct {
	ClientID int
	Client   feature.Client
	Command  *feature.Command // the command that is being dispatched
	Output   Output
	Route    Route
	Budget   *Budget
	// These are called with Queue.Mutex held, and must not block.
	Disconnect func(now bool) // stops reading from the client and, if now is true, writing to it too
	Evicted    func(setting string, limit int)
}

// phase is how far the disconnection of a client has gone.
type phase = int32

const (
	open     phase = iota
	stopping       // nothing more is dispatched, and the client is closed after the outstanding replies
	killed         // the client is closed at once, and its outstanding replies are dropped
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

	// feature.Peer explains gone, closed and left.
	gone, closed chan struct{}
	left         atomic.Bool
	phase        atomic.Int32 // changes under Mutex

	// Mutex guards the fields below, and the fields of Keys, Pushes and Losses that say so. It is never held while sending to
	// Redis.
	Mutex   sync.Mutex
	changed sync.Cond // wakes the dispatcher
	waiting bool      // the dispatcher is waiting on changed
	hungUp  bool      // the client has closed its sending side
	list    callList
	window  window
	account account
	// A pipeline is the commands that the client has sent together. Pipelines are numbered in order of arrival.
	pipeline, outPipeline uint64 // the pipeline being dispatched, and that of the newest reply in the Output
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

// Begin makes Config.Command the current command. With muted, its reply is dropped.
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

// Expect returns the Call that receives the replies to a request, which the caller must then send. With hookOnly the replies go
// only to the request's hook, and the current command still needs a reply of its own.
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
		call.flags = 0 // Inside MULTI the command is only queued, so it cannot block or be slow.
	}
	// A command that cannot be shared, such as a blocking or an administrative one, may change any key.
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

// currentLocked returns the current command's Call, and adds it to the queue first if need be.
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

// giveLocked appends a reply to the Output if call is first in the queue, and otherwise parks the reply in call.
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
		// An unfinished batch may already have parked its first replies.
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

// Flush writes the replies that are ready, and wakes the dispatcher. Any goroutine may call it. It must follow every change
// that the dispatcher may be waiting for.
func (q *Queue) Flush() {
	q.Mutex.Lock()
	q.flushAndUnlock()
}

func (q *Queue) flushAndUnlock() {
	// Like Redis, the proxy answers a pipeline in one write. So it holds the output back while the next reply belongs to the
	// same pipeline and its command cannot block.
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
	Commands, Bytes int  // how many were dispatched
	Unfinished      int  // the bytes of memory held for an incomplete request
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
		// The client's replies are dropped from now on, but the commands that it has sent still run.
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

// awaitLocked blocks the dispatcher until done reports true. done is called with Mutex held.
//
// The wait always ends, because every outstanding command gets a reply or an error. The exception would be a command that
// blocks in Redis after its client has left, so awaitLocked ends such a command.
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

// Patient reports whether a blocking or slow command is outstanding, to which the timeout for Redis does not apply. Any
// goroutine may call it.
func (q *Queue) Patient() bool {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	return q.window.blocked+q.window.slow > 0
}

// Bulky returns the flag that is set when the client's replies are too large for a shared connection. The dispatcher clears it.
func (q *Queue) Bulky() *atomic.Bool { return &q.window.bulky }

// Peer describes the client. Any goroutine may call it.
func (q *Queue) Peer() feature.Peer {
	return feature.Peer{ID: q.ClientID, Gone: q.gone, Closed: q.closed, Left: &q.left}
}

// Stopped reports whether the client is being disconnected. Any goroutine may ask.
func (q *Queue) Stopped() bool { return q.phase.Load() != open }

// HangUp notes that the client will send nothing more. Like Redis, the proxy still answers the commands that it has sent, but
// it ends those that block. Any goroutine may call it.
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

// leaveLocked tells the features and the dispatcher that the client is going away.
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
