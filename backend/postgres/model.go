package postgres

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/backend/internal/derive"
)

// maxSources bounds the expansion of CTEs that each mention the one before several times.
const maxSources = 500

// PostgreSQL's own constants, which are the same from version 13 to 18.
const (
	rteRelation, rteSubquery, rteJoin, rteFunction, rteTableFunc, rteValues, rteCTE, rteGroup = 0, 1, 2, 3, 4, 5, 6, 9
	joinInner, joinLeft, joinFull, joinRight                                                  = 0, 1, 2, 3
	existsSublink, anySublink, exprSublink                                                    = 0, 2, 4
	selectCommand, tableOIDColumn                                                             = 1, -6
	paramExtern, paramSublink                                                                 = 0, 2
)

// widenings are the functions that cast an integer to a larger one.
var widenings = []string{"313", "481", "754"}

// builder turns the server's tree of a query into a model. A node that it does not know counts as depending on every
// column and subquery inside it.
type builder struct {
	*schema
	params []int  // for each placeholder, its parameter's place in the key, or -1
	made   int    // sources so far
	gap    string // unless empty, why the model is not to be used
}

// scope is one QUERY node.
type scope struct {
	*builder
	outer   *scope
	node    *node
	sources map[int]*derive.Source // by their number in its rtable
	tested  *derive.Source         // the subquery whose test, as in x IN (…), is being built
}

func (b *builder) miss(what string) {
	b.gap = cmp.Or(b.gap, "the server's description of the query has "+what+" that this version does not know")
}

func (b *builder) statement(trees *node) *derive.Query {
	if len(trees.list()) != 1 {
		b.gap = "the server has not described the query in a way that this version can read"
		return nil
	}
	return b.query(trees.list()[0], nil)
}

func (b *builder) query(n *node, outer *scope) *derive.Query {
	s, q := &scope{builder: b, outer: outer, node: n, sources: map[int]*derive.Source{}}, &derive.Query{}
	if n.field("jointree") == nil || n.word("hasAggs") == "" {
		b.miss("a query")
	}
	if operation := n.field("setOperations"); operation != nil {
		union := &derive.Source{}
		s.addArms(union, operation)
		q.From = union
	} else {
		q.From = s.product(n.field("jointree").field("fromlist").list())
	}
	q.Where = s.conjuncts(n.field("jointree").field("quals"))

	byClause := map[string]derive.Expr{} // what GROUP BY, ORDER BY, DISTINCT and windows refer to
	for _, target := range n.field("targetList").list() {
		e, number := s.expr(target.field("expr")), target.word("ressortgroupref")
		if q.Select, byClause[number] = append(q.Select, e), e; number != "0" || n.flag("hasTargetSRFs") {
			q.Also = append(q.Also, e)
		}
	}
	partition := func(clauses *node) {
		var exprs []derive.Expr
		for _, clause := range clauses.list() {
			exprs = append(exprs, byClause[clause.word("tleSortGroupRef")])
		}
		q.Partitions = append(q.Partitions, exprs)
	}
	// GROUP BY needs no partition: PostgreSQL lets a column be selected bare only if a group's rows agree in it.
	q.Total = n.field("groupingSets") != nil || n.field("groupClause") == nil && (n.flag("hasAggs") || n.field("havingQual") != nil)
	for _, window := range n.field("windowClause").list() {
		partition(window.field("partitionClause"))
	}
	if n.flag("hasDistinctOn") {
		partition(n.field("distinctClause"))
	}
	if n.field("limitCount") != nil || n.field("limitOffset") != nil {
		partition(nil)
	}
	q.Also = append(q.Also, s.parts(n, "cteList", "rtable", "jointree", "targetList")...)
	return q
}

// addArms takes a tree of set operations. The query's own columns refer to the first arm, and mean the whole.
func (s *scope) addArms(union *derive.Source, n *node) {
	if n.kind() == "SETOPERATIONSTMT" {
		s.addArms(union, n.field("larg"))
		s.addArms(union, n.field("rarg"))
		return
	}
	s.sources[n.number("rtindex")] = union
	union.Arms = append(union.Arms, s.query(s.entry(n.number("rtindex")).field("subquery"), s))
}

func (s *scope) product(items []*node) (from derive.From) {
	for i, item := range items {
		if next := s.from(item); i == 0 {
			from = next
		} else {
			from = &derive.Join{Left: from, Right: next}
		}
	}
	return from
}

func (s *scope) from(n *node) derive.From {
	if n.kind() != "JOINEXPR" {
		return s.source(n.number("rtindex"))
	}
	join := &derive.Join{Left: s.from(n.field("larg")), Right: s.from(n.field("rarg")), On: s.conjuncts(n.field("quals"))}
	switch n.number("jointype") {
	case joinInner:
	case joinLeft:
		join.Kind = derive.Left
	case joinRight:
		join.Kind, join.Left, join.Right = derive.Left, join.Right, join.Left
	case joinFull:
		join.Kind = derive.Full
	default:
		s.miss("a kind of join")
	}
	return join
}

// nth counts from 1.
func (b *builder) nth(list *node, n int) *node {
	if n < 1 || n > len(list.list()) {
		b.miss("a reference")
		return nil
	}
	return list.list()[n-1]
}

func (s *scope) entry(number int) *node { return s.nth(s.node.field("rtable"), number) }

func (s *scope) up(levels int) *scope {
	for ; levels > 0 && s.outer != nil; levels-- {
		s = s.outer
	}
	if levels != 0 {
		s.miss("a reference")
	}
	return s
}

func (s *scope) source(number int) *derive.Source {
	if source := s.sources[number]; source != nil {
		return source
	}
	source, entry := &derive.Source{}, s.entry(number)
	s.sources[number] = source
	if s.made++; s.made > maxSources {
		s.gap = fmt.Sprintf("the query has over %d tables and subqueries, with its views and CTEs expanded", maxSources)
		return source
	}
	switch entry.number("rtekind") {
	case rteRelation:
		source.Table = s.table(entry.word("relid"))
	case rteSubquery:
		source.Arms = []*derive.Query{s.query(entry.field("subquery"), s)}
	case rteCTE:
		if !entry.flag("self_reference") {
			source.Arms = []*derive.Query{s.up(entry.number("ctelevelsup")).cte(entry.word("ctename"))}
		}
	case rteFunction, rteTableFunc, rteValues:
	default:
		s.miss("a source of rows")
	}
	source.Args = s.parts(entry, "subquery") // These include the row policies.
	if entry.field("tablesample") != nil {   // Any UPDATE moves the row, and so may change the sample.
		source.Args = append(source.Args, derive.Ref{Source: source, Column: derive.Whole})
	}
	return source
}

func (s *scope) cte(name string) *derive.Query {
	ctes := s.node.field("cteList")
	cte := s.nth(ctes, 1+slices.IndexFunc(ctes.list(), func(n *node) bool { return n.word("ctename") == name }))
	q := s.query(cte.field("ctequery"), s)
	if cte.flag("cterecursive") {
		q.Partitions = append(q.Partitions, nil)
	}
	return q
}

func (s *scope) conjuncts(n *node) []derive.Expr {
	operator := n.word("boolop")
	if n.kind() != "BOOLEXPR" || operator != "and" && operator != "or" {
		return []derive.Expr{s.expr(n)}
	}
	var args [][]derive.Expr
	for _, arg := range n.field("args").list() {
		args = append(args, s.conjuncts(arg))
	}
	if operator == "or" {
		return []derive.Expr{derive.AnyOf(args...)}
	}
	return slices.Concat(args...)
}

// parts returns the expressions in a list, or in a struct but for the named fields.
func (s *scope) parts(n *node, except ...string) (exprs derive.Other) {
	for i, item := range n.list() {
		if item.list() != nil && (n.names == nil || !slices.Contains(except, n.names[i])) {
			exprs = append(exprs, s.expr(item))
		}
	}
	return exprs
}

func (s *scope) expr(n *node) derive.Expr {
	args := n.field("args").list()
	switch n.kind() {
	case "VAR":
		return s.up(n.number("varlevelsup")).column(n.number("varno"), n.number("varattno"))
	case "PARAM":
		switch kind, id := n.number("paramkind"), n.number("paramid"); {
		case kind == paramExtern && id >= 1 && id <= len(s.params) && s.params[id-1] >= 0:
			return derive.Param(s.params[id-1])
		case kind == paramSublink && s.tested != nil:
			return s.ref(s.tested, id)
		}
		s.miss("a parameter")
	case "OPEXPR":
		if len(args) == 2 && slices.Contains(s.Equalities, n.word("opno")) && !slices.Contains(s.Inexact, n.word("inputcollid")) {
			return derive.Equal{Left: s.expr(args[0]), Right: s.expr(args[1])}
		}
	case "RELABELTYPE":
		if family := s.family(n); family != "" && family == s.family(n.field("arg")) {
			return s.expr(n.field("arg"))
		}
	case "FUNCEXPR":
		if len(args) == 1 && slices.Contains(widenings, n.word("funcid")) {
			return s.expr(args[0])
		}
	case "COERCEVIAIO": // a parameter is sent as text anyway
		if arg := n.field("arg"); arg.kind() == "PARAM" && arg.number("paramkind") == paramExtern && s.family(arg) == "text" {
			return s.expr(arg)
		}
	case "SUBLINK":
		return s.sublink(n)
	case "QUERY":
		s.miss("a subquery")
		return derive.Other{}
	}
	return s.parts(n)
}

// family returns the type family of a node, as in schema.Families. It is empty for a node that cannot be a bare column or parameter.
func (s *scope) family(n *node) string {
	if targets := n.field("subselect").field("targetList").list(); n.number("subLinkType") == exprSublink && targets != nil {
		return s.family(targets[0].field("expr"))
	}
	return s.Families[cmp.Or(n.word("vartype"), n.word("paramtype"), n.word("resulttype"), n.word("funcresulttype"))]
}

func (s *scope) sublink(n *node) derive.Expr {
	source := &derive.Source{Arms: []*derive.Query{s.query(n.field("subselect"), s)}}
	test := *s
	test.tested = source
	exists := derive.Exists{Source: source, On: test.conjuncts(n.field("testexpr"))}
	switch kind := n.number("subLinkType"); {
	case kind == existsSublink || kind == anySublink:
		return exists
	case kind == exprSublink && source.Arms[0].Select != nil:
		return derive.Scalar{Source: source}
	}
	return derive.Other{exists, derive.Ref{Source: source, Column: derive.Whole}}
}

// column returns a column of an entry in the range table. number counts from 1: 0 is the whole row, and system columns are negative.
func (s *scope) column(entryNumber, number int) derive.Expr {
	entry := s.entry(entryNumber)
	if kind := entry.number("rtekind"); kind != rteJoin && kind != rteGroup {
		return s.ref(s.source(entryNumber), number)
	}
	standsFor := cmp.Or(entry.field("joinaliasvars"), entry.field("groupexprs"))
	if number == 0 {
		return s.parts(standsFor)
	}
	return s.expr(s.nth(standsFor, number))
}

func (b *builder) ref(source *derive.Source, number int) derive.Ref {
	tooShort := func(q *derive.Query) bool { return number > len(q.Select) }
	if slices.ContainsFunc(source.Arms, tooShort) || source.Table != nil && number > len(source.Table.Columns) {
		b.miss("a column")
	}
	return derive.Ref{Source: source, Column: max(number-1, derive.Whole)}
}
