package server

import (
	"bytes"
	"slices"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/replyq"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

const (
	// maxSharedRequest is the largest request on a shared connection. Redis closes a connection whose request is past its own
	// limits, which can be set as low as 1 MB.
	maxSharedRequest = 512 << 10
	// wideRead is the number of arguments above which a read may have a huge reply. Under maxmemory-clients, Redis closes the
	// connection whose replies take the most memory. So a client first tries such a read on a private connection, and stays
	// there if the reply is large.
	wideRead = 16
	// backToSharing is how many shareable commands in a row make a client give up a private connection that has no state.
	backToSharing = 256
)

// anonymous is the identity of a new connection to Redis: no login, database 0 and RESP2.
var anonymous = &upstream.Identity{Protocol: 2}

// route chooses the connection to Redis for each of a client's commands.
//
// Clients with the same user, database and protocol share connections. A command may use a shared connection only if it has the
// flag command.Shared: Redis gives it exactly one reply, it cannot block, and it leaves no state. Any other command moves the
// client to a private connection, as do a very large request and large replies. The client moves back after backToSharing
// commands that did not need the private connection.
//
// AUTH, HELLO, SELECT and CLIENT SETNAME need no private connection. They run on upstream.Handshakes, and what Redis accepted
// is kept in identity and labels, to be repeated on whichever connection the client uses later.
//
// A client uses one connection at a time, and changes only once Redis has answered all that it sent. That keeps its commands in
// order. replyq.Losses explains what happens when a connection is lost.
type route struct {
	c        *client
	identity *upstream.Identity
	labels   upstream.Labels
	shared   upstream.Shared
	private  *privateConn

	unsent     bool // commands are queued for the next Flush
	mayBlock   bool // the previous command can block; set only on a Cluster
	needsFence bool // the client may have written on another connection than the private one; see wait
	widest     int  // the most arguments of any read that the client has tried on a private connection
}

// privateConn is a client's own connection, and its upstream.Owner.
type privateConn struct {
	upstream.Private
	c         *client
	attached  atomic.Bool // it holds state that the client relies on, so its loss closes the client
	pinned    bool        // it may hold state that the proxy does not know of, so the client stays on it
	shareable int         // how many commands in a row could have used a shared connection
}

func (p *privateConn) Unsolicited(frame []byte, awaited bool) (upstream.Flusher, bool) {
	if p.c.pubsub.isReply(frame, awaited) {
		return nil, false
	}
	if frame = withoutOwnKeys(frame); frame != nil {
		p.c.replies.Pushes.Add(frame)
	}
	return p.c.replies, true
}

func (p *privateConn) Patient() bool { return p.c.replies.Patient() }

func (p *privateConn) Backlog() <-chan struct{} { return p.c.replies.Pushes.Backlog() }

func (p *privateConn) Lost() {
	replies := p.c.replies
	if !p.attached.Load() || replies.Stopped() {
		return
	}
	if replies.Pushes.Backlogged() {
		replies.Kill() // Redis, too, drops the messages that the client has not read.
	}
	replies.Stop()
}

// review runs before each read's commands are dispatched. It gives up a shared route that has lost a command, and moves a
// client with large replies to a private connection.
func (r *route) review(sharedFailed bool) {
	if sharedFailed {
		r.releaseShared()
	}
	if bulky := r.c.replies.Bulky(); bulky.Load() && r.c.state.mode != unadmitted && !r.c.replies.Stopped() {
		bulky.Store(false)
		r.goPrivate()
	}
}

// batch adds the current command to a batch for the shared connection, or reports that it cannot be in one.
func (r *route) batch(filter feature.ReplyFilter, key feature.Key) bool {
	cmd := &r.c.cmd
	if r.private != nil || !cmd.Spec.Is(command.Shared) || r.isWide() {
		return false
	}
	var slot uint16
	if r.c.server.clustered {
		keys := 0
		for at := range cmd.Spec.Keys(cmd.Args) {
			keys++
			slot = uint16(command.Slot(cmd.Args[at]))
			if keys > 1 {
				break
			}
		}
		if keys != 1 {
			return false
		}
	}
	return r.c.replies.Batcher.Add(slot, filter, key)
}

// isWide reports whether the current command is a read with over twice the arguments of any that the client has tried.
func (r *route) isWide() bool { return len(r.c.cmd.Args) > 2*r.widest && r.c.cmd.Spec.OnlyReads() }

// relay sends a request, whose reply is the current command's.
func (r *route) relay(request feature.Request) {
	_, size := request.Size()
	r.choose(size)
	r.send(r.c.replies.Expect(request, false), request)
}

// choose picks the connection for the current command.
func (r *route) choose(size int) {
	spec, p := r.c.cmd.Spec, r.private
	switch {
	case !spec.Is(command.Shared) || size > maxSharedRequest:
		r.goPrivate()
		r.private.pinned = r.private.pinned || spec.Is(command.Opaque)
	case r.isWide():
		r.widest = len(r.c.cmd.Args)
		if r.goPrivate(); p == nil {
			r.private.shareable = backToSharing // If this reply is small, the next command returns to sharing.
		}
	case p != nil && !p.pinned && !p.attached.Load():
		p.shareable++
		if p.shareable < backToSharing {
			return
		}
		p.shareable = 0
		r.c.replies.Drain()
		if !r.c.replies.Bulky().Load() {
			r.dropPrivate()
		}
	}
}

func (r *route) openPrivate(identity upstream.Identity, labels upstream.Labels) {
	r.private = &privateConn{c: r.c}
	r.private.Private = r.c.server.Redis.Private(identity, labels, r.private)
}

func (r *route) goPrivate() {
	if r.private == nil {
		r.c.replies.Drain()
		r.openPrivate(*r.identity, r.labels)
	}
	r.private.shareable = 0
}

func (r *route) dropPrivate() {
	r.c.replies.Drain()
	r.private.Close()
	r.private, r.needsFence = nil, true
}

// borrowPrivate replaces the private connection with a new one until restore is called. No reply may be outstanding.
func (r *route) borrowPrivate(identity upstream.Identity) (restore func()) {
	own := r.private
	r.openPrivate(identity, upstream.Labels{})
	return func() {
		r.private.Close()
		r.private, r.needsFence = own, true
	}
}

// attach is called before a command that gives the private connection state. Losing that connection then closes the client, so
// that no command runs without the state that it assumes.
func (r *route) attach() {
	r.goPrivate()
	r.private.attached.Store(true)
}

func (r *route) detachIfStateless() {
	if r.private != nil && r.c.state.onRedis == 0 && !r.c.state.inMulti() {
		r.private.attached.Store(false)
	}
}

// checkPrivate drops a private connection that was lost. If the connection held state, it closes the client instead.
func (r *route) checkPrivate() {
	if !r.private.Dead() {
		return
	}
	if r.private.attached.Load() {
		r.c.replies.Stop()
	} else {
		r.dropPrivate()
	}
}

// become records the client's identity and labels after a handshake. The caller has already sent that handshake on the private
// connection, if there is one.
func (r *route) become(identity *upstream.Identity, labels upstream.Labels) {
	r.labels = labels
	if r.private != nil {
		r.private.Become(*identity, labels)
	}
	if *identity != *r.identity {
		r.c.replies.Drain()
		r.releaseShared()
		r.identity = identity
		r.c.pubsub.setProtocol(identity.Protocol)
	}
}

func (r *route) send(call *replyq.Call, request feature.Request) {
	replies, _ := request.Size()
	switch {
	case r.private == nil:
		r.sendShared(call, request)
		return
	case r.failBehindLoss(call, replies):
		return
	case request.Commands == nil || r.c.server.clustered: // A Cluster's router keeps the replies in order only within one Send.
		r.private.Send(joined(request), replies, call)
	default:
		// The first Send asks for all the replies. Otherwise a loss between two Sends could fail the call from two goroutines.
		for _, command := range request.Commands {
			r.private.Send(command, replies, call)
			replies = 0
		}
	}
	r.unsent = true
}

func (r *route) sendShared(call *replyq.Call, request feature.Request) {
	if replies, _ := request.Size(); !r.failBehindLoss(call, replies) {
		r.useShared().Send(joined(request), replies, call)
	}
}

func joined(request feature.Request) []byte {
	switch len(request.Commands) {
	case 0:
		return request.Raw
	case 1:
		return request.Commands[0]
	}
	return bytes.Join(request.Commands, nil)
}

// failBehindLoss fails a request instead of sending it if an earlier write of the client has been lost, and reports whether it
// did.
func (r *route) failBehindLoss(call *replyq.Call, replies int) bool {
	err := r.c.replies.Losses.Err()
	if err == nil {
		return false
	}
	for range replies {
		call.Fail(err)
	}
	if r.private != nil && r.private.attached.Load() {
		r.c.replies.Stop()
	}
	return true
}

// SendBatch implements replyq.Route.
func (r *route) SendBatch(batch upstream.Batch, to upstream.BatchReceiver) {
	r.useShared().SendBatch(batch, to)
}

func (r *route) useShared() upstream.Shared {
	if r.shared == nil {
		r.shared = r.c.server.Redis.Shared(*r.identity, r.c.id)
	}
	r.unsent, r.needsFence = true, true
	return r.shared
}

// Flush implements replyq.Route.
func (r *route) Flush() {
	if r.unsent && r.private != nil {
		r.private.Flush()
	}
	if r.unsent && r.shared != nil {
		r.shared.Flush()
	}
	r.unsent = false
}

// Unblock implements replyq.Route.
func (r *route) Unblock(abandon bool) {
	if r.private != nil && abandon {
		r.private.Close()
	} else if r.private != nil {
		r.private.Finish()
	}
}

func (r *route) releaseShared() {
	if r.shared != nil {
		r.shared.Release()
		r.shared = nil
	}
}

func (r *route) close() {
	r.releaseShared()
	r.Unblock(true)
}

// do runs commands for a feature, between the client's earlier and later ones, and returns their replies.
func (r *route) do(commands [][]byte) [][]byte {
	request, send := feature.Request{Commands: commands}, r.send
	_, size := request.Size()
	r.choose(size)
	if r.c.state.has(watch) && slices.ContainsFunc(commands, func(command []byte) bool { return bytes.Equal(command, resp.Exec) }) {
		// An EXEC on the private connection would end the client's WATCH.
		r.c.replies.Drain()
		if r.c.cmd.Spec.Is(command.Shared) && size <= maxSharedRequest {
			send = r.sendShared
		} else {
			defer r.borrowPrivate(*r.identity)()
		}
	}
	return resp.Split(r.roundTrip(request, send))
}

// ask runs one command on the private connection and returns its reply.
func (r *route) ask(raw []byte) []byte {
	r.goPrivate()
	return r.roundTrip(feature.Request{Raw: raw}, r.send)
}

// roundTrip sends a request and waits for its replies, which go to the caller and not to the client.
func (r *route) roundTrip(request feature.Request, send func(*replyq.Call, feature.Request)) (kept []byte) {
	request.Hook = feature.Rewrite(func(got []byte) []byte {
		kept = bytes.Clone(got)
		return got
	})
	send(r.c.replies.Expect(request, true), request)
	r.c.replies.Drain()
	return kept
}
