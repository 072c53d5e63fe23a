package backend

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// cancelGrace is how long a database gets to confirm that an abandoned statement has ended.
	cancelGrace = 2 * time.Second
	// maxConnectionAge makes the pool follow a host name that has moved to another server.
	maxConnectionAge = 10 * time.Minute
)

// connection is a session with a database, used by one goroutine at a time.
type connection interface {
	// query runs a statement and gives its columns and rows to into. It stops at into's first error.
	query(ctx context.Context, s statement, into sink) error
	// check prepares a query, and gives its columns to into if the driver tells them.
	check(ctx context.Context, q policy.Query, into sink) error
	// columns names a query's columns. If the driver does not tell them, it runs the query for NULL.
	columns(ctx context.Context, q policy.Query) ([]string, error)
	ping(ctx context.Context) error
	// usable is false once the connection is lost, or was left in the middle of a statement.
	usable() bool
	// close also ends a statement that is still running. It takes at most cancelGrace.
	close()
}

type dialFunc func(context.Context) (connection, error)

// pool keeps connections for reuse. It has no limit of its own: its users have passed a gate.
//
// It stands in for database/sql's pool, which does not tell which connection a prepared statement
// runs on, and so cannot stop that statement in the database.
type pool struct {
	dial dialFunc

	mu   sync.Mutex
	idle []pooled // the most recently used last
}

type pooled struct {
	connection
	opened time.Time
}

func newPool(source *policy.Source) (*pool, error) {
	dial, err := map[policy.Driver]func(*policy.Source) (dialFunc, error){
		policy.Postgres: postgresDialer,
		policy.MySQL:    mysqlDialer,
		policy.SQLite:   sqliteDialer,
	}[source.Driver](source)
	return &pool{dial: dial}, err
}

// use lends a connection to do. If that one turns out to have been dropped while it was idle, do
// runs again on a new one, so it must only read. When use returns, its statement has ended.
func (p *pool) use(ctx context.Context, do func(context.Context, connection) error) error {
	if conn, ok := p.takeIdle(); ok {
		lost, err := p.lend(ctx, conn, do)
		if err == nil || !lost || ctx.Err() != nil || errors.As(err, new(unfitError)) {
			return err
		}
	}
	conn, err := p.dial(ctx)
	if err != nil {
		return err
	}
	_, err = p.lend(ctx, pooled{conn, time.Now()}, do)
	return err
}

func (p *pool) lend(ctx context.Context, conn pooled, do func(context.Context, connection) error) (lost bool, err error) {
	lost = true // if do panics
	defer func() {
		if lost {
			conn.close()
			return
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		p.idle = append(p.idle, conn)
	}()
	err = do(ctx, conn.connection)
	return err != nil && !conn.usable(), err
}

func (p *pool) takeIdle() (pooled, bool) {
	for {
		conn, ok := p.pop()
		if !ok || conn.usable() && time.Since(conn.opened) < maxConnectionAge {
			return conn, ok
		}
		conn.close()
	}
}

func (p *pool) pop() (conn pooled, ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := len(p.idle) - 1
	if last < 0 {
		return pooled{}, false
	}
	conn, p.idle = p.idle[last], p.idle[:last]
	return conn, true
}

func (p *pool) closeIdle() {
	for conn, ok := p.pop(); ok; conn, ok = p.pop() {
		conn.close()
	}
}
