package source

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// engine is what the conformance suite must know about a database.
type engine struct {
	name   string
	create func(testing.TB) *testenv.Database
	types  []typeCase
	// endless are queries that outlast any test: one before its first row, one after it.
	endless [2]string
	// running counts the queries of endless that the server is running. Empty for SQLite.
	running string
	// queriesForThree is 1 if it batches a plain query by itself.
	queriesForThree int
}

var engines = []engine{
	{
		name: "postgres", create: testenv.NewPostgres, types: postgresTypes, queriesForThree: 1,
		endless: [2]string{
			"SELECT pg_sleep(600) AS endless, :id::int AS id",
			"SELECT repeat('x', 100000) AS endless, pg_sleep(n * 600) FROM generate_series(0, :id) n",
		},
		running: "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND state = 'active' AND query LIKE '%AS endles_%' AND pid <> pg_backend_pid()",
	},
	{
		name: "mariadb", create: testenv.NewMariaDB, types: mariaDBTypes, queriesForThree: 1,
		endless: [2]string{
			"SELECT BENCHMARK(1000000000000, SHA2(:id, 256)) AS endless",
			"SELECT REPEAT('x', 100000) AS endless UNION ALL SELECT BENCHMARK(1000000000000, SHA2(:id, 256))",
		},
		running: "SELECT count(*) FROM information_schema.processlist WHERE db = DATABASE() AND info LIKE '%AS endles_%' AND id <> CONNECTION_ID()",
	},
	{
		name: "sqlite", create: testenv.NewSQLite, types: sqliteTypes, queriesForThree: 3,
		endless: [2]string{
			"WITH RECURSIVE c(n) AS (SELECT :id UNION ALL SELECT n + 1 FROM c) SELECT count(*) FROM c",
			"WITH RECURSIVE c(n) AS (SELECT :id UNION ALL SELECT n + 1 FROM c) SELECT n FROM c WHERE n = 1",
		},
	},
}

const userQuery = "SELECT name, id, bio FROM users WHERE id = :id"

const ada = `{"name":"Ada","id":1,"bio":null}`

func onEveryEngine(t *testing.T, scenario func(*testing.T, engine, *testenv.Database)) {
	t.Parallel()
	for _, e := range engines {
		t.Run(e.name, func(t *testing.T) {
			t.Parallel()
			db := e.create(t)
			db.Exec(t, users)
			scenario(t, e, db)
		})
	}
}

// onEveryServer runs a scenario on the databases that are reached over a link.
func onEveryServer(t *testing.T, scenario func(t *testing.T, link *testenv.Link, url string)) {
	onEveryEngine(t, func(t *testing.T, _ engine, db *testenv.Database) {
		if db.Addr != "" {
			link := testenv.NewLink(t, db.Addr)
			scenario(t, link, editURL(t, db.URL, func(u *url.URL) { u.Host = link.Addr }))
		}
	})
}

func (e engine) countRunning(t *testing.T, db *testenv.Database) (n int) {
	t.Helper()
	must(t, db.DB.QueryRow(e.running).Scan(&n))
	return n
}

func TestShapes_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, _ engine, db *testenv.Database) {
		object := setup{url: db.URL, query: userQuery}.open(t)
		object.gives("1", ada)
		object.gives("3", `{"name":"O'Neil; --","id":3,"bio":"é \"q\""}`)
		object.lacks("404")

		rows := setup{url: db.URL, as: "rows", query: "SELECT id FROM users WHERE team = :id ORDER BY id"}.open(t)
		rows.gives("7", `[{"id":1},{"id":2}]`)
		rows.gives("8", `[{"id":3}]`)
		rows.gives("404", `[]`)

		raw := setup{url: db.URL, as: "raw", query: "SELECT bio FROM users WHERE id = :id"}.open(t)
		raw.gives("3", `é "q"`)
		raw.gives("2", "")
		raw.lacks("1") // NULL
		raw.lacks("404")
	})
}

func TestHashes_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, _ engine, db *testenv.Database) {
		user := setup{url: db.URL, as: "hash", query: userQuery}.open(t)
		user.gives("1", "name=Ada id=1 ")
		user.gives("2", "name=Grace id=2 bio= ")
		user.gives("3", `name=O'Neil; -- id=3 bio=é "q" `)
		user.lacks("404")
		setup{url: db.URL, as: "hash", query: "SELECT bio FROM users WHERE id = :id"}.open(t).lacks("1") // no field is left
	})
}

func TestSortedSets_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, e engine, db *testenv.Database) {
		db.Exec(t, `CREATE TABLE scores (board int, player varchar(9), points decimal(9,2));
			INSERT INTO scores VALUES (1, 'a', -1.5), (1, 'A', 20), (1, '', 0), (2, NULL, 1), (3, 'a', NULL), (4, 'a', 1), (4, 'a', 2)`)
		zset := func(query string) fixture { return setup{url: db.URL, as: "zset", query: query}.open(t) }
		board := zset("SELECT player, points FROM scores WHERE board = :id ORDER BY points")
		board.gives("1", "a=-1.5 =0 A=20 ")
		board.fails("2", `a member (column "player") is NULL`)
		board.fails("3", `the score of member "a" is NULL`)
		board.fails("4", `member "a" twice`)
		board.lacks("404")

		zset("SELECT id, '-Infinity' FROM users WHERE id = :id").gives("1", "1=-Inf ")
		zset("SELECT id, name FROM users WHERE id = :id").fails("1", `"Ada", which is not a number`)
		nan := map[bool]string{true: "'NaN'::float8", false: "'NaN'"}[e.name == "postgres"]
		zset("SELECT id, "+nan+" FROM users WHERE id = :id").fails("1", `"NaN", which is not a number`)
		zset("SELECT team AS score, id FROM users WHERE id = :id").fails("1", "swap")
		zset(userQuery).fails("404", "two columns")
	})
}

func TestASortedSetOfFiftyThousandMembers(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, _ engine, db *testenv.Database) {
		f := setup{url: db.URL, as: "zset", query: `
			WITH RECURSIVE c(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM c WHERE n < 999)
			SELECT a.n * 1000 + b.n AS member, b.n AS score FROM c a, c b WHERE a.n < :id`}.open(t)
		value, err := f.sources.Loader(f.rule).Load(t.Context(), backend.Request{Args: f.rule.Args([]byte("k:50"))})
		must(t, err)
		if len(value.Members) != 50_000 || !slices.Contains(value.Members, backend.Member{Name: "49998", Score: 998}) {
			t.Errorf("got %d members, want 50000 with 49998 at 998", len(value.Members))
		}
	})
}

func TestResultsThatDoNotFitTheirShapeAreErrors_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, _ engine, db *testenv.Database) {
		for as, one := range map[string]string{"json": `{"id":3}`, "raw": "3", "hash": "id=3 "} {
			f := setup{url: db.URL, as: as, query: "SELECT id FROM users WHERE team = :id"}.open(t)
			f.gives("8", one)
			f.fails("7", "more than one row")
			f.gives("8", one)
		}
		setup{url: db.URL, as: "raw", query: userQuery}.open(t).fails("404", "3 columns")
		twice := "SELECT a.id, b.id FROM users a JOIN users b ON b.team = a.team WHERE a.id = :id"
		setup{url: db.URL, as: "rows", query: twice}.open(t).fails("1", `two columns named "id"`)
		setup{url: db.URL, query: "DELETE FROM users WHERE id = :id"}.open(t).fails("404", "no columns")
	})
}

func TestAKeyIsOnlyEverABoundParameter_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, _ engine, db *testenv.Database) {
		f := setup{url: db.URL, params: "<team:int>/<name:text>", as: "raw",
			query: "SELECT id FROM users WHERE name = :name AND team = :team AND name <> ':name' AND name = :name -- :team"}.open(t)
		f.gives("8/O'Neil; --", "3")
		for _, name := range []string{"' OR '1'='1", `\' OR 1=1 -- `, "Ada'; DROP TABLE users; --", "%", "?", "$1", ":name", "😀"} {
			f.lacks("7/" + name)
		}
		f.gives("7/Ada", "1")
	})
}

func TestAnIDBeyondItsColumnMatchesNoRow_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, _ engine, db *testenv.Database) {
		row := setup{url: db.URL, query: userQuery}.open(t)
		below := setup{url: db.URL, as: "raw", query: "SELECT count(*) FROM users WHERE id < :id"}.open(t)
		for _, id := range []string{"2147483648", "4294967297", "9223372036854775807"} {
			row.lacks(id)
			row.lacks("-" + id)
			below.gives(id, "3")
		}
		row.gives("1", ada)
	})
}

func TestReadsFollowAlterTable_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, _ engine, db *testenv.Database) {
		db.Exec(t, "CREATE TABLE t (id int, a int); INSERT INTO t VALUES (1, 2)")
		f := setup{url: db.URL, query: "SELECT * FROM t WHERE id = :id"}.open(t)
		f.gives("1", `{"id":1,"a":2}`)
		db.Exec(t, "ALTER TABLE t ADD COLUMN b varchar(9) DEFAULT 'x'")
		f.gives("1", `{"id":1,"a":2,"b":"x"}`)
		db.Exec(t, "ALTER TABLE t RENAME COLUMN b TO c")
		f.gives("1", `{"id":1,"a":2,"c":"x"}`)
		db.Exec(t, "ALTER TABLE t DROP COLUMN a")
		f.gives("1", `{"id":1,"c":"x"}`)
		db.Exec(t, "ALTER TABLE t RENAME TO gone")
		f.fails("1", "t")
		db.Exec(t, "CREATE TABLE t (id varchar(9)); INSERT INTO t VALUES ('1')")
		f.gives("1", `{"id":"1"}`)
	})
}

func TestPrepareChecksAQueryWithoutRunningIt_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, e engine, db *testenv.Database) {
		good := setup{url: db.URL, query: e.endless[0]}.open(t)
		must(t, good.sources.Ping(t.Context(), "shop"))
		must(t, good.sources.Prepare(t.Context(), good.rule))

		bad := setup{url: db.URL, query: "SELECT nickname FROM users WHERE id = :id"}.open(t)
		failure(t, bad.sources.Prepare(t.Context(), bad.rule), "nickname")
		bad.fails("1", "nickname")
	})
}

func TestATimedOutQueryEndsInTheDatabase_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, e engine, db *testenv.Database) {
		for _, query := range e.endless {
			f := setup{url: db.URL, as: "rows", query: query, timeout: "300ms"}.open(t)
			_, err := f.load(t.Context(), "1")
			failure(t, err, "timed out after 300ms")
			if !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("%v is not a deadline error", err)
			}
			f.registry.Close() // on SQLite this returns only once the query has ended
			testenv.Eventually(t, "the query to end", func() bool { return e.running == "" || e.countRunning(t, db) == 0 })
		}
	})
}

func TestMaxConcurrentHoldsInTheDatabaseWhileQueriesAreAbandoned_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, e engine, db *testenv.Database) {
		if e.running == "" {
			return
		}
		f := setup{url: db.URL, query: e.endless[0], limits: "max_concurrent: 1"}.open(t)
		for range 3 {
			ctx, cancel := context.WithCancel(t.Context())
			done := f.start(ctx, "1")
			testenv.Eventually(t, "the query to run", func() bool { return e.countRunning(t, db) == 1 })
			must(t, f.sources.Ping(t.Context(), "shop")) // with every slot taken
			cancel()
			failure(t, <-done, "canceled")
			f.registry.byName["shop"].loads.drain()
			if n := e.countRunning(t, db); n != 0 {
				t.Fatalf("the slot is free while %d queries still run", n)
			}
		}
	})
}

func TestCloseEndsRunningQueriesAndConnections_sqlVersions(t *testing.T) {
	onEveryServer(t, func(t *testing.T, link *testenv.Link, url string) {
		f := setup{url: url, query: userQuery}.open(t)
		f.gives("1", ada)
		release := link.HoldReplies()
		done := f.start(t.Context(), "1")
		link.AwaitHeld("Ada")
		closed := make(chan struct{})
		go func() { f.registry.Close(); close(closed) }()
		failure(t, <-done, "closed")
		release()
		<-closed
		testenv.Eventually(t, "connections to close", func() bool { return link.Connections() == 0 })
		f.fails("1", "closed")
	})
}

func TestASourceThatIsDownIsAnErrorUntilItIsBack_sqlVersions(t *testing.T) {
	onEveryServer(t, func(t *testing.T, link *testenv.Link, url string) {
		link.Refuse(true)
		f := setup{url: url, query: userQuery}.open(t)
		for range 2 {
			f.fails("1", "connection refused")
			failure(t, f.sources.Ping(t.Context(), "shop"), "connection refused")
			link.Refuse(false)
			f.gives("1", ada)
			link.Refuse(true)
			link.Cut()
		}
	})
}

func TestDroppedIdleConnectionsFailNoRead_sqlVersions(t *testing.T) {
	onEveryServer(t, func(t *testing.T, link *testenv.Link, url string) {
		f := setup{url: url, query: userQuery}.open(t)
		release := link.HoldReplies()
		loads := []<-chan error{f.start(t.Context(), "1"), f.start(t.Context(), "1"), f.start(t.Context(), "1")}
		testenv.Eventually(t, "three connections", func() bool { return link.Connections() == 3 })
		release()
		for _, done := range loads {
			must(t, <-done)
		}
		for range 3 {
			f.gives("1", ada)
		}
		if n := link.Accepted(); n != 3 {
			t.Errorf("%d connections were made, want the three to be reused", n)
		}

		link.CutOnReply() // looks alive until it is used
		f.gives("1", ada)
		link.Cut()
		f.gives("1", ada)
		must(t, f.sources.Ping(t.Context(), "shop"))
	})
}

func TestErrorsHoldNoPassword_sqlVersions(t *testing.T) {
	const password = "hunter2/p@ss"
	onEveryServer(t, func(t *testing.T, link *testenv.Link, address string) {
		address = editURL(t, address, func(u *url.URL) { u.User = url.UserPassword(u.User.Username(), password) })
		f := setup{url: address, query: userQuery}.open(t)
		_, denied := f.load(t.Context(), "1")
		link.Refuse(true)
		_, refused := f.load(t.Context(), "1")
		badOption := editURL(t, address, func(u *url.URL) { u.RawQuery = "sslmode=maybe" })
		_, unparsed := newRegistry(nil).Open(setup{url: badOption, query: userQuery}.config(t))
		for cause, err := range map[string]error{"password": denied, "refused": refused, "sslmode": unparsed} {
			failure(t, err, cause)
			if strings.Contains(fmt.Sprintf("%v %+v", err, err), "hunter2") {
				t.Errorf("the password is in %q", err)
			}
		}
	})
}
