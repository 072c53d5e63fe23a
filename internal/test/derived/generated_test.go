package derived_test

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const plainQueries, otherQueries = 10, 30

// More seeds: go test ./internal/test/derived -run Generated -seeds 50 -rounds 60
func TestGeneratedQueriesStayFresh_sqlVersions(t *testing.T) {
	eachDatabase(t, func(t *testing.T, d dialect, open func(testing.TB) *testenv.Database) {
		for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
			t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
				t.Parallel()
				runSeed(t, d, open(t), seed)
			})
		}
	})
}

// controlSeed is known to generate every feature and to expose every fault. Other seeds may miss some by chance.
const controlSeed = 1

func runSeed(t *testing.T, d dialect, db *testenv.Database, seed uint64) {
	dice := newDice(seed)
	w := &writer{dice: dice, dialect: d}
	tables, create := generateTables(dice)
	schema := strings.Join(append(create, w.createViews()...), ";\n")
	db.Exec(t, schema)
	// With PostgreSQL's default replica identity, an UPDATE that hides a key's old value clears the rule.
	exact := d != postgres || seed%4 != 0
	if exact {
		logWholeRows(t, d, db, tables)
	} else {
		logWholeRows(t, d, db, tables[3:]) // It may have no primary key.
	}
	fill(dice, db, tables)

	var queries []query
	for n := range plainQueries + otherQueries {
		queries = append(queries, w.query(n < plainQueries))
	}
	if seed == controlSeed {
		requireFeatures(t, queries)
	}
	for _, shape := range slices.Concat(traps, traps) {
		queries = append(queries, w.trap(shape))
	}
	if seed == controlSeed {
		queries = append(queries, withFaults(queries)...)
	}
	s := newScene(t, d, db, queries)
	s.play(dice, tables)

	s.requireFresh()
	if exact {
		s.requireExact()
	}
	if seed == controlSeed {
		s.requireFaultsNoticed()
	}
	if t.Failed() {
		t.Log(schema)
	}
}

func requireFeatures(t *testing.T, queries []query) {
	for name, pattern := range map[string]string{
		"a left join":           `LEFT JOIN`,
		"a right join":          `RIGHT JOIN`,
		"OR":                    ` OR `,
		"NOT EXISTS":            `NOT EXISTS`,
		"UNION":                 `UNION ALL`,
		"a view":                `view\d`,
		"a CTE":                 `WITH `,
		"recursion":             `JOIN x\d+ ON`, // Only a CTE inside itself has no alias.
		"a window":              `OVER \(`,
		"a LIMIT in a subquery": `LIMIT \d( OFFSET \d)?\)`,
		"a test for NULL":       `IS (NOT )?NULL`,
	} {
		feature := regexp.MustCompile(pattern)
		if !slices.ContainsFunc(queries, func(q query) bool { return feature.MatchString(q.sql) }) {
			t.Errorf("no query has %s", name)
		}
	}
}

// withFaults returns some of the queries once more for each fault.
func withFaults(queries []query) (broken []query) {
	for _, f := range slices.Sorted(maps.Keys(faults)) {
		some := queries[:plainQueries]
		if f == skipsTheUntied {
			some = queries[len(queries)-len(traps):]
		}
		for _, q := range some {
			broken = append(broken, query{sql: q.sql, params: q.params, aside: true, fault: f})
		}
	}
	return broken
}
