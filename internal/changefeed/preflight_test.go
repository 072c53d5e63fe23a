package changefeed_test

import (
	"cmp"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/proxy"
)

// check returns what cacheproxy check says of the feed.
func (s *feedScene) check(config string) string { return s.checkOf("feed shop", config) }

// checkOf returns the errors and warnings whose names start with name, one to a line.
func (s *feedScene) checkOf(name, config string) string {
	s.t.Helper()
	verdict, lines := "nothing", []string(nil)
	for _, finding := range proxy.Check(s.t.Context(), proxytest.Config(s.t, config), proxy.Options{}) {
		switch {
		case !strings.HasPrefix(finding.Name, name):
		case finding.Err != nil:
			lines = append(lines, finding.Err.Error())
		case finding.Warning != "":
			lines = append(lines, "warning: "+finding.Warning)
		default:
			verdict = "ok"
		}
	}
	return cmp.Or(strings.Join(lines, "\n"), verdict)
}

func (s *feedScene) createdNothing() {
	s.t.Helper()
	if n := s.ask("SELECT count(*) + (SELECT count(*) FROM pg_publication)" + feedSlots); n != "0" {
		s.t.Errorf("there are %s slots and publications", n)
	}
}

// runAdvice runs the SQL that a refusal gives.
func (s *feedScene) runAdvice(refusal string) {
	s.t.Helper()
	for line := range strings.SplitSeq(refusal, "\n") {
		_, sql, _ := strings.Cut(line, ": run ")
		for statement := range strings.SplitSeq(sql, "; ") {
			s.exec(statement)
		}
	}
}

func TestFeedRefusesATableThatItCannotFollowSafely_sqlVersions(t *testing.T) {
	for name, c := range map[string]struct{ schema, want string }{
		"no primary key":        {"CREATE TABLE t (id int)", "*no replica identity*run ALTER TABLE public.t REPLICA IDENTITY FULL;"},
		"a deferrable one":      {"CREATE TABLE t (id int PRIMARY KEY DEFERRABLE)", "*no replica identity*"},
		"identity turned off":   {"CREATE TABLE t (id int PRIMARY KEY); ALTER TABLE t REPLICA IDENTITY NOTHING", "*no replica identity*"},
		"a column outside it":   {"CREATE TABLE t (n int, id int, PRIMARY KEY (n) INCLUDE (id))", `*"id" is not in the replica identity*`},
		"a child that has none": {"CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE c () INHERITS (t)", "*ALTER TABLE public.c REPLICA*"},
		"a partition that has none": {
			"CREATE TABLE t (id int) PARTITION BY LIST (id); ALTER TABLE t REPLICA IDENTITY FULL; CREATE TABLE p PARTITION OF t DEFAULT",
			"*ALTER TABLE public.p REPLICA*",
		},
		"no table":           {"SELECT", "line *: there is no table t"},
		"no column":          {`CREATE TABLE t ("ID" int PRIMARY KEY)`, `*no column "id"*use one of ID`},
		"a generated column": {"CREATE TABLE t (n int PRIMARY KEY, id int GENERATED ALWAYS AS (n) STORED)", "*generated*"},
		"a view":             {"CREATE VIEW t AS SELECT id FROM users", "*not an ordinary, logged table*"},
		"an unlogged table":  {"CREATE UNLOGGED TABLE t (id int PRIMARY KEY)", "*not an ordinary, logged table*"},
	} {
		t.Run(name, func(t *testing.T) {
			s := feedNew(t)
			s.exec(c.schema)
			config := s.config(`
  - {prefix: "t:", invalidate_on: [{source: shop, table: t, key: "t:<id>"}]}`)
			refusal := s.check(config)
			if !proxytest.Matches(refusal, c.want) {
				t.Fatalf("check says %q, want %q", refusal, c.want)
			}
			p := proxytest.Start(t, config)
			feedAwaitUnready(t, p, refusal)
			s.createdNothing()
			if strings.Contains(refusal, ": run ") {
				s.runAdvice(refusal)
				testenv.Eventually(t, "the feed to start", func() bool { return feedFollows(p) })
			}
		})
	}
}

func TestFeedTakesAnIndexAsReplicaIdentityAndCheckCreatesNothing_sqlVersions(t *testing.T) {
	s := feedNew(t)
	s.exec("ALTER TABLE users ALTER name SET NOT NULL; CREATE UNIQUE INDEX names ON users (name); ALTER TABLE users REPLICA IDENTITY USING INDEX names")
	const rule = `
  - {prefix: "name:", invalidate_on: [{source: shop, table: users, key: "name:<name>"}]}`
	if said := s.check(s.config(rule)); said != "ok" {
		t.Errorf("check says %s", said)
	}
	s.createdNothing()
	s.start(rule)
	s.put("name:Ada", "name:Eve", "name:Bob")
	s.exec("UPDATE users SET name = 'Eve' WHERE id = 1")
	s.awaitGone("name:Ada", "name:Eve")
	s.kept("name:Bob")
}

func TestFeedRefusesAServerThatItCouldHarm_sqlVersions(t *testing.T) {
	t.Parallel()
	server := testenv.NewPostgresServer(t, "wal_level=replica", "max_slot_wal_keep_size=-1", "max_replication_slots=0",
		"synchronous_standby_names=*", "synchronous_commit=local")
	s := feedOn(t, server.Database, proxytest.Standalone(t))
	refusal := s.check(s.config(feedUsers))
	for _, setting := range []string{"wal_level = logical;", "max_slot_wal_keep_size = '10GB';", "max_replication_slots = 4;", "synchronous_standby_names = "} {
		if !strings.Contains(refusal, "run ALTER SYSTEM SET "+setting) {
			t.Errorf("check does not say to set %s: %s", setting, refusal)
		}
	}
	feedAwaitUnready(t, proxytest.Start(t, s.config(feedUsers)), refusal)
	s.createdNothing()
	s.runAdvice(refusal)
}

func TestFeedWorksForARoleThatOwnsNothing_sqlVersions(t *testing.T) {
	t.Parallel()
	s := feedOn(t, testenv.NewPostgresServer(t).Database, proxytest.Standalone(t))
	s.exec("CREATE ROLE reader LOGIN PASSWORD 'hush'; GRANT SELECT ON users TO reader")
	config := strings.Replace(s.config(feedUsers), s.db.URL, "postgres://reader:hush@"+s.db.Addr+"/postgres", 1)
	refusal := s.check(config)
	if !proxytest.Matches(refusal, "*CREATE PUBLICATION*ALTER ROLE reader REPLICATION;") || strings.Contains(refusal, "hush") {
		t.Fatalf("check says %s", refusal)
	}
	s.runAdvice(refusal)
	c := s.startWith(config).Dial()
	c.Must("GET user:1", "Ada")
	s.exec("UPDATE users SET name = 'Eve'")
	feedAwaitReply(t, c, "GET user:1", "Eve")
}

func TestFeedStopsPublishingATableThatLosesItsReplicaIdentity_sqlVersions(t *testing.T) {
	s := feedNew(t)
	p := s.start(feedUsers)
	c := p.Dial()
	c.Must("GET user:1", "Ada")
	s.exec("ALTER TABLE users DROP CONSTRAINT users_pkey")
	feedAwaitUnready(t, p, "no replica identity")
	s.exec("UPDATE users SET name = 'Eve'")
	s.exec("ALTER TABLE users ADD PRIMARY KEY (id)")
	feedAwaitReply(t, c, "GET user:1", "Eve")
}
