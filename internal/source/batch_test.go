package source

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const users = `CREATE TABLE users (id int PRIMARY KEY, team int, name varchar(100), bio text);
	INSERT INTO users VALUES (1, 7, 'Ada', NULL), (2, 7, 'Grace', ''), (3, 8, 'O''Neil; --', 'é "q"')`

// onPostgres runs a scenario on a direct connection, and behind a pooler.
func onPostgres(t *testing.T, scenario func(t *testing.T, db *testenv.Database, url string)) {
	t.Parallel()
	for _, way := range []string{"direct", "pooled"} {
		t.Run(way, func(t *testing.T) {
			db := testenv.NewPostgres(t)
			db.Exec(t, users)
			url := db.URL
			if way == "pooled" {
				url = testenv.NewPgBouncer(t, db)
			}
			scenario(t, db, url)
		})
	}
}

// loadsAll fails if any key gets an error, which a batch and a single query could have in common.
func (f fixture) loadsAll(wantQueries int, ids ...string) {
	f.t.Helper()
	f.batches(wantQueries, ids...)
	for _, id := range ids {
		if _, err := f.load(f.t.Context(), id); err != nil && !errors.Is(err, backend.ErrNotFound) {
			f.t.Errorf("%s, key %s: %v", f.rule.Load.Query.SQL, id, err)
		}
	}
	f.registry.Close()
}

func TestPostgresBatchesAnyQuery_sqlVersions(t *testing.T) {
	onPostgres(t, func(t *testing.T, db *testenv.Database, url string) {
		db.Exec(t, `CREATE FUNCTION twice(n int) RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN 2 * n; END';
			CREATE TABLE posts AS SELECT id, id % 9 AS author, md5(id::text) AS title FROM generate_series(1, 300) id`)
		for _, query := range []string{
			"SELECT * FROM users WHERE id = :id; -- the end",
			"SELECT title FROM posts WHERE author = :id ORDER BY title DESC /* all */",
			"SELECT title FROM posts WHERE author = :id",
			"SELECT title FROM posts ORDER BY title LIMIT :id OFFSET :id * 2",
			"SELECT count(*), string_agg(title, '' ORDER BY id) FROM posts WHERE author = :id",
			"SELECT DISTINCT ON (id % 2) id, rank() OVER (ORDER BY title) FROM posts WHERE author = :id ORDER BY id % 2, title",
			"SELECT :id, :id::int, twice(:id), 'x' AS x, NULL AS nothing",
			"SELECT to_json(named) FROM (SELECT :id, :id::int) named",
			"(SELECT id FROM users WHERE team = :id) UNION ALL (SELECT :id) ORDER BY 1 DESC",
			"WITH RECURSIVE c(n) AS (SELECT :id::int UNION ALL SELECT n + 1 FROM c WHERE n < 5) SELECT n FROM c",
			"WITH mine AS MATERIALIZED (SELECT * FROM posts WHERE author = :id) SELECT a.id FROM mine a JOIN mine b ON a.id = b.id + 9 ORDER BY 1",
			"SELECT generate_series(1, :id::int) AS ordinality, (SELECT max(id) FROM posts WHERE author = :id) AS cacheproxy_n",
			"VALUES (:id::int), (0)",
		} {
			setup{url: url, as: "rows", query: query}.open(t).loadsAll(1, "1", "7", "3", "3", "0", "8", "404")
		}
		setup{url: url, as: "zset", query: "SELECT name AS x, id AS x FROM users WHERE team = :id ORDER BY id"}.open(t).loadsAll(1, "7", "8", "9")
	})
}

func TestPostgresBatchesParametersOfAnyType_sqlVersions(t *testing.T) {
	onPostgres(t, func(t *testing.T, db *testenv.Database, url string) {
		db.Exec(t, `CREATE TYPE mood AS ENUM ('glad', 'sad'); CREATE DOMAIN code AS char(3); CREATE EXTENSION citext`)
		for column, keys := range map[string][]string{
			"text":    {"NULL", "null", `"`, `\`, `\"`, "{a,b}", " a ", "é😀", "a\nb", "'"},
			"citext":  {"Ada", "ADA", "x"},
			"char(3)": {"abc", "a", "a "},
			"code":    {"abc", "a"},
			"mood":    {"glad", "sad"},
			"numeric": {"1.50", "1.5", "2"},
			"date":    {"2024-02-29", "20240229"},
			"jsonb":   {`{"a": [1, "\\"]}`, "null"},
			"bytea":   {`\x00ff`, "a"},
			"uuid":    {"a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "b0eebc999c0b4ef8bb6d6bb9bd380a11"},
		} {
			db.Exec(t, fmt.Sprintf("DROP TABLE IF EXISTS t; CREATE TABLE t (n int, k %s)", column))
			var ids []string
			for i, key := range keys {
				db.Exec(t, fmt.Sprintf("INSERT INTO t VALUES (%d, $k$%s$k$)", i%2, key))
				ids = append(ids, "0:"+key, "1:"+key)
			}
			setup{url: url, params: "<n:int>:<k:text>", as: "rows", query: "SELECT k, :k::text AS sent FROM t WHERE k = :k AND n = :n"}.open(t).loadsAll(1, ids...)
		}
	})
}

func TestPostgresLoadsSinglyWhatABatchCouldChange_sqlVersions(t *testing.T) {
	onPostgres(t, func(t *testing.T, db *testenv.Database, url string) {
		db.Exec(t, `CREATE VIEW lucky AS SELECT * FROM users WHERE random() < 2;
			CREATE TABLE words AS SELECT md5(n::text) AS word FROM generate_series(1, 20000) n;
			CREATE INDEX ON words (word text_pattern_ops); ANALYZE words`)
		for _, query := range []string{
			"SELECT name FROM users WHERE id = :k AND (SELECT random() < 2)",
			"SELECT name FROM lucky WHERE id = :k",
			"SELECT name FROM users WHERE id = :k FOR SHARE",
			"SELECT * FROM (SELECT name FROM users WHERE id = :k FOR SHARE) locked",
			"WITH touched AS (UPDATE users SET team = team WHERE id = :k RETURNING name) SELECT * FROM touched",
			"UPDATE users SET team = team WHERE id = :k RETURNING name",
			"SELECT sum(:k::int) FROM users",
			"SELECT name FROM users WHERE id = ANY (('{' || :k || '}')::int[]) OR id = ANY (:list)",
			"SELECT count(*) FROM words WHERE word LIKE :k || 'abc%'", // Only a constant can use the index.
		} {
			setup{url: url, params: "<k:text>/<list:text>", as: "rows", query: query}.open(t).loadsAll(3, "1/{}", "2/{3}", "3/{}")
		}
	})
}

func TestMySQLBatchesOnlyWhatAUnionCannotChange_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewMariaDB(t)
	db.Exec(t, users+`; CREATE VIEW thirds AS SELECT id, id / 3e0 AS third FROM users;
		CREATE TABLE teams (id int PRIMARY KEY, code varchar(9) COLLATE utf8mb4_bin, old varchar(9) CHARACTER SET latin1, open boolean);
		INSERT INTO teams VALUES (7, '1', 'É', true), (8, '1st', 'x', false)`)
	for query, queries := range map[string]int{
		"SELECT * FROM users WHERE id = :id; -- the end":                                                          1,
		"SELECT u.*, `t`.`code` AS c, t.open o # why\n FROM users u JOIN teams t ON t.id = u.team AND u.id = :id": 1,
		"SELECT name, code FROM users LEFT JOIN teams ON teams.id = team + 1 WHERE users.id = :id":                1,
		"SELECT name FROM users WHERE id <= :id ORDER BY 1 DESC LIMIT 1":                                          1,
		"SELECT name FROM users ORDER BY name LIMIT :id, 1":                                                       1,
		"SELECT id FROM teams WHERE code = :id":                                                                   1,
		"SELECT id FROM teams WHERE id = (SELECT max(team) FROM users WHERE id = :id)":                            1,
		"SELECT name FROM users WHERE id <= :id ORDER BY name DESC":                                               3,
		"SELECT id / 3 FROM users WHERE id = :id":                                                                 3,
		"SELECT id * team FROM users WHERE id = :id":                                                              3,
		"SELECT third FROM users JOIN thirds USING (id) WHERE id = :id":                                           3,
		"SELECT n FROM users, (SELECT 1 / 3 AS n) d WHERE id = :id":                                               3,
		"SELECT name FROM users WHERE id = :id FOR UPDATE":                                                        3,
		"SELECT id FROM users WHERE id = :id UNION SELECT 1 / 3 FROM DUAL WHERE FALSE":                            3,
		"SELECT id /*! / 3 */ AS n FROM users WHERE id = :id":                                                     3,
	} {
		setup{url: db.URL, as: "rows", query: query}.open(t).loadsAll(queries, "2", "1", "404")
	}
	for _, column := range []string{"code", "old", "id"} {
		setup{url: db.URL, params: "<k:text>", query: "SELECT id FROM teams WHERE " + column + " = :k"}.open(t).loadsAll(1, "1st", "1ST", "é", "e", "x ", "7", "7up", "'")
	}
	setup{url: db.URL, query: userQuery}.open(t).loadsAll(1, append(numbers(64), "1")...)
	setup{url: db.URL + "?tinyInt1IsBool=true", query: "SELECT open FROM teams WHERE id = :id"}.open(t).together("7", "8")

	f := setup{url: db.URL, query: "SELECT * FROM users WHERE id = :id", limits: "max_concurrent: 1"}.open(t)
	for _, change := range []string{"ADD doc json", "RENAME COLUMN bio TO about", "MODIFY team varchar(9)"} {
		f.together("1", "2")
		db.Exec(t, "ALTER TABLE users "+change)
		f.together("1", "2")
	}
}

func TestMySQLSettingsChangeNoBatch_sqlVersions(t *testing.T) {
	t.Parallel()
	server := testenv.NewMariaDBServer(t)
	server.Exec(t, users+`; SET sql_mode = ''; CREATE TABLE t (id int, day date); INSERT INTO t VALUES (1, '2024-00-00'), (2, '0000-00-00');
		SET GLOBAL sql_mode = 'TRADITIONAL', GLOBAL sql_select_limit = 1`)
	setup{url: server.URL, query: userQuery}.open(t).loadsAll(1, "1", "2", "3")
	setup{url: server.URL, query: "SELECT day FROM t WHERE id = :id"}.open(t).together("1", "3")
}

func TestAKeyThatFailsFailsAlone_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, e engine, db *testenv.Database) {
		f := setup{url: db.URL, query: "SELECT name FROM users WHERE id = :id AND abs(-9223372036854775807 - (1 - id % 2)) > 0"}.open(t)
		f.together("1", "2", "3")
		f.fails("2", "")
		f.batches(e.queriesForThree, "1", "3", "405")
		f.together("1", "4294967297", "3")
		if e.name == "postgres" {
			setup{url: db.URL, query: "SELECT name FROM users WHERE team = :id"}.open(t).batches(1, "8", "7", "404")
		}
	})
}

func TestQuickQueriesComeToBeBatchedByThemselves(t *testing.T) {
	t.Parallel()
	f := setup{url: testenv.NewPostgres(t).URL, as: "raw", query: "SELECT :id::int", limits: "max_concurrent: 1"}.open(t)
	testenv.Eventually(t, "a hundred keys to take few queries", func() bool {
		before := f.stats().Queries
		noneFails(t, f.startAll(numbers(100)...)())
		return f.stats().Queries-before < 10
	})
}

func TestPostgresBatchesFollowAlterTable_sqlVersions(t *testing.T) {
	onPostgres(t, func(t *testing.T, db *testenv.Database, url string) {
		db.Exec(t, "CREATE TABLE t AS SELECT unnest('{a,B}'::text[]) AS k; CREATE TYPE mood AS ENUM ('calm'); CREATE EXTENSION citext")
		f := setup{url: url, params: "<k:text>", query: "SELECT * FROM t WHERE k = :k", limits: "max_concurrent: 1"}.open(t)
		f.batches(1, "a", "b")
		for _, change := range []string{"ADD m mood[] DEFAULT '{calm}'", "RENAME m TO n", "ALTER k TYPE citext", "DROP n", "ALTER k TYPE text"} {
			db.Exec(t, "ALTER TABLE t "+change)
			f.together("a", "b")
			f.batches(1, "a", "b")
		}
		f = setup{url: url, query: "SELECT * FROM users WHERE id = :id", limits: "max_concurrent: 1"}.open(t)
		for _, change := range []string{"ADD n int", "RENAME n TO m", "ALTER id TYPE bigint", "ALTER id TYPE text", "ALTER id TYPE numeric USING id::int", "DROP m"} {
			f.batches(1, "1", "2")
			db.Exec(t, "ALTER TABLE users "+change)
			f.together("1", "2")
		}
	})
}

func TestBatchesAreBounded(t *testing.T) {
	t.Parallel()
	f := setup{url: testenv.NewPostgres(t).URL, params: "<k:text>", as: "raw", query: "SELECT :k"}.open(t)
	f.batches(3, numbers(2*maxBatchKeys+2)...)
	f.batches(3, "1", "2", strings.Repeat("x", maxBatchedKey), "3", "4")
}
