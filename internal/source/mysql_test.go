package source

import (
	"errors"
	"fmt"
	"testing"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

func TestMySQLKeepsTheServersTimeZone_sqlVersions(t *testing.T) {
	t.Setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3") // the server's system zone has summer time, and no name that Go knows
	server := testenv.NewMariaDBServer(t)
	server.Exec(t, `CREATE TABLE stamps (id int, at timestamp(3) NULL); CREATE TABLE offers (id int, ends datetime);
		INSERT INTO stamps VALUES (1, '2024-01-15 12:00:00.5'), (2, '2024-07-15 12:00:00'), (3, '2024-03-31 00:59:59'),
			(4, '2024-03-31 01:00:00'), (5, '2024-10-27 02:00:00'), (6, '1970-01-01 00:00:01'), (7, '2038-01-19 03:14:07')`)
	for _, zone := range []string{"+08:00", "SYSTEM"} {
		server.Exec(t, fmt.Sprintf(`SET GLOBAL time_zone = '%s'; SET time_zone = '%[1]s'; DELETE FROM offers;
			INSERT INTO offers VALUES (1, NOW() - INTERVAL 30 MINUTE), (2, NOW() + INTERVAL 30 MINUTE)`, zone))
		const running = "SELECT id FROM offers WHERE id = :id AND ends > NOW()"
		offers := setup{url: server.URL, as: "raw", query: running}.open(t)
		offers.lacks("1")
		offers.gives("2", "2")
		setup{url: server.URL + "?time_zone=UTC", as: "raw", query: running}.open(t).gives("1", "1")

		stamps := setup{url: server.URL, as: "raw", query: "SELECT at FROM stamps WHERE id = :id"}.open(t)
		for i, want := range []string{
			"2024-01-15T12:00:00.5Z", "2024-07-15T12:00:00Z", "2024-03-31T00:59:59Z", "2024-03-31T01:00:00Z",
			"2024-10-27T02:00:00Z", "1970-01-01T00:00:01Z", "2038-01-19T03:14:07Z",
		} {
			stamps.gives(fmt.Sprint(i+1), want)
		}
	}
	setup{url: server.URL + "?time_zone=Europe/Berlin", query: "SELECT :id"}.open(t).fails("1", "write an offset")
}

func TestMySQLAndMariaDBNestJSONAndNothingThatOnlyLooksLikeIt_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewMariaDB(t)
	db.Exec(t, `CREATE TABLE t (id int, doc json, note longtext COLLATE utf8mb4_bin);
		INSERT INTO t VALUES (1, '{"a": 1}', '[1]'), (2, NULL, 'x'); CREATE VIEW v AS SELECT * FROM t`)
	for query, want := range map[string]string{
		"SELECT * FROM t WHERE id = :id; -- the end":                                                                                          `{"id":1,"doc":{"a":1},"note":"[1]"}`,
		"SELECT doc AS `a b`, note FROM v WHERE id = :id ORDER BY id LIMIT 1 # end":                                                           `{"a b":{"a":1},"note":"[1]"}`,
		"SELECT doc FROM t ORDER BY id LIMIT :id":                                                                                             `{"doc":{"a":1}}`,
		"SELECT doc FROM t WHERE id = :id FOR UPDATE":                                                                                         `{"doc":{"a":1}}`,
		"WITH c AS (SELECT * FROM t) SELECT doc FROM c WHERE id = :id":                                                                        `{"doc":{"a":1}}`,
		"SELECT JSON_ARRAYAGG(id) AS a, GROUP_CONCAT(note) AS b FROM t WHERE id = :id":                                                        `{"a":[1],"b":"[1]"}`,
		"SELECT JSON_OBJECT('id', id) AS o, JSON_EXTRACT(doc, '$.a') AS a, JSON_UNQUOTE(JSON_EXTRACT(doc, '$.a')) AS s FROM t WHERE id = :id": `{"o":{"id":1},"a":1,"s":"1"}`,
	} {
		setup{url: db.URL, query: query}.open(t).gives("1", want)
	}
	setup{url: db.URL, query: "SELECT CAST(doc AS CHAR) AS doc FROM t WHERE id = :id"}.open(t).gives("1", `{"doc":"{\"a\": 1}"}`)

	all := setup{url: db.URL, query: "SELECT * FROM t WHERE id = :id", batch: "SELECT * FROM t WHERE id IN (:id)"}.open(t)
	all.batches(1, "1", "2")
	all.gives("2", `{"id":2,"doc":null,"note":"x"}`)
	db.Exec(t, "ALTER TABLE t DROP note, ADD more json FIRST; UPDATE t SET more = '[2]'")
	all.gives("1", `{"more":[2],"id":1,"doc":{"a":1}}`)
}

func TestFindingJSONColumnsRunsNoQuery(t *testing.T) {
	t.Parallel()
	db := testenv.NewMariaDB(t)
	db.Exec(t, `CREATE TABLE t (id int PRIMARY KEY, doc json); INSERT INTO t VALUES (1, '[]'); CREATE TABLE runs (n int);
		CREATE FUNCTION run() RETURNS int BEGIN INSERT INTO runs VALUES (1); RETURN 1; END`)
	for i, query := range []string{
		"SELECT run(), :id", "SELECT run(), doc FROM t WHERE id = :id", "SELECT (SELECT run()), JSON_ARRAYAGG(doc) FROM t WHERE id = :id",
		"SELECT run() FROM t WHERE id = :id UNION ALL SELECT 2", "SELECT doc, doc AS other FROM t WHERE id = :id AND run() FOR UPDATE",
		"SELECT run(), doc FROM t WHERE id = :id LIMIT 1", "SELECT run(), JSON_ARRAY(:id)", "WITH c AS (SELECT * FROM t) SELECT run(), doc FROM c WHERE id = :id",
	} {
		_, err := setup{url: db.URL, as: "rows", query: query}.open(t).load(t.Context(), "1")
		var runs int
		if must(t, errors.Join(err, db.DB.QueryRow("SELECT count(*) FROM runs").Scan(&runs))); runs != i+1 {
			t.Fatalf("%s ran %d times", query, runs-i)
		}
	}
}

func TestASaleWhoseTextTheColumnCannotHoldIsRejected_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewMariaDB(t)
	db.Exec(t, "CREATE TABLE sales (event varchar(36) PRIMARY KEY, order_id varchar(9), units int, at bigint) CHARACTER SET utf8mb3")
	for _, query := range []string{
		"INSERT INTO sales VALUES (:event, :order, :units, :at) ON DUPLICATE KEY UPDATE event = event",
		"INSERT INTO sales SELECT :event, :order, :units, :at FROM DUAL WHERE NOT EXISTS (SELECT 1 FROM sales WHERE order_id = :order)",
	} {
		cfg, err := policy.Parse("test.yaml", fmt.Appendf(nil, `
sources: {shop: {url: %q, timeout: 30s}}
rules: [{prefix: "s:", stock: {record: {source: shop, query: %q}}}]`, db.URL, query))
		must(t, err)
		recorder := openConfig(t, cfg, nil).sources.Recorder(cfg.Rules[0])
		for _, order := range []string{"😀", "longer than nine"} {
			if err := recorder.Record(t.Context(), Sale{"bad", "s:7", order, 1, 1}); !errors.Is(err, backend.ErrRejected) {
				t.Errorf("%s with order %q: %v", query, order, err)
			}
		}
		// MySQL accepts bytes that are not UTF-8, and MariaDB does not. On neither may the sale be left to try again.
		if err := recorder.Record(t.Context(), Sale{"bytes", "s:7", "\xff\xfe", 1, 1}); err != nil && !errors.Is(err, backend.ErrRejected) {
			t.Errorf("%s with bytes: %v", query, err)
		}
		must(t, recorder.Record(t.Context(), Sale{"good", "s:7", "o1", 1, 1}))
	}
}
