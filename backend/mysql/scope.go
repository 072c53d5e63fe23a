package mysql

import (
	"slices"
	"strings"

	"github.com/pingcap/tidb/pkg/parser/ast"

	"github.com/cacheproxy/cacheproxy/backend/internal/derive"
)

// scope is what names can stand for at one place in a query.
type scope struct {
	outer    *scope
	database string // of a table that is named without one
	cte      *cte
	fields   []field
	outputs  []output // so far
	block    *block
	// seesOutputs is set after the select list. A subquery sees them anyway.
	seesOutputs bool
	// mayPass is set in HAVING, where a column that is neither selected nor grouped gives way to one of an enclosing query.
	mayPass bool
}

// block is what the expressions of one SELECT tell about it.
type block struct {
	mentions   int // of its columns
	aggregates bool
	windows    []ast.WindowSpec
}

func (s *scope) inner() *scope { return &scope{outer: s, database: s.database, block: new(block)} }

// field is a column of something in FROM.
type field struct {
	table     tableName // with the alias, if there is one
	name      string
	ref       derive.Ref
	invisible bool
	merged    bool // by USING or NATURAL, so that only a qualified name finds it
}

// output is a column of a SELECT. Each mention gets an expression of its own, since a model shares no subquery.
type output struct {
	name string
	expr func() derive.Expr
}

func (f field) output() output { return output{f.name, func() derive.Expr { return f.ref }} }

func fieldsOf(source *derive.Source, table tableName, names []string) (fields []field) {
	for i, name := range names {
		fields = append(fields, field{table: table, name: name, ref: derive.Ref{Source: source, Column: i}})
	}
	return fields
}

// qualifies reports whether what stands before a column's name or a *, if anything, fits the field.
func (b *builder) qualifies(f field, database, table ast.CIStr) bool {
	if table.O == "" {
		return !f.merged
	}
	return b.server.fold(table.O) == b.server.fold(f.table.table) &&
		(database.O == "" || f.table.database == "" || b.server.fold(database.O) == f.table.database)
}

// column resolves a name. If it fits both a column and an alias, it stands for both, since the servers choose by intricate rules.
func (b *builder) column(name *ast.ColumnName, from *scope) derive.Expr {
	var found derive.Other
	add := func(e derive.Expr) {
		if ref, ok := e.(derive.Ref); !ok || !slices.ContainsFunc(found, func(other derive.Expr) bool { return other == derive.Expr(ref) }) {
			found = append(found, e)
		}
	}
	for s, settled := from, false; s != nil && !settled; s = s.outer {
		for _, f := range s.fields {
			if strings.EqualFold(f.name, name.Name.O) && b.qualifies(f, name.Schema, name.Table) {
				add(f.ref)
				s.block.mentions++
				settled = !s.mayPass
			}
		}
		for _, o := range s.outputs {
			if name.Table.O == "" && (s.seesOutputs || s != from) && strings.EqualFold(o.name, name.Name.O) {
				add(o.expr())
			}
		}
	}
	switch len(found) {
	case 0:
		b.doubt("no column %s is found", name.OrigColName())
	case 1:
		return found[0]
	}
	return found
}

// outputNamed returns the selected column that an item of ORDER BY names, or nil if the item is anything but such a name.
func (s *scope) outputNamed(item ast.ExprNode) *output {
	if c, ok := item.(*ast.ColumnNameExpr); ok && c.Name.Table.O == "" {
		named := slices.DeleteFunc(slices.Clone(s.outputs), func(o output) bool { return !strings.EqualFold(o.name, c.Name.Name.O) })
		if len(named) == 1 {
			return &named[0]
		}
	}
	return nil
}
