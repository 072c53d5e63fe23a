package source

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestNoKeyOpensTheBreaker_sqlVersions(t *testing.T) {
	type refusedKey struct{ condition, good, bad string }
	cases := map[string][]refusedKey{
		"postgres": {
			{"to_tsvector('simple', name) @@ to_tsquery('simple', :k)", "Ada", "a b & ("},
			{"tableoid = :k::text::regclass AND id = 1", "users", "nothing"},
			{"name ~ :k", "Ada", "("},
		},
		"mariadb": {
			{"name = :k", "Ada", "😀"},
			{"name IN (:k, 'x', 'y')", "Ada", "😀"},
			{"name REGEXP :k", "^Ada", "("},
			{"MATCH (name) AGAINST (:k IN BOOLEAN MODE)", "Ada", "+-@("},
		},
		"sqlite": {{"id = 1 LIMIT :k", "1", "many"}},
	}
	onEveryEngine(t, func(t *testing.T, e engine, db *testenv.Database) {
		if e.name == "mariadb" {
			db.Exec(t, "ALTER TABLE users MODIFY name varchar(100) CHARACTER SET utf8mb3; CREATE FULLTEXT INDEX names ON users (name)")
		}
		for _, c := range append(cases[e.name], refusedKey{"name = :k", "Ada", strings.Repeat("x", 2<<20)}) {
			f := setup{url: db.URL, params: "<k:text>", as: "raw", query: "SELECT id FROM users WHERE " + c.condition}.open(t)
			for i := range failuresToOpen + 1 {
				if _, err := f.load(t.Context(), c.bad+strconv.Itoa(i)); err == nil || errors.Is(err, backend.ErrNotFound) || f.stats().BreakerOpen {
					t.Errorf("%s: got %v and %+v", c.condition, err, f.stats())
					break
				}
			}
			f.gives(c.good, "1")
		}
	})
}

func TestAMissingTableOpensTheBreaker_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, _ engine, db *testenv.Database) {
		f := setup{url: db.URL, query: userQuery}.open(t)
		f.gives("1", ada)
		db.Exec(t, "DROP TABLE users")
		for range failuresToOpen + 1 {
			f.fails("1", "users")
		}
		if !f.stats().BreakerOpen {
			t.Error("the breaker is closed")
		}
	})
}

func TestAUUIDOnAColumnThatCannotHoldItsTextSaysWhatToWrite_sqlVersions(t *testing.T) {
	const id, digits = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "a0eebc999c0b4ef8bb6d6bb9bd380a11"
	columns := map[string]map[string]string{
		"postgres": {"bytea": `'\x` + digits + "'"},
		"mariadb":  {"binary(16)": "x'" + digits + "'", "varbinary(16)": "x'" + digits + "'", "char(32)": "'" + digits + "'"},
		"sqlite":   {"blob": "x'" + digits + "'", "char(32)": "'" + digits + "'"},
	}
	onEveryEngine(t, func(t *testing.T, e engine, db *testenv.Database) {
		for column, literal := range columns[e.name] {
			db.Exec(t, fmt.Sprintf(`DROP TABLE IF EXISTS packed; DROP TABLE IF EXISTS plain;
				CREATE TABLE packed (id %s, v int); INSERT INTO packed VALUES (%s, 1);
				CREATE TABLE plain (id char(36), v int); INSERT INTO plain VALUES ('%s', 1)`, column, literal, id))
			open := func(query string) fixture {
				return setup{url: db.URL, params: "<id:uuid>", as: "raw", query: query}.open(t)
			}
			for _, query := range []string{
				"SELECT v FROM packed WHERE id = :id",
				"SELECT a.v FROM plain a JOIN packed AS b ON a.v = b.v WHERE :id = b.id",
				"SELECT plain.v FROM plain, packed WHERE packed.id IN (:id)",
			} {
				f := open(query)
				err := f.sources.Prepare(t.Context(), f.rule)
				failure(t, err, "in place of :id")
				f.fails(id, "in place of :id")
				advice := regexp.MustCompile(`write (.*?) in place of`).FindStringSubmatch(err.Error())[1]
				open(strings.Replace(query, ":id", advice, 1)).gives(id, "1")
			}
			open("SELECT a.v FROM plain a JOIN packed b ON a.v = b.v WHERE a.id = :id").gives(id, "1")
		}
	})
}

func TestTheManualsPagedListing_sqlVersions(t *testing.T) {
	manual, err := os.ReadFile("../../docs/sources.md")
	must(t, err)
	query := regexp.MustCompile("(?s)## Paged listings.*?query: \\|\n(.*?)```").FindSubmatch(manual)
	if query == nil {
		t.Fatal("the manual has no paged listing")
	}
	onEveryEngine(t, func(t *testing.T, _ engine, db *testenv.Database) {
		db.Exec(t, "CREATE TABLE products (id int PRIMARY KEY, cat int, name text)")
		for id := 1; id <= 44; id++ {
			db.Exec(t, fmt.Sprintf("INSERT INTO products VALUES (%d, %d, 'p')", id, id%2))
		}
		f := setup{url: db.URL, params: "<cat:int>:page:<page:int>", as: "rows", query: string(query[1])}.open(t)
		if first, err := f.load(t.Context(), "0:page:1"); err != nil || strings.Count(first, "{") != 20 || !strings.HasPrefix(first, `[{"id":2,`) {
			t.Errorf("the first page is %s, %v", first, err)
		}
		f.gives("0:page:2", `[{"id":42,"name":"p"},{"id":44,"name":"p"}]`)
		for _, page := range []string{"3", "0", "-1"} {
			f.gives("0:page:"+page, "[]")
		}
	})
}
