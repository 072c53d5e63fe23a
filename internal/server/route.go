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
	// Redis closes a connection whose request is past its own limits, which can
	// be set as low as 1 MB. That must not happen to a shared one.
	maxSharedRequest = 512 << 10
	// Under maxmemory-clients it also closes the one whose replies take the most memory. So a client tries out
	// a read with more than wideRead arguments on a private connection, and stays there if the replies are large.
	wideRead = 16
	// After so many shareable commands in a row, a private connection with no state is given up.
	backToSharing = 256
)

// anonymous is where every connection to Redis starts.
var anonymous = &upstream.Identity{Protocol: 2}

// route is where a client's commands go. A client uses one connection at a
// time, and changes only when Redis has answered all it sent, which keeps them in order.
type route struct {
	c        *client
	identity *upstream.Identity
	labels   upstream.Labels
	shared   upstream.Shared
	private  *privateConn

	unsent     bool // there is something to flush
	mayBlock   bool // the last command may be blocked; followed only on a Cluster
	needsFence bool // the client's writes may have gone another way than the private connection, so WAIT needs a fence
	widest     int  // the arguments of the widest read that the client has tried out
}

// privateConn is a client's own connection, and its upstream.Owner.
type privateConn struct {
	upstream.Private
	c         *client
	attached  atomic.Bool // it holds state that the client relies on
	pinned    bool        // it may hold state that the proxy does not follow
	shareable int         // commands in a row that had no need of it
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

// review acts on what the replies have shown since the last read.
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
			r.private.shareable = backToSharing // This one reply shows whether they are large.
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

// borrowPrivate puts a new connection in place of the private one, which must be drained, until restore.
func (r *route) borrowPrivate(identity upstream.Identity) (restore func()) {
	own := r.private
	r.openPrivate(identity, upstream.Labels{})
	return func() {
		r.private.Close()
		r.private, r.needsFence = own, true
	}
}

// attach ties the client's life to its private connection, which is about to get state.
func (r *route) attach() {
	r.goPrivate()
	r.private.attached.Store(true)
}

func (r *route) detachIfStateless() {
	if r.private != nil && r.c.state.onRedis == 0 && !r.c.state.inMulti() {
		r.private.attached.Store(false)
	}
}

// checkPrivate lets go of a private connection that was lost. If state went with it, so does the client.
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

// become gives the client a new identity, which its private connection, if any, has already.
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
		// All replies are asked for at once, so that a loss between two commands cannot fail call from two goroutines.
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

// failBehindLoss fails a request if a write was lost while it waited to be sent, and reports whether it did.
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

func (r *route) roundTrip(request feature.Request, send func(*replyq.Call, feature.Request)) (kept []byte) {
	request.Hook = feature.Rewrite(func(got []byte) []byte {
		kept = bytes.Clone(got)
		return got
	})
	send(r.c.replies.Expect(request, true), request)
	r.c.replies.Drain()
	return kept
}
