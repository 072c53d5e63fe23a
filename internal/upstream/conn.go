package upstream

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/wire"
)

// Receiver takes the replies to what was sent, one call for each, in order.
// Its methods run on the connection's reader and must not block. They return
// what to flush once the reader has nothing more at hand, or nil.
type Receiver interface {
	// Receive takes a reply, which is valid until it returns.
	Receive(reply []byte) Flusher
	// Fail stands for a reply that will never come.
	Fail(err error) Flusher
}

// BulkReceiver is a Receiver that gets the replies of one read, up to MaxRun, in one call.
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

// Flusher has output waiting. Its dynamic type must be comparable.
type Flusher interface{ Flush() }

var (
	// ErrLogin means that Redis no longer accepts a client's credentials.
	ErrLogin = errors.New("the client's credentials no longer work")
	// ErrAbandoned means that the connection's user closed it.
	ErrAbandoned = errors.New("the connection was closed")
)

// Conn is one pipelined connection to Redis. It dials in the background, and
// holds commands back until Redis has accepted its Identity.
type Conn struct {
	redis     *Redis
	node      string
	identity  Identity
	owner     Owner           // nil unless private
	ctx       context.Context // for the dial
	cancel    context.CancelFunc
	unchecked bool // it does not wait for the ServerCheck

	mu        sync.Mutex
	out       wire.Outbox
	socket    *wire.Conn
	ready     bool      // the identity was accepted, so commands may have been sent
	awaiting  []awaited // behind those that the reader has taken
	sent      uint64    // replies asked for
	yielding  bool      // a sender is about to flush
	finishing bool      // close the sending side once the outbox is empty
	cause     error     // why the connection is closing
	watchdog  *time.Timer
	watching  bool
	seen      uint64 // progress at the watchdog's last tick
	silent    int    // ticks since progress moved

	dead     atomic.Bool
	tunnel   atomic.Bool
	received atomic.Uint64
	progress atomic.Uint64
}

// Send queues raw, which holds commands with so many replies, for the next Flush.
func (c *Conn) Send(raw []byte, replies int, r Receiver) {
	if c.trySend(raw, replies, r) {
		return
	}
	c.mu.Lock()
	err := notSent(c.cause)
	c.mu.Unlock()
	for range replies {
		flush(r.Fail(err))
	}
}

// trySend does nothing, and reports false, if the connection is dead.
func (c *Conn) trySend(raw []byte, replies int, r Receiver) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause != nil {
		return false
	}
	c.out.Append(raw)
	if replies > 0 {
		c.awaiting = append(c.awaiting, awaited{r, replies})
	}
	c.sent += uint64(replies)
	if !c.watching {
		c.watching, c.silent = true, 0
		c.watchdog.Reset(c.redis.timeout / watchdogTicks)
	}
	return true
}

// Flush writes what is queued.
func (c *Conn) Flush() {
	c.mu.Lock()
	c.out.Flush()
	c.mu.Unlock()
}

// fullBatch is worth a write of its own: Redis can work on it while the next is gathered.
const fullBatch = 8 << 10

// flushTogether lets other senders that are ready to run add their commands, then writes them all at once.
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

// Dead reports whether the connection is closed or closing.
func (c *Conn) Dead() bool { return c.dead.Load() }

// Become implements Private. The connection has changed by itself.
func (c *Conn) Become(Identity, Labels) {}

func notSent(cause error) error {
	return fmt.Errorf("cannot reach Redis, so the command was not sent: %w", cause)
}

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
	if c.finishing && c.ready && c.out.Len() == 0 {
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
	c.watchdog.Stop()
	c.cancel()
	if c.socket != nil {
		c.socket.Abort()
	}
}

func (c *Conn) wrote(err error) {
	// After a failed write the reader still collects Redis's last words, then sees the close.
	if err == nil {
		c.progress.Add(1)
		c.finishLocked()
	}
}

// watchdogTicks is how many times in one timeout a busy connection is checked for progress.
const watchdogTicks = 16

func (c *Conn) tick() {
	patient := c.owner != nil && c.owner.Patient()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause != nil || c.received.Load() == c.sent {
		c.watching = false
		return
	}
	c.silent++
	if now := c.progress.Load(); now != c.seen || patient && c.ready {
		c.seen, c.silent = now, 0
	}
	if c.silent >= watchdogTicks {
		c.abortLocked(fmt.Errorf("no answer within %v", c.redis.timeout))
		return
	}
	c.watchdog.Reset(c.redis.timeout / watchdogTicks)
}

// run is the connection's reader, from the dial to the last failed reply.
func (c *Conn) run(greeting [][]byte) {
	r := &reader{conn: c, greetings: len(greeting)}
	r.framer.MaxNesting = c.redis.limits.ReplyNesting
	c.abort(c.dialAndRead(greeting, r))

	c.mu.Lock()
	unanswered := append(r.taken[r.next:], c.awaiting...) //nolint:gocritic // the reader is done with its slice
	c.awaiting = nil
	cause, ready, lost := c.cause, c.ready, c.sent-c.received.Load()
	c.mu.Unlock()

	err := notSent(cause)
	if ready {
		err = fmt.Errorf("lost the connection to Redis, so the command's outcome is unknown: %w", cause)
	}
	c.redis.closed(c, cause, int(lost))
	for _, a := range unanswered {
		for range a.replies {
			r.owe(a.Fail(err))
		}
	}
	r.flush()
	if c.owner != nil {
		c.owner.Lost()
	}
}

func (c *Conn) dialAndRead(greeting [][]byte, r *reader) error {
	conn, err := c.redis.dial(c.ctx, c.node, nil)
	if err != nil {
		return err
	}
	socket := c.redis.watcher.Wrap(conn, nil)
	defer socket.Close()

	c.mu.Lock()
	c.socket = socket
	cause := c.cause
	c.mu.Unlock()
	if cause != nil {
		return cause
	}
	if !c.unchecked {
		c.redis.checkServer(c.ctx, c.node)
	}
	if len(greeting) == 0 {
		c.open()
	}
	for _, command := range greeting {
		if _, err := socket.Write(command); err != nil {
			return err
		}
	}
	return socket.ReadLoop(r.consume)
}

// open lets commands through.
func (c *Conn) open() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause == nil {
		c.ready = true
		c.redis.opened()
		c.out.Attach(c.socket)
		c.out.Flush()
		c.finishLocked()
	}
}
