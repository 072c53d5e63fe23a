package changefeed_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const feedSchema = `
	CREATE TABLE users (id int PRIMARY KEY, name text);
	INSERT INTO users VALUES (1, 'Ada'), (2, 'Bob');
	CREATE TABLE ticks (n serial PRIMARY KEY);`

// feedUsers is a rule whose entries outlive every test. More of its settings may follow it.
const feedUsers = `
  - prefix: "user:"
    params: "<id:int>"
    ttl: 1h
    negative_ttl: 1h
    load: {source: shop, as: raw, query: "SELECT name FROM users WHERE id = :id"}
    invalidate_on: [{source: shop, table: users, key: "user:<id>"}]
`

// feedTicks lets a test know that the feed has passed a point.
const feedTicks = `
  - {prefix: "tick:", hold: 0, invalidate_on: [{source: shop, table: ticks, key: "tick:<n>"}]}
`

// feedScene is a database and a Redis for proxies to stand between.
type feedScene struct {
	t     *testing.T
	db    *testenv.Database
	store *proxytest.Store
}

func feedOn(t *testing.T, db *testenv.Database, store *proxytest.Store) *feedScene {
	db.Exec(t, feedSchema)
	return &feedScene{t, db, store}
}

func feedNew(t *testing.T) *feedScene {
	t.Parallel()
	return feedOn(t, testenv.NewPostgres(t), proxytest.Standalone(t))
}

// feedOnServer is a scene with a PostgreSQL of its own.
func feedOnServer(t *testing.T, settings ...string) *feedScene {
	return feedOn(t, testenv.NewPostgresServer(t, settings...).Database, proxytest.Standalone(t))
}

func (s *feedScene) startUnready(rules string) *proxytest.Proxy {
	return proxytest.Start(s.t, s.config(rules))
}

func (s *feedScene) config(rules string) string {
	return fmt.Sprintf("%ssources: {shop: {url: %q, timeout: 30s}}\nrules:%s%s", s.store.Config, s.db.URL, rules, feedTicks)
}

// start returns a proxy that is ready.
func (s *feedScene) start(rules string) *proxytest.Proxy { return s.startWith(s.config(rules)) }

func (s *feedScene) startWith(config string) *proxytest.Proxy {
	s.t.Helper()
	p := proxytest.Start(s.t, config)
	awaitReady(s.t, p)
	return p
}

func (s *feedScene) exec(sql string) {
	s.t.Helper()
	s.db.Exec(s.t, sql)
}

func (s *feedScene) ask(sql string) (answer string) {
	s.t.Helper()
	if err := s.db.DB.QueryRow("SELECT coalesce((" + sql + ")::text, '')").Scan(&answer); err != nil {
		s.t.Fatalf("%s: %v", sql, err)
	}
	return answer
}

func (s *feedScene) await(condition string) {
	s.t.Helper()
	testenv.Eventually(s.t, condition, func() bool { return s.ask(condition) == "true" })
}

const feedSlots = " FROM pg_replication_slots WHERE database = current_database()"

// drain waits until the slot has been confirmed past every commit so far.
func (s *feedScene) drain() {
	s.t.Helper()
	end := s.ask("SELECT pg_current_wal_lsn()")
	// A stream with no changes gives its position only once a second.
	s.exec("SET LOCAL synchronous_commit = local; INSERT INTO ticks VALUES (-1); DELETE FROM ticks WHERE n = -1")
	s.await(fmt.Sprintf("SELECT bool_and(confirmed_flush_lsn >= '%s')%s AND active", end, feedSlots))
}

// tick waits until the feed has deleted the key of a commit that is made now, and waits for no replica.
func (s *feedScene) tick() {
	s.t.Helper()
	n := s.ask("SELECT coalesce(max(n), 0) + 1 FROM ticks")
	s.put("tick:" + n)
	s.exec("SET LOCAL synchronous_commit = local; INSERT INTO ticks VALUES (" + n + ")")
	s.awaitGone("tick:" + n)
}

// put stores keys behind the proxy's back.
func (s *feedScene) put(keys ...string) {
	s.t.Helper()
	for _, key := range keys {
		if err := s.store.Direct.Set(s.t.Context(), key, "old", 0).Err(); err != nil {
			s.t.Fatal(err)
		}
	}
}

func (s *feedScene) has(key string) bool {
	n, err := s.store.Direct.Exists(s.t.Context(), key).Result()
	if err != nil {
		s.t.Fatal(err)
	}
	return n == 1
}

func (s *feedScene) awaitGone(keys ...string) {
	s.t.Helper()
	for _, key := range keys {
		testenv.Eventually(s.t, fmt.Sprintf("%.60q to be deleted", key), func() bool { return !s.has(key) })
	}
}

// kept checks that the commits so far leave keys alone.
func (s *feedScene) kept(keys ...string) {
	s.t.Helper()
	s.drain()
	for _, key := range keys {
		if !s.has(key) {
			s.t.Errorf("%.60q was deleted", key)
		}
	}
}

func feedAwaitReply(t *testing.T, c *proxytest.Conn, command, want string) {
	t.Helper()
	testenv.Eventually(t, command+" to give "+want, func() bool { return c.Do(command) == want })
}

func feedAwaitUnready(t *testing.T, p *proxytest.Proxy, cause string) {
	t.Helper()
	testenv.Eventually(t, "/readyz to say "+cause, func() bool {
		status, report := p.Get("/readyz")
		return status == http.StatusServiceUnavailable && strings.Contains(report, cause)
	})
}

func feedFollows(p *proxytest.Proxy) bool { return p.Metric("cacheproxy_feed_following") == 1 }

func awaitReady(t *testing.T, p *proxytest.Proxy) {
	t.Helper()
	testenv.Eventually(t, "the proxy to be ready", func() bool {
		status, _ := p.Get("/readyz")
		return status == http.StatusOK
	})
}
