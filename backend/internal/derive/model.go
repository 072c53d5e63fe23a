// Package derive works out which keys of a rule a changed row can reach, from a model of the rule's query.
//
// A driver builds the model with every name resolved, and with views and CTEs expanded afresh at each mention.
// Whatever it does not know to fit a narrower type is an [Other], which is always safe. If it cannot even
// tell which columns and subqueries something holds, it builds no model, and calls only [Cover].
package derive

import "github.com/cacheproxy/cacheproxy/policy"

// Query is one SELECT.
type Query struct {
	Select []Expr
	From   From   // nil if there is none
	Where  []Expr // joined by AND
	// Also holds all else that the rows depend on: GROUP BY, HAVING, ORDER BY, windows, LIMIT and, under DISTINCT, all of Select.
	Also []Expr
	// Partitions has a list of expressions for each step in which rows affect each other, if they agree in those expressions:
	// GROUP BY, DISTINCT ON and each window's PARTITION BY. LIMIT, OFFSET and recursion have an empty list, since all rows
	// affect each other there. A column that is only here does not count as read.
	Partitions [][]Expr
	// Total says that a row of the result may aggregate all input rows, even if there are none: the query has an aggregate
	// without GROUP BY, or ROLLUP or the like.
	Total bool
}

// From is a [*Source] or a [*Join].
type From interface{ from() }

// Source is one mention of a table or a subquery. It has neither Table nor Arms if its rows come from no table
// that can be followed: it is then a function, or a recursive CTE's mention of itself.
type Source struct {
	Table *Table
	Arms  []*Query // one, or those of UNION, INTERSECT and EXCEPT
	Args  []Expr   // what else the rows depend on, such as a function's arguments
}

// Join is also what a comma in FROM makes. A RIGHT JOIN is a [Left] one with its sides swapped.
type Join struct {
	Kind        JoinKind
	Left, Right From
	On          []Expr // joined by AND, with what USING and NATURAL stand for
}

// JoinKind says which sides keep their rows that have no partner.
type JoinKind int

// The kinds of join.
const (
	Inner JoinKind = iota
	Left
	Full
)

// Expr is a [Ref], [Param], [Equal], [Exists], [Scalar], [Or] or [Other].
type Expr interface{ expr() }

// Ref is a column of a source in this query or an enclosing one, by its index in Table.Columns or Select.
type Ref struct {
	Source *Source
	Column int
}

// Whole is the Column of a [Ref] that may change with any column.
const Whole = -1

// Param is a parameter of the rule, by its index in the key.
type Param int

// Equal is the database's own =, with no cast or COLLATE that changes its meaning. The sides' [Kind] decides whether it ties them.
type Equal struct{ Left, Right Expr }

// Exists is true only if a row of Source meets all of On. So x IN (SELECT …) has On: x = Ref{Source, 0}.
type Exists struct {
	Source *Source
	On     []Expr
}

// Scalar is the first column of a subquery's only row.
type Scalar struct{ Source *Source }

// Or is true only if all the conditions of one of its alternatives are.
type Or [][]Expr

// Other is any function of its parts, such as NOT, an aggregate or, with no parts, a constant.
type Other []Expr

func (*Source) from() {}
func (*Join) from()   {}
func (Ref) expr()     {}
func (Param) expr()   {}
func (Equal) expr()   {}
func (Exists) expr()  {}
func (Scalar) expr()  {}
func (Or) expr()      {}
func (Other) expr()   {}

// Table is a table that the feed can follow.
type Table struct {
	Name    string // as in invalidate_on
	SQL     string // as in a query
	Columns []Column
	// Unsearchable, unless empty, says why a lookup might not see all its rows, as in "has row-level security".
	Unsearchable string
}

// Column is a column of a [Table].
type Column struct {
	Name    string
	SQL     string // as in a query
	Kind    Kind
	Indexed bool // some index starts with it
	// Unlogged says that the feed does not get its value. It changes only with the columns in MadeOf or, if that is nil, with any.
	Unlogged bool
	MadeOf   []string
}

// Kind says how a column compares. With the zero Kind, no equality ties it to anything.
type Kind struct {
	// Name is the same for columns that a lookup can join: they compare alike with each other, and with each
	// other's values as the feed prints them.
	Name string
	// Spells has the types of parameter for which a row's value tells the key: the parameter equals the value only if it has
	// the value's text or, for a text parameter, a spelling that the index of spellings finds.
	Spells []policy.ParamType
	// ByBytes says that a text parameter equals a value only if it is that very text.
	ByBytes bool
}
