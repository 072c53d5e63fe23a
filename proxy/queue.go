package proxy

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

const (
	// eagerFlush is how much output may gather before the dispatcher's batch ends.
	eagerFlush  = 256 << 10
	worthAWrite = 16 << 10
	// A finished call keeps buffers up to keptBytes, and a client keeps up to keptCalls of them.
	keptBytes = 512
	keptCalls = 16
)

// queue keeps a client's replies in the order of its commands. client.mu guards it.
type queue struct {
	head, tail *call
	queued     int          // commands
	keyed      int          // unfinished commands with a key
	writing    atomic.Int32 // unfinished calls that write; may be read without the lock
	answered   *call        // the last that Redis answered, if it is still queued: pushes go behind it
	spare      *call
	spares     int

	lastOrder, lastParked uint64 // of the newest call, and of the newest that has had to wait behind another
	batch                 uint64 // counts what the client has sent together
	midBatch              bool
	outBatch              uint64 // of the newest reply in the outbox
	held                  []heldCall

	load
}

// call is the place in the queue of one reply, or of a run's.
type call struct {
	client *client
	next   *call

	// These are fixed before the request is sent.
	identity  *upstream.Identity
	state     feature.State
	hook      feature.Hook
	note      []byte
	writes    feature.Key
	flags     command.Flags
	size      int
	onlyReads bool

	// These belong to the upstream reader.
	left    int // replies still to come
	partial []byte

	// client.mu guards these.
	awaiting bool // Redis has yet to answer
	finished bool
	run      *run // nil unless it has replies to come here
	others   int  // commands beyond one whose place this is
	muted    bool
	reply    []byte // kept only while an earlier call is unfinished
	pushes   []byte
	kept     int // bytes that its hook holds on to until it is finished
	holding
}

var calls = sync.Pool{New: func() any { return new(call) }}

// begin starts on a new command, whose reply has no place in the queue yet.
func (c *client) begin() {
	c.current = nil
	c.muted, c.skipNext = c.repliesOff || c.skipNext, false
}

// currentLocked returns the place of the current command's reply.
func (c *client) currentLocked() *call {
	if c.current == nil {
		c.awaitPlaceLocked()
		c.current = c.enqueueLocked(c.muted)
	}
	return c.current
}

func (c *client) newCallLocked() *call {
	k := c.spare
	if k != nil {
		c.spare, k.next = k.next, nil
		c.spares--
	} else {
		k = calls.Get().(*call)
	}
	k.client = c
	return k
}

func (c *client) enqueueLocked(muted bool) *call {
	k := c.newCallLocked()
	k.identity, k.state, k.muted, k.onlyReads = c.identity, c.State(), muted, c.cmd.Spec != nil && c.cmd.Spec.OnlyReads()
	c.lastOrder++
	k.order, k.batch = c.lastOrder, c.batch
	if c.tail == nil {
		c.head = k
	} else {
		c.tail.next = k
	}
	c.tail = k
	c.queued++
	return k
}

// expect prepares for the replies to a request. Those to an aside are for the
// dispatcher, and the current command's own reply is still to come.
func (c *client) expect(request feature.Request, aside bool) *call {
	c.sendRun()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.awaitWindowLocked()
	k := c.currentLocked()
	if aside {
		k = c.enqueueLocked(true)
	}
	k.hook, k.key, k.note = request.Hook, request.Key, append(k.note, request.Note...)
	k.left, k.size, k.flags, k.awaiting = 1+request.Extra, len(request.Raw), c.cmd.Spec.Flags, true
	if c.tx != nil {
		k.flags = 0 // It is only being queued.
	}
	if k.key != 0 {
		c.keyed++
	}
	// What a blocking command waits for, or an administrative one does, is not known.
	if k.writes = request.Writes; k.flags&command.Shared == 0 {
		k.writes = feature.AnyKey
	}
	if k.writes != 0 {
		c.writing.Add(1)
	}
	if k.flags&command.Blocking != 0 {
		c.blockedAt = time.Now()
	}
	c.countLocked(k, 1)
	return k
}

// Receive implements upstream.Receiver.
func (k *call) Receive(reply []byte) upstream.Flusher {
	if k.left--; k.left > 0 || len(k.partial) > 0 {
		if k.partial = append(k.partial, reply...); k.left > 0 {
			return nil
		}
		reply = k.partial
	}
	size := len(reply)
	if k.hook != nil {
		reply = k.hook.Replied(k, reply)
	}

	c := k.client
	c.mu.Lock()
	k.awaiting, c.answered = false, k
	c.countLocked(k, -1)
	c.resizeWindowLocked(1, size)
	switch {
	case reply != nil:
		c.finishLocked(k, reply)
	case k.finished:
		c.advanceLocked() // Finish came first.
	default:
		k.kept = size + len(k.note)
		c.parked += k.kept
	}
	c.mu.Unlock()
	return c
}

// Fail implements upstream.Receiver.
func (k *call) Fail(err error) upstream.Flusher {
	c := k.client
	c.mu.Lock()
	c.noteLossLocked(k.batch, k.onlyReads)
	switch {
	case k.onlyReads && errors.Is(err, upstream.ErrOutcomeUnknown) && !errors.Is(err, upstream.ErrAbandoned):
		// Its reply may be what made Redis close the connection.
		c.bulky.Store(true)
	case errors.Is(err, upstream.ErrLogin):
		// Once it reconnects, the client hears from Redis what is wrong with its password.
		c.stopLocked()
	case errors.Is(err, upstream.ErrAbandoned) && c.hungUp:
		k.muted = true
	}
	c.mu.Unlock()
	return k.Receive(resp.Error(err))
}

// Finish implements feature.Call.
func (k *call) Finish(reply []byte) {
	c := k.client
	c.mu.Lock()
	c.finishLocked(k, reply)
	c.mu.Unlock()
	c.Flush()
}

func (c *client) finishLocked(k *call, reply []byte) {
	k.finished = true
	c.parked -= k.kept
	c.noteReplyLocked(reply, k.batch, k.onlyReads)
	if k.key != 0 {
		c.keyed--
	}
	if k.writes != 0 {
		c.writing.Add(-1)
	}
	if k != c.head || len(c.held) > 0 {
		c.noteFinishedLocked(k)
	}
	if !k.muted {
		c.giveLocked(k, reply)
	}
	c.advanceLocked()
}

// giveLocked puts a reply in the outbox or, if k is not the first in the queue, keeps it in k.
func (c *client) giveLocked(k *call, reply []byte) {
	switch {
	case c.killed:
	case k == c.head:
		c.out.Append(reply)
	default:
		k.reply = append(k.reply, reply...)
		c.parked += len(reply)
	}
}

// advanceLocked moves replies from the head of the queue to the outbox.
func (c *client) advanceLocked() {
	for k := c.head; k != nil; k = c.head {
		// A run's first replies may wait in a call that is unfinished.
		if len(k.reply) > 0 {
			c.out.Append(k.reply)
			c.parked -= len(k.reply)
			k.reply = emptied(k.reply)
		}
		if !k.finished || k.awaiting {
			return
		}
		if len(k.pushes) > 0 {
			c.out.Append(k.pushes)
			c.parked -= len(k.pushes)
		}
		c.outBatch = k.batch
		if c.head = k.next; c.head == nil {
			c.tail = nil
		}
		if c.answered == k {
			c.answered = nil
		}
		c.queued -= 1 + k.others

		*k = call{note: emptied(k.note), partial: emptied(k.partial), reply: k.reply}
		if c.spares < keptCalls {
			k.next, c.spare = c.spare, k
			c.spares++
		} else {
			calls.Put(k)
		}
	}
}

func emptied(b []byte) []byte {
	if cap(b) > keptBytes {
		return nil
	}
	return b[:0]
}

const noBatch = ^uint64(0)

// restComingLocked reports whether the outbox may wait for a reply that Redis
// is about to give. Like Redis, the proxy then answers a pipeline in one write.
func (c *client) restComingLocked() bool {
	k := c.head
	return k != nil && k.awaiting && k.batch == c.outBatch && k.flags&command.Shared != 0 && c.out.Len() < worthAWrite
}

// pushLocked adds a frame that answers no command, right behind Redis's latest reply.
// An invalidation must not overtake the value that it cancels.
func (c *client) pushLocked(frame []byte) {
	c.backlog += len(frame)
	if c.answered == nil || c.killed {
		c.outBatch = noBatch
		c.out.Append(frame)
		return
	}
	c.answered.pushes = append(c.answered.pushes, frame...)
	c.parked += len(frame)
}

// Reply implements feature.Client.
func (c *client) Reply(reply []byte) {
	if c.tx != nil {
		c.tx.refused = true
	}
	c.answer(reply)
}

// answer gives the current command its reply.
func (c *client) answer(reply []byte) {
	c.sendRun()
	c.mu.Lock()
	if c.head != nil {
		c.finishLocked(c.currentLocked(), reply)
	} else {
		c.noteReplyLocked(reply, c.batch, c.cmd.Spec != nil && c.cmd.Spec.OnlyReads())
		if !c.muted {
			c.outBatch = c.batch
			c.out.Append(reply)
		}
	}
	full := c.out.Len()+c.parked > eagerFlush
	c.mu.Unlock()
	if full {
		c.Flush()
	}
}

// Defer implements feature.Client.
func (c *client) Defer() feature.Call {
	c.sendRun()
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.currentLocked()
}

// Settle implements feature.Client.
func (c *client) Settle() error {
	if c.drain(); c.writeLost.Load() {
		return errBehindLoss
	}
	return nil
}

func (c *client) drain() { c.await(func() bool { return c.inflight == 0 }) }

// AwaitKey implements feature.Client.
func (c *client) AwaitKey(key feature.Key) {
	c.await(func() bool {
		for range c.claimsLocked(key) {
			// It may be held by choice, and the fill may be behind this command.
			c.endHoldsLocked()
			return false
		}
		return true
	})
}

// Writing implements feature.Client.
func (c *client) Writing(name []byte) bool {
	if c.writing.Load() == 0 {
		return false
	}
	key := feature.KeyOf(name)
	c.mu.Lock()
	defer c.mu.Unlock()
	for k := c.head; k != nil; k = k.next {
		if k.writes != 0 && !k.finished && k.writes.Matches(key) {
			return true
		}
	}
	return false
}

// Client implements feature.Call.
func (k *call) Client() feature.Client { return k.client }

// Identity implements feature.Call.
func (k *call) Identity() *upstream.Identity { return k.identity }

// State implements feature.Call.
func (k *call) State() feature.State { return k.state }

// Note implements feature.Call.
func (k *call) Note() []byte { return k.note }
