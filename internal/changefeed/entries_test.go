package changefeed_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const feedTeams = `
	CREATE TABLE teams (id int PRIMARY KEY, code varchar(9), motto text);
	CREATE TABLE members (id int PRIMARY KEY, team int, code varchar(9), badge char(6));
	INSERT INTO teams VALUES (1, 'a', ''), (2, NULL, '');
	INSERT INTO members VALUES (1, 1, 'a', 'gold'), (2, 1, 'b', NULL), (3, 2, '', 'tin'), (4, 3, 'it''s', 'lead')`

// membersBy is a rule whose keys a change to teams finds by a lookup.
func membersBy(lookup string) string {
	return fmt.Sprintf("\n  - {prefix: 'member:', hold: 0, invalidate_on: [{source: shop, table: teams, key: 'member:<id>', lookup: %q}]}", lookup)
}

// says checks the findings whose names start with name.
func (s anyFeed) says(name, rules, want string) {
	s.t.Helper()
	if got := s.checkOf(name, s.config(rules)); !proxytest.Matches(got, want) {
		s.t.Errorf("of %q check says %q, want %q", name, got, want)
	}
}

// followAdvice gives PostgreSQL's tables the replica identities that check asks for. MySQL's defaults need nothing.
func (s anyFeed) followAdvice(rules string) {
	s.t.Helper()
	for range 2 { // warnings come once the errors are gone
		if said := s.check(s.config(rules)); said != "ok" && s.onPostgres() {
			s.runAdvice(said)
		}
	}
	s.says("feed", rules, "ok")
}

// entryConformance has what an entry of invalidate_on can say beyond a table and a key.
var entryConformance = feedScenarios{
	"columns": func(_ *testing.T, s anyFeed) {
		const rules = `
  - {prefix: "user:", invalidate_on: [{source: shop, table: users, key: "user:<id>", columns: [name]}]}
  - {prefix: "exists:", invalidate_on: [{source: shop, table: users, key: "exists:<id>", columns: []}]}
  - {prefix: "all:", invalidate_on: [{source: shop, table: users, columns: [name]}]}`
		s.exec("ALTER TABLE users ADD views int DEFAULT 0")
		s.says("feed", strings.Replace(rules, "[name]", "[nick]", 1), `*no column "nick"*`)
		s.start(rules)
		if s.onPostgres() {
			s.says("feed", rules, `warning: *"name" is not in the replica identity*in spite of columns*`)
			s.outdates("UPDATE users SET views = 1 WHERE id = 1", "user:1 all:1", "user:2 exists:1")
		}
		s.followAdvice(rules)
		s.outdates("UPDATE users SET views = 2, name = name", "", "user:1 user:2 exists:1 all:1")
		s.outdates("UPDATE users SET name = NULL WHERE id = 1", "user:1 all:1", "user:2 exists:1")
		s.outdates("UPDATE users SET name = '' WHERE id = 1", "user:1 all:1", "user:2 exists:1")
		s.outdates("UPDATE users SET id = 3 WHERE id = 1", "user:1 user:3 exists:1 exists:3", "user:2 all:1")
		s.outdates("INSERT INTO users (id) VALUES (4); DELETE FROM users WHERE id = 3", "user:3 user:4 exists:3 exists:4 all:1", "user:2")
	},
	"a lookup": func(_ *testing.T, s anyFeed) {
		s.exec(feedTeams)
		rules := membersBy("SELECT id FROM members WHERE code = :code OR team = :id + 100") + `
  - {prefix: "badge:", invalidate_on: [{source: shop, table: teams, key: "badge:<badge>", columns: [], lookup: "SELECT badge FROM members WHERE team = :id"}]}`
		s.says("lookup", rules, "ok")
		s.followAdvice(rules)
		s.start(rules)
		s.outdates("UPDATE teams SET code = 'b' WHERE id = 1", "member:1 member:2", "member:3 member:4 badge:gold")
		s.outdates("UPDATE teams SET motto = 'NULL is not empty' WHERE id = 2", "", "member:3")
		s.outdates("UPDATE teams SET code = '' WHERE id = 2", "member:3", "member:1 member:4")
		s.outdates("INSERT INTO teams VALUES (3, 'it''s', '')", "member:4 badge:lead", "member:1 badge:gold")
		s.outdates("DELETE FROM teams WHERE id = 1", "member:2 badge:gold", "member:1 badge: badge:tin")
	},
	"a UUID in another spelling": func(_ *testing.T, s anyFeed) {
		const capitals, canonical = "123E4567-E89B-12D3-A456-426614174ABC", "123e4567-e89b-12d3-a456-426614174abc"
		s.exec("CREATE TABLE docs (id char(36) PRIMARY KEY, owner int)")
		s.start(`
  - {prefix: "doc:", params: "<id:uuid>", invalidate_on: [{source: shop, table: docs, key: "doc:<id>"}]}
  - {prefix: "owned:", params: "<id:uuid>", invalidate_on: [{source: shop, table: users, key: "owned:<id>", lookup: "SELECT id FROM docs WHERE owner = :id"}]}`)
		const other = "doc:00000000-0000-0000-0000-000000000000"
		s.outdates("INSERT INTO docs VALUES ('"+capitals+"', 1)", "doc:"+canonical, other)
		s.outdates("UPDATE users SET name = 'Eve' WHERE id = 1", "owned:"+canonical, other)
		s.outdates("INSERT INTO docs VALUES ('"+strings.ReplaceAll(capitals, "-", "")+"', 2)", "doc:"+canonical, other)
	},
	"a decimal without its last zeros": func(_ *testing.T, s anyFeed) {
		s.exec("CREATE TABLE offers (price decimal(6,2), version varchar(9), seller int, PRIMARY KEY (price, version))")
		s.start(`
  - {prefix: "price:", params: "<price:int>", invalidate_on: [{source: shop, table: offers, key: "price:<price>"}]}
  - {prefix: "offer:", invalidate_on: [{source: shop, table: offers, key: "offer:<price>:<version>"}]}
  - {prefix: "sold:", invalidate_on: [{source: shop, table: users, key: "sold:<price>", lookup: "SELECT price FROM offers WHERE seller = :id"}]}`)
		s.outdates("INSERT INTO offers VALUES (50, '1.10', 2), (-0.5, '10', 1)",
			"price:50 offer:50.00:1.10 offer:50:1.10 offer:-0.50:10 offer:-0.5:10", "price:5 offer:-0.5:1")
		s.outdates("UPDATE users SET name = 'Eve' WHERE id = 1", "sold:-0.50 sold:-0.5", "sold:50")
	},
	"a lookup by bits": func(_ *testing.T, s anyFeed) {
		bits := func(low string) string { return "b'1" + strings.Repeat("0", 63-len(low)) + low + "'" }
		s.exec(`CREATE TABLE teams (id int, small bit(3), large bit(64), PRIMARY KEY (id, small, large));
			CREATE TABLE members (id int, small bit(3), large bit(64)); CREATE INDEX smalls ON members (small); CREATE INDEX larges ON members (large);
			INSERT INTO members VALUES (1, b'101', NULL), (2, NULL, ` + bits("1") + "), (3, b'100', " + bits("0") + ")")
		s.start(membersBy("SELECT id FROM members WHERE small = :small UNION SELECT id FROM members WHERE large = :large"))
		s.outdates("INSERT INTO teams VALUES (1, b'101', "+bits("1")+")", "member:1 member:2", "member:3")
	},
	"a lookup that fails, or finds too many": func(t *testing.T, s anyFeed) {
		s.exec(feedTeams + "; CREATE TABLE digits (n int); INSERT INTO digits VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9)")
		s.says("lookup", membersBy("SELECT team FROM members WHERE team = :id"), "*the key has <id>, but the lookup's columns are team*")
		s.says("lookup", membersBy("SELECT id FROM absent"), "*absent*")
		s.says("feed", membersBy("SELECT id FROM members WHERE team = :team"), `*no column "team"*`)
		p := s.start(feedUsers + membersBy("SELECT id FROM members, digits a, digits b, digits c, digits d WHERE team = :id"))
		s.outdates("UPDATE teams SET motto = '10,000 rows' WHERE id = 2", "member:3", "member:9")
		s.outdates("UPDATE teams SET motto = '20,000 rows' WHERE id = 1", "member:9", "user:1")
		if !strings.Contains(p.Log(), "more than 10000 rows") {
			t.Error("the log does not say why the rule was cleared")
		}
		s.outdates("DROP TABLE digits; DELETE FROM teams WHERE id = 2", "member:9", "user:1")
	},
	"forgotten tables": func(t *testing.T, s anyFeed) {
		s.exec(feedTeams + `; CREATE VIEW named AS SELECT m.id, t.motto FROM members m LEFT JOIN teams t ON t.id = m.team;
			CREATE VIEW cards AS SELECT n.id, motto, (SELECT max(name) FROM users u WHERE u.id = n.id) AS name FROM named n`)
		rule := func(query string, tables ...string) string {
			return fmt.Sprintf("\n  - {prefix: 'card:', params: '<id:int>', ttl: 1h, load: {source: shop, query: %q}, invalidate_on: [{source: shop, table: %s}]}",
				query, strings.Join(tables, "}, {source: shop, table: "))
		}
		const card = "SELECT * FROM cards WHERE id = :id"
		s.says("tables", rule(card, "members", "teams", "users"), "ok")
		for _, c := range [][2]string{
			{rule(card, "members"), "teams users"},
			{rule(card, "users", "teams"), "members"},
			{rule("WITH teams AS (SELECT id FROM members) SELECT u.id FROM teams, users u WHERE u.id = :id AND 1 = 0", "ticks"), "members users"},
			{rule(card, "members") + "\n  - {prefix: 'u:', params: '<id:int>', also_invalidate: ['card:<id>'], invalidate_on: [{source: shop, table: users}]}", "teams"},
		} {
			said := s.checkOf("tables", s.config(c[0]))
			for _, table := range []string{"members", "teams", "users", "named", "cards", "ticks"} {
				if strings.Contains(said, table) != strings.Contains(c[1], table) {
					t.Errorf("as to %s in%s\ncheck says %s", table, c[0], said)
				}
			}
		}
	},
	"groups": func(t *testing.T, s anyFeed) {
		s.exec(feedTeams)
		const rules = `
  - prefix: "team:"
    params: "<team:int>:<n:int>"
    ttl: 1h
    load: {source: shop, as: raw, query: "SELECT code FROM members WHERE team = :team AND id = :n"}
    invalidate_on:
      - {source: shop, table: members, key: "team:<team>:*"}
      - {source: shop, table: users, key: "team:<team>:*", lookup: "SELECT team FROM members WHERE id = :id"}`
		s.followAdvice(rules)
		p := s.start(rules)
		c := p.Dial()
		s.drain()
		clears := p.Metric("cacheproxy_rule_clears_total")
		// A load that stalls for a second loses its lease, and is answered but not stored.
		load := func(want string, stored ...string) {
			testenv.Eventually(t, "the rows to be cached", func() bool {
				c.Must("MGET team:1:1 team:1:2 team:2:2 team:2:3 team:3:4", want)
				return !slices.ContainsFunc(stored, func(key string) bool { return !s.has(key) })
			})
		}
		load("[a b nil  it's]", "team:1:1", "team:2:3", "team:3:4")
		s.exec("UPDATE members SET team = 2 WHERE id = 2")
		s.awaitGone("team:1:1", "team:2:3")
		s.spares("team:3:4")
		load("[a nil b  it's]", "team:1:1", "team:2:2", "team:2:3", "team:3:4")
		s.exec("UPDATE users SET name = 'Eve' WHERE id = 2")
		s.awaitGone("team:2:2", "team:2:3")
		s.spares("team:1:1", "team:3:4")
		if now := p.Metric("cacheproxy_rule_clears_total"); now != clears {
			t.Errorf("the rule was cleared %d times", now-clears)
		}
	},
}

func TestCheckTakesPartitionsForTheirTableAndNamesWhatCannotBeFollowed_sqlVersions(t *testing.T) {
	s := anyFeed{feedScene: feedNew(t)}
	s.exec(`CREATE TABLE orders (id int PRIMARY KEY) PARTITION BY HASH (id);
		CREATE TABLE half PARTITION OF orders FOR VALUES WITH (MODULUS 2, REMAINDER 0) PARTITION BY HASH (id);
		CREATE TABLE part PARTITION OF half FOR VALUES WITH (MODULUS 1, REMAINDER 0);
		CREATE TABLE admins () INHERITS (users); CREATE MATERIALIZED VIEW totals AS SELECT id FROM users`)
	rule := func(from, followed string) string {
		return fmt.Sprintf(`
  - {prefix: "o:", params: "<id:int>", ttl: 1h, load: {source: shop, query: "SELECT id FROM %s WHERE id = :id"}, invalidate_on: [{source: shop, table: %s}]}`, from, followed)
	}
	s.says("tables", rule("part JOIN totals USING (id)", "orders"), "warning: the feed cannot see *: the materialized view totals")
	s.says("tables", rule("part", "orders"), "ok")
	s.says("tables", rule("admins", "users"), "ok")
	s.says("tables", rule("orders", "part"), "warning: the query reads orders, which no entry*")
}

func TestLookupsThatTakeTooLongTogetherClearTheirRule(t *testing.T) {
	s := feedNew(t)
	s.exec(feedTeams)
	p := s.startWith(strings.Replace(s.config(membersBy("SELECT id FROM members, pg_sleep(0.2) WHERE id = 1 AND :id > 0")), "timeout: 30s", "timeout: 2s", 1))
	s.put("member:9")
	s.exec("INSERT INTO teams (id) SELECT generate_series(3, 5000)")
	s.awaitGone("member:9")
	testenv.Eventually(t, "the log to say why", func() bool { return strings.Contains(p.Log(), "a lookup has failed") })
}

func TestASlowLookupDelaysNoKeyAndOutlastsItsFollower(t *testing.T) {
	s := feedNew(t)
	s.exec(feedTeams)
	probe := s.db.Probe(t)
	rules := feedUsers + membersBy("SELECT id FROM members WHERE team = :id AND "+probe.SQL)
	p := s.start(rules)
	s.drain()
	s.put("member:3", "member:9")
	probe.Pause()
	s.exec("UPDATE teams SET motto = 'slow' WHERE id = 2")
	probe.AwaitPaused(1)
	for _, name := range []string{"Eve", "Flo"} { // the first one's checkpoint is written before the second is deleted
		s.put("user:1")
		s.exec("UPDATE users SET name = '" + name + "' WHERE id = 1")
		s.awaitGone("user:1")
	}
	p.Stop()
	probe.Resume()
	if !s.has("member:3") {
		t.Fatal("the lookup did not wait")
	}
	s.start(rules)
	s.awaitGone("member:3")
	s.kept("member:9")
}
