package mysql

import (
	"cmp"
	"context"
	"database/sql/driver"
	"fmt"
	"math/bits"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/sqlconn"
)

// maxBranches is how many keys share a statement. The server opens each table once for every branch, and its cache of open tables is small.
const maxBranches = 32

// union is a query that is fit for a batch. The batch is a UNION ALL with one branch for each key, so each key is
// compared exactly as in a single query. But a union keeps no order, and converts each column to a type that is common
// to its branches. So the query must find one row at most, and select only plain columns of tables, which keep their types.
type union struct {
	columns, rest string         // the query, cut where a branch selects its number
	sql           map[int]string // by the number of branches
	kinds         []string       // of the query's columns
	found         time.Time
}

func (u *union) of(branches int) string {
	if u.sql[branches] == "" {
		parts := make([]string, branches)
		for i := range parts {
			parts[i] = fmt.Sprintf("(%s, %d AS cacheproxy_n %s)", u.columns, i, u.rest)
		}
		// The limit overrides sql_select_limit, and still lets a branch's second row show.
		u.sql[branches] = fmt.Sprint(strings.Join(parts, " UNION ALL "), " LIMIT ", branches+1)
	}
	return u.sql[branches]
}

// QueryBatch implements [backend.Batcher].
func (c *conn) QueryBatch(ctx context.Context, statements []backend.Statement, into []backend.RowSink) (err error) {
	for _, s := range statements {
		c.doubtOperands(s)
	}
	sql := statements[0].Query.SQL
	u := c.unions[sql]
	if u == nil || time.Since(u.found) > typesLife {
		u, err = c.describeUnion(ctx, statements[0])
	}
	c.unions[sql] = u
	for from := 0; err == nil && from < len(statements); from += maxBranches {
		to := min(from+maxBranches, len(statements))
		err = c.queryUnion(ctx, u, statements[from:to], into[from:to])
	}
	if err != nil {
		delete(c.unions, sql) // A table may have changed.
	}
	if errorNumber(err) == errParse {
		return backend.NoBatch(err.Error())
	}
	return err
}

func (c *conn) describeUnion(ctx context.Context, s backend.Statement) (_ *union, err error) {
	plain, ok := s.Query.Plain()
	if !ok {
		return nil, backend.NoBatch("the query does more than select the columns of tables")
	}
	for _, table := range plain.Tables {
		kind, err := c.QueryText(ctx, "SELECT table_type FROM information_schema.tables WHERE "+isTable(table.Schema, table.Name))
		if kind != "BASE TABLE" {
			return nil, cmp.Or(err, backend.NoBatch(table.Name+" is no plain table"))
		}
	}
	u := &union{sql: map[int]string{}, found: time.Now()}
	u.columns, u.rest = plain.Cut("?")
	if s.Args, err = c.matchOperands(ctx, s); err != nil {
		return nil, err
	}
	return u, c.Rows(ctx, u.columns+u.rest, s, func(rows driver.Rows) error {
		u.kinds = columnKinds(rows)
		return nil
	})
}

// columnKinds are equal for two columns whose values become cells in the same way.
func columnKinds(rows driver.Rows) []string {
	kinds := sqlconn.ColumnTypes(rows)
	for i, name := range kinds {
		switch {
		case isText(name), name == "CHAR", name == "ENUM", name == "SET":
			kinds[i] = "TEXT"
		case strings.HasSuffix(name, "BLOB"), strings.HasSuffix(name, "BINARY"):
			kinds[i] = "BLOB"
		case name == "TINYINT" && isBool(rows.(driver.RowsColumnTypeScanType).ColumnTypeScanType(i)):
			kinds[i] = "BOOLEAN"
		}
	}
	return kinds
}

func isBool(t reflect.Type) bool { return t.Kind() == reflect.Bool || t.Name() == "NullBool" }

// queryUnion repeats the last key up to a power of two, so that few statements get prepared.
func (c *conn) queryUnion(ctx context.Context, u *union, statements []backend.Statement, into []backend.RowSink) error {
	branches := max(2, 1<<bits.Len(uint(len(statements)-1)))
	all := backend.Statement{Query: statements[0].Query}
	for i := range branches {
		args, err := c.matchOperands(ctx, statements[min(i, len(statements)-1)])
		if err != nil {
			return err
		}
		all.Args = append(all.Args, args...)
	}
	marked, err := c.jsonColumnsOf(ctx, statements[0])
	if err != nil {
		return err
	}
	rows := &byBranch{}
	for _, sink := range into {
		rows.sinks = append(rows.sinks, marked.onTheWayTo(sink))
	}
	c.metZeroDate = false
	err = c.Rows(ctx, u.of(branches), all, func(result driver.Rows) error {
		if kinds := columnKinds(result); !slices.Equal(kinds[:len(kinds)-1], u.kinds) {
			rows.unfit = backend.NoBatch(fmt.Sprintf("the columns are %s alone, and %s in a union", u.kinds, kinds[:len(kinds)-1]))
			return nil
		}
		return c.Read(result, rows)
	})
	if c.metZeroDate {
		rows.unfit = backend.NoBatch("a row has the zero date, which is also what a union makes of a date such as 2024-00-00")
	}
	return cmp.Or(err, rows.unfit)
}

// byBranch gives each row to the sink that its last column names.
type byBranch struct {
	sinks []backend.RowSink
	seen  [maxBranches]bool
	unfit error // returned after the last row, since an error in the middle of a result ends the connection
}

func (*byBranch) HasRows() bool { return true }

func (b *byBranch) SetColumns(names []string) (err error) {
	for _, sink := range b.sinks {
		err = cmp.Or(err, sink.SetColumns(names[:len(names)-1]))
	}
	return err
}

func (b *byBranch) AddRow(cells []backend.Cell) error {
	last := len(cells) - 1
	branch, err := strconv.Atoi(string(cells[last].Bytes))
	if err != nil {
		return err
	}
	if b.seen[branch] {
		b.unfit = backend.NoBatch("a key has several rows, whose order a union may change")
	}
	if b.seen[branch] = true; branch < len(b.sinks) {
		return b.sinks[branch].AddRow(cells[:last])
	}
	return nil
}
