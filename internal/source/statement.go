package source

import (
	"context"
	"fmt"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

// maxArgsSize keeps a statement well within what any database takes in one message. Past that, it would drop the connection.
const maxArgsSize = 1 << 20

func parameterNames(q policy.Query) []string {
	_, names := q.Bind(func(int, string) string { return "" })
	return names
}

// bind gives each of the query's parameters, whose names are given, the value of that name in req.
func bind(q policy.Query, names []string, req backend.Request) (backend.Statement, error) {
	s, size := backend.Statement{Query: q}, 0
	for _, name := range names {
		arg := req.Arg(name)
		if arg.Name == "" {
			return s, fmt.Errorf("the request has no value for :%s", name)
		}
		s.Args, size = append(s.Args, arg), size+len(arg.Text)
	}
	if size > maxArgsSize {
		return s, rejectf("the query's parameters are longer than %d MB together", maxArgsSize>>20)
	}
	return s, nil
}

// nullStatement binds NULL to each of the query's parameters, so that it can be checked without a key.
func nullStatement(rule *policy.Rule, q policy.Query) backend.Statement {
	s := backend.Statement{Query: q}
	for _, name := range parameterNames(q) {
		s.Args = append(s.Args, policy.Arg{Name: name, Type: rule.Params.TypeOf(name)})
	}
	return s
}

// batchStatement pads the list of keys to a power of four by repeating the last, so that few statements get prepared.
func batchStatement(q policy.Query, keys []policy.Arg) backend.Statement {
	size := 4
	for size < len(keys) {
		size *= 4
	}
	args := make([]policy.Arg, size)
	for i := range args {
		args[i] = keys[min(i, len(keys)-1)]
	}
	return backend.Statement{Query: q, Args: args, Batch: true}
}

// columnsOf runs the statement only if preparing it does not tell its columns.
func columnsOf(ctx context.Context, conn backend.Conn, s backend.Statement) ([]string, error) {
	var names columnSink
	err := conn.Prepare(ctx, s, &names)
	if err == nil && names == nil {
		err = conn.Query(ctx, s, &names)
	}
	return names, err
}

// columnSink keeps the names of the columns, and drops the rows.
type columnSink []string

func (c *columnSink) SetColumns(names []string) error { *c = names; return nil }
func (*columnSink) AddRow([]backend.Cell) error       { return nil }
func (*columnSink) HasRows() bool                     { return false }
