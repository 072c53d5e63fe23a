package upstream

import (
	"bytes"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// session is a private route into a Cluster. It opens a connection to each
// node that the client needs, and makes them behave as one.
type session struct {
	*router
	owner Owner
	dead  atomic.Bool

	// These belong to the sender.
	home    string // takes the commands that concern no key
	tx      *clusterTransaction
	caching []byte // a CLIENT CACHING that waits for its command, and so for its node
	mayUse  *Login // the login that is known to be allowed MULTI

	// state guards what readers use too. It is taken after router.mu.
	state    sync.Mutex
	identity Identity
	labels   Labels
	modes    [][]byte // CLIENT TRACKING and the like, for new connections
	watch    watch
	channels map[string]bool // shard channels; nil when there are none and none is being dropped
	ended    bool
}

var errRedirectTracking = errors.New("on a Cluster, tracking needs RESP3 and no REDIRECT: a client ID means something on one node only")

func (r *Redis) newSession(identity Identity, labels Labels, owner Owner) *session {
	s := &session{owner: owner, identity: identity, labels: labels, home: r.home().node, watch: watch{slot: noSlot}}
	who := func() Identity {
		s.state.Lock()
		defer s.state.Unlock()
		return s.identity
	}
	s.router = r.newRouter(who, func(node string) lane {
		s.state.Lock()
		defer s.state.Unlock()
		var modes greeting
		for _, mode := range s.modes {
			modes = append(modes, greetingStep{command: mode})
		}
		conn := r.open(node, s.identity, s.labels, modes, sessionOwner{s})
		if s.ended {
			conn.Close()
		}
		return privateLane{conn}
	})
	return s
}

type privateLane struct{ *Conn }

func (l privateLane) Release() { l.Close() }

func (l privateLane) failed() bool { return l.Dead() }

// Become implements Private.
func (s *session) Become(identity Identity, labels Labels) {
	s.state.Lock()
	defer s.state.Unlock()
	s.identity, s.labels = identity, labels
}

// Ready implements Private. A Cluster has no database to select, so there is nothing to wait for.
func (s *session) Ready() bool { return true }

// Dead implements Private. Any one connection may have held state.
func (s *session) Dead() bool { return s.dead.Load() }

// Finish implements Private.
func (s *session) Finish() { s.end((*Conn).Finish) }

// Close implements Private.
func (s *session) Close() {
	s.dead.Store(true)
	s.end((*Conn).Close)
}

func (s *session) end(how func(*Conn)) {
	s.state.Lock()
	s.ended = true
	s.state.Unlock()
	for _, l := range s.openLanes() {
		how(l.(privateLane).Conn)
	}
}

// Send implements Private.
func (s *session) Send(raw []byte, replies int, r Receiver) { s.each(raw, replies, r, s.route) }

func (s *session) route(u unit, r Receiver) {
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
		flush(r.Receive(resp.OK))
	case name == "ssubscribe" && len(u.args) > 1 || name == "sunsubscribe":
		s.subscribeShards(u, r)
	case u.slot != noSlot && s.caching != nil:
		s.routeWithCaching(u, r)
	case u.slot != noSlot || u.after != noSlot:
		s.router.route(u, r)
	default:
		s.caching = nil
		if s.drain(); !s.spread(u, r) {
			s.toNode(s.home, s.newOp(u, r))
		}
	}
}

func (s *session) routeWithCaching(u unit, r Receiver) {
	s.prefix, s.caching = s.caching, nil
	s.router.route(u, r)
	s.prefix = nil
}

// everywhere sends a command on every open connection, and calls accepted, with state held, if all accept it.
func (s *session) everywhere(u unit, r Receiver, accepted func()) {
	s.drain()
	others := s.openLanes()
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
			// The nodes disagree, so the connections are no longer alike.
			go s.Close()
		}
		return failure
	}))
}

func (s *session) setMode(u unit, r Receiver) {
	tracking := u.spec.Role == command.Tracking
	for i := 3; tracking && i < len(u.args); i++ {
		switch {
		case resp.Is(u.args[i], "redirect"):
			flush(r.Receive(resp.Error(errRedirectTracking)))
			return
		case resp.Is(u.args[i], "prefix"):
			i++
		case resp.Is(u.args[i], "bcast"):
			for _, node := range s.slots.primaries {
				s.lane(node)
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

func (s *session) nameOf(raw []byte) string {
	args, _ := resp.Args(raw, nil)
	return s.redis.Commands().Lookup(args).Name
}

func (s *session) isTracking() bool {
	s.state.Lock()
	defer s.state.Unlock()
	return slices.ContainsFunc(s.modes, func(mode []byte) bool { return s.nameOf(mode) == "client|tracking" })
}

func (s *session) reset(u unit, r Receiver) {
	if len(u.args) == 1 {
		s.tx, s.caching = nil, nil
	}
	s.everywhere(u, r, func() { s.modes, s.channels, s.watch = nil, nil, watch{slot: noSlot} })
}

// sessionOwner is the Owner of each of a session's connections.
type sessionOwner struct{ *session }

func (o sessionOwner) Unsolicited(frame []byte, awaited bool) (Flusher, bool) {
	if f, taken, sharded := o.shardFrame(frame, awaited); sharded {
		return f, taken
	}
	return o.owner.Unsolicited(frame, awaited)
}

func (o sessionOwner) Patient() bool { return o.owner.Patient() }

func (o sessionOwner) Backlog() <-chan struct{} { return o.owner.Backlog() }

func (o sessionOwner) Lost() {
	o.dead.Store(true)
	o.owner.Lost()
}
