package proxy

import (
	"bytes"
	"slices"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

const (
	// Redis closes a connection whose request is past its own limits, which can
	// be set as low as 1 MB. That must not happen to a shared one.
	maxSharedRequest = 512 << 10
	// Redis also closes the connection whose replies take the most memory, under maxmemory-clients. So a client gets a
	// private one after a reply past maxSharedReply, and for a read with more than wideRead arguments until it has shown what those return.
	maxSharedReply = 1 << 20
	wideRead       = 16
	// After so many shareable commands in a row, a private connection with no state is given up.
	backToSharing = 256
)

// route is where a client's commands go. A client uses one connection at a
// time, and changes only when Redis has answered all it sent, which keeps them in order.
// The dispatcher owns it.
type route struct {
	shared    upstream.Shared
	private   *private
	gathering *run // commands for shared that have no place in the queue yet
	mayBlock  bool // the last command may be blocked; followed only on a Cluster
	unsent    bool // there is something to flush
	// pinned means that the private connection may hold state that we do not follow.
	pinned    bool
	shareable int // commands in a row that had no need of the private connection
	widest    int // the arguments of the widest read that it has tried on a private connection
	// unfenced means that the client's writes may have gone another way than the private connection.
	unfenced bool
}

// private is a client's own connection, and its upstream.Owner.
type private struct {
	upstream.Private
	client *client
	// attached is true while it holds state that the client relies on.
	attached atomic.Bool
}

func (c *client) openPrivate(identity upstream.Identity, labels upstream.Labels) *private {
	p := &private{client: c}
	p.Private = c.proxy.redis.Private(identity, labels, p)
	return p
}

func (p *private) Lost() {
	c := p.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.backloggedLocked() {
		c.killLocked() // Redis, too, drops the messages that the client has not read.
	} else if p.attached.Load() {
		c.stopLocked()
	}
}

func (p *private) Patient() bool {
	c := p.client
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.blocked+c.slow > 0
}

// connect chooses the connection for the current command.
func (c *client) connect(size int) {
	spec := c.cmd.Spec
	switch {
	case !spec.Is(command.Shared) || size > maxSharedRequest:
		c.goPrivate()
		c.pinned = c.pinned || spec.Is(command.Opaque)
	case c.isWide(&c.cmd):
		c.widest = len(c.cmd.Args)
		c.goPrivate()
	case c.private != nil && !c.pinned && !c.private.attached.Load():
		if c.shareable++; c.shareable >= backToSharing {
			c.drain()
			if c.shareable = 0; !c.bulky.Load() {
				c.dropPrivate()
			}
		}
	}
}

func (c *client) isWide(cmd *feature.Command) bool {
	return len(cmd.Args) > 2*c.widest && cmd.Spec.OnlyReads()
}

func (c *client) goPrivate() {
	c.shareable = 0
	if c.private == nil {
		c.drain()
		c.private = c.openPrivate(*c.identity, c.labels)
	}
}

func (c *client) dropPrivate() {
	c.drain()
	c.private.Close()
	c.private, c.pinned, c.unfenced = nil, false, true
}

// attach ties the client's life to its private connection, which is about to get state.
func (c *client) attach() {
	c.goPrivate()
	c.private.attached.Store(true)
}

// checkPrivate lets go of a private connection that was lost. If state went with it, so does the client.
func (c *client) checkPrivate() {
	switch {
	case !c.private.Dead():
	case c.private.attached.Load():
		c.stop()
	default:
		c.dropPrivate()
	}
}

func (c *client) send(k *call, raw []byte, replies int) {
	if c.private == nil {
		c.sendShared(k, raw, replies)
		return
	}
	if !c.failBehindLoss(k, replies) {
		c.unsent = true
		c.private.Send(raw, replies, k)
	}
}

func (c *client) sendShared(k *call, raw []byte, replies int) {
	if !c.failBehindLoss(k, replies) {
		c.useShared().Send(raw, replies, k)
	}
}

func (c *client) useShared() upstream.Shared {
	if c.shared == nil {
		c.shared = c.proxy.redis.Shared(*c.identity, c.seat)
	}
	c.unsent, c.unfenced = true, true
	return c.shared
}

func (c *client) flushUpstream() {
	if !c.unsent {
		return
	}
	c.unsent = false
	if c.private != nil {
		c.private.Flush()
	}
	if c.shared != nil {
		c.shared.Flush()
	}
}

// become gives the client a new identity, which its private connection, if any, has already.
func (c *client) become(identity *upstream.Identity) {
	if c.private != nil {
		c.private.Become(*identity, c.labels)
	}
	if *identity != *c.identity {
		c.drain()
		c.releaseShared()
		c.identity = identity
		c.mu.Lock()
		c.pushed = identity.Protocol == 3
		c.mu.Unlock()
	}
}

func (c *client) releaseShared() {
	if c.shared != nil {
		c.shared.Release()
		c.shared = nil
	}
}

func (c *client) leaveUpstream() {
	c.releaseShared()
	if c.private != nil {
		c.private.Close()
	}
}

// Do implements feature.Client.
func (c *client) Do(commands ...[]byte) [][]byte {
	raw := commands[0]
	if len(commands) > 1 {
		raw = bytes.Join(commands, nil)
	}
	c.connect(len(raw))
	if !c.watching || !slices.ContainsFunc(commands, func(command []byte) bool { return bytes.Equal(command, execCommand) }) {
		return resp.Split(c.roundTrip(raw, len(commands), c.send))
	}
	// An EXEC on the private connection would end the client's WATCH.
	c.drain()
	if c.cmd.Spec.Is(command.Shared) && len(raw) <= maxSharedRequest {
		return resp.Split(c.roundTrip(raw, len(commands), c.sendShared))
	}
	defer c.borrowPrivate(*c.identity)()
	return resp.Split(c.roundTrip(raw, len(commands), c.send))
}

// borrowPrivate puts a new connection in place of the private one, which must be settled, until restore.
func (c *client) borrowPrivate(identity upstream.Identity) (restore func()) {
	own := c.private
	c.private = c.openPrivate(identity, upstream.Labels{})
	return func() {
		c.private.Close()
		c.private, c.unfenced = own, true
	}
}

// ask runs one command on the private connection and returns its reply.
func (c *client) ask(raw []byte) []byte {
	c.goPrivate()
	return c.roundTrip(raw, 1, c.send)
}

func (c *client) roundTrip(raw []byte, replies int, send func(*call, []byte, int)) []byte {
	var kept keeper
	send(c.expect(feature.Request{Raw: raw, Extra: replies - 1, Hook: &kept}, true), raw, replies)
	c.drain()
	return kept.replies
}

// keeper is a hook that keeps the replies for the dispatcher.
type keeper struct{ replies []byte }

func (k *keeper) Replied(_ feature.Call, replies []byte) []byte {
	k.replies = bytes.Clone(replies)
	return replies
}
