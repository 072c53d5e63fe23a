package source

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

const userBatch = "SELECT name, id, bio FROM users WHERE id IN (:id)"

func TestABatchQueryGivesEachKeyWhatItsQueryWould_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, _ engine, db *testenv.Database) {
		for _, c := range []struct{ as, columns, batchColumns, by string }{
			{"json", "name, id, bio", "name, id, bio", "id"},
			{"json", "*", "*", "id"},
			{"json", "name, bio", "name, id, bio", "id"},
			{"hash", "name, id, bio", "name, id, bio", "id"},
			{"hash", "bio", "bio, id", "id"},
			{"raw", "bio", "id, bio", "id"},
			{"raw", "id", "id", "id"},
			{"rows", "name", "name, team AS ID", "team"},
			{"zset", "name, team", "team AS id, name, team", "team"},
		} {
			f := setup{url: db.URL, as: c.as,
				query: fmt.Sprintf("SELECT %s FROM users WHERE %s = :id ORDER BY name", c.columns, c.by),
				batch: fmt.Sprintf("SELECT %s FROM users WHERE %s IN (:id) ORDER BY name", c.batchColumns, c.by)}.open(t)
			must(t, f.sources.Prepare(t.Context(), f.rule))
			f.batches(1, "1", "2", "3", "3", "7", "8", "404", "-1")
			f.batches(1, "1", "7", "4294967297", "-9223372036854775808")
		}
	})
}

func TestABatchOfUUIDs_sqlVersions(t *testing.T) {
	const one, other = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "b0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
	onEveryEngine(t, func(t *testing.T, e engine, db *testenv.Database) {
		column := map[string]string{"postgres": "uuid", "mariadb": "char(36)", "sqlite": "text COLLATE NOCASE"}[e.name]
		db.Exec(t, fmt.Sprintf("CREATE TABLE t (id %s, v int); INSERT INTO t VALUES ('%s', 1)", column, strings.ToUpper(one)))
		f := setup{url: db.URL, params: "<id:uuid>", query: "SELECT v FROM t WHERE id = :id", batch: "SELECT id, v FROM t WHERE id IN (:id)"}.open(t)
		f.batches(1, one, other)
		f.gives(one, `{"v":1}`)
	})
}

func TestOneKeysBadRowsFailNoOtherKeyOfItsBatch_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, e engine, db *testenv.Database) {
		const byTeam = "SELECT name FROM users WHERE team = :id"
		for _, query := range []string{byTeam, byTeam + " ORDER BY name LIMIT 1"} {
			setup{url: db.URL, query: query, batch: "SELECT team AS id, name FROM users WHERE team IN (:id)"}.open(t).batches(2, "7", "8", "404")
		}

		const overflowsFor2 = "SELECT id, abs(-9223372036854775807 - (1 - id % 2)) AS n FROM users WHERE id "
		f := setup{url: db.URL, query: overflowsFor2 + "= :id", batch: overflowsFor2 + "IN (:id)"}.open(t)
		f.batches(4, "1", "2", "3")
		f.fails("2", "")
		f.batches(1, "1", "3")
	})
}

func TestABatchQueryThatCannotStandInIsReportedAndNotUsed_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, _ engine, db *testenv.Database) {
		for batch, cause := range map[string]string{
			"SELECT name, bio FROM users WHERE id IN (:id)":                 "one column named id",
			"SELECT name, id, bio, team AS id FROM users WHERE id IN (:id)": "one column named id",
			"SELECT id, name, bio FROM users WHERE id IN (:id)":             "in the same order",
			"SELECT name, id FROM users WHERE id IN (:id)":                  "must be the same",
			"SELECT nickname, id FROM users WHERE id IN (:id)":              "nickname",
			"SELECT name, id, bio FROM users WHERE team IN (:id)":           "select team AS id",
			userBatch + " ORDER BY lower(name) LIMIT 1":                     "remove the LIMIT",
		} {
			f := setup{url: db.URL, query: userQuery, batch: batch}.open(t)
			failure(t, f.sources.Prepare(t.Context(), f.rule), cause)
			f.together("1", "2", "404")
		}
		inner := setup{url: db.URL, query: userQuery, batch: userBatch + " AND id >= (SELECT id FROM users ORDER BY id LIMIT 1)"}.open(t)
		must(t, inner.sources.Prepare(t.Context(), inner.rule))
		setup{url: db.URL, query: userQuery, batch: userBatch + " OR id = 3"}.open(t).batches(3, "1", "2") // only running it shows
	})
}

func TestBatchesFollowAlterTable_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, _ engine, db *testenv.Database) {
		f := setup{url: db.URL, query: "SELECT * FROM users WHERE id = :id", batch: "SELECT * FROM users WHERE id IN (:id)"}.open(t)
		f.batches(1, "1", "2")
		db.Exec(t, "ALTER TABLE users DROP COLUMN team")
		f.together("1", "2")
		f.gives("1", `{"id":1,"name":"Ada","bio":null}`)
		f.batches(1, "1", "2")
	})
}

func TestBatchesAreBoundedAndPrepareFewStatements_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, _ engine, db *testenv.Database) {
		var ids []string
		for id := range 2*maxBatchKeys + 2 {
			ids = append(ids, strconv.Itoa(id))
		}
		setup{url: db.URL, query: userQuery, batch: userBatch}.open(t).batches(3, ids...)
	})
	distinct := map[int]bool{}
	for n := 2; n <= maxBatchKeys; n++ {
		distinct[len(batchStatement(policy.Query{}, make([]policy.Arg, n)).Args)] = true
	}
	if len(distinct) != 4 {
		t.Errorf("lists have the sizes %v, want four", distinct)
	}
}

// probed opens a rule on PostgreSQL whose queries can be paused.
func probed(t *testing.T) (fixture, *testenv.Database, *testenv.Probe) {
	db := testenv.NewPostgres(t)
	db.Exec(t, "CREATE TABLE t (id int, v text); INSERT INTO t VALUES (1, 'old'), (2, 'old')")
	probe := db.Probe(t)
	return setup{url: db.URL, as: "raw",
		query: "SELECT v FROM t WHERE id = :id AND " + probe.SQL,
		batch: "SELECT id, v FROM t WHERE id IN (:id) AND " + probe.SQL}.open(t), db, probe
}

func TestALoadJoinsNoQueryThatHasBegunAndOutlivesItsNeighbours(t *testing.T) {
	t.Parallel()
	f, db, probe := probed(t)
	resume := probe.PauseNext()
	ctx, cancel := context.WithCancel(t.Context())
	var leaver, stayer <-chan error
	f.whileQueued(2, func() { leaver, stayer = f.start(ctx, "1"), f.start(t.Context(), "2") })
	probe.AwaitPaused(1)
	db.Exec(t, "UPDATE t SET v = 'new'")
	f.gives("2", "new")
	cancel()
	failure(t, <-leaver, "canceled")
	resume()
	must(t, <-stayer)
	if n := probe.Count(); n != 2 {
		t.Errorf("the database ran %d queries, want the batch and the later load", n)
	}
}

// onFakeClock runs a scenario on SQLite, whose queries take no time on that clock.
func onFakeClock(t *testing.T, scenario func(*testing.T, fixture)) {
	url := "sqlite:" + sqliteFile(t, "'v'")
	synctest.Test(t, func(t *testing.T) {
		scenario(t, setup{url: url, as: "raw", query: sqliteQuery, batch: "SELECT id, v FROM t WHERE id IN (:id)"}.open(t))
	})
}

func TestLoneMissesDoNotWait(t *testing.T) {
	onFakeClock(t, func(t *testing.T, f fixture) {
		for range 2 {
			begin := time.Now()
			for range 5 {
				f.gives("1", "v")
			}
			if took := time.Since(begin); took != 0 {
				t.Errorf("five loads, one after another, waited %v", took)
			}
			f.together("1", "2", "3")
		}
	})
}
