package proxy

import (
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wire"
)

// anonymous is where every connection to Redis starts.
var anonymous = &upstream.Identity{Protocol: 2}

// errStopped ends the read loop of a client that is being disconnected.
var errStopped = errors.New("stopped")

// client is one client's connection. One goroutine, the dispatcher, reads and
// dispatches its commands. Replies arrive on the upstream readers.
type client struct {
	proxy  *Proxy
	socket *wire.Conn
	seat   int
	remote bool // it comes from another host
	// exposed is true until it is known that protected mode lets the client in.
	exposed bool

	gone     chan struct{}
	goneOnce sync.Once
	stopped  atomic.Bool // dispatch nothing more, and close after the outstanding replies; set under mu

	// Only the dispatcher touches these.
	framer   resp.RequestFramer
	limits   *resp.RequestLimits
	cmd      feature.Command
	arrived  time.Duration // of the bytes being dispatched, since the proxy started
	current  *call         // the place in line of cmd's reply, once it has one
	admitted bool          // Redis has accepted its credentials, or its lack of them
	identity *upstream.Identity
	labels   upstream.Labels
	lookahead
	route
	session

	// mu guards the rest. It is never held while sending to Redis.
	mu      sync.Mutex
	changed sync.Cond // wakes the dispatcher
	waiting bool
	out     wire.Outbox
	queue
	subscriptions
	account
	loss
	hungUp bool // the client has closed its sending side
	killed bool // stopped, and the replies are dropped
}

func newClient(p *Proxy, conn net.Conn, seat int) *client {
	c := &client{proxy: p, seat: seat, gone: make(chan struct{}), identity: anonymous, limits: &p.strangerLimits}
	c.changed.L = &c.mu
	c.cmd.Draw = rand.Uint64()
	c.window, c.widest = firstWindow, wideRead/2
	c.longestRun.Store(firstWindow / 2)
	c.out.Init(&c.mu, c.wrote)
	c.socket = p.watcher.Wrap(conn, c.hangUp)
	c.out.Attach(c.socket)
	return c
}

// serve is the dispatcher.
func (c *client) serve() {
	err := c.checkPeer()
	if err == nil {
		err = c.socket.ReadLoop(c.consume)
	}
	c.hangUp()

	c.mu.Lock()
	c.input = 0
	c.stopped.Store(true)
	c.out.Pause(false)
	c.awaitLocked(func() bool { return c.head == nil })
	killed := c.killed
	c.mu.Unlock()
	c.leaveUpstream()

	if !killed {
		_ = c.socket.SetWriteDeadline(time.Now().Add(lastWriteTimeout))
		c.await(func() bool { return c.out.Len() == 0 })
		if !errors.Is(err, io.EOF) {
			linger(c.socket)
		}
	}
	c.kill()
	_ = c.socket.Close()
}

// lastWriteTimeout is how long a departing client gets to read its last replies.
const lastWriteTimeout = 10 * time.Second

// linger reads on for a moment before the close. Closing with input unread
// resets the connection, which can destroy the last reply on its way.
func linger(socket *wire.Conn) {
	socket.CloseWrite()
	buf := make([]byte, 4096)
	for end := time.Now().Add(time.Second); time.Now().Before(end); {
		_ = socket.SetReadDeadline(time.Now().Add(50 * time.Millisecond))
		if _, err := socket.Read(buf); err != nil {
			return
		}
	}
}

// hangUp notes that the client will send nothing more. Like Redis, the proxy
// still answers what it has sent, but nothing waits on its behalf.
func (c *client) hangUp() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.hungUp = true
	c.leaveLocked()
}

// stop disconnects the client after the replies that are outstanding.
func (c *client) stop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stopLocked()
}

func (c *client) stopLocked() {
	if !c.stopped.Swap(true) {
		c.socket.StopReading()
		c.leaveLocked()
	}
}

// kill disconnects the client now.
func (c *client) kill() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.killLocked()
}

func (c *client) killLocked() {
	c.stopped.Store(true)
	c.killed = true
	c.socket.Abort()
	c.out.Close()
	c.chargeLocked()
	c.leaveLocked()
}

func (c *client) leaveLocked() {
	c.goneOnce.Do(func() { close(c.gone) })
	c.changed.Signal()
}

// wrote hears from the outbox's writer.
func (c *client) wrote(err error) {
	if err != nil {
		// Its replies are dropped from now on, but what it has sent still runs.
		c.hungUp = true
		c.leaveLocked()
	}
	c.chargeLocked()
	c.wakeReadersLocked()
	c.changed.Signal()
}

// Flush writes the replies that are ready. It follows every change that the dispatcher may be waiting for.
func (c *client) Flush() {
	c.mu.Lock()
	c.flushAndUnlock()
}

func (c *client) flushAndUnlock() {
	if !c.restComingLocked() {
		c.out.Flush()
	}
	grew := c.chargeLocked()
	if c.waiting {
		c.changed.Signal()
	}
	c.mu.Unlock()
	if grew {
		c.proxy.enforceTotalBuffer()
	}
}

func (c *client) await(done func() bool) {
	c.sendRun()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.awaitLocked(done)
}

// blockGrace is how long a command that may block, from a client that has left, gets
// to answer before it is taken to be blocked and the commands behind it are dropped.
const blockGrace = 100 * time.Millisecond

// awaitLocked blocks the dispatcher until done, which is called with mu held.
// Every outstanding reply comes in the end, if only as an error, provided that
// a client that has left does not go on blocking in Redis.
func (c *client) awaitLocked(done func() bool) {
	if done() {
		return
	}
	c.mu.Unlock()
	c.flushUpstream()
	c.Flush()
	c.mu.Lock()
	for !done() {
		switch grace := blockGrace - time.Since(c.blockedAt); {
		case c.private == nil:
		case c.killed:
			c.private.Close()
		case c.blocked == 0:
		case c.stopped.Load() || c.hungUp && grace <= 0:
			c.stopLocked()
			c.private.Finish()
		case c.hungUp:
			time.AfterFunc(grace, c.Flush)
		}
		c.waiting = true
		c.changed.Wait()
		c.waiting = false
	}
}

// Seat implements feature.Client.
func (c *client) Seat() int { return c.seat }

// Gone implements feature.Client.
func (c *client) Gone() <-chan struct{} { return c.gone }

// Arrived implements feature.Client.
func (c *client) Arrived() time.Time {
	if c.tx != nil {
		return c.tx.began
	}
	return c.proxy.epoch.Add(c.arrived)
}

// Identity implements feature.Client.
func (c *client) Identity() *upstream.Identity {
	if c.tx != nil {
		return c.tx.identity
	}
	return c.identity
}
