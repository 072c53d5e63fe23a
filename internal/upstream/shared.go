package upstream

import (
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

const (
	// linger keeps an unused shared connection open for clients that connect once per request.
	linger = 3 * time.Second
	// maxSpares bounds the spare connections of each kind: for reads, and for other commands.
	maxSpares = 4
	// spareLinger is how long a spare stays open after the last stall.
	spareLinger = 10 * time.Second
)

type sharedKey struct {
	node     string
	identity Identity
	index    int
}

// sharedConn is the connection that clients of one Identity share. When it is lost, the next command dials again.
//
// Redis can stall one connection and serve others: CLIENT PAUSE WRITE stalls a connection at its first write. Clients with no
// reply outstanding then use spare connections. Reads get spares of their own, since a write would stall a spare too. A spare
// is used only once Redis has answered on it, so no client moves to a new one when the whole server is silent.
type sharedConn struct {
	pool  *Pool
	key   sharedKey
	users atomic.Int32 // changes under Pool.mu
	idle  *time.Timer  // guarded by Pool.mu
	main  atomic.Pointer[Conn]

	mu        sync.Mutex
	spares    map[bool][]*Conn // by whether they are for reads
	dropSpare *time.Timer
}

// SharedRoute is one client's use of a sharedConn. While a reply is outstanding the route stays on one connection, which keeps
// the client's commands in order. Once a command has failed, the route stays on that dead connection, so that all later
// commands fail too. The commands that have run are therefore always a prefix of those that were sent.
type SharedRoute struct {
	shared *sharedConn

	mu   sync.Mutex // is needed because, on a Cluster, readers send redirected commands
	conn *Conn
	last uint64 // the number on conn of the last reply that was asked for
}

// SharedTo returns a shared route to one node.
func (p *Pool) SharedTo(node string, identity Identity, clientID int) *SharedRoute {
	key := sharedKey{node, identity, clientID % p.sharedCount}
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.shared[key]
	if s == nil {
		s = &sharedConn{pool: p, key: key}
		p.shared[key] = s
	}
	s.users.Add(1)
	return &SharedRoute{shared: s}
}

// Send implements Shared.
func (sr *SharedRoute) Send(raw []byte, replies int, r Receiver) {
	sr.mu.Lock()
	conn := sr.conn
	if conn != nil && conn.received.Load() < sr.last {
		if last, ok := conn.trySend(raw, replies, r); ok {
			sr.last = last
			sr.mu.Unlock()
			return
		}
		// The last reply may have come just before the close, and then nothing is lost.
		if conn.received.Load() < sr.last {
			if !conn.foundBusy() {
				sr.last = math.MaxUint64 // The route stays failed, even if the reader still delivers the outstanding replies.
			}
			sr.mu.Unlock()
			conn.refuse(replies, r)
			return
		}
	}
	sr.conn, sr.last = sr.shared.send(raw, replies, r)
	sr.mu.Unlock()
}

// SendBatch implements Shared.
func (sr *SharedRoute) SendBatch(batch Batch, r BatchReceiver) {
	sr.Send(batch.Raw, len(batch.Commands), r)
}

// Flush implements Shared.
func (sr *SharedRoute) Flush() {
	sr.mu.Lock()
	conn := sr.conn
	sr.mu.Unlock()
	switch {
	case conn == nil:
	case sr.shared.users.Load() > 1:
		conn.flushTogether()
	default:
		conn.Flush()
	}
}

// Dead reports whether a command has failed on the route.
func (sr *SharedRoute) Dead() bool {
	sr.mu.Lock()
	defer sr.mu.Unlock()
	return sr.conn != nil && sr.conn.Dead() && sr.conn.received.Load() < sr.last
}

// Release implements Shared.
func (sr *SharedRoute) Release() {
	s := sr.shared
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	switch {
	case s.users.Add(-1) > 0 || s.pool.ctx.Err() != nil:
	case s.idle == nil:
		s.idle = time.AfterFunc(linger, s.expire)
	default:
		s.idle.Reset(linger)
	}
}

func (s *sharedConn) expire() {
	p := s.pool
	p.mu.Lock()
	unused := s.users.Load() == 0 && p.shared[s.key] == s
	if unused {
		delete(p.shared, s.key)
	}
	p.mu.Unlock()
	if conn := s.main.Load(); unused && conn != nil {
		conn.Close()
		s.dropSpares()
	}
}

// send queues commands for a client with no reply outstanding, on the main connection or a spare. It returns the connection,
// and the number of the last reply as trySend does.
func (s *sharedConn) send(raw []byte, replies int, r Receiver) (*Conn, uint64) {
	if conn := s.main.Load(); conn != nil && !conn.stalled.Load() {
		if last, ok := conn.trySend(raw, replies, r); ok {
			return conn, last
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if main := s.main.Load(); main != nil && !main.Dead() {
		spares := s.spares[onlyReads(s.pool.commands.table.Load(), raw)]
		for _, conn := range append(usable(spares), main) {
			if last, ok := conn.trySend(raw, replies, r); ok {
				return conn, last
			}
		}
	}
	conn := s.newConn(forCommands)
	last, _ := conn.trySend(raw, replies, r)
	s.main.Store(conn)
	s.pool.start(conn)
	return conn, last
}

// usable returns the spares that Redis has answered on, best first. Even a stalled one is better than the main connection:
// it may only be slow for a moment, whereas the main one may be paused.
func usable(spares []*Conn) []*Conn {
	var working, stalled []*Conn
	for _, conn := range slices.Backward(spares) {
		switch {
		case !conn.ready.Load():
		case conn.stalled.Load():
			stalled = append(stalled, conn)
		default:
			working = append(working, conn)
		}
	}
	return append(working, stalled...)
}

func onlyReads(table *command.Table, raw []byte) bool {
	for args := [][]byte(nil); len(raw) > 0; {
		if args, raw = resp.Args(raw, args); !table.Lookup(args).OnlyReads() {
			return false
		}
	}
	return true
}

func (s *sharedConn) newConn(purpose purpose) *Conn {
	conn := s.pool.newConn(s.key.node, s.key.identity, nil, purpose)
	conn.onStall = s.openSpares
	return conn
}

// openSpares is called when a connection stalls. It opens a spare of each kind unless one is working or being opened.
func (s *sharedConn) openSpares() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.spares == nil {
		s.spares, s.dropSpare = map[bool][]*Conn{}, time.AfterFunc(spareLinger, s.dropSpares)
	}
	s.dropSpare.Reset(spareLinger)
	for _, reads := range []bool{true, false} {
		spares := slices.DeleteFunc(s.spares[reads], (*Conn).Dead)
		if len(spares) < maxSpares && !slices.ContainsFunc(spares, func(c *Conn) bool { return !c.stalled.Load() }) {
			conn := s.newConn(asSpare)
			conn.extra = greeting{{command: resp.Ping, optional: true}}
			spares = append(spares, s.pool.start(conn))
		}
		s.spares[reads] = spares
	}
}

func (s *sharedConn) dropSpares() {
	s.mu.Lock()
	defer s.mu.Unlock()
	main := s.main.Load()
	needed := main.stalled.Load() && !main.Dead()
	for reads, spares := range s.spares {
		s.spares[reads] = slices.DeleteFunc(spares, func(c *Conn) bool { return c.Dead() || !needed && c.closeIfIdle() })
		if len(s.spares[reads]) > 0 {
			s.dropSpare.Reset(spareLinger)
		}
	}
}
