package mysql

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/pingcap/tidb/pkg/parser/ast"

	"github.com/cacheproxy/cacheproxy/backend/internal/derive"
)

// from models one item of FROM. before has the fields of the earlier items, which LATERAL may use, and outer encloses the SELECT.
func (b *builder) from(node ast.ResultSetNode, before []field, outer *scope) (derive.From, []field) {
	switch n := node.(type) {
	case *ast.Join:
		if n.Right == nil {
			return b.from(n.Left, before, outer)
		}
		return b.join(n, before, outer)
	case *ast.TableSource:
		if name, ok := n.Source.(*ast.TableName); ok {
			return b.named(name, n.AsName.O, outer)
		}
		if n.Lateral {
			outer = outer.inner()
			outer.fields = before
		}
		return b.subquery(b.query(n.Source, outer), tableName{table: n.AsName.O}, namesOf(n.ColumnNames))
	}
	b.doubt("FROM has a %T", node)
	return new(derive.Source), nil
}

func (b *builder) join(n *ast.Join, before []field, outer *scope) (derive.From, []field) {
	if inner, ok := n.Right.(*ast.Join); ok && !inner.ExplicitParens && (n.NaturalJoin || n.StraightJoin && n.On == nil) {
		b.doubt("the parser may nest its joins wrongly")
	}
	left, first := b.from(n.Left, before, outer)
	right, second := b.from(n.Right, slices.Concat(before, first), outer)
	s := outer.inner()
	s.fields = slices.Concat(first, second)
	join := &derive.Join{Left: left, Right: right}
	if n.Tp != ast.CrossJoin && n.Tp != 0 {
		join.Kind = derive.Left
	}
	if n.Tp == ast.RightJoin {
		join.Left, join.Right, first, second = right, left, second, first
	}
	if n.On != nil {
		join.On = b.conditions(n.On.Expr, s)
	}
	if !n.NaturalJoin && len(n.Using) == 0 {
		return join, s.fields
	}
	// The common columns come first, and the first table's stand for both.
	var common, rest []field
	for _, f := range first {
		i := slices.IndexFunc(second, func(other field) bool { return !other.merged && strings.EqualFold(other.name, f.name) })
		listed := slices.ContainsFunc(n.Using, func(c *ast.ColumnName) bool { return strings.EqualFold(c.Name.O, f.name) })
		if f.merged || i < 0 || !listed && !n.NaturalJoin {
			rest = append(rest, f)
			continue
		}
		if f.invisible || second[i].invisible {
			b.doubt("it joins by the name of the invisible column %s", f.name)
		}
		join.On, common, second[i].merged = append(join.On, derive.Equal{Left: f.ref, Right: second[i].ref}), append(common, f), true
	}
	if len(common) < len(n.Using) {
		b.doubt("a column of USING is not found")
	}
	return join, slices.Concat(common, rest, second)
}

// subquery makes a source of a SELECT. If names is not nil, it renames the columns.
func (b *builder) subquery(r result, alias tableName, names []string) (*derive.Source, []field) {
	if names == nil {
		names = r.names
	} else if len(names) != len(r.names) {
		b.doubt("%s has not as many columns as names", alias.table)
	}
	source := &derive.Source{Arms: []*derive.Query{r.Query}}
	return source, fieldsOf(source, alias, names)
}

func namesOf(list []ast.CIStr) (names []string) {
	for _, name := range list {
		names = append(names, name.O)
	}
	return names
}

// named expands a CTE or view, or finds a table.
func (b *builder) named(n *ast.TableName, alias string, outer *scope) (*derive.Source, []field) {
	alias = cmp.Or(alias, n.Name.O)
	if c := b.findCTE(n, outer); c != nil {
		return b.expand(c, tableName{table: alias})
	}
	if len(n.PartitionNames) > 0 || n.AsOf != nil || n.TableSample != nil {
		b.doubt("it reads only a part of %s", n.Name.O)
	}
	source := new(derive.Source)
	if b.stopped() {
		return source, nil
	}
	var t *table
	if t, b.err = b.table(tableName{b.server.fold(cmp.Or(n.Schema.O, outer.database)), b.server.fold(n.Name.O)}); b.err == nil {
		b.err = b.refusal(t)
	}
	if b.err != nil {
		return source, nil
	}
	qualifier := tableName{t.name.database, alias}
	if t.isView {
		view, ok := b.parse("the view "+t.name.String(), t.created, "").(*ast.CreateViewStmt)
		if !ok {
			b.doubt("%s is no plain view", t.name)
			return source, nil
		}
		return b.subquery(b.query(view.Select, &scope{database: t.name.database}), qualifier, namesOf(view.Cols))
	}
	if t.engine() != constantEngine {
		source.Table = b.modelOf(t)
	}
	var fields []field
	for i, c := range t.columns {
		fields = append(fields, field{table: qualifier, name: c.name, ref: derive.Ref{Source: source, Column: i}, invisible: c.invisible})
	}
	return source, fields
}

var (
	indexSyntax   = regexp.MustCompile(`(?m)^  (?:PRIMARY |UNIQUE )?KEY (?:` + nameSyntax + ` )?\((` + nameSyntax + `)`)
	primarySyntax = regexp.MustCompile(`(?m)^  PRIMARY KEY .*`)
	nameInList    = regexp.MustCompile(nameSyntax)
	virtualSyntax = regexp.MustCompile(`(?m)^  (` + nameSyntax + `) .* GENERATED ALWAYS AS (.*) VIRTUAL`)
	callSyntax    = regexp.MustCompile(`(\w+)\(`)
)

func (b *builder) modelOf(t *table) *derive.Table {
	if model := b.tables[t]; model != nil {
		return model
	}
	model := &derive.Table{Name: b.entryName(t.name), SQL: b.spell(t.name, quoteName)}
	for _, c := range t.columns {
		model.Columns = append(model.Columns, derive.Column{Name: c.name, SQL: quoteName(c.name), Kind: c.kind()})
	}
	for _, match := range indexSyntax.FindAllStringSubmatch(t.created, -1) {
		if i := t.columnIndex(splitNames(match[1])[0]); i >= 0 {
			model.Columns[i].Indexed = true
		}
	}
	for _, name := range nameInList.FindAllString(primarySyntax.FindString(t.created), -1) {
		b.primaryKeys[model] = append(b.primaryKeys[model], t.columnIndex(splitNames(name)[0]))
	}
	// MariaDB lets a virtual column depend on the clock. The log then has the value of another time.
	for _, match := range virtualSyntax.FindAllStringSubmatch(t.created, -1) {
		for _, call := range callSyntax.FindAllStringSubmatch(match[2], -1) {
			if i := t.columnIndex(splitNames(match[1])[0]); i >= 0 && slices.Contains(changingFunctions, call[1]) {
				model.Columns[i].Kind, model.Columns[i].Unlogged = derive.Kind{}, true
				b.cannotSee(call[1] + "(), in the column " + model.Name + "." + t.columns[i].name)
			}
		}
	}
	b.tables[t] = model
	return model
}

// cte is one table of a WITH.
type cte struct {
	*ast.CommonTableExpression
	scope     *scope // that its query is in
	expanding bool
	recursive bool
}

// with returns a scope that also has the clause's CTEs. Each CTE sees the earlier ones and, under RECURSIVE, itself.
// On MariaDB, RECURSIVE lets it see the later ones too.
func (b *builder) with(clause *ast.WithClause, s *scope) *scope {
	if clause == nil {
		return s
	}
	var list []*cte
	for _, definition := range clause.CTEs {
		c := &cte{CommonTableExpression: definition, scope: s}
		s = s.inner()
		s.cte, list = c, append(list, c)
		if clause.IsRecursive {
			c.scope = s
		}
	}
	for _, c := range list {
		if clause.IsRecursive && b.server.mariaDB {
			c.scope = s
		}
	}
	return s
}

func (b *builder) findCTE(n *ast.TableName, s *scope) *cte {
	for ; s != nil && n.Schema.O == ""; s = s.outer {
		if c := s.cte; c != nil && (b.server.fold(c.Name.O) == b.server.fold(n.Name.O) || b.server.mariaDB && c.Name.L == n.Name.L) {
			return c
		}
	}
	return nil
}

func (b *builder) expand(c *cte, alias tableName) (*derive.Source, []field) {
	names := namesOf(c.ColNameList)
	if c.expanding {
		if names == nil {
			names = b.query(firstSelect(c.Query), c.scope).names
		}
		source := new(derive.Source)
		c.recursive = true
		return source, fieldsOf(source, alias, names)
	}
	c.expanding = true
	r := b.query(c.Query, c.scope)
	c.expanding = false
	if c.recursive {
		r.Partitions = append(r.Partitions, nil)
	}
	return b.subquery(r, alias, names)
}

func firstSelect(node ast.Node) ast.Node {
	switch n := node.(type) {
	case *ast.SubqueryExpr:
		return firstSelect(n.Query)
	case *ast.SetOprStmt:
		return firstSelect(n.SelectList)
	case *ast.SetOprSelectList:
		return firstSelect(n.Selects[0])
	}
	return node
}
