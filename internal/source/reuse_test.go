package source

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestALoadOnMySQLDoesNotDependOnTheKeyBeforeIt_sqlVersions(t *testing.T) {
	t.Parallel()
	db := testenv.NewMariaDB(t)
	db.Exec(t, "CREATE TABLE t (id int, a int, v int, w int); INSERT INTO t VALUES (1, 2, 1, 0), (2, 1, 2, 0)")

	sorted := setup{url: db.URL, as: "raw", query: "SELECT id FROM t WHERE a = :id OR a = 1 ORDER BY w, a, id LIMIT 1"}.open(t)
	sorted.gives("1", "2")
	sorted.gives("2", "2")

	nested := setup{url: db.URL, as: "raw", query: `SELECT y.id FROM (SELECT a, v FROM t LIMIT 2) x RIGHT JOIN t y ON y.id = x.v
		WHERE :id = x.a AND EXISTS (SELECT 1 FROM t z WHERE y.id = z.a AND x.a = :id)`}.open(t)
	nested.gives("1", "2")
	nested.gives("2", "1")
}
