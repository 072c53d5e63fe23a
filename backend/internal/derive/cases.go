package derive

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/backend"
)

// maxAlternatives bounds the sides of ORs that are tried for one query, since each side adds an entry for every table.
const maxAlternatives = 16

// AnyOf joins lists of conditions by OR. One that is itself an [Or] gives its alternatives.
func AnyOf(alternatives ...[]Expr) (or Or) {
	for _, conditions := range alternatives {
		if inner, isOr := conditions[0].(Or); isOr && len(conditions) == 1 {
			or = append(or, inner...)
		} else {
			or = append(or, conditions)
		}
	}
	return or
}

// tieCases returns a tie for every table, in one or more cases. Usually there is one case. If it gives more of the key,
// there is a case for each side of one OR in the outermost WHERE, as in id = :p OR mentor_id = :p.
//
// Each row that passes the WHERE meets some side, so the result stays the same if the rows of each case do.
// The argument of [Derive] holds only within a case, so a table's tie must never be taken from another case.
func (l *layout) tieCases(where []Expr, params []backend.Param) []map[*Source]*tie {
	best, tried := []map[*Source]*tie{l.tie(params, nil)}, 0
	for _, condition := range where {
		or, isOr := condition.(Or)
		if !isOr || tried+len(or) > maxAlternatives {
			continue
		}
		tried += len(or)
		var cases []map[*Source]*tie
		for _, alternative := range or {
			cases = append(cases, l.tie(params, alternative))
		}
		if l.worth(cases) > l.worth(best) {
			best = cases
		}
	}
	return best
}

// worth scores a set of cases: the sum, over the tables, of each table's worst tie.
func (l *layout) worth(cases []map[*Source]*tie) (sum float64) {
	for _, table := range l.tables {
		var worths []float64
		for _, ties := range cases {
			worths = append(worths, ties[table].worth())
		}
		sum += slices.Min(worths)
	}
	return sum
}
