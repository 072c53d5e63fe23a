package postgres

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

// conn is a connection for loads and sales. It prepares its reads only if it leads straight to the server. Behind a pooler,
// each transaction may reach another session, so each carries its statement's text. Either way, the columns' names and
// types are taken from each reply.
type conn struct {
	pg        *pgconn.PgConn
	direct    bool
	settings  [][][]byte              // name and value of each setting that every transaction must make
	described map[string]*description // by SQL
	batches   map[string]*batch       // by the SQL for one key
	types     typeReaders
}

// description is what the server last said of a statement. ALTER TABLE may have outdated it since.
type description struct {
	sql     string
	name    string   // empty unless it is prepared
	params  []uint32 // their types
	columns []string
}

var (
	errNewType      = errors.New("the query's columns have just changed their types")
	errNewParamType = errors.New("the query's parameters have just changed their types")
)

// relativeTime finds a literal such as 'now', which PostgreSQL turns into a constant when it prepares a statement.
var relativeTime = regexp.MustCompile(`(?is)['$].*\b(now|today|tomorrow|yesterday)\b[^(]`)

func placeholder(n int) string { return "$" + strconv.Itoa(n) }

// setUp finds out whether a pooler is in between. A pooler greets a client with a made-up process ID, which differs from
// pg_backend_pid(). It refuses most settings at login, and would pass a session's settings on to other clients,
// so behind one they are made in each transaction.
func (c *conn) setUp(ctx context.Context, searchPath string) (err error) {
	if searchPath != "" {
		c.settings = append(c.settings, [][]byte{[]byte("search_path"), []byte(searchPath)})
	}
	// Floats are rounded unless extra_float_digits is above 0.
	row, err := c.ask(ctx, "SELECT pg_catalog.pg_backend_pid(), pg_catalog.current_setting('extra_float_digits')::int > 0")
	switch c.direct = row != nil && string(row[0]) == strconv.FormatUint(uint64(c.pg.PID()), 10); {
	case c.direct:
		_, err = c.ask(ctx, "SET extra_float_digits = 3")
	case row != nil && string(row[1]) == "f":
		c.settings = append(c.settings, [][]byte{[]byte("extra_float_digits"), []byte("3")})
	}
	return err
}

// ask runs a statement of the proxy's own, and returns its first row. It returns none if the server, which may only
// resemble PostgreSQL, does not know or allow what the statement uses.
func (c *conn) ask(ctx context.Context, sql string) ([][]byte, error) {
	result := c.pg.ExecParams(ctx, sql, nil, nil, nil, nil).Read()
	switch {
	case hasState(result.Err, syntaxOrAccess, featureNotSupported):
		return nil, nil
	case result.Err != nil || len(result.Rows) == 0:
		return nil, result.Err
	}
	return result.Rows[0], nil
}

// statementName depends on the text alone. Even in a session that is shared after all, a name cannot stand for other SQL.
func statementName(sql string) string {
	sum := sha256.Sum256([]byte(sql))
	return "cacheproxy_" + hex.EncodeToString(sum[:16])
}

func (c *conn) Query(ctx context.Context, s backend.Statement, into backend.RowSink) error {
	return c.query(ctx, s, into, true)
}

// query runs a statement. With mayBeStale, it tries once more if the prepared statement turns out to be out of date.
func (c *conn) query(ctx context.Context, s backend.Statement, into backend.RowSink, mayBeStale bool) (err error) {
	known := c.described[s.SQL(placeholder)]
	if known == nil {
		if known, err = c.describe(ctx, s); err != nil {
			return err
		}
	}
	if err := into.SetColumns(known.columns); err != nil {
		delete(c.described, known.sql) // so that a repaired table or view is noticed
		return err
	}
	err = c.fetch(ctx, known, s, into)
	if errors.Is(err, errNewParamType) && mayBeStale {
		return c.query(ctx, s, into, false)
	}
	if errors.Is(err, errNewType) {
		err = c.fetch(ctx, known, s, into)
	}
	if sqlState(err) == "" || into.HasRows() || !c.Usable() {
		return classify(err, s)
	}
	stale := mayBeStale && known.name != "" && hasState(err, unknownStatement, featureNotSupported)
	if stale && hasState(err, unknownStatement) {
		c.direct = false
		clear(c.described)
	}

	// If the statement cannot even be prepared now, its values are not to blame.
	current, describeErr := c.describe(ctx, s)
	switch {
	case describeErr != nil:
		return describeErr
	case stale || !slices.Equal(current.params, known.params): // a column or function has changed
		return c.query(ctx, s, into, false)
	case known.widen(s) != "" && !s.Batch && hasState(err, outOfRange, undefinedFunction):
		return nil // a cast or a function needs the narrow type, so there is no row
	}
	return classify(err, s)
}

// widen returns the statement's SQL with a cast on each number that is too large for its parameter's type, or "" if none is.
// As an int8 it is compared correctly, and so matches no row of an int4 column. For a write it must stay an error.
func (d *description) widen(s backend.Statement) string {
	tooLarge := func(i int) bool {
		n, oid := s.Args[i].Int, d.params[i]
		return !s.Write && (oid == pgtype.Int2OID && int64(int16(n)) != n || oid == pgtype.Int4OID && int64(int32(n)) != n)
	}
	for i := range s.Args {
		if tooLarge(i) {
			return s.SQL(func(n int) string {
				if tooLarge(n - 1) {
					return "(" + placeholder(n) + "::int8)"
				}
				return placeholder(n)
			})
		}
	}
	return ""
}

func valuesOf(s backend.Statement) [][]byte {
	values := make([][]byte, len(s.Args))
	for i, arg := range s.Args {
		if arg.Text != "" {
			values[i] = []byte(arg.Text)
		}
	}
	return values
}

func (d *description) send(p *pgconn.Pipeline, s backend.Statement) {
	if widened := d.widen(s); widened != "" || d.name == "" {
		p.SendQueryParams(cmp.Or(widened, d.sql), valuesOf(s), nil, nil, nil)
	} else {
		p.SendQueryPrepared(d.name, valuesOf(s), nil, nil)
	}
}

// exchange sends what queue adds in one transaction. The caller closes the pipeline.
func (c *conn) exchange(ctx context.Context, queue func(*pgconn.Pipeline)) (*pgconn.Pipeline, error) {
	p := c.pg.StartPipeline(ctx)
	for _, setting := range c.settings {
		p.SendQueryParams("SELECT set_config($1, $2, true)", setting, nil, nil, nil)
	}
	queue(p)
	err := p.Sync()
	for i := 0; err == nil && i < len(c.settings); i++ {
		_, err = p.GetResults()
	}
	if err != nil {
		_ = p.Close() // err is the cause of whatever it reports
	}
	return p, err
}

// nextResult closes the pipeline if it fails.
func nextResult[Result *pgconn.ResultReader | *pgconn.StatementDescription | *pgconn.CloseComplete](p *pgconn.Pipeline) (Result, error) {
	result, err := p.GetResults()
	if typed, ok := result.(Result); ok && err == nil {
		return typed, nil
	}
	_ = p.Close() // err is the cause of whatever it reports
	return nil, cmp.Or(err, errors.New("the server sent no result"))
}

// fetch runs a described statement. After an error of the sink it leaves the remaining rows unread, and the connection unusable.
func (c *conn) fetch(ctx context.Context, known *description, s backend.Statement, into backend.RowSink) error {
	// A prepared statement keeps its parameters' types through ALTER TABLE, but a key compares differently as citext than as
	// text, or as a timestamp than as a date. So the server parses the query again, and the types are compared.
	// Parsing locks the tables until the end of the transaction, so no ALTER can come in between.
	recheck := known.name != "" && hasText(s)
	p, err := c.exchange(ctx, func(p *pgconn.Pipeline) {
		if recheck {
			p.SendPrepare("", known.sql, nil)
		}
		known.send(p, s)
	})
	if err == nil && recheck {
		err = c.compareParams(p, known)
	}
	if err != nil {
		return err
	}
	return c.readRows(ctx, p, known.columns, into)
}

func hasText(s backend.Statement) bool {
	return slices.ContainsFunc(s.Args, func(arg policy.Arg) bool { return arg.Type == policy.Text })
}

// compareParams reads a description, and closes the pipeline unless its parameters are as known.
func (c *conn) compareParams(p *pgconn.Pipeline, known *description) error {
	current, err := nextResult[*pgconn.StatementDescription](p)
	if err != nil || slices.Equal(current.ParamOIDs, known.params) {
		return err
	}
	delete(c.described, known.sql)
	_ = p.Close() // the outdated statement may well have failed
	return errNewParamType
}

// readRows reads the last result of a pipeline. It fails with errNewType, before any row, if it has had to look up a column's type.
func (c *conn) readRows(ctx context.Context, p *pgconn.Pipeline, expected []string, into backend.RowSink) error {
	rows, err := nextResult[*pgconn.ResultReader](p)
	if err != nil {
		return err
	}
	fields := rows.FieldDescriptions()
	readers, known := c.types.readers(fields)
	if !known {
		fields = slices.Clone(fields)
		return cmp.Or(p.Close(), c.types.lookUp(ctx, c.pg, fields), errNewType)
	}
	if !slices.EqualFunc(fields, expected, func(field pgconn.FieldDescription, name string) bool { return field.Name == name }) {
		clear(c.described)
		if err := into.SetColumns(columnNames(fields)); err != nil {
			return err
		}
	}
	cells := make([]backend.Cell, len(fields))
	for rows.NextRow() {
		for i, value := range rows.Values() {
			if cells[i], err = readers[i].read(value); err != nil {
				return backend.Reject(fmt.Errorf("column %q: %w", fields[i].Name, err))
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
	d := &description{sql: s.SQL(placeholder)}
	delete(c.described, d.sql)
	// A prepared statement keeps its parameters' types through ALTER TABLE, and a write would store values by those.
	if c.direct && !s.Write && !relativeTime.MatchString(d.sql) {
		d.name = statementName(d.sql)
	}
	statement, err := c.prepare(ctx, d.name, d.sql, nil)
	if err != nil {
		return nil, err
	}
	for i, arg := range s.Args {
		if arg.Type == policy.UUID && statement.ParamOIDs[i] == pgtype.ByteaOID {
			return nil, fmt.Errorf("a uuid's text does not match its bytes in a bytea: write uuid_send(:%s) in place of :%[1]s", arg.Name)
		}
	}
	d.params, d.columns = statement.ParamOIDs, columnNames(statement.Fields)
	c.described[d.sql] = d
	return d, nil
}

// prepare has the server infer the parameters' types, unless they are given.
func (c *conn) prepare(ctx context.Context, name, sql string, params []uint32) (*pgconn.StatementDescription, error) {
	p, err := c.exchange(ctx, func(p *pgconn.Pipeline) {
		if name != "" {
			p.SendDeallocate(name)
		}
		p.SendPrepare(name, sql, params)
	})
	if err == nil && name != "" {
		_, err = nextResult[*pgconn.CloseComplete](p)
	}
	if err != nil {
		return nil, err
	}
	statement, err := nextResult[*pgconn.StatementDescription](p)
	if err != nil {
		return nil, err
	}
	return statement, cmp.Or(p.Close(), c.types.lookUp(ctx, c.pg, statement.Fields))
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

// serverStateQuery identifies a server by its start time. The system identifier would not do, since a standby has its
// primary's. Nor would the address, since behind a pooler on its own host each server has the same.
// transaction_read_only is on for a standby, and also for a read-only role.
const serverStateQuery = `SELECT extract(epoch FROM pg_catalog.pg_postmaster_start_time()), pg_catalog.current_setting('transaction_read_only')`

func (c *conn) Server(ctx context.Context) (backend.Server, error) {
	row, err := c.ask(ctx, serverStateQuery)
	if row == nil {
		return backend.Server{}, err
	}
	return serverOf(row), nil
}

// serverOf reads the answer to serverStateQuery.
func serverOf(row [][]byte) backend.Server {
	started, readOnly := string(row[0]), string(row[1])
	return backend.Server{ID: started, ReadOnly: readOnly == "on"}
}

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
