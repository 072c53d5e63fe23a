package derive

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

// reading is what a query's result is computed from. It leaves out the columns of a view or subquery that nothing uses.
type reading struct {
	columns map[Ref]bool
	sources map[*Source]bool
	// loose has the parameters that the query uses for anything but a byte-by-byte comparison with a column.
	loose map[Param]bool
}

func readBy(q *Query) reading {
	r := reading{map[Ref]bool{}, map[*Source]bool{}, map[Param]bool{}}
	r.expr(Ref{&Source{Arms: []*Query{q}}, Whole})
	return r
}

func (r reading) from(from From) {
	switch f := from.(type) {
	case *Join:
		r.from(f.Left)
		r.from(f.Right)
		r.expr(f.On...)
	case *Source:
		if r.sources[f] {
			return
		}
		r.sources[f] = true
		r.expr(f.Args...)
		for _, arm := range f.Arms {
			r.from(arm.From)
			r.expr(slices.Concat(arm.Where, arm.Also)...)
			if len(f.Arms) > 1 { // A set operation compares whole rows.
				r.expr(arm.Select...)
			}
		}
	}
}

func (r reading) expr(exprs ...Expr) {
	for _, expr := range exprs {
		switch e := expr.(type) {
		case Ref:
			r.column(e)
		case Param:
			r.loose[e] = true
		case Equal:
			r.operand(e.Left, e.Right)
			r.operand(e.Right, e.Left)
		case Exists:
			r.from(e.Source)
			r.expr(e.On...)
		case Scalar:
			r.column(Ref{e.Source, 0})
		case Or:
			r.expr(slices.Concat(e...)...)
		case Other:
			r.expr(e...)
		}
	}
}

func (r reading) operand(e, comparedWith Expr) {
	if _, isParam := e.(Param); !isParam || !kindOf(comparedWith).ByBytes {
		r.expr(e)
	}
}

func (r reading) column(ref Ref) {
	if r.columns[ref] {
		return
	}
	r.columns[ref] = true
	r.from(ref.Source)
	for _, arm := range ref.Source.Arms {
		if ref.Column == Whole {
			r.expr(arm.Select...)
		} else {
			r.expr(arm.Select[ref.Column])
		}
	}
}

// columnsOf returns the columns of a table whose changes matter to the query. Nil stands for all.
func (r reading) columnsOf(s *Source) []string {
	names := []string{}
	for i, c := range s.Table.Columns {
		switch {
		case !r.columns[Ref{s, i}]:
		case !c.Unlogged:
			names = union(names, c.Name)
		case c.MadeOf == nil:
			return nil
		default:
			names = union(names, c.MadeOf...)
		}
	}
	unread := func(c Column) bool { return !c.Unlogged && !slices.Contains(names, c.Name) }
	if r.columns[Ref{s, Whole}] || !slices.ContainsFunc(s.Table.Columns, unread) {
		return nil
	}
	return names
}

func (r reading) byBytes(params []backend.Param) (names []string) {
	for i, p := range params {
		if p.Type == policy.Text && !r.loose[Param(i)] {
			names = append(names, p.Name)
		}
	}
	return names
}
