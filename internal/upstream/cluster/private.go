package cluster

import (
	"bytes"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// privateRouter is a private route into a Cluster. It opens a connection to each
// node that the client needs, and makes them behave as one.
type privateRouter struct {
	*router
	owner upstream.Owner
	dead  atomic.Bool

	// Only the goroutine that calls Send uses these.
	home        string // takes the commands that concern no key
	tx          *clusterTransaction
	caching     []byte          // a CLIENT CACHING, kept until the next command shows which node it is for
	mayUseMulti *upstream.Login // the login that is known to be allowed MULTI

	// state guards the fields below, which the connections' readers use too. It is taken after router.mu.
	state    sync.Mutex
	identity upstream.Identity
	labels   upstream.Labels
	modes    [][]byte // CLIENT TRACKING and the like, for new connections
	watch    watch
	channels map[string]bool // the subscribed shard channels; nil if there are none and no SUNSUBSCRIBE is in flight
	ended    bool
}

var errRedirectTracking = errors.New("on a Cluster, tracking needs RESP3 and no REDIRECT: a client ID means something on one node only")

// Private implements upstream.Topology.
func (c *Cluster) Private(identity upstream.Identity, labels upstream.Labels, owner upstream.Owner) upstream.Private {
	s := &privateRouter{owner: owner, identity: identity, labels: labels, home: c.Home(false).Node, watch: watch{slot: noSlot}}
	who := func() upstream.Identity {
		s.state.Lock()
		defer s.state.Unlock()
		return s.identity
	}
	s.router = c.newRouter(who, func(node string) nodeRoute {
		s.state.Lock()
		defer s.state.Unlock()
		conn := c.redis.OpenPrivate(node, s.identity, s.labels, s.modes, nodeOwner{owner, s})
		if s.ended {
			conn.Close()
		}
		return privateRoute{conn}
	})
	return s
}

type privateRoute struct{ *upstream.Conn }

func (route privateRoute) Release() { route.Close() }

// Become implements upstream.Private.
func (s *privateRouter) Become(identity upstream.Identity, labels upstream.Labels) {
	s.state.Lock()
	defer s.state.Unlock()
	s.identity, s.labels = identity, labels
}

// Ready implements upstream.Private. A Cluster has no database to select, so there is nothing to wait for.
func (s *privateRouter) Ready() bool { return true }

// Dead implements upstream.Private. The loss of any one connection counts, since it may have held the client's state.
func (s *privateRouter) Dead() bool { return s.dead.Load() }

// Finish implements upstream.Private.
func (s *privateRouter) Finish() { s.end((*upstream.Conn).Finish) }

// Close implements upstream.Private.
func (s *privateRouter) Close() {
	s.dead.Store(true)
	s.end((*upstream.Conn).Close)
}

func (s *privateRouter) end(how func(*upstream.Conn)) {
	s.state.Lock()
	s.ended = true
	s.state.Unlock()
	for _, route := range s.openRoutes() {
		how(route.(privateRoute).Conn)
	}
}

// Send implements upstream.Private.
func (s *privateRouter) Send(raw []byte, replies int, r upstream.Receiver) {
	s.each(raw, replies, r, s.route)
}

func (s *privateRouter) route(u unit, r upstream.Receiver) {
	role, name := u.spec.Role, u.spec.Name
	switch {
	case role == command.Reset:
		s.reset(u, r)
	case s.tx != nil:
		s.inTransaction(u, r)
	case role == command.Multi && u.replies == 1 && len(u.args) == 1:
		s.multi(r)
	case role == command.Watch && u.slot != noSlot:
		s.watchKeys(u, r)
	case role == command.Unwatch:
		s.everywhere(u, r, func() { s.watch = watch{slot: noSlot} })
	case role == command.Handshake:
		s.everywhere(u, r, func() {})
	case role == command.Tracking || name == "client|no-touch" || name == "client|no-evict":
		s.setMode(u, r)
	case name == "client|caching" && s.isTracking():
		s.caching = bytes.Clone(u.raw)
		upstream.Flush(r.Receive(resp.OK))
	case name == "ssubscribe" && len(u.args) > 1 || name == "sunsubscribe":
		s.subscribeShards(u, r)
	case u.slot != noSlot && s.caching != nil:
		s.prefix, s.caching = s.caching, nil
		s.router.route(u, r)
		s.prefix = nil
	case u.slot != noSlot || u.after != noSlot:
		s.router.route(u, r)
	default:
		s.caching = nil
		if s.drain(); !s.spread(u, r) {
			s.toNode(s.home, s.newRequest(u, r))
		}
	}
}

// everywhere sends a command on every open connection, and calls accepted, with state held, if all accept it.
func (s *privateRouter) everywhere(u unit, r upstream.Receiver, accepted func()) {
	s.drain()
	others := s.openRoutes()
	delete(others, s.home)
	s.toAll(append([]string{s.home}, slices.Collect(maps.Keys(others))...), u, newJoin(r, 1, func(parts [][]byte) []byte {
		failure := resp.FirstError(parts)
		if failure == nil {
			s.state.Lock()
			defer s.state.Unlock()
			accepted()
			return parts[0]
		}
		if slices.ContainsFunc(parts, func(reply []byte) bool { return !resp.IsError(reply) }) {
			// Only some nodes accepted the command, so the connections now differ in state and cannot act as one.
			go s.Close()
		}
		return failure
	}))
}

// setMode applies CLIENT TRACKING, NO-TOUCH or NO-EVICT to every open connection, and keeps the command for later connections.
// Tracking with BCAST opens a connection to every primary, since each reports only its own keys.
func (s *privateRouter) setMode(u unit, r upstream.Receiver) {
	tracking := u.spec.Role == command.Tracking
	for i := 3; tracking && i < len(u.args); i++ {
		switch {
		case resp.Is(u.args[i], "redirect"):
			upstream.Flush(r.Receive(resp.Error(errRedirectTracking)))
			return
		case resp.Is(u.args[i], "prefix"):
			i++
		case resp.Is(u.args[i], "bcast"):
			for _, node := range s.slots.primaries {
				s.nodeRoute(node)
			}
		}
	}
	raw, off := bytes.Clone(u.raw), len(u.args) > 2 && resp.Is(u.args[2], "off")
	name := u.spec.Name
	s.everywhere(u, r, func() {
		s.modes = slices.DeleteFunc(s.modes, func(mode []byte) bool {
			return bytes.Equal(mode, raw) || off && s.nameOf(mode) == name
		})
		if !off {
			s.modes = append(s.modes, raw)
		}
	})
}

func (s *privateRouter) nameOf(raw []byte) string {
	spec, _ := s.cluster.redis.Commands().Find(raw)
	return spec.Name
}

func (s *privateRouter) isTracking() bool {
	s.state.Lock()
	defer s.state.Unlock()
	return slices.ContainsFunc(s.modes, func(mode []byte) bool { return s.nameOf(mode) == "client|tracking" })
}

func (s *privateRouter) reset(u unit, r upstream.Receiver) {
	if len(u.args) == 1 {
		s.tx, s.caching = nil, nil
	}
	s.everywhere(u, r, func() { s.modes, s.channels, s.watch = nil, nil, watch{slot: noSlot} })
}

// nodeOwner is the Owner of each of a privateRouter's connections.
type nodeOwner struct {
	upstream.Owner
	router *privateRouter
}

func (o nodeOwner) Unsolicited(frame []byte, awaited bool) (upstream.Flusher, bool) {
	if f, taken, sharded := o.router.shardFrame(frame, awaited); sharded {
		return f, taken
	}
	return o.Owner.Unsolicited(frame, awaited)
}

func (o nodeOwner) Lost() {
	o.router.dead.Store(true)
	o.Owner.Lost()
}
