package mysql

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/pingcap/tidb/pkg/parser"
	"github.com/pingcap/tidb/pkg/parser/ast"
	modes "github.com/pingcap/tidb/pkg/parser/mysql"
	literals "github.com/pingcap/tidb/pkg/parser/test_driver" // despite its name, the parser's way to do without the rest of TiDB

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/derive"
	"github.com/cacheproxy/cacheproxy/policy"
)

// maxSelects bounds a model, in which views and CTEs are expanded at each mention.
const maxSelects = 500

// errTooManySelects refuses the query. The fallback for a query that is not understood would not help,
// because its EXPLAIN makes the server expand every view too.
var errTooManySelects = backend.Reject(fmt.Errorf(
	"the query has over %d SELECTs, with those of a view or CTE counted at each mention: write its entries by hand", maxSelects))

// builder makes a model of a query, by TiDB's parser. A doubt is syntax that is not understood, after which any change to
// the query's tables clears the rule. After an error or a doubt the builder soon returns, and its model must not be used.
type builder struct {
	*reading
	params  map[ast.Node]derive.Expr
	tables  map[*table]*derive.Table
	selects int
	// primaryKeys has, for each table, the indexes of its primary key's columns.
	primaryKeys map[*derive.Table][]int

	unseen  []string
	doubted string // the first thing that was not understood
	err     error
}

func (b *builder) doubt(format string, args ...any) {
	b.doubted = cmp.Or(b.doubted, fmt.Sprintf(format, args...))
}

func (b *builder) stopped() bool { return b.err != nil || b.doubted != "" }

func (b *builder) cannotSee(what string) {
	if !slices.Contains(b.unseen, what) {
		b.unseen = append(b.unseen, what)
	}
}

// result is a SELECT with the names of its columns.
type result struct {
	*derive.Query
	names []string
}

// executedComment is code to one server or version, and a comment to another.
var executedComment = regexp.MustCompile(`/\*[MT]?!`)

// parse returns nil after a doubt.
func (b *builder) parse(what, sql, sqlMode string) ast.StmtNode {
	var mode modes.SQLMode
	for name := range strings.SplitSeq(sqlMode, ",") {
		mode |= modes.Str2SQLMode[name]
	}
	p := parser.New()
	p.SetSQLMode(mode)
	node, err := p.ParseOneStmt(sql, "", "")
	if err != nil && b.server.mariaDB { // where words such as rank may be names
		p.EnableWindowFunc(false)
		if plain, failure := p.ParseOneStmt(sql, "", ""); failure == nil {
			node, err = plain, nil
		}
	}
	switch {
	case mode&(modes.ModeOracle|modes.ModeMsSQL) != 0:
		b.doubt("sql_mode has ORACLE or MSSQL")
	case executedComment.MatchString(sql):
		b.doubt("%s has an executable comment", what)
	case err != nil:
		b.doubt("the parser fails on %s: %.80s", what, strings.Join(strings.Fields(err.Error()), " "))
	default:
		return node
	}
	return nil
}

func (b *builder) statement(query policy.Query, params []backend.Param, sqlMode string) *derive.Query {
	sql, names := query.Bind(func(int, string) string { return "?" })
	node := b.parse("it", sql, sqlMode)
	if node == nil {
		return nil
	}
	var markers []*literals.ParamMarkerExpr
	walk(node, func(n ast.Node) bool {
		if marker, ok := n.(*literals.ParamMarkerExpr); ok && !slices.Contains(markers, marker) {
			markers = append(markers, marker)
		}
		return true
	})
	if len(markers) != len(names) {
		b.doubt("the parser does not find each of its parameters")
		return nil
	}
	slices.SortFunc(markers, func(x, y *literals.ParamMarkerExpr) int { return x.Offset - y.Offset })
	b.params = map[ast.Node]derive.Expr{}
	for i, marker := range markers {
		if at := slices.IndexFunc(params, func(p backend.Param) bool { return p.Name == names[i] }); at >= 0 {
			b.params[marker] = derive.Param(at)
		}
	}
	return b.query(node, &scope{database: b.conn.config.DBName}).Query
}

// query models a SELECT or a set operation. outer is the scope that encloses it.
func (b *builder) query(node ast.Node, outer *scope) result {
	if b.selects++; b.selects > maxSelects {
		b.err = cmp.Or(b.err, errTooManySelects)
	}
	if !b.stopped() {
		switch n := node.(type) {
		case *ast.SubqueryExpr:
			return b.query(n.Query, outer)
		case *ast.SetOprStmt:
			return b.setOperation([]ast.Node{n.SelectList}, n.OrderBy, n.Limit, b.with(n.With, outer))
		case *ast.SetOprSelectList:
			return b.setOperation(n.Selects, n.OrderBy, n.Limit, b.with(n.With, outer))
		case *ast.SelectStmt:
			if n.Kind == ast.SelectStmtKindSelect && n.SelectIntoOpt == nil {
				return b.plainSelect(n, b.with(n.With, outer).inner())
			}
		}
		b.doubt("it has TABLE, VALUES or INTO")
	}
	return result{Query: new(derive.Query)}
}

func (b *builder) setOperation(arms []ast.Node, order *ast.OrderByClause, limit *ast.Limit, outer *scope) result {
	if len(arms) == 1 && order == nil && limit == nil {
		return b.query(arms[0], outer)
	}
	source := new(derive.Source)
	r := result{Query: &derive.Query{From: source}}
	for i, node := range arms {
		arm := b.query(node, outer)
		if i == 0 {
			r.names = arm.names
		} else if len(arm.names) != len(r.names) {
			b.doubt("the sides of a set operation have different numbers of columns")
		}
		source.Arms = append(source.Arms, arm.Query)
	}
	s := outer.inner()
	s.fields = fieldsOf(source, tableName{}, r.names)
	for _, f := range s.fields {
		r.Select, s.outputs = append(r.Select, f.ref), append(s.outputs, f.output())
	}
	b.orderAndLimit(r.Query, order, limit, s)
	return r
}

func (b *builder) plainSelect(n *ast.SelectStmt, s *scope) result {
	r := result{Query: new(derive.Query)}
	if n.From != nil {
		r.From, s.fields = b.from(n.From.TableRefs, nil, s.outer)
	}
	r.Where = b.conditions(n.Where, s)
	for _, selected := range n.Fields.Fields {
		for _, o := range b.outputs(selected, s) {
			r.Select, r.names, s.outputs = append(r.Select, o.expr()), append(r.names, o.name), append(s.outputs, o)
		}
	}
	s.seesOutputs = true
	if n.Distinct {
		for _, o := range s.outputs {
			r.Also = append(r.Also, o.expr())
		}
	}
	if n.GroupBy != nil {
		var groups []derive.Expr
		for _, item := range n.GroupBy.Items {
			groups = append(groups, b.item(item.Expr, s))
		}
		r.Also, r.Partitions = append(r.Also, groups...), append(r.Partitions, slices.Concat(groups, b.determined(groups, s.fields)))
	}
	if n.Having != nil {
		having := *s
		having.mayPass = true
		r.Also = append(r.Also, b.expr(n.Having.Expr, &having))
	}
	s.block.windows = append(s.block.windows, n.WindowSpecs...)
	b.orderAndLimit(r.Query, n.OrderBy, n.Limit, s)
	r.Total = s.block.aggregates && n.GroupBy == nil || n.GroupBy != nil && n.GroupBy.Rollup
	return r
}

// determined returns the columns of each table whose primary key is among the groups, since a group's rows agree in those too.
func (b *builder) determined(groups []derive.Expr, fields []field) (columns []derive.Expr) {
	for _, f := range fields {
		ungrouped := func(i int) bool {
			return !slices.Contains(groups, derive.Expr(derive.Ref{Source: f.ref.Source, Column: i}))
		}
		if key := b.primaryKeys[f.ref.Source.Table]; key != nil && !slices.ContainsFunc(key, ungrouped) {
			columns = append(columns, f.ref)
		}
	}
	return columns
}

// orderAndLimit also adds the windows, of which ORDER BY may have more.
func (b *builder) orderAndLimit(q *derive.Query, order *ast.OrderByClause, limit *ast.Limit, s *scope) {
	if order != nil {
		for _, item := range order.Items {
			if o := s.outputNamed(item.Expr); o != nil {
				q.Also = append(q.Also, o.expr())
			} else {
				q.Also = append(q.Also, b.item(item.Expr, s))
			}
		}
	}
	for _, window := range s.block.windows {
		q.Also = append(q.Also, b.parts(&window, s))
		if window.PartitionBy != nil {
			q.Partitions = append(q.Partitions, b.items(window.PartitionBy.Items, s))
		} else if window.Ref.L == "" && !window.OnlyAlias { // otherwise it has the partitions of the one that it names
			q.Partitions = append(q.Partitions, nil)
		}
	}
	if limit != nil {
		q.Also, q.Partitions = append(q.Also, b.parts(limit, s)), append(q.Partitions, nil)
	}
}

// item models one item of GROUP BY or ORDER BY. A server may read a parameter, or a number in parentheses,
// as a column's position too, so such an item depends on every selected column.
func (b *builder) item(e ast.ExprNode, s *scope) derive.Expr {
	if position, ok := e.(*ast.PositionExpr); ok && 0 < position.N && position.N <= len(s.outputs) {
		return s.outputs[position.N-1].expr()
	}
	if _, ok := bare(e).(ast.ValueExpr); !ok {
		return b.expr(e, s)
	}
	all := derive.Other{b.expr(e, s)}
	for _, o := range s.outputs {
		all = append(all, o.expr())
	}
	return all
}

func (b *builder) items(items []*ast.ByItem, s *scope) (list []derive.Expr) {
	for _, item := range items {
		list = append(list, b.expr(item.Expr, s))
	}
	return list
}

func (b *builder) outputs(selected *ast.SelectField, s *scope) (list []output) {
	if star := selected.WildCard; star != nil {
		fields := slices.DeleteFunc(slices.Clone(s.fields), func(f field) bool { return f.invisible || !b.qualifies(f, star.Schema, star.Table) })
		if star.Table.O != "" { // USING has changed their order
			slices.SortStableFunc(fields, func(x, y field) int { return x.ref.Column - y.ref.Column })
		}
		if len(fields) == 0 {
			b.doubt("a * stands for no column")
		}
		for _, f := range fields {
			list = append(list, f.output())
		}
		return list
	}
	name := selected.Text()
	if column, ok := bare(selected.Expr).(*ast.ColumnNameExpr); ok {
		name = column.Name.Name.O
	}
	asItIs := *s
	return []output{{cmp.Or(selected.AsName.O, name), func() derive.Expr { return b.expr(selected.Expr, &asItIs) }}}
}
