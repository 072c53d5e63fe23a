package cluster

import (
	"errors"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

var (
	queuedReply    = []byte("+QUEUED\r\n")
	crossSlotReply = []byte("-CROSSSLOT Keys in request don't hash to the same slot\r\n")
	unwatchCommand = resp.Command("UNWATCH")
)

// clusterTransaction is a client's MULTI. The node is unknown until a command names a key, so MULTI is sent only then. The
// commands are kept, so that the whole transaction can be sent to another node if its slot has moved.
type clusterTransaction struct {
	whole  unit   // everything since MULTI
	prefix []byte // a CLIENT CACHING that came before MULTI
	node   string // empty until MULTI has been sent
	// redirect is the first redirection that a queued command got. The node's reader sets it.
	redirect []byte
}

// watch is a client's WATCH, which holds on one node.
type watch struct {
	slot      int
	node      string
	scattered bool // its keys were on two nodes because their slot was being moved, so EXEC must answer nil
}

// multi answers MULTI without sending it, after checking that the client's user may run it.
func (s *privateRouter) multi(r upstream.Receiver) {
	login := s.who().Login
	if s.mayUseMulti == nil || *s.mayUseMulti != login {
		if err := s.cluster.redis.CheckACL(&upstream.Identity{Login: login}, resp.Multi); err != nil {
			if !errors.As(err, new(resp.ErrorReply)) {
				s.Close() // The check got no answer. The commands behind MULTI must not run outside a transaction.
			}
			upstream.Flush(r.Receive(resp.Error(err)))
			return
		}
		s.mayUseMulti = &login
	}
	s.tx = &clusterTransaction{whole: unit{raw: slices.Clone(resp.Multi), replies: 1, slot: noSlot}, prefix: s.caching}
	s.caching = nil
	upstream.Flush(r.Receive(resp.OK))
}

func (s *privateRouter) inTransaction(u unit, r upstream.Receiver) {
	tx, role := s.tx, u.spec.Role
	if u.slot != noSlot && role != command.Watch {
		tx.whole.addKey(u.slot)
		tx.whole.several, tx.whole.crosses = tx.whole.several || u.several, tx.whole.crosses || u.crosses
	}
	if tx.node == "" && (u.slot != noSlot || role != command.Ordinary || u.spec.Name == "") {
		s.openTransaction()
	}
	if role != command.Multi && role != command.Watch {
		tx.whole.raw = append(tx.whole.raw, u.raw...)
		tx.whole.replies++
	}
	switch {
	case len(tx.whole.raw) > s.cluster.maxTransaction:
		upstream.Flush(r.Fail(errors.New("the transaction is past limits.client_buffer")))
		s.Close()
		s.owner.Lost()
	case role == command.Exec:
		s.exec(u, r)
	case role == command.Discard && len(u.args) == 1:
		s.sendInTransaction(u.raw, 1, r)
		s.endTransaction()
	case tx.node == "":
		upstream.Flush(r.Receive(queuedReply))
	default:
		s.sendInTransaction(u.raw, 1, queued{tx, r})
	}
}

func (s *privateRouter) sendInTransaction(raw []byte, replies int, r upstream.Receiver) {
	route := s.nodeRoute(s.tx.node)
	route.Send(raw, replies, r)
	s.flushLater(route)
}

func (s *privateRouter) openTransaction() {
	// Earlier commands must be answered first, since a redirection could otherwise put one inside the transaction.
	s.drain()
	tx, watch := s.tx, s.currentWatch()
	switch {
	case watch.node != "":
		tx.node = watch.node
	case tx.whole.slot != noSlot:
		tx.node = s.slots.primaryOf(tx.whole.slot)
	default:
		tx.node = s.home
	}
	if tx.prefix != nil {
		s.sendInTransaction(tx.prefix, 1, discard{})
	}
	s.sendInTransaction(resp.Multi, 1, opening{s})
	s.sendInTransaction(tx.whole.raw[len(resp.Multi):], tx.whole.replies-1, discard{})
}

// opening takes Redis's reply to a MULTI for which the client already has its OK. A refusal closes the route.
type opening struct{ *privateRouter }

func (opening) Fail(error) upstream.Flusher { return nil }

func (o opening) Receive(reply []byte) upstream.Flusher {
	if resp.IsError(reply) {
		o.Close()
	}
	return nil
}

// queued takes the reply to a command inside MULTI. It turns a redirection into QUEUED, since EXEC will follow the redirection.
type queued struct {
	tx *clusterTransaction
	upstream.Receiver
}

func (q queued) Receive(reply []byte) upstream.Flusher {
	if isRedirect(reply) {
		if q.tx.redirect == nil {
			q.tx.redirect = slices.Clone(reply)
		}
		reply = queuedReply
	}
	return q.Receiver.Receive(reply)
}

func (s *privateRouter) exec(u unit, r upstream.Receiver) {
	tx, watch := s.tx, s.currentWatch()
	defer s.endTransaction()
	aborted := resp.NullArray(s.who().Protocol)

	crosses := tx.whole.crosses || watch.slot != noSlot && tx.whole.slot != noSlot && watch.slot != tx.whole.slot
	if crosses || watch.scattered {
		s.sendInTransaction(resp.Discard, 1, discard{})
		if crosses {
			aborted = crossSlotReply
		}
		upstream.Flush(r.Receive(aborted))
		return
	}
	tx.whole.spec = u.spec
	req := s.newRequest(tx.whole, r)
	// If the slot map has changed since MULTI, later commands would go straight to the new node, and overtake a redirected EXEC.
	req.exclusive = req.slot != noSlot
	req.lastOnly, req.prefix, req.node, req.left = true, tx.prefix, tx.node, 1
	if watch.node != "" {
		// A WATCH cannot move to another node. So a redirected EXEC answers nil, and the client retries as after any change.
		req.ifRedirected = aborted
	}
	s.admit(req)
	s.sendInTransaction(u.raw, 1, executed{tx, req})
}

// executed takes the first reply to EXEC. If the transaction is redirected, its request sends the whole of it again.
type executed struct {
	tx *clusterTransaction
	*request
}

func (e executed) Receive(reply []byte) upstream.Flusher {
	e.redirect = e.tx.redirect
	return e.request.Receive(reply)
}

func (s *privateRouter) endTransaction() {
	if s.currentWatch().scattered {
		for _, route := range s.openRoutes() {
			route.Send(unwatchCommand, 1, discard{})
			s.flushLater(route)
		}
	}
	s.state.Lock()
	defer s.state.Unlock()
	s.tx, s.watch = nil, watch{slot: noSlot}
}

func (s *privateRouter) currentWatch() watch {
	s.state.Lock()
	defer s.state.Unlock()
	return s.watch
}

func (s *privateRouter) watchKeys(u unit, r upstream.Receiver) {
	s.drain()
	if slot := s.currentWatch().slot; slot != noSlot && slot != u.slot {
		upstream.Flush(r.Receive(crossSlotReply))
		return
	}
	s.toSlot(s.newRequest(u, &watching{privateRouter: s, slot: u.slot, Receiver: r}))
}

// watching takes the reply to WATCH, and records which node accepted it.
type watching struct {
	privateRouter *privateRouter
	slot          int
	upstream.Receiver
}

func (w *watching) answeredBy(node string, reply []byte) {
	if reply == nil || resp.IsError(reply) {
		return
	}
	s := w.privateRouter
	s.state.Lock()
	defer s.state.Unlock()
	s.watch = watch{slot: w.slot, node: node, scattered: s.watch.scattered || s.watch.node != "" && s.watch.node != node}
}
