package source

import (
	"context"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestPostgresRunsAFailingQueryOnce_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewPostgres(t)
	probe := db.Probe(t)
	f := setup{url: db.URL, query: "SELECT 2147483647 + n AS n FROM generate_series(:id::int, 1) n WHERE " + probe.SQL}.open(t)
	f.fails("1", "out of range")
	f.fails("1", "out of range")
	if n := probe.Count(); n != 2 {
		t.Errorf("two loads ran %d queries", n)
	}
}

func TestPostgresFindsNoRowForAnIDBeyondACastOrAFunction_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewPostgres(t)
	db.Exec(t, "CREATE FUNCTION twice(n int) RETURNS int LANGUAGE sql AS 'SELECT 2 * n'")
	setup{url: db.URL, query: "SELECT :id::smallint AS n"}.open(t).lacks("32768")
	f := setup{url: db.URL, as: "raw", query: "SELECT twice(:id)"}.open(t)
	f.gives("2", "4")
	f.lacks("3000000000")
	db.Exec(t, "DROP FUNCTION twice")
	f.fails("3000000000", "does not exist")
}

func TestPostgresFollowsAKeyColumnThatChangesItsType_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewPostgres(t)
	db.Exec(t, "CREATE TABLE t (id int, v text); INSERT INTO t VALUES (1, 'one')")
	f := setup{url: db.URL, as: "raw", query: "SELECT v FROM t WHERE id = :id"}.open(t)
	f.gives("1", "one")
	db.Exec(t, "ALTER TABLE t ALTER id TYPE bigint; INSERT INTO t VALUES (3000000000, 'big')")
	f.gives("3000000000", "big")
	db.Exec(t, "ALTER TABLE t ALTER id TYPE text")
	f.gives("3000000000", "big")
	f.gives("1", "one")
}

func TestPostgresSessionsEndedByTheServerFailNoRead_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewPostgres(t)
	const id = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
	f := setup{url: db.URL, params: "<id:uuid>", as: "raw", query: "SELECT :id::uuid"}.open(t)
	f.gives(id, id)
	db.Exec(t, "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'cacheproxy'")
	f.gives(id, id)
}

func TestMySQLCollationsLetSeveralKeysMatchOneRowUnlessTheQueryComparesBytes_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewMariaDB(t)
	db.Exec(t, "CREATE TABLE t (name varchar(9) COLLATE utf8mb4_general_ci PRIMARY KEY); INSERT INTO t VALUES ('ada')")
	const query = "SELECT name FROM t WHERE name = :name"
	loose := setup{url: db.URL, params: "<name:text>", as: "raw", query: query}.open(t)
	exact := setup{url: db.URL, params: "<name:text>", as: "raw", query: query + " AND CAST(name AS BINARY) = :name"}.open(t)
	exact.gives("ada", "ada")
	for _, alias := range []string{"ADA", "ada ", "áda"} {
		loose.gives(alias, "ada")
		exact.lacks(alias)
	}
}

func TestMySQLURLOptions_sqlVersions(t *testing.T) {
	t.Parallel()
	certs := testenv.NewCerts(t)
	server := testenv.NewMariaDBServer(t, "--default-time-zone=+09:00",
		"--ssl-cert="+readableByAll(t, certs.ServerCertFile), "--ssl-key="+readableByAll(t, certs.ServerKeyFile))
	server.Exec(t, `CREATE TABLE t (id int, stamp timestamp, wall datetime, flag boolean);
		INSERT INTO t VALUES (1, '2024-01-01 09:00:00', '2024-01-01 09:00:00', true)`)
	with := func(options, query string) fixture {
		return setup{url: server.URL + "?" + options, query: query}.open(t)
	}

	const row = "SELECT stamp, wall, flag FROM t WHERE id = :id"
	with("", row).gives("1", `{"stamp":"2024-01-01T00:00:00Z","wall":"2024-01-01T09:00:00","flag":1}`)
	with("time_zone=+09:00&tinyInt1IsBool=true&socket="+url.QueryEscape(server.Socket), row).
		gives("1", `{"stamp":"2024-01-01T00:00:00Z","wall":"2024-01-01T00:00:00Z","flag":true}`)

	schema := map[bool]string{false: "information_schema", true: "performance_schema"}[testenv.IsMySQL()]
	encrypted := "SELECT variable_value <> '' AS tls FROM " + schema + ".session_status WHERE variable_name = 'Ssl_cipher' AND :id"
	with("", encrypted).gives("1", `{"tls":1}`)
	with("tls=false", encrypted).gives("1", `{"tls":0}`)
	with("tls_ca="+url.QueryEscape(certs.CAFile), encrypted).gives("1", `{"tls":1}`)
	with("tls_ca="+url.QueryEscape(testenv.NewCerts(t).CAFile), encrypted).fails("1", "certificate")
	with("ssl-mode=REQUIRED", encrypted).gives("1", `{"tls":1}`)
	with("sslaccept=strict", encrypted).fails("1", "certificate")
	with("sslaccept=strict&sslcert="+url.QueryEscape(certs.CAFile), encrypted).gives("1", `{"tls":1}`)
	with("tls=true", encrypted).fails("1", "certificate")

	for options, cause := range map[string]string{
		"interpolateParams=true": "unknown", "time_zone=Mars": "time zone", "tls=maybe": "maybe", "tls_ca=" + os.DevNull: "no PEM",
	} {
		_, err := newRegistry(nil).Open(setup{url: server.URL + "?" + options, query: row}.config(t))
		failure(t, err, cause)
	}
}

// readableByAll copies a file for a server that runs as another user.
func readableByAll(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	must(t, err)
	file, err := os.CreateTemp("", "cacheproxy-*.pem")
	must(t, err)
	t.Cleanup(func() { must(t, os.Remove(file.Name())) })
	defer file.Close()
	_, err = file.Write(content)
	must(t, err)
	must(t, file.Chmod(0o644))
	return file.Name()
}

// sqliteFile makes a closed database file whose one row holds value.
func sqliteFile(t *testing.T, value string) string {
	t.Helper()
	db := testenv.NewSQLite(t)
	db.Exec(t, "PRAGMA journal_mode = delete; CREATE TABLE t (id int, v text); INSERT INTO t VALUES (1, "+value+")")
	must(t, db.Close())
	return strings.TrimPrefix(db.URL, "sqlite:")
}

const sqliteQuery = "SELECT v FROM t WHERE id = :id"

func TestSQLiteReadsWhicheverFileIsAtItsPathAndCreatesNone(t *testing.T) {
	path := filepath.Join(t.TempDir(), "100% #1 shop.db")
	f := setup{url: "sqlite:" + path, as: "raw", query: sqliteQuery}.open(t)
	f.fails("1", "no such file")
	failure(t, f.sources.Ping(t.Context(), "shop"), "no such file")
	if _, err := os.Stat(path); !os.IsNotExist(err) {
		t.Fatalf("the file was created: %v", err)
	}
	for _, version := range []string{"1", "2"} {
		must(t, os.Rename(sqliteFile(t, version), path))
		f.gives("1", version)
	}
	must(t, os.Remove(path))
	must(t, os.WriteFile(path, []byte(strings.Repeat("no database ", 100)), 0o600))
	failure(t, f.sources.Ping(t.Context(), "shop"), "not a database")
}

func TestSQLiteWaitsForAWriterUntilTheTimeout(t *testing.T) {
	t.Parallel()
	db := testenv.NewSQLite(t)
	db.DB.SetMaxOpenConns(1)
	db.Exec(t, "PRAGMA journal_mode = delete; CREATE TABLE t (id int, v text); BEGIN EXCLUSIVE; INSERT INTO t VALUES (1, 'new')")
	patient := setup{url: db.URL, as: "raw", query: sqliteQuery}.open(t).start(context.Background(), "1")
	setup{url: db.URL, as: "raw", query: sqliteQuery, timeout: "200ms"}.open(t).fails("1", "timed out")
	db.Exec(t, "COMMIT")
	must(t, <-patient)
}

func TestSQLiteTextThatIsNotUTF8IsNotMangled(t *testing.T) {
	url := "sqlite:" + sqliteFile(t, "CAST(x'e9' AS text)")
	setup{url: url, query: sqliteQuery}.open(t).fails("1", `column "v": the text is not UTF-8`)
	setup{url: url, as: "raw", query: sqliteQuery}.open(t).gives("1", "\xe9")
}

func TestMariaDBNestsAJSONColumnThatTheQueryPutsInAnObject_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewMariaDB(t)
	db.Exec(t, `CREATE TABLE t (id int, settings json); INSERT INTO t VALUES (1, '{"a": 1}')`)
	const query = "SELECT JSON_OBJECT('id', id, 'settings', JSON_EXTRACT(settings, '$')) FROM t WHERE id = :id"
	setup{url: db.URL, as: "raw", query: query}.open(t).gives("1", `{"id": 1, "settings": {"a": 1}}`)
}

func TestSQLiteNamesColumnsAndOrdersRowsAsTheQueryAloneDoes(t *testing.T) {
	t.Parallel()
	db := testenv.NewSQLite(t)
	db.Exec(t, "CREATE TABLE t (id integer PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'b'), (2, 'a')")
	setup{url: db.URL, as: "rows", query: "SELECT rowid, t.V, v COLLATE NOCASE, true FROM t WHERE id >= :id ORDER BY v; -- the end"}.open(t).
		gives("1", `[{"id":2,"v":"a","v COLLATE NOCASE":"a","true":1},{"id":1,"v":"b","v COLLATE NOCASE":"b","true":1}]`)
}
