package derive

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/backend"
)

// facts are the equalities that hold whenever a given row of one table contributes to the query's result.
// A row that fails them can be left out without changing the result.
//
// Leaving such a row out may make an outer join pad its partner with NULLs. That is harmless. Either one of the equalities
// uses a column of the padded side, and no equality holds of NULL, or the partner fails the equalities by itself.
type facts struct {
	*layout
	params []backend.Param
	// within has the subqueries that enclose the row, each with the arm that it is in.
	within map[*Source]*Query
	// present has the sources and joins that are known to give a real row, and not the NULLs of an outer join.
	present map[From]bool
	// equal is a union-find of the columns that are known to be equal. A parameter is a Ref with no Source.
	equal map[Ref]Ref

	unlike  []Equal // equalities across types or collations, whose sides may be spelled differently
	blocked bool    // an equality holds of a subquery's rows, but not of all that they are computed from
}

// factsOf collects the facts for one table. The assumed conditions count as part of the outermost WHERE.
func (l *layout) factsOf(table *Source, params []backend.Param, assumed []Expr) *facts {
	f := &facts{layout: l, params: params, within: map[*Source]*Query{}, present: map[From]bool{}, equal: map[Ref]Ref{}}
	// All the subqueries around the table are noted before any condition is applied, because what holds of a
	// subquery's result need not hold of each row that it was computed from.
	var rows []From
	var conditions []Expr
	for from := From(table); ; {
		rows = append(rows, from)
		switch at := l.places[from]; {
		case at.source != nil:
			from = at.source
			f.within[at.source] = nil
		case at.join != nil:
			if from = at.join; at.inExpr {
				rows = append(rows, at.join.Left, at.join.Right)
			}
		default:
			owner := l.owners[at.query]
			if !at.output || !at.query.Total {
				rows, conditions = append(rows, at.query.From), append(conditions, at.query.Where...)
				if owner == nil {
					conditions = append(conditions, assumed...)
				}
			}
			if owner == nil {
				f.hold(conditions)
				for _, row := range rows {
					f.find(row)
				}
				return f
			}
			from, f.within[owner] = owner, at.query
		}
	}
}

// find notes that from gives a real row, and adds the conditions that follow from that.
func (f *facts) find(from From) {
	if from == nil || f.present[from] {
		return
	}
	f.present[from] = true
	switch from := from.(type) {
	case *Join:
		if from.Kind != Full {
			f.find(from.Left)
		}
		if from.Kind == Inner {
			f.find(from.Right)
		}
	case *Source:
		if arm := f.witness(from); arm != nil {
			f.find(arm.From)
			f.hold(arm.Where)
		}
	}
	if at := f.places[from]; at.join != nil && !at.inExpr {
		f.find(at.join)
		if f.present[at.join.Left] && f.present[at.join.Right] {
			f.hold(at.join.On)
		}
	}
}

// witness returns the query of subquery s if its conditions can be used as facts, and otherwise nil. For that, s must not
// enclose the table in question, and each of its rows must come from a row that has passed its WHERE.
func (f *facts) witness(s *Source) *Query {
	if _, encloses := f.within[s]; encloses || len(s.Arms) != 1 || s.Arms[0].Total {
		return nil
	}
	return s.Arms[0]
}

// hold adds conditions that are known to be true.
func (f *facts) hold(conditions []Expr) {
	for _, condition := range conditions {
		switch c := condition.(type) {
		case Equal:
			if f.alike(c.Left, c.Right) || f.alike(c.Right, c.Left) {
				f.equate(c.Left, c.Right)
			} else {
				f.unlike = append(f.unlike, c)
			}
		case Exists:
			f.find(c.Source)
			f.hold(c.On)
		}
	}
}

// alike reports whether the text of column tells the text of other, if the two are equal.
func (f *facts) alike(column, other Expr) bool {
	kind := kindOf(column)
	if p, isParam := other.(Param); isParam {
		return slices.Contains(kind.Spells, f.params[p].Type)
	}
	return kind.Name != "" && kind.Name == kindOf(other).Name
}

func (f *facts) equate(a, b Expr) {
	x, _ := refOf(a)
	y, _ := refOf(b)
	f.notNull(x)
	f.notNull(y)
	f.equal[f.class(x)] = f.class(y)
}

// notNull notes that a column is in an equality, so its source gives a real row. It follows the column into a subquery.
func (f *facts) notNull(ref Ref) {
	if _, known := f.equal[ref]; known {
		return
	}
	f.equal[ref] = ref
	if ref.Source == nil {
		return
	}
	f.find(ref.Source)
	switch arm, around := f.witness(ref.Source), f.within[ref.Source]; {
	case arm != nil:
		f.equate(ref, arm.Select[ref.Column])
	case around == nil:
	case f.places[ref.Source].scalar || !around.separates(ref.Column): // a second row makes a Scalar fail, whatever it holds
		f.blocked = true
	default:
		f.equate(ref, around.Select[ref.Column])
	}
}

// class returns the representative of all the columns that equal ref.
func (f *facts) class(ref Ref) Ref {
	if next, known := f.equal[ref]; known && next != ref {
		return f.class(next)
	}
	return ref
}

func (f *facts) same(a, b Ref) bool { return f.class(a) == f.class(b) }

// separates reports whether rows that differ in a column of Select have no effect on each other.
func (q *Query) separates(column int) bool {
	ref, isRef := q.Select[column].(Ref)
	lacks := func(partition []Expr) bool { return !isRef || !slices.Contains(partition, Expr(ref)) }
	return !q.Total && !slices.ContainsFunc(q.Partitions, lacks)
}

func refOf(expr Expr) (_ Ref, isColumn bool) {
	switch e := expr.(type) {
	case Ref:
		return e, e.Column != Whole
	case Scalar:
		return Ref{e.Source, 0}, true
	case Param:
		return Ref{nil, int(e)}, false
	}
	return Ref{}, false
}

// kindOf returns the Kind of a column that comes unchanged from a table or, in a UNION, from columns of one kind.
// For any other expression it returns the zero Kind.
func kindOf(expr Expr) (kind Kind) {
	ref, isColumn := refOf(expr)
	if !isColumn {
		return Kind{}
	}
	if table := ref.Source.Table; table != nil {
		return table.Columns[ref.Column].Kind
	}
	for i, arm := range ref.Source.Arms {
		k := kindOf(arm.Select[ref.Column])
		if i > 0 && (k.Name != kind.Name || k.Name == "") {
			return Kind{}
		}
		kind = k
	}
	return kind
}
