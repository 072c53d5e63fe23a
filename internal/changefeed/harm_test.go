package changefeed_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func (s *feedScene) needGeneratedColumnsPublished() {
	if s.ask("SELECT current_setting('server_version_num')::int >= 180000") != "true" {
		s.t.Skip("before PostgreSQL 18, generated columns block no write")
	}
}

// followsNames has a key that is outside the primary key.
const followsNames = `
  - {prefix: "name:", invalidate_on: [{source: shop, table: users, key: "name:<name>"}]}`

// releasedPublication is what version 1 creates for the tables ticks and users.
const releasedPublication = "CREATE PUBLICATION cacheproxy_ae704877e127 FOR TABLE ONLY users, ONLY ticks"

const (
	addStored  = "ALTER TABLE users ADD twice int GENERATED ALWAYS AS (id * 2) STORED;"
	addVirtual = "ALTER TABLE users ADD thrice int GENERATED ALWAYS AS (id * 3) VIRTUAL;"
	fullRows   = "ALTER TABLE users REPLICA IDENTITY FULL;"
)

func (s *feedScene) writable() bool {
	_, err := s.db.DB.Exec("UPDATE users SET name = name; DELETE FROM users WHERE id = 404")
	return err == nil
}

func TestFollowingTheAdviceBlocksNoWrite_sqlVersions(t *testing.T) {
	const bounded = "ALTER TABLE users ALTER name TYPE varchar(40), ALTER name SET NOT NULL;"
	for name, c := range map[string]struct{ before, after string }{
		"a stored column":                   {before: addStored},
		"a stored column that comes later":  {after: addStored},
		"a virtual column":                  {before: bounded + addVirtual},
		"a virtual column and full rows":    {before: bounded + addVirtual + fullRows},
		"a virtual column that comes later": {before: bounded, after: addVirtual},
		"a stored column in the primary key": {
			before: bounded + addStored + "ALTER TABLE users DROP CONSTRAINT users_pkey, ADD PRIMARY KEY (name, twice)",
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := feedNew(t)
			if strings.Contains(c.before+c.after, "VIRTUAL") {
				s.needGeneratedColumnsPublished()
			}
			s.exec(c.before)
			if said := s.check(s.config(followsNames)); said != "ok" {
				s.runAdvice(said)
			}
			p := s.start(followsNames)
			s.put("name:Ada", "name:Bob")
			s.exec("UPDATE users SET name = 'Eve' WHERE id = 1")
			s.awaitGone("name:Ada")
			s.kept("name:Bob")
			p.Stop()
			s.exec(c.after)
			if !s.writable() {
				t.Error("the table cannot be written")
			}
		})
	}
}

func TestFullRowsWithAVirtualColumnAreNeitherAdvisedNorPublished_sqlVersions(t *testing.T) {
	s := feedNew(t)
	s.needGeneratedColumnsPublished()
	s.exec(addVirtual + "CREATE TABLE heap (id int, n int GENERATED ALWAYS AS (id) VIRTUAL)")
	said := s.check(s.config(followsNames + "\n  - {prefix: 'heap:', invalidate_on: [{source: shop, table: heap}]}"))
	if strings.Contains(said, "IDENTITY FULL;") || !strings.Contains(said, "leave key out") || !strings.Contains(said, "primary key") {
		t.Errorf("check says %s", said)
	}

	s.exec(fullRows)
	p := s.startUnready(feedUsers)
	feedAwaitUnready(t, p, "REPLICA IDENTITY DEFAULT")
	s.createdNothing()
	s.runAdvice(s.check(s.config(feedUsers)))
	s.tick()
}

func TestAPublicationThatBlocksWritesIsRepaired_sqlVersions(t *testing.T) {
	const others = "CREATE PUBLICATION cacheproxy_0123456789ab FOR TABLE users"
	const ticksOnly = "\n  - {prefix: 'other:'}"
	for name, c := range map[string]struct {
		schema, publication, rules string
		follows                    bool
	}{
		"stored":                           {addStored, releasedPublication, feedUsers, true},
		"virtual":                          {addVirtual, releasedPublication, feedUsers, false},
		"of a table no longer followed":    {addVirtual, others, ticksOnly, true},
		"of such a table with no identity": {"ALTER TABLE users REPLICA IDENTITY NOTHING;", others, ticksOnly, true},
	} {
		t.Run(name, func(t *testing.T) {
			s := feedNew(t)
			if strings.Contains(c.schema, "GENERATED") {
				s.needGeneratedColumnsPublished()
			}
			s.exec(fullRows + c.schema + c.publication)
			if s.writable() {
				t.Fatal("the publication blocks nothing")
			}
			if said := s.check(s.config(c.rules)); !strings.Contains(said, "UPDATEs and DELETEs fail") {
				t.Errorf("check says %s", said)
			}
			s.startUnready(c.rules)
			testenv.Eventually(t, "the table to be writable", s.writable)
			if c.follows {
				s.tick()
			}
		})
	}
}

func TestAVirtualColumnAddedToFullRowsEndsThePublication_sqlVersions(t *testing.T) {
	s := feedNew(t)
	s.needGeneratedColumnsPublished()
	s.exec(fullRows)
	p := s.start(feedUsers)
	s.exec(addVirtual)
	feedAwaitUnready(t, p, "virtual")
	if !s.writable() {
		t.Error("the table cannot be written")
	}
}

func TestFeedFollowsAServerWhoseWALLimitCannotBeSet_sqlVersions(t *testing.T) {
	t.Parallel()
	s := feedOnServer(t, "max_slot_wal_keep_size=-1")
	if said := s.check(s.config(feedUsers)); !strings.Contains(said, "allow_unlimited_wal: true") {
		t.Errorf("check says %s", said)
	}
	s.startWith(strings.Replace(s.config(feedUsers), "timeout: 30s", "timeout: 30s, allow_unlimited_wal: true", 1))
	s.tick()
}

// RDS is imitated by its role, which is how the feed knows it.
func TestTheAdviceOnRDSIsWhatRDSAllows(t *testing.T) {
	t.Parallel()
	s := feedOnServer(t, "wal_level=replica", "max_slot_wal_keep_size=-1")
	s.exec("CREATE ROLE rds_replication; CREATE ROLE reader LOGIN PASSWORD 'hush'")
	said := s.check(strings.Replace(s.config(feedUsers), s.db.URL, fmt.Sprintf("postgres://reader:hush@%s/postgres", s.db.Addr), 1))
	for text, want := range map[string]bool{
		"run GRANT rds_replication TO reader;": true, "rds.logical_replication": true, "parameter group": true, "ALTER SYSTEM": false, "ALTER ROLE": false,
	} {
		if strings.Contains(said, text) != want {
			t.Errorf("as to %q, check says %s", text, said)
		}
	}
}

func TestAFeedThroughAPoolerSaysWhatToDo(t *testing.T) {
	s := feedNew(t)
	if said := s.check(strings.Replace(s.config(feedUsers), s.db.URL, testenv.NewPgBouncer(t, s.db), 1)); !strings.Contains(said, "second source") {
		t.Errorf("check says %s", said)
	}
}
