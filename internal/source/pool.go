package source

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
)

// maxConnectionAge is when a connection is replaced. So the pool follows a host name that has moved even where [servers]
// cannot notice: if the old server stays writable, or the new one is read-only too.
const maxConnectionAge = 10 * time.Minute

// pool keeps connections for reuse. It does not limit those in use, since each user holds a permit.
//
// It stands in for database/sql's pool, which does not tell which connection a prepared statement
// runs on, and so cannot stop that statement in the database.
type pool struct {
	// A reload that changes either of these gets a new pool.
	url       string
	timeout   time.Duration
	dial      atomic.Pointer[backend.Dialer]
	servers   *servers
	roundTrip atomic.Int64 // the shortest time that Conn.Server has taken, which stands for the network's delay

	mu      sync.Mutex
	redial  time.Time // no connection from before this is kept
	maxIdle int
	idle    []*pooledConn // the most recently used last
}

type pooledConn struct {
	backend.Conn
	opened time.Time
	server *server
}

// use lends a connection to do. If the connection turns out to have been dropped while it was idle, do runs again
// on a new one, so it must be safe to repeat. When use returns, the statement has ended.
func (p *pool) use(ctx context.Context, do func(context.Context, backend.Conn) error) error {
	p.servers.used()
	if conn := p.takeIdle(ctx); conn != nil {
		lost, err := p.lend(ctx, conn, do)
		if err == nil || !lost || ctx.Err() != nil || errors.Is(err, backend.ErrRejected) {
			return err
		}
	}
	conn, err := p.connect(ctx)
	if err != nil {
		return err
	}
	_, err = p.lend(ctx, conn, do)
	return err
}

func (p *pool) connect(ctx context.Context) (*pooledConn, error) {
	p.servers.dialing()
	opened, err := (*p.dial.Load())(ctx)
	if err != nil {
		return nil, err
	}
	conn := &pooledConn{Conn: opened, opened: time.Now()}
	if err := p.ask(ctx, conn); err != nil {
		opened.Close()
		return nil, err
	}
	return conn, nil
}

// ask finds out which server the connection is on, and whether that is read-only.
func (p *pool) ask(ctx context.Context, conn *pooledConn) error {
	asked := time.Now()
	answer, err := conn.Server(ctx)
	if err == nil {
		conn.server = p.servers.answered(conn.server, answer, asked)
		if took, least := int64(time.Since(asked)), p.roundTrip.Load(); least == 0 || took < least {
			p.roundTrip.Store(took)
		}
	}
	return err
}

func (p *pool) distance() time.Duration { return time.Duration(p.roundTrip.Load()) }

func (p *pool) close(conn *pooledConn) {
	p.servers.closed(conn.server)
	conn.Close()
}

func (p *pool) lend(ctx context.Context, conn *pooledConn, do func(context.Context, backend.Conn) error) (lost bool, err error) {
	lost = true // if do panics
	defer func() {
		if lost || !p.push(conn) {
			p.close(conn)
		}
	}()
	err = do(ctx, conn.Conn)
	return err != nil && !conn.Usable(), err
}

// takeIdle returns nil if a new connection is needed.
func (p *pool) takeIdle(ctx context.Context) *pooledConn {
	for ctx.Err() == nil {
		conn := p.pop(0)
		if conn == nil {
			return nil
		}
		switch inDoubt := p.servers.state(conn.server).inDoubt; {
		case !p.verify(ctx, conn):
			p.close(conn)
		case !inDoubt && p.servers.state(conn.server).inDoubt:
			p.close(conn)
			return nil // The server has just turned read-only, so the name may lead to a better one.
		default:
			return conn
		}
	}
	return nil
}

// verify reports whether an idle connection is fit for use. It asks the server, unless that has been asked lately.
func (p *pool) verify(ctx context.Context, conn *pooledConn) bool {
	at := p.servers.state(conn.server)
	return !at.left && conn.Usable() && time.Since(conn.opened) < maxConnectionAge &&
		(time.Since(at.asked) < askPause || p.ask(ctx, conn) == nil)
}

func (p *pool) push(conn *pooledConn) (kept bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if kept = len(p.idle) < p.maxIdle && conn.opened.After(p.redial); kept {
		p.idle = append(p.idle, conn)
	}
	return kept
}

// pop takes an idle connection, if there are more than keep.
func (p *pool) pop(keep int) (conn *pooledConn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := len(p.idle) - 1
	if last < keep {
		return nil
	}
	conn, p.idle = p.idle[last], p.idle[:last]
	return conn
}

// keepIdle closes the idle connections beyond n, now and from now on.
func (p *pool) keepIdle(n int) {
	p.mu.Lock()
	p.maxIdle = n
	p.mu.Unlock()
	for conn := p.pop(n); conn != nil; conn = p.pop(n) {
		p.close(conn)
	}
}
