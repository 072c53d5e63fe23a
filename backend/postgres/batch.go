package postgres

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/cacheproxy/cacheproxy/backend"
)

// batchLife is how long a connection trusts that a query is fit for batches. The server does not announce a new function or index.
const batchLife = 10 * time.Second

// batchSQL runs a query once for each element of its parameters, which are arrays here.
//
//   - A parameter becomes a subscript, and not a column of unnest. A column has a name, which to_json of a subquery would show.
//   - OFFSET 0 keeps the query out of the join, so that it is planned by itself and gives each key's rows in its own order.
//   - The subselect hides the number of keys, so that one plan serves all batches, and a large one sets off no JIT compiler.
const (
	batchSQL = `SELECT cacheproxy_rows.*, cacheproxy_keys.cacheproxy_n
FROM pg_catalog.unnest((SELECT $1)) WITH ORDINALITY AS cacheproxy_keys(cacheproxy_first, cacheproxy_n),
LATERAL (SELECT * FROM (%s) cacheproxy_query OFFSET 0) cacheproxy_rows`
	batchParam = "($%d[cacheproxy_keys.cacheproxy_n])"
)

const (
	// assumedKeys is the planner's guess at the length of an array that it cannot see.
	assumedKeys = 10
	// A key's plan in a batch may cost costFactor times its plan alone, plus costAllowance, which is about what a round trip is worth.
	// A query that needs a constant to use its index, such as LIKE :prefix || '%', fails that test.
	costFactor, costAllowance = 4, 50
)

// arrayTypeQuery gives no row for a type that is an array itself, or that unnest would spread over several columns.
const arrayTypeQuery = `SELECT typarray FROM pg_catalog.pg_type WHERE oid = %d AND typarray <> 0 AND typdelim = ',' AND typcategory NOT IN ('A', 'C')`

// batch is the statement for many keys of one query.
type batch struct {
	description
	single *description
	found  time.Time
}

// QueryBatch implements [backend.Batcher].
func (c *conn) QueryBatch(ctx context.Context, statements []backend.Statement, into []backend.RowSink) (err error) {
	sql, values := statements[0].SQL(placeholder), arraysOf(statements)
	b := c.batches[sql]
	if b == nil || time.Since(b.found) > batchLife {
		b, err = c.describeBatch(ctx, statements[0], values)
	}
	if err == nil {
		c.batches[sql] = b
		err = c.fetchBatch(ctx, b, statements[0], values, into)
	}
	if err != nil {
		delete(c.batches, sql) // A table may have changed.
	}
	return classify(err, statements[0])
}

// arraysOf spells an array for each parameter.
func arraysOf(statements []backend.Statement) [][]byte {
	arrays := make([][]byte, len(statements[0].Args))
	for n := range arrays {
		array := make([]byte, 0, len(statements)*(len(statements[0].Args[n].Text)+len(`,""`)+1))
		for _, s := range statements {
			text := s.Args[n].Text
			if text == "" {
				array = append(array, ",NULL"...)
				continue
			}
			array = append(array, `,"`...)
			for i := range len(text) {
				if text[i] == '"' || text[i] == '\\' {
					array = append(array, '\\')
				}
				array = append(array, text[i])
			}
			array = append(array, '"')
		}
		arrays[n] = append(array, '}')
		arrays[n][0] = '{'
	}
	return arrays
}

// fetchBatch runs a batch, of which s is one statement. A batch has fixed parameter types, which ALTER TABLE may have
// outdated. So if s would be parsed anew when run alone, it is parsed first in the batch's transaction, and the types are compared.
func (c *conn) fetchBatch(ctx context.Context, b *batch, s backend.Statement, values [][]byte, into byOrdinal) error {
	if err := into.SetColumns(b.columns); err != nil {
		return err
	}
	recheck := b.name == "" || hasText(s)
	p, err := c.exchange(ctx, func(p *pgconn.Pipeline) {
		if recheck {
			p.SendPrepare("", b.single.sql, nil)
		}
		if b.name == "" {
			p.SendQueryParams(b.sql, values, b.params, nil, nil)
		} else {
			p.SendQueryPrepared(b.name, values, nil, nil)
		}
	})
	if err == nil && recheck {
		err = c.compareParams(p, b.single)
	}
	if err != nil {
		return err
	}
	return c.readRows(ctx, p, b.columns, into)
}

// byOrdinal gives each row to the sink that its last column names.
type byOrdinal []backend.RowSink

func (sinks byOrdinal) SetColumns(names []string) (err error) {
	for _, sink := range sinks {
		err = cmp.Or(err, sink.SetColumns(names[:len(names)-1]))
	}
	return err
}

func (byOrdinal) HasRows() bool { return true }

func (sinks byOrdinal) AddRow(cells []backend.Cell) error {
	last := len(cells) - 1
	n, err := strconv.Atoi(string(cells[last].Bytes))
	if err != nil {
		return err
	}
	return sinks[n-1].AddRow(cells[:last])
}

// describeBatch fails with [backend.ErrNoBatch] if a batch could differ from single queries, or would be slower. s is one of its keys.
func (c *conn) describeBatch(ctx context.Context, s backend.Statement, values [][]byte) (_ *batch, err error) {
	if !s.Query.IsSelect() || len(s.Args) == 0 {
		return nil, backend.NoBatch("the query is no SELECT with parameters")
	}
	b := &batch{found: time.Now()}
	if b.single, err = c.describe(ctx, s); err != nil {
		return nil, err
	}
	if b.params, err = c.arrayTypes(ctx, b.single.params); err != nil {
		return nil, err
	}
	s.Query = s.Query.Trimmed()
	b.sql = fmt.Sprintf(batchSQL, s.SQL(func(n int) string { return fmt.Sprintf(batchParam, n) }))
	if b.single.name != "" {
		b.name = statementName(fmt.Sprint(b.params, b.sql))
	}
	statement, err := c.prepare(ctx, b.name, b.sql, b.params)
	if err == nil {
		b.columns = columnNames(statement.Fields)
		err = c.comparePlans(ctx, b, s, values)
	}
	if hasState(err, syntaxOrAccess, featureNotSupported) {
		return nil, backend.NoBatch("the query cannot be a subquery: " + err.Error())
	}
	return b, err
}

func (c *conn) arrayTypes(ctx context.Context, elements []uint32) ([]uint32, error) {
	arrays := make([]uint32, len(elements))
	for i, oid := range elements {
		if first := slices.Index(elements, oid); first < i {
			arrays[i] = arrays[first]
			continue
		}
		row, err := c.ask(ctx, fmt.Sprintf(arrayTypeQuery, oid))
		if row == nil {
			return nil, cmp.Or(err, backend.NoBatch("a parameter is an array or a row"))
		}
		array, _ := strconv.ParseUint(string(row[0]), 10, 32) // The column is an oid.
		arrays[i] = uint32(array)
	}
	return arrays, nil
}

// comparePlans refuses a query that has a much worse plan in a batch, calls a volatile function or locks rows. A batch could
// call such a function once for all keys, and would hold the locks of all keys together.
//
// The planner inlines a WITH query unless it, or a view in it, does one of the last two. So a CTE Scan in the plan reveals them.
func (c *conn) comparePlans(ctx context.Context, b *batch, s backend.Statement, values [][]byte) error {
	top, single, err := c.explain(ctx, "WITH cacheproxy_query AS ("+s.SQL(placeholder)+") SELECT * FROM cacheproxy_query", valuesOf(s), b.single.params)
	if err != nil {
		return err
	}
	if bytes.HasPrefix(top, []byte("CTE Scan on cacheproxy_query")) {
		return backend.NoBatch("the query calls a VOLATILE function or locks rows")
	}
	_, all, err := c.explain(ctx, b.sql, values, b.params)
	if each := all / assumedKeys; err == nil && each > single*costFactor+costAllowance {
		return backend.NoBatch(fmt.Sprintf("a key's plan would cost %.0f in a batch, and costs %.0f alone", each, single))
	}
	return err
}

var totalCost = regexp.MustCompile(`\(cost=[\d.]+\.\.([\d.]+) `)

// explain returns the first line of a plan.
func (c *conn) explain(ctx context.Context, sql string, values [][]byte, params []uint32) (top []byte, cost float64, _ error) {
	p, err := c.exchange(ctx, func(p *pgconn.Pipeline) { p.SendQueryParams("EXPLAIN "+sql, values, params, nil, nil) })
	if err != nil {
		return nil, 0, err
	}
	rows, err := nextResult[*pgconn.ResultReader](p)
	if err != nil {
		return nil, 0, err
	}
	plan := rows.Read()
	if err := cmp.Or(plan.Err, p.Close()); err != nil {
		return nil, 0, err
	}
	if len(plan.Rows) > 0 {
		if m := totalCost.FindSubmatch(plan.Rows[0][0]); m != nil {
			cost, err = strconv.ParseFloat(string(m[1]), 64)
			return plan.Rows[0][0], cost, err
		}
	}
	return nil, 0, backend.NoBatch("the server does not explain plans as PostgreSQL does")
}
