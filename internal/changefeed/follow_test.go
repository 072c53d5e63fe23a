package changefeed_test

import (
	"crypto/rand"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestFeedFollowsEveryKindOfChange_sqlVersions(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := feedOn(t, testenv.NewPostgres(t), store)
		c := s.start(feedUsers).Dial()
		c.Must("MGET user:1 user:2 user:3 user:4", "[Ada Bob nil nil]")

		s.exec("UPDATE users SET name = 'Eve' WHERE id = 1")
		feedAwaitReply(t, c, "GET user:1", "Eve")
		s.exec("INSERT INTO users VALUES (3, 'Cy')")
		feedAwaitReply(t, c, "GET user:3", "Cy")
		s.exec("UPDATE users SET id = 4 WHERE id = 3")
		feedAwaitReply(t, c, "MGET user:3 user:4", "[nil Cy]")
		s.exec("DELETE FROM users WHERE id = 1")
		feedAwaitReply(t, c, "GET user:1", "nil")
		s.exec("BEGIN; UPDATE users SET name = 'never' WHERE id = 2; ROLLBACK")
		s.kept("user:2", "user:4")

		s.exec("TRUNCATE users")
		feedAwaitReply(t, c, "MGET user:2 user:4", "[nil nil]")
	})
}

func TestFeedFollowsChainsIntoCacheAsideKeys_sqlVersions(t *testing.T) {
	s := feedNew(t)
	s.start(feedUsers + `    also_invalidate: ["profile:<id>"]
  - {prefix: "profile:", params: "<id:int>", also_invalidate: ["page:<id>"]}`)
	s.put("profile:1", "page:1", "profile:2", "page:2")
	s.exec("UPDATE users SET name = 'Eve' WHERE id = 1")
	s.awaitGone("profile:1", "page:1")
	s.kept("profile:2", "page:2")
}

func TestFeedVoidsALoadThatHasReadTheOldRow_sqlVersions(t *testing.T) {
	for name, change := range map[string]string{
		"of its key":  "UPDATE users SET name = 'Eve'",
		"of its rule": "UPDATE users SET name = 'Eve'; INSERT INTO bell VALUES (1)",
	} {
		t.Run(name, func(t *testing.T) {
			s := feedNew(t)
			s.exec("CREATE TABLE bell (n int PRIMARY KEY)")
			probe := s.db.Probe(t)
			rule := strings.Replace(feedUsers, ":id\"", ":id AND "+probe.SQL+"\"", 1)
			if name == "of its rule" {
				rule = strings.Replace(rule, `table: users, key: "user:<id>"`, "table: bell", 1)
			}
			c := s.start(rule).Dial()
			probe.Pause()
			c.Pipeline("GET user:1")
			probe.AwaitPaused(1)
			s.exec(change)
			s.drain()
			probe.Resume()
			c.Expect("Ada")
			c.Must("GET user:1", "Eve")
		})
	}
}

func TestFeedMakesKeysOfAnyColumns_sqlVersions(t *testing.T) {
	s := feedNew(t)
	long := "" // random text does not compress, so it is stored out of line
	for len(long) < 8000 {
		long += rand.Text()
	}
	s.exec(`CREATE SCHEMA "My Shop"; CREATE TABLE "My Shop"."Order Lines" ("Shop" int, sku text, code char(6), units int);
		ALTER TABLE "My Shop"."Order Lines" REPLICA IDENTITY FULL;
		INSERT INTO "My Shop"."Order Lines" VALUES (1, 'é *', 'ab', 1), (2, NULL, NULL, 1), (3, 'lock', NULL, 1), (4, '', NULL, 1), (5, '` + long + `', NULL, 1)`)
	s.start(`
  - prefix: "line:"
    params: "<shop:int>:<sku:text>"
    invalidate_on: [{source: shop, table: '"My Shop"."Order Lines"', key: "line:<Shop>:<sku>"}]
  - {prefix: "line:3:lock", bypass: true}
  - {prefix: "code:", invalidate_on: [{source: shop, table: '"My Shop"."Order Lines"', key: "code:<code>"}]}`)
	outdated := []string{"line:1:é *", "line:11:é *", "code:ab", "line:5:" + long, "line:15:" + long}
	spared := []string{"line:2:", "line:2:NULL", "code:", "line:3:lock", "line:4:", "line:9:other", "code:other"}
	s.put(append(outdated, spared...)...)
	s.exec(`UPDATE "My Shop"."Order Lines" SET "Shop" = "Shop" + 10`)
	s.awaitGone(outdated...)
	s.kept(spared...)
}

func TestFeedFindsAnUnchangedPrimaryKeyThatIsStoredOutOfLine_sqlVersions(t *testing.T) {
	s := feedNew(t)
	name := strings.Repeat("n", 2500)
	s.exec(`CREATE TABLE files (name text PRIMARY KEY, size int); ALTER TABLE files ALTER name SET STORAGE EXTERNAL;
		INSERT INTO files VALUES ('` + name + `', 1)`)
	s.start(`
  - {prefix: "file:", invalidate_on: [{source: shop, table: files, key: "file:<name>"}]}`)
	s.put("file:" + name)
	s.exec("UPDATE files SET size = 2")
	s.awaitGone("file:" + name)
}

func TestFeedFollowsPartitions_sqlVersions(t *testing.T) {
	s := feedNew(t)
	s.exec(`DROP TABLE users; CREATE TABLE users (id int PRIMARY KEY, name text) PARTITION BY RANGE (id);
		CREATE TABLE low PARTITION OF users FOR VALUES FROM (0) TO (10);
		CREATE TABLE high (name text, id int NOT NULL) PARTITION BY HASH (id);
		CREATE TABLE high_all PARTITION OF high FOR VALUES WITH (MODULUS 1, REMAINDER 0);
		ALTER TABLE users ATTACH PARTITION high FOR VALUES FROM (10) TO (20);
		CREATE TABLE late (id int PRIMARY KEY, name text); INSERT INTO late VALUES (21, 'Di');
		INSERT INTO users VALUES (1, 'Ada'), (2, 'Bob'), (11, 'Cy')`)
	c := s.start(feedUsers).Dial()
	c.Must("MGET user:1 user:2 user:11 user:12 user:21", "[Ada Bob Cy nil nil]")
	s.put("tick:0")

	s.exec("UPDATE high_all SET name = 'Eve'; UPDATE users SET id = 12 WHERE id = 1")
	feedAwaitReply(t, c, "MGET user:1 user:11 user:12", "[nil Eve Ada]")
	s.kept("user:2")
	s.exec("TRUNCATE low")
	feedAwaitReply(t, c, "GET user:2", "nil")
	s.drain()
	c.Must("GET user:21", "nil")
	s.exec("ALTER TABLE users ATTACH PARTITION late FOR VALUES FROM (20) TO (30)")
	feedAwaitReply(t, c, "GET user:21", "Di")
	s.exec("UPDATE late SET name = 'Flo'")
	feedAwaitReply(t, c, "GET user:21", "Flo")
	s.drain()
	c.Must("GET user:11", "Eve")
	s.exec("DROP TABLE high")
	feedAwaitReply(t, c, "GET user:11", "nil")
	s.kept("tick:0")
}

func TestFeedFollowsMigrations_sqlVersions(t *testing.T) {
	for name, migration := range map[string]string{
		"a rewritten column": "ALTER TABLE users ALTER name TYPE varchar USING upper(name)",
		"a swapped table": `CREATE TABLE next (id int PRIMARY KEY, name text); INSERT INTO next VALUES (1, 'ADA');
			DROP TABLE users; ALTER TABLE next RENAME TO users`,
		"a new child": `CREATE TABLE staff (PRIMARY KEY (id)) INHERITS (users); DELETE FROM users; INSERT INTO staff VALUES (1, 'ADA')`,
		"a dropped publication": `DO $$ BEGIN EXECUTE 'DROP PUBLICATION ' || (SELECT pubname FROM pg_publication); END $$;
			UPDATE users SET name = 'ADA'`,
	} {
		t.Run(name, func(t *testing.T) {
			s := feedNew(t)
			c := s.start(feedUsers).Dial()
			c.Must("GET user:1", "Ada")
			s.exec(migration)
			feedAwaitReply(t, c, "GET user:1", "ADA")
			s.drain()
			c.Must("GET user:1", "ADA")
			s.exec("UPDATE users SET name = 'Eve'")
			feedAwaitReply(t, c, "GET user:1", "Eve")
			s.await("SELECT count(*) = 1" + feedSlots)
		})
	}
}

func TestFeedClearsTheRuleOnceAKeyColumnLeavesTheReplicaIdentity_sqlVersions(t *testing.T) {
	s := feedNew(t)
	s.exec("ALTER TABLE users REPLICA IDENTITY FULL")
	s.start(`
  - {prefix: "name:", invalidate_on: [{source: shop, table: users, key: "name:<name>"}]}`)
	s.put("name:Ada")
	s.exec("ALTER TABLE users REPLICA IDENTITY DEFAULT; UPDATE users SET name = 'Eve' WHERE id = 1")
	s.awaitGone("name:Ada")
}

// alibaba/canal#2682
func TestFeedWaitsUntilACommitIsVisible_sqlVersions(t *testing.T) {
	t.Parallel()
	server := testenv.NewPostgresServer(t, "synchronous_standby_names=absent", "synchronous_commit=local")
	s := feedOn(t, server.Database, proxytest.Standalone(t))
	p := s.start(feedUsers)
	c := p.Dial()
	c.Must("GET user:1", "Ada")

	committed := make(chan error)
	go func() {
		_, err := s.db.DB.Exec("SET LOCAL synchronous_commit = on; UPDATE users SET name = 'Eve'")
		committed <- err
	}()
	s.await("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
	s.tick() // so the stalled commit has been streamed, and holds up no other
	c.Must("MGET user:1 user:2", "[Ada Bob]")
	testenv.Eventually(t, "the lag to show", func() bool { return p.Metric("cacheproxy_feed_lag_seconds") >= 2 })

	// Nor has it been confirmed: the next follower still gets it.
	p.Stop()
	p = s.start(feedUsers)
	c = p.Dial()
	s.tick()
	c.Must("MGET user:1 user:2", "[Ada Bob]")

	s.exec("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
	if err := <-committed; err != nil {
		t.Fatal(err)
	}
	feedAwaitReply(t, c, "MGET user:1 user:2", "[Eve Eve]")
	testenv.Eventually(t, "the lag to end", func() bool { return p.Metric("cacheproxy_feed_lag_seconds") == 0 })
}

func TestFeedOfAnIdleTableHoldsNoWALBack_sqlVersions(t *testing.T) {
	t.Parallel()
	s := feedOn(t, testenv.NewPostgresServer(t).Database, proxytest.Standalone(t))
	s.start(feedUsers)
	s.exec("CREATE TABLE other AS SELECT generate_series(1, 50000)")
	written := s.ask("SELECT pg_current_wal_lsn()")
	testenv.Eventually(t, "the slot to let go of the WAL", func() bool {
		s.exec("CHECKPOINT")
		return s.ask("SELECT restart_lsn >= '"+written+"'"+feedSlots) == "true"
	})
}
