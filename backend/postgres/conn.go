package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

// conn leaves nothing in the server's session. Behind a pooler, each exchange may reach another session,
// so each carries its statement's text, and takes the columns' names and types from its own reply.
type conn struct {
	pg         *pgconn.PgConn
	searchPath string                  // empty for the server's own
	described  map[string]*description // by SQL
	types      typeReaders
}

// description is what the server last said of a statement. ALTER TABLE may have outdated it since.
type description struct {
	params  []uint32 // their types
	columns []string
}

var errNewType = errors.New("the query's columns have just changed their types")

func placeholder(n int) string { return "$" + strconv.Itoa(n) }

func (c *conn) Query(ctx context.Context, s backend.Statement, into backend.RowSink) error {
	sql := s.SQL(placeholder)
	known := c.described[sql]
	if known == nil {
		var err error
		if known, err = c.describe(ctx, s); err != nil {
			return err
		}
	}
	if err := into.SetColumns(known.columns); err != nil {
		delete(c.described, sql) // so that a repaired table or view is noticed
		return err
	}
	widened := widen(s, known.params)
	err := c.fetch(ctx, widened, s.Args, known.columns, into)
	if errors.Is(err, errNewType) {
		err = c.fetch(ctx, widened, s.Args, known.columns, into)
	}
	if sqlState(err) == "" || into.HasRows() || !c.Usable() {
		return classify(err, s)
	}

	// If the statement fails without its values too, they are not to blame.
	current, describeErr := c.describe(ctx, s)
	switch {
	case describeErr != nil:
		return describeErr
	case !slices.Equal(current.params, known.params): // a column or function has changed
		return c.Query(ctx, s, into)
	case widened != sql && !s.Batch && hasState(err, outOfRange, undefinedFunction):
		return nil // a cast or a function needs the narrow type, so there is no row
	}
	return classify(err, s)
}

// widen returns the statement's SQL, with a cast on each number that is too large for its parameter's type. As an
// int8 it is compared correctly, and so matches no row of an int4 column. For a write it must stay an error.
func widen(s backend.Statement, params []uint32) string {
	return s.SQL(func(n int) string {
		arg, oid := s.Args[n-1], params[n-1]
		if !s.Write && (oid == pgtype.Int2OID && int64(int16(arg.Int)) != arg.Int || oid == pgtype.Int4OID && int64(int32(arg.Int)) != arg.Int) {
			return "(" + placeholder(n) + "::int8)"
		}
		return placeholder(n)
	})
}

// exchange sends what queue adds in one transaction, and returns its first result. The caller closes the pipeline.
func exchange[Result *pgconn.ResultReader | *pgconn.StatementDescription](ctx context.Context, c *conn, queue func(*pgconn.Pipeline)) (*pgconn.Pipeline, Result, error) {
	p := c.pg.StartPipeline(ctx)
	if c.searchPath != "" {
		p.SendQueryParams("SELECT set_config('search_path', $1, true)", [][]byte{[]byte(c.searchPath)}, nil, nil, nil)
	}
	queue(p)
	err := p.Sync()
	if err == nil && c.searchPath != "" {
		_, err = p.GetResults()
	}
	if err == nil {
		result, resultErr := p.GetResults()
		if typed, ok := result.(Result); ok {
			return p, typed, nil
		}
		err = cmp.Or(resultErr, errors.New("the server sent no result"))
	}
	_ = p.Close() // err is the cause of whatever it reports
	return nil, nil, err
}

// fetch fails with errNewType, before any row, if it has had to look up a column's type.
func (c *conn) fetch(ctx context.Context, sql string, args []policy.Arg, expected []string, into backend.RowSink) error {
	values := make([][]byte, len(args))
	for i, arg := range args {
		if arg.Text != "" {
			values[i] = []byte(arg.Text)
		}
	}
	p, rows, err := exchange[*pgconn.ResultReader](ctx, c, func(p *pgconn.Pipeline) { p.SendQueryParams(sql, values, nil, nil, nil) })
	if err != nil {
		return err
	}
	fields := rows.FieldDescriptions()
	readers, known := c.types.readers(fields)
	if !known {
		fields = slices.Clone(fields)
		return cmp.Or(p.Close(), c.types.lookUp(ctx, c.pg, fields), errNewType)
	}
	// An early return leaves the rest unread, however much it is, and the connection unusable.
	columns := columnNames(fields)
	if !slices.Equal(columns, expected) {
		clear(c.described)
		if err := into.SetColumns(columns); err != nil {
			return err
		}
	}
	cells := make([]backend.Cell, len(columns))
	for rows.NextRow() {
		for i, value := range rows.Values() {
			if cells[i], err = readers[i].read(value); err != nil {
				return backend.Reject(fmt.Errorf("column %q: %w", columns[i], err))
			}
		}
		if err := into.AddRow(cells); err != nil {
			return err
		}
	}
	_, err = rows.Close()
	return cmp.Or(err, p.Close())
}

func (c *conn) describe(ctx context.Context, s backend.Statement) (*description, error) {
	sql := s.SQL(placeholder)
	delete(c.described, sql)
	p, statement, err := exchange[*pgconn.StatementDescription](ctx, c, func(p *pgconn.Pipeline) { p.SendPrepare("", sql, nil) })
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(p.Close(), c.types.lookUp(ctx, c.pg, statement.Fields)); err != nil {
		return nil, err
	}
	for i, arg := range s.Args {
		if arg.Type == policy.UUID && statement.ParamOIDs[i] == pgtype.ByteaOID {
			return nil, fmt.Errorf("a uuid's text does not match its bytes in a bytea: write uuid_send(:%s) in place of :%[1]s", arg.Name)
		}
	}
	c.described[sql] = &description{statement.ParamOIDs, columnNames(statement.Fields)}
	return c.described[sql], nil
}

func columnNames(fields []pgconn.FieldDescription) []string {
	names := make([]string, len(fields))
	for i, field := range fields {
		names[i] = field.Name
	}
	return names
}

func (c *conn) Prepare(ctx context.Context, s backend.Statement, into backend.RowSink) error {
	statement, err := c.describe(ctx, s)
	if err != nil {
		return err
	}
	return into.SetColumns(statement.columns)
}

func (c *conn) Ping(ctx context.Context) error { return c.pg.Ping(ctx) }

func (c *conn) Usable() bool { return !c.pg.IsClosed() && !c.pg.IsBusy() }

func (c *conn) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), backend.CloseTimeout)
	defer cancel()
	if c.pg.IsBusy() {
		_ = c.pg.CancelRequest(ctx) // if it fails, the server still stops at its next write
	}
	_ = c.pg.Close(ctx)
	// After a timeout or a broken link, pgconn cancels the statement by itself in the background,
	// and is done when the server has ended the session.
	select {
	case <-c.pg.CleanupDone():
	case <-ctx.Done():
		_ = c.pg.Conn().Close()
	}
}
