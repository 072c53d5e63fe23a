package policy

import (
	"strings"
	"testing"
)

func parseEntry(settings string) (*Config, error) {
	return Parse("f.yaml", []byte(`sources: {pg: {url: "postgres://localhost/shop"}}
rules: [{prefix: "u:", invalidate_on: [{source: pg, table: users, `+settings+`}]}]`))
}

func TestColumnsAndLookupAreRead(t *testing.T) {
	c, err := parseEntry(`key: "u:<id>", columns: [a, " b", a], lookup: "SELECT id FROM t WHERE x = :x AND y <> ':x' AND z IN (:z, :x)"`)
	if err != nil {
		t.Fatal(err)
	}
	entry := c.Rules[0].InvalidateOn[0]
	equal(t, entry.Columns, []string{"a", "b"})
	equal(t, entry.Lookup.Names(), []string{"x", "z"})
	q, _ := entry.Lookup.WithEmptyText([]string{"x"})
	equal(t, q.SQL, "SELECT id FROM t WHERE x = '' AND y <> ':x' AND z IN (:z, '')")
	equal(t, q.Names(), []string{"z"})
}

func TestMistakesInColumnsAndLookupAreNamed(t *testing.T) {
	for settings, want := range map[string]string{
		`columns: price`:                     "columns: must be a list",
		`columns: null`:                      "columns: must be a list",
		`columns: ["*"]`:                     "is not a column's name",
		`lookup: "SELECT 1"`:                 "key: is missing",
		`key: "u:", lookup: "DELETE FROM t"`: "is no SELECT",
		`key: "u:", lookup: "SELECT $1"`:     "own placeholder",
	} {
		if _, err := parseEntry(settings); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", settings, err)
		}
	}
}
