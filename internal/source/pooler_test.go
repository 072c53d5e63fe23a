package source

import (
	"strconv"
	"sync"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestEachRuleGetsItsOwnRowsBehindAPooler_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewPostgres(t)
	db.Exec(t, `CREATE TABLE users AS SELECT id, 'user' || id AS v FROM generate_series(1, 40) id;
		CREATE TABLE orders AS SELECT id, 'order' || id AS v FROM generate_series(1, 40) id`)
	pooled := testenv.NewPgBouncer(t, db)
	rules := map[string]fixture{
		"user":  setup{url: pooled, query: "SELECT * FROM users WHERE id = :id"}.open(t),
		"order": setup{url: pooled, query: "SELECT * FROM orders WHERE id = :id", batch: "SELECT * FROM orders WHERE id IN (:id)"}.open(t),
	}
	read := func(ending string) {
		var readers sync.WaitGroup
		for word, f := range rules {
			must(t, f.sources.Prepare(t.Context(), f.rule))
			for range 4 {
				readers.Go(func() {
					for n := 1; n <= 40 && !t.Failed(); n++ {
						id := strconv.Itoa(n)
						f.gives(id, `{"id":`+id+`,"v":"`+word+id+`"`+ending)
					}
					f.lacks("4000000000")
				})
			}
		}
		readers.Wait()
	}
	read("}")
	for _, step := range []struct{ change, ending string }{
		{`ADD b bytea DEFAULT '\x00ff10'`, `,"b":"AP8Q"}`},
		{"ALTER b DROP DEFAULT, ALTER b TYPE int USING 7", `,"b":7}`},
		{"DROP b, ADD c int[] DEFAULT '{1}', ADD d bytea", `,"c":[1],"d":null}`},
		{"DROP c, DROP d, ALTER id TYPE bigint", "}"},
	} {
		db.Exec(t, "ALTER TABLE users "+step.change+"; ALTER TABLE orders "+step.change)
		read(step.ending)
	}
}
