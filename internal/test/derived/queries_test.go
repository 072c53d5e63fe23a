package derived_test

import (
	"fmt"
	"strings"
)

// writer generates queries. Every table, view and subquery has the columns id, a, b, v and s, so any can stand for another.
// A result never depends on the plan: whatever limits or numbers rows orders them by all those columns.
type writer struct {
	dice
	dialect dialect
	// plain keeps to what must be derived exactly: equalities, inner and left joins, correlated subqueries, aggregates and pages.
	plain             bool
	views, plainViews []string

	params  []string // the int parameters that the query may use anywhere
	ctes    []string
	aliases int
}

func (w *writer) alias() string {
	w.aliases++
	return fmt.Sprint("x", w.aliases)
}

// tame reports whether the next choice must be one that can be derived exactly. Few others are allowed, since
// every change would then clear the query's rule, and an empty cache proves nothing.
func (w *writer) tame() bool { return w.plain || w.IntN(5) < 3 }

func (w *writer) table() string { return fmt.Sprint("t", w.IntN(4)) }

func (w *writer) number(aliases ...string) string {
	return pick(w.dice, aliases) + "." + w.of("id", "id", "a", "a", "b", "v")
}

func all(x string) string { return strings.ReplaceAll("@.id, @.a, @.b, @.v, @.s", "@", x) }

// mixed takes each column from any of the aliases, and perhaps from a column of another name.
func (w *writer) mixed(aliases ...string) string {
	var items []string
	for _, name := range []string{"id", "a", "b", "v"} {
		item := pick(w.dice, aliases) + "." + name
		switch {
		case w.oneIn(4):
			item = w.number(aliases...)
		case !w.tame() && w.oneIn(8):
			item = fmt.Sprintf(w.of("COALESCE(%s, 1)", "%s + 1", "NULLIF(%s, 2)"), item)
		}
		items = append(items, item+" AS "+name)
	}
	return strings.Join(items, ", ") + ", " + pick(w.dice, aliases) + ".s AS s"
}

// relation returns what can follow FROM.
func (w *writer) relation(depth int) string {
	switch n := w.IntN(10); {
	case n == 0 && w.plainViews != nil:
		return pick(w.dice, w.plainViews)
	case w.plain || n < 5 || w.oneIn(3):
	case n == 5 && w.views != nil:
		return pick(w.dice, w.views)
	case depth == 0:
	case n == 6:
		name, body := w.alias(), w.body(depth-1)
		if w.dialect == postgres {
			body = w.of("", "MATERIALIZED ", "NOT MATERIALIZED ") + "(" + body + ")"
		} else {
			body = "(" + body + ")"
		}
		w.ctes = append(w.ctes, name+" AS "+body)
		return name
	case n == 7 && w.ctes != nil:
		name, _, _ := strings.Cut(pick(w.dice, w.ctes), " ")
		return name
	case n == 7:
		name, t, x, y := w.alias(), w.table(), w.alias(), w.alias()
		w.ctes = append(w.ctes, fmt.Sprintf("%s AS (SELECT %s FROM %s %s WHERE %s UNION SELECT %s FROM %[3]s %[7]s JOIN %[1]s ON %[8]s = %[9]s)",
			name, all(x), t, x, w.number(x)+" = "+w.value(), all(y), y, w.number(y), w.number(name)))
		return name
	default:
		return "(" + w.body(depth-1) + ")"
	}
	return w.table()
}

func (w *writer) value() string {
	if w.params != nil && !w.plain && !w.oneIn(3) {
		return pick(w.dice, w.params)
	}
	return pick(w.dice, ids[:3])
}

// body returns a SELECT of the five columns.
func (w *writer) body(depth int) string {
	if w.plain || w.oneIn(4) {
		from, aliases := w.from(depth, w.IntN(2))
		if w.plain { // A column of the nullable side could be tied to a parameter only in some places.
			return fmt.Sprintf("SELECT %s FROM %s WHERE %s", w.mixed(aliases[0]), from, w.condition(0, aliases...))
		}
		return fmt.Sprintf("SELECT %s%s FROM %s%s", w.of("", "", "DISTINCT "), w.mixed(aliases...), from, w.perhapsWhere(depth, aliases...))
	}
	x := w.alias()
	from := w.relation(depth) + " " + x + w.perhapsWhere(0, x)
	by := w.of("a", "a", "b", "id")
	choices := []string{
		"SELECT @all FROM @from ORDER BY @.v, @all LIMIT 3",
		"SELECT @all FROM @from ORDER BY @all LIMIT 2 OFFSET 1",
		"SELECT MIN(@.id) AS id, @.a, MAX(@.b) AS b, COUNT(*) AS v, MIN(@.s) AS s FROM @from GROUP BY @.a",
		"SELECT MAX(@.id) AS id, @.a, @.b, COUNT(@.v) AS v, MAX(@.s) AS s FROM @from GROUP BY @.a, @.b HAVING MIN(@.id) < 4",
		"SELECT MAX(@.id) AS id, MIN(@.a) AS a, MAX(@.b) AS b, COUNT(*) AS v, MAX(@.s) AS s FROM @from",
		"SELECT @.id, @.a, @.b, ROW_NUMBER() OVER (PARTITION BY @." + by + " ORDER BY @all) AS v, @.s FROM @from",
		"SELECT @.id, @.a, @.b, COUNT(*) OVER (PARTITION BY @." + by + ") AS v, @.s FROM @from",
		"SELECT @.id, @.a, @.b, RANK() OVER (ORDER BY @.v) AS v, @.s FROM @from",
		"@set", "@set", "@set",
	}
	if w.dialect == postgres {
		choices = append(choices, "SELECT DISTINCT ON (@."+by+") @all FROM @from ORDER BY @."+by+", @all",
			"SELECT MIN(@.id) AS id, @.a, @.b, COUNT(*) AS v, MIN(@.s) AS s FROM @from GROUP BY ROLLUP (@.a, @.b)")
	}
	shape := pick(w.dice, choices)
	if shape == "@set" {
		y := w.alias()
		return fmt.Sprintf("SELECT %s FROM %s %s SELECT %s FROM %s %s%s",
			w.mixed(x), from, w.of("UNION", "UNION ALL", "UNION ALL", "EXCEPT", "INTERSECT"), w.mixed(y), w.relation(depth), y, w.perhapsWhere(0, y))
	}
	return strings.NewReplacer("@all", all(x), "@from", from, "@", x).Replace(shape)
}

// from joins each relation to an earlier one.
func (w *writer) from(depth, joins int) (sql string, aliases []string) {
	aliases = []string{w.alias()}
	sql = w.relation(depth) + " " + aliases[0]
	for range joins {
		x := w.alias()
		on, kind := w.link(x, aliases...), w.of("JOIN", "LEFT JOIN")
		switch n := w.IntN(14); {
		case n < 2:
			on += " AND " + w.condition(0, x)
		case w.plain || w.oneIn(3):
		case n == 2:
			on += w.of(" AND ", " OR ") + w.condition(0, append(aliases, x)...)
		case n == 3:
			on += " AND " + w.number(append(aliases, x)...) + " = " + w.value()
		case n == 4:
			on = w.number(x) + w.of(" < ", " <> ", " + 1 = ", w.nullSafe()) + w.number(aliases...)
		case n < 7:
			kind = "RIGHT JOIN"
		case n == 7 && w.dialect == postgres:
			kind = "FULL JOIN"
		case n == 8 && w.dialect != mariaDB:
			y := w.alias()
			sql += fmt.Sprintf(" %s LATERAL (SELECT %s FROM %s %s WHERE %s ORDER BY %[2]s LIMIT 2) %[6]s ON TRUE", kind, all(y), w.table(), y, w.link(y, aliases...), x)
			aliases = append(aliases, x)
			continue
		}
		sql, aliases = fmt.Sprintf("%s %s %s %s ON %s", sql, kind, w.relation(depth), x, on), append(aliases, x)
	}
	return sql, aliases
}

func (w *writer) nullSafe() string {
	if w.dialect == postgres {
		return " IS NOT DISTINCT FROM "
	}
	return " <=> "
}

// link is an equality between x and one of the others.
func (w *writer) link(x string, others ...string) string {
	switch {
	case w.oneIn(10):
		return x + ".s = " + pick(w.dice, others) + ".s"
	case w.oneIn(2):
		return w.number(others...) + " = " + w.number(x)
	}
	return w.number(x) + " = " + w.number(others...)
}

func (w *writer) perhapsWhere(depth int, aliases ...string) string {
	if w.oneIn(2) {
		return ""
	}
	return " WHERE " + w.condition(depth, aliases...)
}

// condition holds for most rows, so that results are seldom empty.
func (w *writer) condition(depth int, aliases ...string) string {
	switch n := w.IntN(8); {
	case depth > 0 && n < 3:
		from, _ := w.subquery(depth, aliases)
		return w.of("", "NOT ") + "EXISTS (SELECT 1 FROM " + from + ")"
	case depth > 0 && n == 3:
		return w.scalar(depth, aliases...) + " <> 2"
	case depth > 0 && n < 6 && !w.tame():
		from, inner := w.from(depth-1, w.IntN(2))
		return fmt.Sprintf("%s %s (SELECT %s FROM %s%s)", w.number(aliases...), w.of("IN", "IN", "NOT IN", "= ANY", ">= ALL"), w.number(inner...), from, w.perhapsWhere(depth-1, inner...))
	case n == 6 && !w.tame():
		return fmt.Sprintf(w.of("(%s OR %s)", "NOT (%s AND %s)"), w.number(aliases...)+" = "+w.value(), w.condition(depth, aliases...))
	case n == 7 && !w.plain:
		return w.number(aliases...) + w.of(" = ", " = ", " >= ") + w.value()
	}
	return w.of(w.number(aliases...)+w.of(" <> 2", " < 4", " IS NOT NULL", " IN (1, 2, 4)"), "COALESCE("+w.number(aliases...)+", 1) <> 3", "COALESCE("+pick(w.dice, aliases)+".s, 'x') <> 'y'")
}

// subquery returns a subquery's text after FROM. Most subqueries are correlated.
func (w *writer) subquery(depth int, outer []string) (sql string, aliases []string) {
	sql, aliases = w.from(depth-1, w.IntN(3)/2)
	switch n := w.IntN(8); {
	case n == 0:
		return sql + " WHERE " + w.link(aliases[0], outer...) + " AND " + w.condition(depth-1, aliases...), aliases
	case w.tame():
	case n == 1:
		return sql + w.perhapsWhere(0, aliases...), aliases
	case n == 2: // A subquery's condition on the outer row does not hold outside the subquery.
		return sql + " WHERE " + w.link(aliases[0], outer...) + w.of(" AND ", " OR ") + w.number(outer...) + " = " + w.value(), aliases
	case n == 3:
		return sql + " WHERE " + w.link(pick(w.dice, aliases), outer...) + " AND " + w.link(aliases[0], outer...), aliases
	}
	return sql + " WHERE " + w.link(aliases[0], outer...), aliases
}

func (w *writer) scalar(depth int, outer ...string) string {
	from, aliases := w.subquery(depth, outer)
	value := w.number(aliases...)
	return fmt.Sprintf(w.of("(SELECT COUNT(%s) FROM %s)", "(SELECT MAX(%s) FROM %s)", "(SELECT %s FROM %s ORDER BY 1 LIMIT 1)"), value, from)
}

// with prefixes a SELECT with the common table expressions that it uses.
func (w *writer) with(sql string) string {
	if w.ctes != nil {
		sql = "WITH RECURSIVE " + strings.Join(w.ctes, ", ") + " " + sql
	}
	w.ctes, w.params, w.aliases = nil, nil, 0
	return sql
}

// createViews returns the statements for some views, which later queries then use.
func (w *writer) createViews() (statements []string) {
	for n := range 5 {
		name := fmt.Sprint("view", n)
		w.plain = n < 2
		statements = append(statements, "CREATE VIEW "+name+" AS "+w.with(w.body(1)))
		if w.plain {
			w.plainViews = append(w.plainViews, name)
		} else {
			w.views = append(w.views, name)
		}
	}
	return statements
}

func (w *writer) query(plain bool) query {
	w.plain = plain
	q := query{plain: plain, aside: w.oneIn(5), params: w.of("<p:int>", "<p:int>", "<p:int>", "<s:text>", "<p:int>:<q:int>")}
	if q.params != "<s:text>" {
		w.params = []string{":p"}
	}
	from, aliases := w.from(1, pick(w.dice, []int{0, 1, 1, 1, 2, 2, 3}))
	tied := aliases[0]
	if !w.tame() || w.oneIn(4) && !strings.Contains(from, "LEFT") {
		tied = pick(w.dice, aliases)
	}
	where := w.number(tied) + " = :p"
	switch n := w.IntN(12); {
	case q.params == "<s:text>":
		where = tied + ".s = :s"
	case n == 0:
		where = ":p = " + w.number(tied)
	case w.tame():
	case n == 1:
		where = "(" + where + " OR " + w.of(w.number(aliases...)+" = :p", w.number(tied)+" IS NULL", w.condition(1, aliases...)) + ")"
	case n == 2:
		where = fmt.Sprintf(w.of("%s IN (:p, 1)", "%s <= :p", "%s + 1 = :p", "COALESCE(%s, 1) = :p", "NOT (%s = :p)", "(%s = :p) IS NOT FALSE"), w.number(tied))
	case n < 6 && strings.Contains(from+strings.Join(w.ctes, ""), ":p"):
		where = "TRUE"
	}
	if w.oneIn(2) {
		where += " AND " + w.condition(1, aliases...)
	}
	page := w.of("", "", " LIMIT 2")
	if strings.Contains(q.params, "q") {
		if w.oneIn(2) {
			page = " LIMIT 2 OFFSET :q"
		} else {
			where += " AND " + w.number(aliases...) + w.of(" = :q", " = :q", " > :q")
		}
	}

	items := []string{w.number(aliases...), w.number(aliases[len(aliases)-1]), pick(w.dice, aliases) + w.of(".s", ".v", ".v")}
	switch n := w.IntN(10); {
	case n < 2:
		items[0] = w.scalar(1, aliases...)
	case n == 2:
		items[1], items[2], where = "COUNT(*)", "MAX("+items[2]+")", where+" GROUP BY "+items[0]
	case n == 3:
		items[0], items[1], items[2] = "COUNT(*)", "SUM("+items[1]+")", "MIN("+items[2]+")"
	case n == 4:
		items[0] = "RANK() OVER (ORDER BY " + items[0] + ")"
	case n == 5 && page == "":
		q.sql = w.with(fmt.Sprintf("SELECT %s.* FROM %s WHERE %s", pick(w.dice, aliases), from, where))
		return q
	case n == 6 && !plain && w.params != nil:
		y := w.alias()
		items[2] = w.number(aliases...)
		where += fmt.Sprintf(" %s SELECT %s, %s.v, 1 FROM %s %[3]s WHERE %[5]s = :p", w.of("UNION", "UNION ALL", "EXCEPT"), w.number(y), y, w.relation(1), w.number(y))
	}
	q.sql = w.with(fmt.Sprintf("SELECT %s AS c1, %s AS c2, %s AS c3 FROM %s WHERE %s ORDER BY 1, 2, 3%s", items[0], items[1], items[2], from, where, page))
	return q
}
