package source

import (
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestAnIntFindsOnlyTheTextThatSpellsIt_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, e engine, db *testenv.Database) {
		db.Exec(t, `CREATE TABLE codes (code varchar(30), n int); CREATE VIEW seen AS SELECT code AS id, n FROM codes;
			INSERT INTO codes VALUES ('42abc', 1), ('042', 2), ('abc', 3), ('7', 4), ('7.0', 5), ('9007199254740993', 6)`)
		for _, query := range []string{
			"SELECT n FROM codes WHERE code = :id",
			"SELECT n FROM codes c WHERE :id=c.code AND n > 0",
			"SELECT n FROM codes WHERE code IN ('none', :id) AND n <> :id + 100",
			"SELECT n FROM seen WHERE id = :id ORDER BY n LIMIT 9",
			"SELECT n FROM codes WHERE lower(code) = (:id)",
			"WITH c AS (SELECT trim(code) AS k, n FROM codes) SELECT n FROM c WHERE k = /* the key */ :id",
		} {
			t.Run(query, func(t *testing.T) {
				f := setup{url: db.URL, as: "raw", query: query}.open(t)
				f.lacks("42")
				f.lacks("0")
				if e.name == "sqlite" && strings.Contains(query, "(code)") { // In SQLite, the text that an expression gives equals no number.
					f = setup{url: db.URL, as: "raw", query: strings.Replace(query, ":id", "CAST(:id AS text)", 1)}.open(t)
					f.lacks("42")
				}
				f.gives("7", "4")
			})
		}
		f := setup{url: db.URL, query: "SELECT n FROM seen WHERE id = :id", batch: "SELECT id, n FROM seen WHERE id IN (:id)"}.open(t)
		f.batches(1, "7", "9007199254740993")
		f.lacks("9007199254740992")
	})
}

func TestMySQLGetsAnIntAsANumberWhereverItMeetsNoText_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewMariaDB(t)
	db.Exec(t, `CREATE TABLE t (n int, code varchar(9), bits bit(8), doc json, day date);
		INSERT INTO t VALUES (5, '10', 5, '{"id": 5}', '2024-02-29')`)
	for condition, id := range map[string]string{
		"bits = :id": "5", "JSON_EXTRACT(doc, '$.id') = :id": "5", ":id = JSON_EXTRACT(doc, '$.id')": "5", "day = :id": "20240229",
		"code >= :id": "9", "code = :id * 2": "5", "code = :id LIMIT :id": "10", "(n, n) = (:id, :id)": "5", "n IN (SELECT :id)": "5",
	} {
		t.Run(condition, func(t *testing.T) {
			setup{url: db.URL, query: "SELECT :id AS id FROM t WHERE " + condition}.open(t).gives(id, `{"id":`+id+`}`)
		})
	}
}

func TestMySQLFindsANumberOnlyByTheTextThatSpellsIt_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewMariaDB(t)
	db.Exec(t, "CREATE TABLE t (n int, price decimal(4,2), day date, at time, slug varchar(9), doc json);"+
		`INSERT INTO t VALUES (42, 1.5, '2024-02-29', '13:14:15', '0day', '{"a": "0day"}'), (0, 0, NULL, NULL, NULL, NULL)`)
	open := func(condition string) fixture {
		return setup{url: db.URL, params: "<k:text>", as: "raw", query: "SELECT n FROM t WHERE " + condition}.open(t)
	}
	for _, condition := range []string{"n = :k", ":k = n", "n IN (:k, 1)", "price = :k"} {
		f := open(condition)
		for _, key := range []string{"42abc", "1.5x", "abc"} {
			f.lacks(key)
		}
	}
	for _, condition := range []string{
		"n = :k OR slug = :k", "slug = :k COLLATE utf8mb4_bin", "BINARY slug = :k", "BINARY :k = slug", ":k = BINARY slug",
		"slug COLLATE utf8mb4_bin IN (:k)", "JSON_EXTRACT(doc, '$.a') = :k", "n = IF(slug = :k, 42, 1)",
	} {
		t.Run(condition, func(t *testing.T) { open(condition).gives("0day", "42") })
	}
	open("n = :k").gives("42", "42")
	open("price = :k").gives("1.50", "42")
	open("day = :k").gives("2024-02-29", "42")
	open("at = :k").gives("13:14:15", "42")
}

func TestMySQLFindsTextAtOnceInAColumnThatHeldNumbers_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewMariaDB(t)
	db.Exec(t, "CREATE TABLE t (code int, n int)")
	s := setup{url: db.URL, params: "<k:text>", as: "raw", limits: "max_concurrent: 1", query: "SELECT n FROM t WHERE code = :k"}
	alone, together := s.open(t), s.open(t)
	alone.lacks("abc")
	together.lacks("abc")
	db.Exec(t, "ALTER TABLE t MODIFY code varchar(9); INSERT INTO t VALUES ('abc', 1), ('7', 2)")
	alone.gives("abc", "1")
	noneFails(t, together.atOnce("7", "abc"))
}

func TestPostgresComparesAKeyByItsColumnsTypeOfToday_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewPostgres(t)
	db.Exec(t, "CREATE EXTENSION citext; CREATE TABLE t (name text, day date, id int); INSERT INTO t VALUES ('Ada', '2024-02-29', 1)")
	open := func(column string) fixture {
		return setup{url: db.URL, params: "<k:text>", as: "raw", limits: "max_concurrent: 1", query: "SELECT id FROM t WHERE " + column + " = :k"}.open(t)
	}
	alone, together, byDay := open("name"), open("name"), open("day")
	alone.lacks("ada")
	together.lacks("ada")
	byDay.gives("2024-02-29 12:00", "1")

	db.Exec(t, "ALTER TABLE t ALTER name TYPE citext, ALTER day TYPE timestamp")
	alone.gives("ada", "1")
	together.together("ada", "ADA", "Ada")
	byDay.lacks("2024-02-29 12:00")
}

func TestMySQLLeavesAParameterAloneThatIsOnlyPartOfAnOperand_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewMariaDB(t)
	db.Exec(t, "CREATE TABLE t (n int, day date); INSERT INTO t VALUES (42, '2024-02-29')")
	for _, condition := range []string{
		"day = :k - INTERVAL 1 DAY", "day = (:k) - INTERVAL 1 DAY", "day = :k /* and */ + INTERVAL -1 DAY", "day = :k -- or\n - INTERVAL 1 DAY",
		"day IN (:k - INTERVAL 1 DAY)", ":k - INTERVAL 1 DAY = day", "n = :k DIV 48", "1 = :k LIKE '2024-03%'",
	} {
		t.Run(condition, func(t *testing.T) {
			setup{url: db.URL, params: "<k:text>", as: "raw", query: "SELECT n FROM t WHERE " + condition}.open(t).gives("2024-03-01", "42")
		})
	}
}

func TestMySQLFindsThatTextDiffersFromEveryNumber_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewMariaDB(t)
	// An index may round a value to the nearest that its column can hold.
	db.Exec(t, `CREATE TABLE t (i int UNIQUE, b bigint PRIMARY KEY, u bigint unsigned UNIQUE, d decimal(4,2), f float, y year, bits bit(8), KEY (d), KEY (f), KEY (y), KEY (bits));
		INSERT INTO t VALUES (0, 0, 0, 0, 0, 0, 0), (42, 42, 42, 42, 42, 2042, 42),
			(2147483647, 9223372036854775807, 18446744073709551615, 99.99, 3.402823466e38, 2155, 255),
			(-2147483648, -9223372036854775808, 1, -99.99, -3.402823466e38, 1901, 1)`)
	registry := newRegistry(nil) // Its connection serves every case.
	defer registry.Close()
	for _, column := range []string{"i", "b", "u", "d", "f", "y", "bits"} {
		for condition, count := range map[string]string{
			"@ = :k": "0", "@ IN (:k, 7)": "0", "@ = :k -- why\nLIMIT 1": "0", "@ NOT IN (:k)": "4", "@ NOT IN (7, :k)": "4", "NOT (@ = :k)": "4", "(:k = @) IS FALSE": "4",
		} {
			condition = strings.ReplaceAll(condition, "@", column)
			t.Run(condition, func(t *testing.T) {
				cfg := setup{url: db.URL, params: "<k:text>", as: "raw", query: "SELECT COUNT(*) FROM t WHERE " + condition}.config(t)
				activate(t, registry, cfg).gives("42abc", count)
			})
		}
	}
}
