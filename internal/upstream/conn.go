package upstream

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/wire"
)

// Receiver takes the replies to what was sent, one call for each, in order. Its methods run on the connection's reader and must
// not block. They return nil, or a Flusher that the reader calls after it has delivered all the replies of one read. So many
// replies to one client cost one write.
type Receiver interface {
	// Receive takes a reply, which is valid until it returns.
	Receive(reply []byte) Flusher
	// Fail stands for a reply that will never come.
	Fail(err error) Flusher
}

// BulkReceiver is a Receiver that gets the replies of one read, up to MaxBatch, in one call.
type BulkReceiver interface {
	Receiver
	// ReceiveSeveral takes at least one reply. They are valid until it returns.
	ReceiveSeveral(replies [][]byte) Flusher
}

// awaited is a Receiver with how many replies it is still to get.
type awaited struct {
	Receiver
	replies int
}

// Flusher has output waiting to be written. Its dynamic type must be comparable, since the reader skips repeats.
type Flusher interface{ Flush() }

// purpose is what a Conn was opened for.
type purpose uint8

const (
	forCommands purpose = iota
	asSpare             // for commands, while a shared connection is stalled
	unchecked           // does not wait for the ServerCheck
	forProbing          // does not wait for the ServerCheck, and its failure is not reported
)

// Conn is one pipelined connection to Redis. It dials in the background, and
// holds commands back until Redis has accepted its Identity.
type Conn struct {
	// These are fixed before it starts.
	pool     *Pool
	node     string
	identity Identity
	labels   Labels
	extra    greeting      // further steps, sent after the greeting for identity and labels
	owner    Owner         // nil unless private
	onStall  func()        // nil unless shared
	patience time.Duration // how long Redis may stay silent
	purpose  purpose
	ctx      context.Context // ends when it closes
	cancel   context.CancelFunc

	mu        sync.Mutex
	out       wire.Outbox
	socket    *wire.Conn
	awaiting  []awaited // the receivers that come after those in reader.taken
	sent      uint64    // how many replies have been asked for
	writes    uint64    // counts partial writes, so that the watchdog sees a long upload progress
	yielding  bool      // a sender in flushTogether is about to flush
	finishing bool      // close the sending side once the outbox is empty
	cause     error     // why the connection is closing
	watchdog  watchdog

	ready    atomic.Bool // the identity was accepted, so commands may have been sent
	stalled  atomic.Bool // a shared connection has been silent for two stallTicks
	dead     atomic.Bool
	tunnel   atomic.Bool
	broken   atomic.Bool   // a write has failed
	received atomic.Uint64 // how many replies have been delivered
	reads    atomic.Uint64 // counts reads from the socket, for the watchdog
}

// Send queues the commands in raw for the next Flush. r gets their replies, of which there must be exactly replies.
func (c *Conn) Send(raw []byte, replies int, r Receiver) {
	if _, ok := c.trySend(raw, replies, r); !ok {
		c.refuse(replies, r)
	}
}

// trySend is Send, but does nothing and reports false if the connection is dead. Replies are numbered from 1, and last is the
// number of the last reply to raw.
func (c *Conn) trySend(raw []byte, replies int, r Receiver) (last uint64, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause != nil {
		return 0, false
	}
	c.out.Append(raw)
	if replies > 0 {
		c.awaiting = append(c.awaiting, awaited{r, replies})
	}
	c.sent += uint64(replies)
	c.watchdog.start()
	return c.sent, true
}

// refuse answers commands that came after the connection died.
func (c *Conn) refuse(replies int, r Receiver) {
	c.mu.Lock()
	err := notSent(c.cause)
	c.mu.Unlock()
	for range replies {
		Flush(fail(r, err))
	}
}

// foundBusy reports whether the connection ended because a busy script kept it out of its database.
func (c *Conn) foundBusy() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, busy := errors.AsType[*busyError](c.cause)
	return busy
}

// fail gives r an error in place of a reply. If a busy script was the cause, r gets Redis's BUSY as an ordinary reply.
func fail(r Receiver, err error) Flusher {
	if busy, ok := errors.AsType[*busyError](err); ok {
		return r.Receive(busy.reply)
	}
	return r.Fail(err)
}

// Flush writes what is queued.
func (c *Conn) Flush() {
	c.mu.Lock()
	c.out.Flush()
	c.mu.Unlock()
}

// fullBatch is the amount of commands that is written without waiting for other senders, so that Redis can work on them while
// more are gathered.
const fullBatch = 8 << 10

// flushTogether saves system calls on a shared connection. The first sender yields the processor once, so that other senders
// can add their commands, and then writes for all of them.
func (c *Conn) flushTogether() {
	c.mu.Lock()
	if c.out.Len() >= fullBatch {
		c.out.Flush()
	} else if !c.yielding && c.out.Len() > 0 {
		c.yielding = true
		c.mu.Unlock()
		runtime.Gosched()
		c.mu.Lock()
		c.yielding = false
		c.out.Flush()
	}
	c.mu.Unlock()
}

// Node is the node that the connection leads to.
func (c *Conn) Node() string { return c.node }

// Dead reports whether the connection is closed or closing.
func (c *Conn) Dead() bool { return c.dead.Load() }

// Ready implements Private.
func (c *Conn) Ready() bool { return c.ready.Load() }

// Become implements Private. There is nothing to do, since the handshake has run on this very connection.
func (c *Conn) Become(Identity, Labels) {}

// Unsent returns the bytes that are queued.
func (c *Conn) Unsent() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.out.Len()
}

// Tunnel passes all further bytes to the owner unframed, as replication needs.
func (c *Conn) Tunnel() { c.tunnel.Store(true) }

// Finish closes the sending side after what is queued. Redis then treats the
// connection as it would a client that has left.
func (c *Conn) Finish() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.finishing = true
	c.finishLocked()
}

func (c *Conn) finishLocked() {
	if c.finishing && c.ready.Load() && c.out.Len() == 0 {
		c.socket.CloseWrite()
	}
}

// Close ends the connection. Its reader then fails whatever still awaits a reply.
func (c *Conn) Close() { c.abort(ErrAbandoned) }

func (c *Conn) abort(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.abortLocked(cause)
}

func (c *Conn) abortLocked(cause error) {
	if c.cause != nil {
		return
	}
	if c.finishing {
		cause = ErrAbandoned
	}
	c.cause = cause
	c.dead.Store(true)
	c.out.Close()
	c.watchdog.timer.Stop()
	c.cancel()
	if c.socket != nil {
		c.socket.Abort()
	}
}

// closeIfIdle closes the connection unless a reply is outstanding, and reports whether it did.
func (c *Conn) closeIfIdle() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	idle := c.received.Load() == c.sent
	if idle {
		c.abortLocked(ErrAbandoned)
	}
	return idle
}

func (c *Conn) wrote(err error) {
	if err != nil {
		// The connection is not aborted here, so that the reader still gets the replies that Redis sent before it closed.
		c.broken.Store(true)
		return
	}
	if c.out.Len() > 0 {
		c.writes++
	}
	c.finishLocked()
}

// run is the connection's reader goroutine. It dials, delivers replies until the connection ends, and fails those that never
// came.
func (c *Conn) run() {
	r := &reader{conn: c}
	r.framer.MaxNesting = c.pool.limits.ReplyNesting
	c.abort(c.dialAndRead(r))

	c.mu.Lock()
	unanswered := append(r.taken[r.next:], c.awaiting...) //nolint:gocritic // the reader is done with its slice
	c.awaiting = nil
	cause, lost := c.cause, c.sent-c.received.Load()
	c.mu.Unlock()

	err := notSent(cause)
	if c.ready.Load() {
		err = fmt.Errorf("%w: %w", ErrOutcomeUnknown, cause)
	}
	busy := c.foundBusy()
	if busy {
		// The receivers get BUSY as a reply, so nothing counts as lost, and each SharedRoute may move to another connection.
		c.received.Add(lost)
		cause = ErrAbandoned
	}
	c.pool.closed(c, cause, int(lost))
	closedByRedis := c.ready.Load() && (errors.Is(cause, io.EOF) || errors.Is(cause, syscall.ECONNRESET))
	for i, a := range unanswered {
		failure := err
		if closedByRedis && i < evictionSuspects {
			failure = evictionSuspect{err}
		}
		for range a.replies {
			r.flushLater(fail(a.Receiver, failure))
		}
	}
	r.flush()
	if c.owner != nil && !busy {
		c.owner.Lost()
	}
}

func (c *Conn) dialAndRead(r *reader) error {
	g, err := c.identity.greeting(c.labels)
	if err != nil {
		return err
	}
	r.greeting = append(g, c.extra...) //nolint:gocritic // g is not used again
	conn, err := c.pool.Dial(c.ctx, c.node)
	if err != nil {
		return err
	}
	socket := c.pool.watcher.Wrap(conn, nil)
	defer socket.Close()

	c.mu.Lock()
	c.socket = socket
	cause := c.cause
	c.mu.Unlock()
	if cause != nil {
		return cause
	}
	if c.purpose == forCommands || c.purpose == asSpare {
		c.pool.CheckServer(c.ctx, c.node)
	}
	if len(r.greeting) == 0 {
		c.open()
	} else if _, err := socket.Write(bytes.Join(r.greeting.commands(), nil)); err != nil {
		return err
	}
	return socket.ReadLoop(r.consume)
}

// open starts sending the queued commands, once Redis has accepted the greeting.
func (c *Conn) open() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause == nil {
		c.ready.Store(true)
		c.pool.commands.connected()
		c.out.Attach(c.socket)
		c.out.Flush()
		c.finishLocked()
	}
}
