package mysql

import (
	"github.com/pingcap/tidb/pkg/parser/ast"
	"github.com/pingcap/tidb/pkg/parser/opcode"

	"github.com/cacheproxy/cacheproxy/backend/internal/derive"
)

// visitor reports whether to go on into a node's children.
type visitor func(ast.Node) bool

func (v visitor) Enter(n ast.Node) (ast.Node, bool) { return n, !v(n) }
func (visitor) Leave(n ast.Node) (ast.Node, bool)   { return n, true }

func walk(n ast.Node, v visitor) { n.Accept(v) }

func bare(e ast.ExprNode) ast.ExprNode {
	if in, ok := e.(*ast.ParenthesesExpr); ok {
		return bare(in.Expr)
	}
	return e
}

// conditions splits a WHERE or ON at its ANDs. Only at this level does x IN (SELECT …) become an Exists, because only here
// does NULL count as false. Elsewhere a NULL in any row of the subquery can change the result.
func (b *builder) conditions(e ast.ExprNode, s *scope) []derive.Expr {
	switch n := bare(e).(type) {
	case nil:
		return nil
	case *ast.BinaryOperationExpr:
		left, right := members(n.L), members(n.R)
		switch {
		case n.Op == opcode.LogicAnd:
			return append(b.conditions(n.L, s), b.conditions(n.R, s)...)
		case n.Op == opcode.LogicOr:
			return []derive.Expr{derive.AnyOf(b.conditions(n.L, s), b.conditions(n.R, s))}
		case n.Op == opcode.EQ && len(left) == len(right):
			var list []derive.Expr
			for i := range left {
				list = append(list, derive.Equal{Left: b.expr(left[i], s), Right: b.expr(right[i], s)})
			}
			return list
		}
	case *ast.PatternInExpr:
		if n.Sel != nil && !n.Not {
			return []derive.Expr{b.in(members(n.Expr), n.Sel, s)}
		}
	case *ast.CompareSubqueryExpr:
		if n.Op == opcode.EQ && !n.All {
			return []derive.Expr{b.in(members(n.L), n.R, s)}
		}
	}
	return []derive.Expr{b.expr(e, s)}
}

// members returns the values of a row such as (a, b), or else the value alone.
func members(e ast.ExprNode) []ast.ExprNode {
	if row, ok := bare(e).(*ast.RowExpr); ok {
		return row.Values
	}
	return []ast.ExprNode{e}
}

func (b *builder) in(values []ast.ExprNode, subquery ast.ExprNode, s *scope) derive.Expr {
	source, fields := b.subquery(b.query(subquery, s), tableName{}, nil)
	exists := derive.Exists{Source: source}
	if len(fields) != len(values) {
		b.doubt("the sides of an IN have different numbers of columns")
		return exists
	}
	for i, value := range values {
		exists.On = append(exists.On, derive.Equal{Left: b.expr(value, s), Right: fields[i].ref})
	}
	return exists
}

// allOf stands for something that depends on every row and column of a subquery.
func allOf(source *derive.Source, fields []field) derive.Expr {
	var columns derive.Other
	for _, f := range fields {
		columns = append(columns, f.ref)
	}
	return derive.Other{derive.Exists{Source: source, On: []derive.Expr{columns}}}
}

func (b *builder) expr(e ast.ExprNode, s *scope) derive.Expr {
	if b.stopped() {
		return derive.Other{}
	}
	switch n := bare(e).(type) {
	case ast.ParamMarkerExpr:
		if param, ok := b.params[n]; ok {
			return param
		}
	case *ast.ColumnNameExpr:
		return b.column(n.Name, s)
	case *ast.BinaryOperationExpr:
		if n.Op == opcode.EQ {
			return derive.Equal{Left: b.expr(n.L, s), Right: b.expr(n.R, s)}
		}
	case *ast.SubqueryExpr:
		source, fields := b.subquery(b.query(n, s), tableName{}, nil)
		if len(fields) == 1 && !n.MultiRows {
			return derive.Scalar{Source: source}
		}
		return allOf(source, fields)
	case *ast.PatternInExpr:
		if len(n.List) == 1 && !n.Not && !isSubquery(n.List[0]) {
			return derive.Equal{Left: b.expr(n.Expr, s), Right: b.expr(n.List[0], s)}
		}
	case *ast.ExistsSubqueryExpr:
		source, _ := b.subquery(b.query(n.Sel, s), tableName{}, nil)
		if n.Not {
			return derive.Other{derive.Exists{Source: source}}
		}
		return derive.Exists{Source: source}
	case *ast.AggregateFuncExpr:
		return b.aggregate(n, s)
	case *ast.WindowFuncExpr:
		s.block.windows = append(s.block.windows, n.Spec)
		var args derive.Other
		for _, arg := range n.Args {
			args = append(args, b.expr(arg, s))
		}
		return args
	case *ast.FuncCallExpr:
		b.call(n)
	case *ast.VariableExpr:
		if n.Value != nil {
			b.doubt("it assigns to @%s", n.Name)
		}
		b.cannotSee("the variable " + n.Name)
	case *ast.MatchAgainst:
		b.doubt("the relevance that MATCH finds depends on every row")
	case *ast.DefaultExpr, *ast.ValuesExpr:
		b.doubt("it has DEFAULT or VALUES")
	}
	return b.parts(bare(e), s)
}

func isSubquery(e ast.ExprNode) bool {
	_, is := bare(e).(*ast.SubqueryExpr)
	return is
}

// parts stands for any function of the expressions that a node holds.
func (b *builder) parts(node ast.Node, s *scope) (parts derive.Other) {
	walk(node, func(n ast.Node) bool {
		e, ok := n.(ast.ExprNode)
		if !ok || n == node {
			return true
		}
		parts = append(parts, b.expr(e, s))
		return false
	})
	return parts
}

// aggregate marks the SELECT that an aggregate function belongs to. If the function mentions only the columns of an
// enclosing SELECT, SQL has it aggregate the rows of that SELECT.
func (b *builder) aggregate(n *ast.AggregateFuncExpr, s *scope) derive.Expr {
	var blocks []*block
	var mentions []int
	for in := s; in.block != nil; in = in.outer {
		blocks, mentions = append(blocks, in.block), append(mentions, in.block.mentions)
	}
	parts := b.parts(n, s)
	s.block.aggregates = true
	for i, block := range blocks {
		if block.mentions > mentions[i] {
			block.aggregates = true
			break
		}
	}
	return parts
}
