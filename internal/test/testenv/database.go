package testenv

import (
	"context"
	"database/sql"
	"fmt"
	"io"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	_ "modernc.org/sqlite" // registers the driver
)

// Database is an empty database, and a pool of connections to it with every privilege.
type Database struct {
	URL  string // as a source's url in the config file
	Addr string // the server's host:port; empty for SQLite
	DB   *sql.DB
}

// Exec runs a statement that must succeed. Without args it may be several, joined by semicolons.
func (d *Database) Exec(t testing.TB, statement string, args ...any) {
	t.Helper()
	if _, err := d.DB.Exec(statement, args...); err != nil {
		t.Fatalf("%s: %v", statement, err)
	}
}

// Close closes the pool.
func (d *Database) Close() error { return d.DB.Close() }

// NewSQLite creates a database file in WAL mode, in which readers and a writer do not block each other.
func NewSQLite(t testing.TB) *Database {
	t.Helper()
	path := filepath.Join(t.TempDir(), "test.db")
	pool, err := sql.Open("sqlite", fmt.Sprintf("%s?_pragma=busy_timeout(%d)&_pragma=synchronous(off)", path, patience.Milliseconds()))
	must(t, err)
	d := &Database{URL: "sqlite:" + path, DB: pool}
	cleanUp(t, d.Close)
	d.Exec(t, "PRAGMA journal_mode = wal")
	return d
}

var names atomic.Int32

func uniqueName(prefix string) string { return fmt.Sprintf("%s_%d", prefix, names.Add(1)) }

// pingSQL proves that a server is ours by logging in with its random password.
func pingSQL(d *Database, err error) error {
	if err != nil {
		return err
	}
	defer d.Close()
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	return d.DB.PingContext(ctx)
}

// shared is a server that all tests of a binary use. The first to ask starts it; Main stops it.
type shared[S io.Closer] struct {
	once    sync.Once
	started bool
	server  S
	err     error
}

func (s *shared[S]) get(t testing.TB, start func(settings ...string) (S, error)) S {
	t.Helper()
	s.once.Do(func() {
		s.server, s.err = start()
		s.started = s.err == nil
	})
	must(t, s.err)
	return s.server
}

func (s *shared[S]) close() error {
	if !s.started {
		return nil
	}
	return s.server.Close()
}
