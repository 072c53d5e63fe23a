package source

import (
	"net/url"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

// respell gives a URL the scheme and options of spelling, such as "mysql2?pool=5".
func respell(t *testing.T, address, spelling string) string {
	return editURL(t, address, func(u *url.URL) { u.Scheme, u.RawQuery, _ = strings.Cut(spelling, "?") })
}

func TestURLsWorkAsFrameworksWriteThem_sqlVersions(t *testing.T) {
	spellings := map[string][]string{
		"postgres": {
			"postgresql?schema=public", "postgresql?connection_limit=5&pool_timeout=10&socket_timeout=3&pgbouncer=true",
			"postgresql+psycopg2?keepalives=1&keepalives_idle=30", "postgresql+asyncpg?ssl=disable&prepared_statement_cache_size=0",
			"postgis?pool=5&encoding=unicode&timeout=5000&prepared_statements=false&schema_search_path=nowhere,public",
		},
		"mariadb": {
			"mariadb", "mysql2?pool=5&encoding=utf8mb4&reconnect=true&timeout=5000", "trilogy?collation=utf8mb4_unicode_ci",
			"mysql+pymysql?charset=utf8mb4", "mariadb+mariadbconnector?charset=utf8", "mysql?time_zone=UTC",
			"mysql?connection_limit=5&connect_timeout=10", "mysql?ssl-mode=DISABLED", "mysql2?ssl_mode=preferred",
		},
		"sqlite": {"sqlite3", "sqlite+pysqlite", "file"},
	}
	onEveryEngine(t, func(t *testing.T, e engine, db *testenv.Database) {
		for _, spelling := range spellings[e.name] {
			t.Run(spelling, func(t *testing.T) {
				setup{url: respell(t, db.URL, spelling), query: userQuery}.open(t).gives("1", ada)
			})
		}
	})
}

func TestTheSchemaOfAURLHoldsBehindAPoolerAndLeavesNoTraceThere(t *testing.T) {
	t.Parallel()
	db := testenv.NewPostgres(t)
	db.Exec(t, `CREATE SCHEMA "My Shop"; CREATE TABLE "My Shop".t AS SELECT 1 AS id, 'mine' AS v; CREATE TABLE t AS SELECT 1 AS id, 'public' AS v`)
	for _, address := range []string{db.URL, testenv.NewPgBouncer(t, db)} {
		mine := setup{url: address + "&schema=My%20Shop", as: "raw", query: "SELECT v FROM t WHERE id = :id"}.open(t)
		public := setup{url: address, as: "raw", query: "SELECT v FROM t WHERE id = :id"}.open(t)
		for range 4 {
			mine.gives("1", "mine")
			public.gives("1", "public")
		}
	}
}

func TestAnOptionThatPostgresRefusesIsNotBlamedOnTLS(t *testing.T) {
	t.Parallel()
	f := setup{url: respell(t, testenv.NewPostgres(t).URL, "postgres?colour=red"), query: "SELECT :id"}.open(t)
	err := f.sources.Ping(t.Context(), "shop")
	if failure(t, err, "colour"); strings.Contains(strings.ToLower(err.Error()), "tls") {
		t.Errorf("got %v", err)
	}
}

func TestAnotherKindOfAddressGetsTheURLToWrite(t *testing.T) {
	for address, want := range map[string]string{
		"jdbc:postgresql://db:5432/shop?user=app&password=hunter2&ssl=true": "postgres://app:PASSWORD@db:5432/shop",
		"jdbc:mysql://db/shop?useSSL=false":                                 "mysql://USER:PASSWORD@db/shop",
		"jdbc:mariadb://app:hunter2@db/shop":                                "mysql://app:PASSWORD@db/shop",
		"jdbc:sqlite:shop.db":                                               "sqlite:shop.db",
		"app:hunter2@tcp(db:3306)/shop?parseTime=true":                      "mysql://app:PASSWORD@db:3306/shop",
		"mysql://app:hunter2@tcp(db:3306)/shop":                             "mysql://app:PASSWORD@db:3306/shop",
		"app:p@ss/hunter2@unix(/run/mysqld.sock)/shop":                      "mysql://app:PASSWORD@localhost/shop?socket=/run/mysqld.sock",
		"host=db port=5433 user=app password=hunter2 dbname=shop":           "postgres://app:PASSWORD@db:5433/shop",
	} {
		_, err := policy.Parse("test.yaml", []byte(`sources: {shop: {url: "`+address+`"}}`))
		if err == nil || !strings.Contains(err.Error(), "write "+want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want %s", address, err, want)
		}
	}
}
