package derived_test

import (
	"os"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// blog describes the tables of testdata/schema.sql.
var blog = []table{
	{"authors", []column{{name: "id"}, {name: "handle", values: words}, {name: "karma", values: numbers}, {"mentor_id", numbers, "authors"}}},
	{"sections", []column{{name: "id"}, {name: "name", values: words}}},
	{"posts", []column{{name: "id"}, {name: "slug", values: words}, {name: "score", values: numbers}, {name: "views", values: numbers}, {"author_id", numbers, "authors"}, {"section_id", numbers, "sections"}}},
	{"comments", []column{{name: "id"}, {name: "body", values: words}, {name: "score", values: numbers}, {"post_id", numbers, "posts"}, {"author_id", numbers, "authors"}}},
	{"tags", []column{{name: "id"}, {name: "name", values: words}}},
	{"taggings", []column{{name: "id"}, {"post_id", numbers, "posts"}, {"tag_id", numbers, "tags"}}},
}

func testdata(t *testing.T, name string) string {
	text, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// ormQueries are for cache-aside rules, as an application with an ORM fills its own keys.
func ormQueries(t *testing.T, d dialect) (queries []query) {
	if d == mariaDB {
		d = mySQL
	}
	for _, orm := range []string{"django", "activerecord"} {
		lines := strings.Split(strings.TrimSpace(testdata(t, orm+"."+string(d)+".sql")), "\n")
		for i := 0; i < len(lines); i += 2 {
			q := query{sql: lines[i+1], params: "<p:int>", aside: true, plain: !strings.HasPrefix(lines[i], "-- inexact:")}
			if strings.Contains(q.sql, ":s") {
				q.params = "<s:text>"
			} else if strings.Contains(q.sql, ":q") {
				q.params = "<p:int>:<q:int>"
			}
			queries = append(queries, q)
		}
	}
	return queries
}

func TestQueriesFromORMsStayFresh_sqlVersions(t *testing.T) {
	eachDatabase(t, func(t *testing.T, d dialect, open func(testing.TB) *testenv.Database) {
		db, dice := open(t), newDice(*firstSeed)
		db.Exec(t, testdata(t, "schema.sql"))
		logWholeRows(t, d, db, blog)
		fill(dice, db, blog)
		s := newScene(t, d, db, ormQueries(t, d))
		s.play(dice, blog)
		s.requireFresh()
		s.requireExact()
		for _, r := range s.rules {
			if !r.plain && s.deriver.exact(r.query) {
				t.Errorf("this is marked as inexact, and no longer is: %s", r.sql)
			}
		}
	})
}
