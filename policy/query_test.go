package policy

import (
	"fmt"
	"strings"
	"testing"
)

func TestBindReplacesOnlyParameters(t *testing.T) {
	// Each ¶ is a colon that starts a parameter. All other colons must stay.
	for driver, statements := range map[Driver][]string{
		Postgres: {
			`SELECT ¶p::text, a::p FROM t WHERE (a,b)=(¶p,¶p);  -- :p`,
			`SELECT ':p', 'it''s :p', "a"":p", '\', ¶p, ':p'`,
			`SELECT E'\':p', e'''\':p\\', date'\', ¶p`,
			`SELECT $$:p'$$, $a$ $$ :p $b$ $a$, a$1, a$$, ¶p`,
			"SELECT /* /* :p */ :p' */ ¶p -- it's :p\n, ¶p",
			`SELECT a[1:p], a[lo:p], a[f(x):p], a[b[1]:p], a[: p], a[¶p], a[¶p:p], a[1 : ¶p], ARRAY[¶p,¶p]`,
			`SELECT doc ? ¶p, doc #> '{a}', f(a := ¶p), é:=¶p`,
		},
		MySQL: {
			`SELECT 'a\':p', "b\":p", '\\', ¶p, 'it''s :p'`,
			"SELECT `:p\\`, ¶p # it's :p\n, ¶p -- :p?\n, 1--¶p --\n, ¶p",
			"SELECT '\u00a0', ¶p # \u00a0",
			`SELECT @a:=¶p, @@version, '?' /* /* :p */, ¶p`,
		},
		SQLite: {
			"SELECT [a:p'], `:p`, \":p\", '\\', ¶p --:p\n/* /* :p */, a$b, '$.a', ¶p",
		},
	} {
		for _, marked := range statements {
			q, err := parseQuery(strings.ReplaceAll(marked, "¶", ":"), driver)
			if err != nil {
				t.Errorf("%v: %s: %v", driver, marked, err)
				continue
			}
			got, _ := q.Bind(func(_ int, name string) string { return "¶" + name })
			equal(t, got, marked)
		}
	}
}

func TestBindNumbersEveryOccurrence(t *testing.T) {
	q, err := parseQuery("SELECT :a, :b_2, :a LIMIT:n", Postgres)
	if err != nil {
		t.Fatal(err)
	}
	sql, names := q.Bind(func(n int, _ string) string { return fmt.Sprint("$", n) })
	equal(t, sql, "SELECT $1, $2, $3 LIMIT $4")
	equal(t, names, []string{"a", "b_2", "a", "n"})
}

func TestWrongQueriesAreRefused(t *testing.T) {
	for _, c := range []struct {
		driver    Driver
		sql, want string
	}{
		{Postgres, "SELECT $1", "own placeholder"},
		{MySQL, "SELECT a=?", "own placeholder"},
		{SQLite, "SELECT ?1", "own placeholder"},
		{SQLite, "SELECT @id", "own placeholder"},
		{SQLite, "SELECT $id", "own placeholder"},
		{SQLite, "SELECT :1", "own placeholder"},
		{Postgres, "SELECT $a$ $$", "never ends"},
		{Postgres, "SELECT /* /* */", "never ends"},
		{MySQL, `SELECT '\'`, "never ends"},
		{SQLite, "SELECT [a", "never ends"},
		{SQLite, "SELECT 1; DELETE FROM t", "several statements"},
		{Postgres, "SELECT a,\u00a0b", "no-break space"},
		{MySQL, " # nothing", "no statement"},
	} {
		if _, err := parseQuery(c.sql, c.driver); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%v: %s: got %v, want %s", c.driver, c.sql, err, c.want)
		}
	}
}
