package server

import (
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/replyq"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wire"
)

// lastWriteTimeout is how long a departing client gets to read its last replies.
const lastWriteTimeout = 10 * time.Second

// client is one client's connection. One goroutine, the dispatcher, reads and dispatches its commands,
// and owns every part below that has no lock. Replies arrive in the queue from other goroutines.
type client struct {
	server  *Server
	id      int
	socket  *wire.Conn
	out     wire.Outbox
	replies *replyq.Queue

	framer  resp.RequestFramer
	cmd     feature.Command // the one that is being dispatched
	arrived time.Duration   // of its bytes, since the server started
	lookahead

	state     state
	admission admission
	route     route
	tx        transactions
	pubsub    pubsub
}

func newClient(s *Server, conn net.Conn, id int) *client {
	c := &client{server: s, id: id}
	c.cmd.Draw = rand.Uint64()
	c.admission.c, c.tx.c, c.pubsub.c = c, c, c
	c.route = route{c: c, identity: anonymous, widest: wideRead / 2}
	c.replies = replyq.New(replyq.Config{
		ClientID: id, Client: c, Command: &c.cmd, Output: &c.out, Route: &c.route, Budget: &s.budget,
		Disconnect: c.disconnect, Evicted: c.evicted,
	})
	c.out.Init(&c.replies.Mutex, c.replies.Wrote)
	c.socket = s.Watcher.Wrap(conn, c.replies.HangUp)
	c.out.Attach(c.socket)
	return c
}

// serve is the dispatcher.
func (c *client) serve() {
	err := c.admission.checkPeer()
	if err == nil {
		err = c.socket.ReadLoop(c.consume)
	}
	wanted := c.replies.Finish()
	c.route.close()
	if wanted {
		_ = c.socket.SetWriteDeadline(time.Now().Add(lastWriteTimeout))
		c.replies.AwaitWritten()
		if !errors.Is(err, io.EOF) {
			linger(c.socket)
		}
	}
	c.replies.Close()
	_ = c.socket.Close()
}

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

func (c *client) disconnect(now bool) {
	if now {
		c.socket.Abort()
	} else {
		c.socket.StopReading()
	}
}

func (c *client) evicted(setting string, limit int) {
	c.server.limited.WithLabelValues(setting).Inc()
	c.server.Log.Warn("closed a client that is past a limit", "client", c.socket.RemoteAddr(), "setting", "limits."+setting, "limit", limit)
}

// replyAndStop gives the current command its reply, and runs nothing that was pipelined behind it.
func (c *client) replyAndStop(reply []byte) {
	c.replies.Reply(reply)
	c.replies.Stop()
}

// Seat implements feature.Client.
func (c *client) Seat() int { return c.id }

// Gone implements feature.Client.
func (c *client) Gone() <-chan struct{} { return c.replies.Gone() }

// Arrived implements feature.Client.
func (c *client) Arrived() time.Time {
	if c.state.inMulti() {
		return c.tx.open.began
	}
	return c.server.epoch.Add(c.arrived)
}

// Identity implements feature.Client.
func (c *client) Identity() *upstream.Identity {
	if c.state.inMulti() {
		return c.tx.open.identity
	}
	return c.route.identity
}

// State implements feature.Client.
func (c *client) State() (state feature.State) {
	if c.state.inMulti() {
		state |= feature.InMulti
	}
	if c.state.has(watch) {
		state |= feature.Watching
	}
	if c.state.has(tracking) {
		state |= feature.Tracking
	}
	return state
}

// Reply implements feature.Client.
func (c *client) Reply(reply []byte) {
	if c.state.inMulti() {
		c.tx.open.refused = true
	}
	c.replies.Reply(reply)
}

// Relay implements feature.Client.
func (c *client) Relay(request feature.Request) { c.route.relay(request) }

// RelayScreened implements feature.Client.
func (c *client) RelayScreened(cmd *feature.Command, screen feature.Screen, key feature.Key) {
	if !c.route.batch(screen, key) {
		c.route.relay(feature.Request{Raw: cmd.Raw, Hook: screen, Note: cmd.Raw, Key: key})
	}
}

// Defer implements feature.Client.
func (c *client) Defer() feature.Call { return c.replies.Defer() }

// Queue implements feature.Client.
func (c *client) Queue(step feature.Step) { c.tx.queue(step) }

// Replaced implements feature.Client.
func (c *client) Replaced(key feature.Key) bool { return c.state.inMulti() && c.tx.open.replaced[key] }

// Doom implements feature.Client.
func (c *client) Doom(reply []byte) { c.tx.execReply = reply }

// Do implements feature.Client.
func (c *client) Do(commands ...[]byte) [][]byte { return c.route.do(commands) }

// Settle implements feature.Client.
func (c *client) Settle() error {
	c.replies.Drain()
	return c.replies.Losses.Err()
}

// AwaitKey implements feature.Client.
func (c *client) AwaitKey(key feature.Key) { c.replies.Keys.Await(key) }

// Writing implements feature.Client.
func (c *client) Writing(key []byte) bool { return c.replies.Keys.Writing(key) }

// Overtake implements feature.Client.
func (c *client) Overtake(key feature.Key, filling bool) { c.replies.Keys.MarkWritten(key, filling) }
