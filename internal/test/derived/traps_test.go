package derived_test

import (
	"regexp"
	"strings"
)

// A trap is a query that is easy to derive wrongly: its parameter seems to restrict a table's rows and does not,
// or its result depends on a column that it does not select.
// The generator seldom writes one by chance. Each @ becomes some table, and each # some column.
var traps = []string{
	"SELECT x.id, x.v, y.s FROM @ x LEFT JOIN @ y ON y.# = x.# AND y.# = :p",
	"SELECT x.id, x.v, y.s FROM @ x LEFT JOIN @ y ON y.# = x.# AND x.# = :p",
	"SELECT x.s, y.id, y.v FROM (SELECT * FROM @ z WHERE z.# = :p) x FULL JOIN @ y ON y.# = x.#",
	"SELECT x.id, x.v, y.s FROM @ x JOIN @ y ON y.# = x.# WHERE x.# = :p OR y.# = :p",
	"SELECT x.id, x.v, y.s, z.v AS w FROM @ x LEFT JOIN @ y ON y.# = x.# LEFT JOIN @ z ON z.# = y.# WHERE x.# = :p OR z.# = :p",
	"SELECT x.* FROM @ x WHERE x.# = :p AND NOT EXISTS (SELECT 1 FROM @ y WHERE y.# = x.#) OR EXISTS (SELECT 1 FROM @ z WHERE z.# = x.# AND z.# = :p)",
	"SELECT COUNT(*) AS n, (SELECT MAX(y.v) FROM @ y WHERE y.# = 1) AS m FROM @ x WHERE x.# = :p OR x.# = :p",
	"SELECT x.* FROM @ x WHERE NOT EXISTS (SELECT 1 FROM @ y WHERE y.# = x.# AND y.# = :p)",
	"SELECT x.* FROM @ x WHERE EXISTS (SELECT COUNT(*) FROM @ y WHERE y.# = x.# AND y.# = :p)",
	"SELECT x.* FROM (SELECT * FROM @ y ORDER BY y.#, id, a, b, v, u, s LIMIT 2) x WHERE x.# = :p",
	"SELECT x.n FROM (SELECT y.*, COUNT(*) OVER (PARTITION BY y.u) AS n FROM @ y) x WHERE x.# = :p",
	"SELECT x.* FROM @ x JOIN (SELECT y.# AS n FROM @ y WHERE y.# = :p UNION SELECT z.# FROM @ z) y ON y.n = x.#",
	"SELECT x.id FROM @ x ORDER BY " + parity + ", x.id LIMIT 1 OFFSET :p",
	"SELECT x.id FROM @ x WHERE x.id = :p GROUP BY x.id HAVING MAX(" + parity + ") = 1",
	"SELECT z.id FROM (SELECT x.id, " + parity + " AS n FROM @ x UNION SELECT y.id, 1 FROM @ y) z WHERE z.id = :p",
}

// parity changes with about every other update of a row.
const parity = "MOD(COALESCE(x.a, 0) + COALESCE(x.b, 0) + COALESCE(x.v, 0) + COALESCE(x.u, 0), 2)"

var blank = regexp.MustCompile(`@|\w\.#`)

func (w *writer) trap(shape string) query {
	if w.dialect != postgres {
		shape = strings.Replace(shape, "FULL", "RIGHT", 1)
	}
	sql := blank.ReplaceAllStringFunc(shape, func(b string) string {
		if b == "@" {
			return w.table()
		}
		return w.number(b[:1])
	})
	return query{sql: sql, params: "<p:int>"}
}
