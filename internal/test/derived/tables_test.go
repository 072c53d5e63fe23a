package derived_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

type dice struct{ *rand.Rand }

func newDice(seed uint64) dice { return dice{rand.New(rand.NewPCG(seed, 0))} }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

func (d dice) of(choices ...string) string { return pick(d, choices) }

func pick[T any](d dice, choices []T) T { return choices[d.IntN(len(choices))] }

// The values are few, so that rows collide.
var (
	ids     = []string{"1", "2", "3", "4", "5"}
	numbers = []string{"1", "2", "3", "4", "1", "2", "3", "4", "NULL"}
	words   = []string{"'x'", "'y'", "'z'", "'X'", "NULL"}
)

// table describes a table well enough to generate changes to its rows. Its first column is id. Names and values are SQL.
type table struct {
	name    string
	columns []column
}

type column struct {
	name   string
	values []string
	refers string // the table whose ids it holds, if that is known
}

func (t table) insert(d dice, id string) string {
	names, values := []string{"id"}, []string{id}
	for _, c := range t.columns[1:] {
		names, values = append(names, c.name), append(values, pick(d, c.values))
	}
	return fmt.Sprintf("INSERT INTO %s (%s) VALUES (%s)", t.name, strings.Join(names, ", "), strings.Join(values, ", "))
}

func (t table) update(d dice, where string) string {
	c := pick(d, t.columns[1:])
	return fmt.Sprintf("UPDATE %s SET %s = %s WHERE %s", t.name, c.name, pick(d, c.values), where)
}

// anyChange returns a transaction, which may break a constraint or change nothing.
// Most are small, since one change's invalidations can hide that another's are missing.
func anyChange(d dice, tables []table) []string {
	t, id, other := pick(d, tables), pick(d, ids), pick(d, ids)
	update, insert := t.update(d, "id = "+id), t.insert(d, id)
	return pick(d, [][]string{
		{update}, {update}, {update}, {update},
		{insert}, {insert}, {insert}, {insert}, {insert},
		{fmt.Sprintf("DELETE FROM %s WHERE id = %s", t.name, id)},
		{fmt.Sprintf("UPDATE %s SET id = %s WHERE id = %s", t.name, id, other)},
		{t.update(d, "id >= "+id)},
		{update, pick(d, tables).update(d, "id = "+other), t.insert(d, other)},
	})
}

// bothEnds returns a transaction that changes a row and those that refer to it, so that a lookup finds neither as it was.
func bothEnds(d dice, tables []table) []string {
	var near table
	var link column
	for link.refers == "" {
		near = pick(d, tables)
		link = pick(d, near.columns)
	}
	far := tables[slices.IndexFunc(tables, func(t table) bool { return t.name == link.refers })]
	from, to := pick(d, ids), pick(d, ids)
	move := fmt.Sprintf("UPDATE %s SET %s = %s WHERE %[2]s = %[4]s AND %[2]s <> %[3]s", near.name, link.name, to, from)
	remove := fmt.Sprintf("DELETE FROM %s WHERE id = %s", far.name, from)
	return pick(d, [][]string{
		{far.update(d, "id = "+from), move},
		{move, remove},
		{fmt.Sprintf("DELETE FROM %s WHERE %s = %s", near.name, link.name, from), remove},
		{far.insert(d, to), move},
		{far.insert(d, to), move},
	})
}

// generateTables returns tables that all have the columns id, a, b, v, s and u, and the statements that create them.
func generateTables(d dice) (tables []table, create []string) {
	for n := range 4 {
		t := table{name: fmt.Sprint("t", n), columns: []column{{name: "id"}}}
		parts := []string{"id int NOT NULL", "a " + d.of("int", "bigint"), "b " + d.of("int", "smallint"), "v int", "s varchar(8)", "u int"}
		if n < 3 || d.oneIn(2) {
			parts = append(parts, "PRIMARY KEY (id)")
		} else {
			parts = append(parts, "UNIQUE (id, a)")
		}
		for _, name := range []string{"a", "b"} {
			c := column{name, numbers, fmt.Sprint("t", d.IntN(4))}
			if c.refers <= t.name && c.refers != "t3" && d.oneIn(2) {
				parts[len(t.columns)] = name + " int"
				parts = append(parts, fmt.Sprintf("FOREIGN KEY (%s) REFERENCES %s (id) ON DELETE %s ON UPDATE %s",
					name, c.refers, d.of("CASCADE", "SET NULL"), d.of("CASCADE", "SET NULL", "NO ACTION")))
			}
			t.columns = append(t.columns, c)
		}
		t.columns = append(t.columns, column{name: "v", values: numbers}, column{name: "s", values: words}, column{name: "u", values: numbers})
		tables, create = append(tables, t), append(create, fmt.Sprintf("CREATE TABLE %s (%s)", t.name, strings.Join(parts, ", ")))
	}
	return tables, create
}

// commit reports false, and changes nothing, unless every statement succeeds and changes a row.
func commit(db *testenv.Database, statements ...string) bool {
	tx, err := db.DB.Begin()
	if err != nil {
		return false
	}
	defer func() { _ = tx.Rollback() }()
	for _, statement := range statements {
		result, err := tx.Exec(statement)
		if err != nil {
			return false
		}
		if n, _ := result.RowsAffected(); n == 0 {
			return false
		}
	}
	return tx.Commit() == nil
}

// fill inserts a row for most ids. An insert can fail until the row that it refers to exists.
func fill(d dice, db *testenv.Database, tables []table) {
	for _, t := range tables {
		for _, id := range ids[:4] {
			for try := 0; try < 50 && !commit(db, t.insert(d, id)); try++ {
			}
		}
	}
}

// logWholeRows gives the feed the old value of every column.
func logWholeRows(t *testing.T, d dialect, db *testenv.Database, tables []table) {
	for _, table := range tables {
		if d == postgres {
			db.Exec(t, "ALTER TABLE "+table.name+" REPLICA IDENTITY FULL")
		}
	}
}
