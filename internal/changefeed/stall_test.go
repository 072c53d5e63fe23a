package changefeed_test

import (
	"fmt"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

// dimitri/pgcopydb#874
func TestNoChangeStopsTheFeed_sqlVersions(t *testing.T) {
	for encoding, character := range map[string]string{"SQL_ASCII": `\xe9`, "WIN1252": `\x81`} {
		t.Run(encoding, func(t *testing.T) {
			t.Parallel()
			s := feedOn(t, testenv.NewPostgresWith(t, "TEMPLATE template0 ENCODING "+encoding), proxytest.Standalone(t))
			s.exec("ALTER TABLE users ADD note text")
			c := s.start(feedUsers).Dial()
			for _, name := range []string{"Eve", "Flo"} {
				c.Do("MGET user:1 user:2")
				s.exec("UPDATE users SET name = '" + name + "', note = convert_from('" + character + "', '" + encoding + "') WHERE id = 1")
				feedAwaitReply(t, c, "GET user:1", name)
				s.tick()
			}
			if encoding == "SQL_ASCII" { // its bytes need no conversion, so the rule is not cleared
				s.kept("user:2")
			}
		})
	}
}

// readysettech/readyset#108
func TestFeedFollowsTheTypesOfATable_sqlVersions(t *testing.T) {
	s := feedNew(t)
	s.exec(`CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE DOMAIN feeling AS mood; CREATE TYPE diary AS (day int, felt feeling[]);
		CREATE TYPE swing AS RANGE (subtype = mood); CREATE TYPE unused AS ENUM ('a'); CREATE TABLE other (n int)`)
	moody := []string{"mood", "mood[]", "feeling", "diary", "diary[]", "swing", "swing_multirange"}
	var rules string
	for i, column := range append(moody, "other") {
		s.exec(fmt.Sprintf("CREATE TABLE t%d (id int PRIMARY KEY, v %s)", i, column))
		rules += fmt.Sprintf("\n  - {prefix: %q, invalidate_on: [{source: shop, table: t%d}]}", column+":", i)
	}
	s.start(rules)
	var keys []string
	for _, column := range moody {
		keys = append(keys, column+":")
	}

	s.put(append(keys, "other:")...)
	s.exec("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'; ALTER TYPE unused RENAME VALUE 'a' TO 'b'")
	s.awaitGone(keys...)
	s.kept("other:")

	s.put(keys...)
	s.exec("ALTER TYPE diary RENAME ATTRIBUTE day TO date; ALTER TABLE other ADD more int")
	s.awaitGone("diary:", "diary[]:", "other:")
	s.kept("mood:", "swing:")
}

// awaitCatalogRead waits until the follower has looked at the catalog, which it does once a second.
func (s *feedScene) awaitCatalogRead() {
	s.await("SELECT max(query_start) > '" + s.ask("SELECT now()") + "'::timestamptz + '1s' FROM pg_stat_activity" +
		" WHERE datname = current_database() AND application_name = 'cacheproxy_feed' AND backend_type = 'client backend'")
}

func (s *feedScene) reload(p *proxytest.Proxy, rules string) {
	s.t.Helper()
	if err := p.Reload(func() (*policy.Config, error) { return proxytest.Config(s.t, s.config(rules)), nil }); err != nil {
		s.t.Fatal(err)
	}
}

// openWrite starts a transaction that the creation of a slot must wait for.
func (s *feedScene) openWrite() (commit func()) {
	tx, err := s.db.DB.Begin()
	if err == nil {
		_, err = tx.Exec("SELECT txid_current()")
	}
	if err != nil {
		s.t.Fatal(err)
	}
	commit = func() { _ = tx.Commit() } // the second call fails
	s.t.Cleanup(commit)
	return commit
}

func TestTheOldFollowerWorksUntilTheNewOneDoes_sqlVersions(t *testing.T) {
	t.Parallel()
	s := feedOnServer(t)
	p := s.start(feedUsers + `    also_invalidate: ["old:<id>"]`)
	oldSlot := s.ask("SELECT slot_name" + feedSlots)
	commit := s.openWrite()
	for _, dependent := range []string{"passing", "new"} {
		s.reload(p, feedUsers+`    also_invalidate: ["`+dependent+`:<id>"]`)
		s.await("SELECT count(*) >= 2" + feedSlots)
		// Proxies that have not been reloaded yet rely on this follower for old:1.
		s.put("user:1", "old:1", dependent+":1")
		s.exec("UPDATE users SET name = 'Eve' WHERE id = 1")
		s.awaitGone("user:1", "old:1", dependent+":1")
	}
	commit()
	s.await("SELECT count(*) = 0" + feedSlots + " AND slot_name = '" + oldSlot + "'")
	s.tick()
	s.drain()
	s.put("old:1", "new:1")
	s.exec("UPDATE users SET name = 'Flo' WHERE id = 1")
	s.awaitGone("new:1")
	s.kept("old:1")
}

func TestTheOldFollowerGivesUpTheOnlySlot(t *testing.T) {
	t.Parallel()
	s := feedOnServer(t, "max_replication_slots=1")
	p := s.start(feedUsers)
	slot := s.ask("SELECT slot_name" + feedSlots)
	s.reload(p, feedUsers+`    also_invalidate: ["new:<id>"]`)
	s.await("SELECT bool_and(slot_name <> '" + slot + "')" + feedSlots)
	s.tick()
}

func TestAReloadThatChangesNoInvalidationKeepsTheStream(t *testing.T) {
	s := feedNew(t)
	p := s.start(feedUsers)
	reader := s.ask("SELECT active_pid" + feedSlots)
	s.reload(p, "\n  - {prefix: 'first:'}"+strings.Replace(feedUsers, "ttl: 1h", "ttl: 2h", 1))
	c := p.Dial()
	c.Must("MGET user:1 user:2", "[Ada Bob]")
	s.exec("UPDATE users SET name = 'Eve' WHERE id = 1")
	feedAwaitReply(t, c, "GET user:1", "Eve")
	s.exec("TRUNCATE users")
	feedAwaitReply(t, c, "GET user:2", "nil")
	if now := s.ask("SELECT active_pid" + feedSlots); now != reader {
		t.Errorf("the slot's reader was %s, and is %s", reader, now)
	}
}

func TestTheLagShowsWhereverTheDelayLies_sqlVersions(t *testing.T) {
	for name, start := range map[string]func(s *feedScene) (p *proxytest.Proxy, stall func() (resume func())){
		"in the database's decoding": func(s *feedScene) (*proxytest.Proxy, func() func()) {
			return s.start(feedUsers), func() func() {
				sender, err := strconv.Atoi(s.ask("SELECT active_pid" + feedSlots))
				if err != nil || syscall.Kill(sender, syscall.SIGSTOP) != nil {
					s.t.Fatal("cannot stop the WAL sender")
				}
				return func() { _ = syscall.Kill(sender, syscall.SIGCONT) }
			}
		},
		"on the way to the database": func(s *feedScene) (*proxytest.Proxy, func() func()) {
			link := testenv.NewLink(s.t, s.db.Addr)
			return s.startWith(strings.Replace(s.config(feedUsers), s.db.Addr, link.Addr, 1)), link.HoldReplies
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := feedNew(t)
			p, stall := start(s)
			s.put("user:1")
			func() {
				defer stall()()
				s.exec("UPDATE users SET name = 'Eve' WHERE id = 1")
				testenv.Eventually(t, "the lag to show", func() bool { return p.Metric("cacheproxy_feed_lag_seconds") >= 3 })
				if !s.has("user:1") || !feedFollows(p) {
					t.Error("the feed was not stalled, or gave up")
				}
			}()
			s.awaitGone("user:1")
			testenv.Eventually(t, "the lag to end", func() bool { return p.Metric("cacheproxy_feed_lag_seconds") == 0 })
		})
	}
}

// The server flushes whole pages of an open transaction's WAL, so its flushed position lies inside a record.
func TestAnOpenTransactionIsNoLag_sqlVersions(t *testing.T) {
	t.Parallel()
	s := feedOnServer(t)
	p := s.start(feedUsers)
	tx, err := s.db.DB.Begin()
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = tx.Rollback() }()
	if _, err := tx.Exec("SELECT pg_logical_emit_message(true, 'filler', repeat('x', 50000))"); err != nil {
		t.Fatal(err)
	}
	// A lag shows after two seconds. That of a busy machine passes, while one that the transaction caused would only grow.
	for reads := 1; reads <= 6; reads++ {
		s.awaitCatalogRead()
		if reads >= 3 && p.Metric("cacheproxy_feed_lag_seconds") == 0 {
			return
		}
	}
	t.Errorf("the lag is %d s", p.Metric("cacheproxy_feed_lag_seconds"))
}
