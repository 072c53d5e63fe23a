// Package demo shows the proxy's protections on an embedded Redis and SQLite.
package demo

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/alicebob/miniredis/v2/server"
	"modernc.org/sqlite"

	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	users     = 1000
	products  = 300
	queryTime = 50 * time.Millisecond

	// The SQL function slow() delays and counts each query, whether the proxy or the application sent it.
	userQuery = "SELECT id, name, email FROM users WHERE id = (SELECT slow(:id))"

	asidePrefix = "demo:profile:"

	rules = `admin: 127.0.0.1:9380
sources:
  shop:
    url: sqlite:shop.db
rules:
  - prefix: "demo:product:"
    params: "<id:int>"
    ttl: 30s
    load:
      source: shop
      query: SELECT id, name FROM products WHERE id = (SELECT slow(:id))
  - prefix: "demo:report:"
  - prefix: "` + asidePrefix + `"
    recomputable: true
    hold: 3s
  - prefix: "demo:user:"
    params: "<id:int>"
    ttl: 5m
    jitter: 1m
    load:
      source: shop
      query: ` + userQuery + "\n"

	schema = `PRAGMA journal_mode = WAL;
CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT NOT NULL, email TEXT NOT NULL);
WITH RECURSIVE ids(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM ids WHERE id < %d)
INSERT INTO users SELECT id, 'user ' || id, 'user' || id || '@example.com' FROM ids;
CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
INSERT INTO products SELECT id, 'product ' || id FROM users WHERE id <= %d`
)

// queries is global because the SQLite driver's functions are.
var queries atomic.Int64

// gate keeps queries from ending while it is locked, so that a scene plays out alike on a busy machine.
var gate sync.RWMutex

var registerSlow = sync.OnceFunc(func() {
	sqlite.MustRegisterScalarFunction("slow", 1, func(_ *sqlite.FunctionContext, args []driver.Value) (driver.Value, error) {
		queries.Add(1)
		time.Sleep(queryTime)
		gate.RLock()
		defer gate.RUnlock()
		return args[0], nil
	})
})

// Stage is the database and the Redis that the demo runs on.
type Stage struct {
	// Config is for the proxy under demonstration.
	Config *policy.Config

	folder string
	db     *sql.DB
	stop   context.CancelFunc
}

// NewStage creates the database. An empty redisURL starts the embedded Redis.
func NewStage(listen, redisURL string) (_ *Stage, err error) {
	registerSlow()
	ctx, stop := context.WithCancel(context.Background())
	s := &Stage{stop: stop}
	defer func() {
		if err != nil {
			s.Close()
		}
	}()
	if s.folder, err = os.MkdirTemp("", "cacheproxy-demo-"); err != nil {
		return nil, err
	}
	if s.db, err = sql.Open("sqlite", filepath.Join(s.folder, "shop.db")+"?_pragma=busy_timeout(5000)"); err != nil {
		return nil, err
	}
	if _, err = s.db.Exec(fmt.Sprintf(schema, users, products)); err != nil {
		return nil, err
	}
	if redisURL == "" {
		embedded, err := miniredis.Run()
		if err != nil {
			return nil, err
		}
		embedded.Server().SetPreHook(dropScriptFlags)
		redisURL = "redis://" + embedded.Addr()
		go keepTime(ctx, embedded)
	}
	file := filepath.Join(s.folder, "cacheproxy.yaml")
	if err = os.WriteFile(file, []byte(rules), 0o600); err != nil {
		return nil, err
	}
	if s.Config, err = policy.ReadFile(file, policy.Overrides{Listen: listen, RedisURL: redisURL}); err != nil {
		return nil, err
	}
	return s, nil
}

// dropScriptFlags turns a script's "#!lua flags=..." line into a comment, since the embedded Redis cannot parse that line. The flags
// only say what a script may do on a Redis that is full or read-only.
func dropScriptFlags(_ *server.Peer, command string, args ...string) (answered bool) {
	if command == "EVAL" && len(args) > 0 && strings.HasPrefix(args[0], "#!") {
		args[0] = "--" + args[0]
	}
	return false
}

// keepTime advances the embedded Redis's clock, since its TTLs do not run down by themselves.
func keepTime(ctx context.Context, embedded *miniredis.Miniredis) {
	defer embedded.Close()
	// A cache-aside rule times its loads by a TTL, so the steps are short.
	last := time.Now()
	for range wake.Every(ctx, 5*time.Millisecond) {
		now := time.Now()
		embedded.FastForward(now.Sub(last))
		last = now
	}
}

// Close removes the database and stops the embedded Redis.
func (s *Stage) Close() {
	s.stop()
	if s.db != nil {
		_ = s.db.Close()
	}
	_ = os.RemoveAll(s.folder)
}
