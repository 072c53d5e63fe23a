package derive

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/backend"
)

// A tie says how to get from a changed row of one table to the keys that it can affect. The table's own columns may
// equal the key's parameters. Or the table is joined to a parent table that has a tie, and a lookup follows the join.
type tie struct {
	source *Source
	facts  *facts
	own    []*Column // for each parameter, a column that equals it, or nil
	parent *tie
	on     []pair // the equalities that join the table to parent
}

// pair is a column that equals one of the parent's.
type pair struct{ own, parent *Column }

var parameterName = regexp.MustCompile(`^[\pL_][\pL\d_$]*$`)

// bindable reports whether the column of a changed row can be a lookup's parameter.
func (c *Column) bindable() bool { return !c.Unlogged && parameterName.MatchString(c.Name) }

// tie finds a tie for every table. It fixes the best tie first, and then offers that as a parent to the remaining
// tables, so no chain of parents is a cycle.
func (l *layout) tie(params []backend.Param, assumed []Expr) map[*Source]*tie {
	var open []*tie
	for _, source := range l.tables {
		open = append(open, newTie(source, l.factsOf(source, params, assumed)))
	}
	settled := map[*Source]*tie{}
	for len(open) > 0 {
		best := slices.MinFunc(open, compareTies)
		settled[best.source] = best
		open = slices.DeleteFunc(open, func(t *tie) bool { return t == best })
		for _, t := range open {
			joined := *t
			joined.parent, joined.on = best, t.pairsWith(best.source)
			if joined.on != nil && best.source.Table.Unsearchable == "" && compareTies(&joined, t) < 0 {
				*t = joined
			}
		}
	}
	return settled
}

func newTie(source *Source, f *facts) *tie {
	t := &tie{source: source, facts: f, own: make([]*Column, len(f.params))}
	for p, param := range f.params {
		for i := range source.Table.Columns {
			c := &source.Table.Columns[i]
			if t.own[p] == nil && f.same(Ref{source, i}, Ref{nil, p}) && slices.Contains(c.Kind.Spells, param.Type) && !c.Unlogged {
				t.own[p] = c
			}
		}
	}
	return t
}

func (t *tie) pairsWith(parent *Source) (pairs []pair) {
	for i := range t.source.Table.Columns {
		own := &t.source.Table.Columns[i]
		if _, compared := t.facts.equal[Ref{t.source, i}]; !compared || !own.bindable() {
			continue
		}
		for j := range parent.Table.Columns {
			if c := &parent.Table.Columns[j]; c.Kind.Name == own.Kind.Name && t.facts.same(Ref{t.source, i}, Ref{parent, j}) {
				pairs = append(pairs, pair{own, c})
			}
		}
	}
	return pairs
}

// compareTies puts first the tie that gives more of the key, and then the shorter.
func compareTies(a, b *tie) int {
	return cmp.Or(cmp.Compare(b.worth(), a.worth()), cmp.Compare(len(a.way()), len(b.way())))
}

// worth is how many of the key's parameters the tie gives. It is below 1 if the table is joined to its parent only by
// parameters, such as a tenant's ID: that lookup finds so many keys that it beats only clearing the rule.
func (t *tie) worth() float64 {
	if t.parent != nil && !slices.ContainsFunc(t.on, func(on pair) bool { return !slices.Contains(t.own, on.own) }) {
		return min(float64(t.known()), 0.5)
	}
	return float64(t.known())
}

// way returns t and its chain of parents.
func (t *tie) way() (way []*tie) {
	for ; t != nil; t = t.parent {
		way = append(way, t)
	}
	return way
}

// known returns how many of the key's first parameters t and its parents give.
func (t *tie) known() (n int) {
	gives := func(step *tie) bool {
		return step.own[n] != nil && (step != t || t.parent == nil || step.own[n].bindable())
	}
	for n < len(t.own) && slices.ContainsFunc(t.way(), gives) {
		n++
	}
	return n
}

func (t *tie) use(params []backend.Param) backend.TableUse {
	use := backend.TableUse{Table: t.source.Table.Name}
	switch {
	case len(params) == 0:
		use.Cause = "the rule has no parameters"
	case t.known() == 0:
		use.Cause = t.cause(":" + params[0].Name)
	case t.parent == nil:
		for _, c := range t.own[:t.known()] {
			use.Key = append(use.Key, c.Name)
		}
	default:
		use.Key, use.Lookup, use.Unindexed = t.lookup()
	}
	return use
}

// lookup builds the query that joins a changed row to its chain of parents. The nth parent gets the alias tn.
func (t *tie) lookup() (key []string, sql string, unindexed []string) {
	way := t.way()
	column := func(step int, c *Column) string {
		if step == 0 {
			return ":" + c.Name
		}
		return fmt.Sprintf("t%d.%s", step, c.SQL)
	}
	var selected, tables, conditions []string
	for p := range t.known() {
		step := 1 + slices.IndexFunc(way[1:], func(s *tie) bool { return s.own[p] != nil }) // 0 is the changed row
		key = append(key, fmt.Sprintf("key%d", p+1))
		selected = append(selected, column(step, way[step].own[p])+" AS "+key[p])
	}
	for step, from := range way[:len(way)-1] {
		table := from.parent.source.Table
		tables = append(tables, fmt.Sprintf("%s t%d", table.SQL, step+1))
		var searched []string
		for _, on := range from.on {
			conditions = append(conditions, column(step+1, on.parent)+" = "+column(step, on.own))
			searched = append(searched, table.Name+"."+on.parent.Name)
		}
		if !slices.ContainsFunc(from.on, func(on pair) bool { return on.parent.Indexed }) {
			unindexed = union(unindexed, searched...)
		}
	}
	sql = fmt.Sprintf("SELECT DISTINCT %s FROM %s WHERE %s", strings.Join(selected, ", "), strings.Join(tables, ", "), strings.Join(conditions, " AND "))
	return key, sql, unindexed
}

// cause says what keeps a table from being tied to the key's first parameter.
func (t *tie) cause(first string) string {
	f, table := t.facts, t.source.Table
	if p := slices.IndexFunc(t.own, func(c *Column) bool { return c != nil }); p >= 0 {
		return fmt.Sprintf("it is tied to :%s but not to %s, which comes first in the key", f.params[p].Name, first)
	}
	for i, c := range table.Columns {
		ref := Expr(Ref{t.source, i})
		_, compared := f.equal[Ref{t.source, i}]
		switch {
		case compared && c.Unlogged:
			return fmt.Sprintf("the database's log lacks its column %s", c.Name)
		case compared && !c.bindable():
			return fmt.Sprintf("the name of its column %q cannot be a lookup's parameter", c.Name)
		case slices.ContainsFunc(f.unlike, func(e Equal) bool { return e.Left == ref && isPlain(e.Right) || e.Right == ref && isPlain(e.Left) }):
			return fmt.Sprintf("its column %s is compared with another type or collation, so equal values may be spelled differently", c.Name)
		}
	}
	if f.blocked {
		return "a LIMIT, window, aggregate or recursion over its rows comes before the comparison that would tie it to " + first
	}
	cause := fmt.Sprintf("nothing ties it to %s: that takes = between bare columns and the parameter, in each alternative of an OR of the outermost WHERE and in no other OR, and not only in the ON of an outer join that keeps its rows", first)
	for _, other := range f.tables {
		switch {
		case other == t.source || t.pairsWith(other) == nil:
		case other.Table.Unsearchable != "":
			return fmt.Sprintf("it is reached through %s, which %s", other.Table.Name, other.Table.Unsearchable)
		default:
			cause = fmt.Sprintf("it is joined to %s, which is not tied to %s either", other.Table.Name, first)
		}
	}
	return cause
}

// isPlain reports whether e is a parameter or a table's column, as far as a subquery's first arm tells.
func isPlain(e Expr) bool {
	switch ref, isColumn := refOf(e); {
	case !isColumn:
		_, isParam := e.(Param)
		return isParam
	case len(ref.Source.Arms) > 0:
		return isPlain(ref.Source.Arms[0].Select[ref.Column])
	default:
		return ref.Source.Table != nil
	}
}
