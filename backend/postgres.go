package backend

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/cacheproxy/cacheproxy/policy"
)

// SQLSTATE codes.
const (
	pgFeatureNotSupported = "0A000" // among others, "cached plan must not change result type"
	pgOutOfRange          = "22003"
	pgNoSuchStatement     = "26000"
	pgNoSuchFunction      = "42883"
)

func postgresDialer(source *policy.Source) (dialFunc, error) {
	config, err := pgconn.ParseConfig(source.URL)
	if err != nil {
		if parseErr, ok := errors.AsType[*pgconn.ParseConfigError](err); ok {
			parseErr.ConnString = policy.Redact(source.URL)
		}
		return nil, err
	}
	// Values are read as text, so these must not follow the server's settings.
	config.RuntimeParams["client_encoding"] = "UTF8"
	config.RuntimeParams["datestyle"] = "ISO"
	if config.RuntimeParams["application_name"] == "" {
		config.RuntimeParams["application_name"] = "cacheproxy"
	}
	return func(ctx context.Context) (connection, error) {
		conn, err := pgconn.ConnectConfig(ctx, config.Copy())
		if err != nil {
			return nil, err
		}
		return &postgresConn{conn: conn, statements: map[string]*postgresStatement{}}, nil
	}, nil
}

type postgresConn struct {
	conn       *pgconn.PgConn
	statements map[string]*postgresStatement // by SQL
	prepared   int                           // how many so far, for their names
}

type postgresStatement struct {
	*pgconn.StatementDescription
	columns []string
	readers []postgresReader
	formats []int16
}

func postgresPlaceholder(n int) string { return "$" + strconv.Itoa(n) }

func (c *postgresConn) query(ctx context.Context, s statement, into sink) error {
	sql := s.sql(postgresPlaceholder)
	narrow, err := c.prepare(ctx, sql)
	if err != nil {
		return err
	}
	// An int4 parameter cannot carry every key. As an int8 it is compared correctly, and so matches
	// no row of an int4 column. If the query needs an int4 (a cast, a function), there is no row either.
	// A batch is widened as a whole, or each mix of keys would be a statement of its own.
	wideBatch := s.isBatch && slices.ContainsFunc(s.args, func(arg policy.Arg) bool { return overflows(arg, narrow.ParamOIDs[0]) })
	widened := s.sql(func(n int) string {
		if wideBatch || overflows(s.args[n-1], narrow.ParamOIDs[n-1]) {
			return "(" + postgresPlaceholder(n) + "::int8)"
		}
		return postgresPlaceholder(n)
	})
	err = c.execute(ctx, widened, s.args, into)
	if code := sqlState(err); widened == sql || into.hasRows() || code != pgOutOfRange && code != pgNoSuchFunction {
		return err
	}
	current, checkErr := c.prepareAgain(ctx, sql)
	switch {
	case checkErr != nil:
		return checkErr
	case !slices.Equal(current.ParamOIDs, narrow.ParamOIDs): // its column or function has changed
		return c.query(ctx, s, into)
	case s.isBatch: // the other keys may have rows
		return unfit("%v", err)
	}
	return nil
}

func overflows(arg policy.Arg, oid uint32) bool {
	return oid == pgtype.Int2OID && int64(int16(arg.Int)) != arg.Int ||
		oid == pgtype.Int4OID && int64(int32(arg.Int)) != arg.Int
}

// execute runs sql, and once more if ALTER TABLE has outdated its prepared statement.
func (c *postgresConn) execute(ctx context.Context, sql string, args []policy.Arg, into sink) error {
	statement, err := c.prepare(ctx, sql)
	if err != nil {
		return err
	}
	err = c.fetch(ctx, statement, args, into)
	code := sqlState(err)
	if code == "" || into.hasRows() || !c.usable() {
		return err
	}
	current, prepareErr := c.prepareAgain(ctx, sql)
	if prepareErr != nil {
		return prepareErr
	}
	if code == pgFeatureNotSupported || code == pgNoSuchStatement || !slices.Equal(current.ParamOIDs, statement.ParamOIDs) {
		return c.fetch(ctx, current, args, into)
	}
	return err
}

func (c *postgresConn) fetch(ctx context.Context, statement *postgresStatement, args []policy.Arg, into sink) error {
	if err := into.setColumns(statement.columns); err != nil {
		delete(c.statements, statement.SQL) // so that a repaired table or view is noticed
		return errors.Join(err, c.conn.Deallocate(ctx, statement.Name))
	}
	values := make([][]byte, len(args))
	for i, arg := range args {
		if arg != (policy.Arg{}) {
			values[i] = []byte(arg.Text)
		}
	}
	rows := c.conn.ExecPrepared(ctx, statement.Name, values, nil, statement.formats)
	cells := make([]cell, len(statement.columns))
	// An early return leaves the rest unread, however much it is, and the connection unusable.
	for rows.NextRow() {
		for i, value := range rows.Values() {
			var err error
			if cells[i], err = statement.readers[i].read(value); err != nil {
				return unfit("column %q: %v", statement.columns[i], err)
			}
		}
		if err := into.addRow(cells); err != nil {
			return err
		}
	}
	_, err := rows.Close()
	return err
}

func (c *postgresConn) prepare(ctx context.Context, sql string) (*postgresStatement, error) {
	if statement, ok := c.statements[sql]; ok {
		return statement, nil
	}
	c.prepared++
	description, err := c.conn.Prepare(ctx, fmt.Sprint("cacheproxy_", c.prepared), sql, nil)
	if err != nil {
		return nil, err
	}
	statement := &postgresStatement{StatementDescription: description}
	for _, field := range description.Fields {
		reader, format, err := newPostgresReader(ctx, c.conn, field.DataTypeOID)
		if err != nil {
			return nil, err
		}
		statement.columns = append(statement.columns, field.Name)
		statement.readers = append(statement.readers, reader)
		statement.formats = append(statement.formats, format)
	}
	c.statements[sql] = statement
	return statement, nil
}

func (c *postgresConn) prepareAgain(ctx context.Context, sql string) (*postgresStatement, error) {
	if old, ok := c.statements[sql]; ok {
		delete(c.statements, sql)
		if err := c.conn.Deallocate(ctx, old.Name); err != nil {
			return nil, err
		}
	}
	return c.prepare(ctx, sql)
}

func (c *postgresConn) check(ctx context.Context, q policy.Query, into sink) error {
	columns, err := c.columns(ctx, q)
	if err != nil {
		return err
	}
	return into.setColumns(columns)
}

func (c *postgresConn) columns(ctx context.Context, q policy.Query) ([]string, error) {
	prepared, err := c.prepareAgain(ctx, nullStatement(q).sql(postgresPlaceholder))
	if err != nil {
		return nil, err
	}
	return prepared.columns, nil
}

func (c *postgresConn) ping(ctx context.Context) error { return c.conn.Ping(ctx) }

func (c *postgresConn) usable() bool { return !c.conn.IsClosed() && !c.conn.IsBusy() }

func (c *postgresConn) close() {
	ctx, cancel := context.WithTimeout(context.Background(), cancelGrace)
	defer cancel()
	if c.conn.IsBusy() {
		_ = c.conn.CancelRequest(ctx) // if it fails, the server still stops at its next write
	}
	_ = c.conn.Close(ctx)
	// After a timeout or a broken link, pgconn cancels the statement by itself in the background,
	// and is done when the server has ended the session.
	select {
	case <-c.conn.CleanupDone():
	case <-ctx.Done():
		_ = c.conn.Conn().Close()
	}
}

// sqlState is empty unless err came from the server.
func sqlState(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pgErr.Code
	}
	return ""
}
