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

// client is one client's connection. Its dispatcher goroutine owns every field that has no lock. Other goroutines only add
// replies to the queue.
type client struct {
	server  *Server
	id      int
	socket  *wire.Conn
	out     wire.Outbox
	replies *replyq.Queue

	framer resp.RequestFramer
	cmd    feature.Command // the command that is being dispatched
	readAt time.Time       // when the bytes of cmd were read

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

// serve is the dispatcher. It handles commands until the input ends, writes the outstanding replies and closes the socket.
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

// linger discards input for a moment before the socket is closed. Closing a socket with unread input resets the connection, and
// the client may then lose its last reply.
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
	c.server.limited(setting).Inc()
	c.server.Log.Warn("closed a client that is past a limit", "client", c.socket.RemoteAddr(), "setting", "limits."+setting, "limit", limit)
}

// replyAndStop gives the current command its reply, and runs nothing that was pipelined behind it.
func (c *client) replyAndStop(reply []byte) {
	c.replies.Reply(reply)
	c.replies.Stop()
}

// replyToChange answers a command that changes the connection's state. If Redis's reply was lost, the state is unknown, so the
// commands pipelined behind it are not run.
func (c *client) replyToChange(reply []byte) {
	c.replies.Reply(reply)
	if resp.IsOwnError(reply) {
		c.replies.Stop()
	}
}

// Peer implements feature.Client.
func (c *client) Peer() feature.Peer { return c.replies.Peer() }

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

// Send implements feature.Client.
func (c *client) Send(request feature.Request) {
	if filter := request.Filter; filter != nil {
		if !c.state.inMulti() && c.route.batch(filter, request.Key) {
			return
		}
		request.Raw, request.Hook, request.Note = c.cmd.Raw, filter, c.cmd.Raw
	}
	if c.state.inMulti() {
		c.tx.send(request.Raw, request.Hook)
	} else {
		c.route.relay(request)
	}
}

// Do implements feature.Client.
func (c *client) Do(commands ...[]byte) [][]byte { return c.route.do(commands) }

// Drain implements feature.Client.
func (c *client) Drain() error {
	c.replies.Drain()
	return c.replies.Losses.Err()
}

// Keys implements feature.Client.
func (c *client) Keys() feature.Keys { return &c.replies.Keys }

// Transaction implements feature.Client.
func (c *client) Transaction() feature.Transaction { return &c.tx }
