package backend

import (
	"fmt"
	"strings"

	"github.com/cacheproxy/cacheproxy/policy"
)

// statement is a query and what to bind to it.
type statement struct {
	query policy.Query
	// args has a value for each placeholder. The zero Arg is NULL.
	args []policy.Arg
	// isBatch says that the query's only :name stands for all of args.
	isBatch bool
}

// sink takes the answer to a statement.
type sink interface {
	// setColumns comes before the rows, and again if the statement has to be prepared again.
	setColumns(names []string) error
	// addRow keeps neither cells nor their bytes. It may overwrite the cells.
	addRow(cells []cell) error
	hasRows() bool
}

func questionMark(int) string { return "?" }

func parameterNames(q policy.Query) []string {
	_, names := q.Bind(func(int, string) string { return "" })
	return names
}

func keyStatement(q policy.Query, req Request) (statement, error) {
	s := statement{query: q}
	for _, name := range parameterNames(q) {
		arg := req.Arg(name)
		if arg.Name == "" {
			return s, fmt.Errorf("the request has no value for :%s", name)
		}
		s.args = append(s.args, arg)
	}
	return s, nil
}

// nullStatement is q for no key at all.
func nullStatement(q policy.Query) statement {
	return statement{query: q, args: make([]policy.Arg, len(parameterNames(q)))}
}

// batchStatement repeats a key up to the next power of four, so that few statements get prepared.
func batchStatement(q policy.Query, keys []policy.Arg) statement {
	size := 4
	for size < len(keys) {
		size *= 4
	}
	args := make([]policy.Arg, size)
	for i := range args {
		args[i] = keys[min(i, len(keys)-1)]
	}
	return statement{query: q, args: args, isBatch: true}
}

// sql spells the statement with a database's placeholders, which count from 1.
func (s statement) sql(placeholder func(n int) string) string {
	sql, _ := s.query.Bind(func(n int, _ string) string {
		if !s.isBatch {
			return placeholder(n)
		}
		list := make([]string, len(s.args))
		for i := range list {
			list[i] = placeholder(i + 1)
		}
		return strings.Join(list, ",")
	})
	return sql
}
