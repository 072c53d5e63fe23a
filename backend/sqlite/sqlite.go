// Package sqlite is the driver for SQLite files.
package sqlite

import (
	"cmp"
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/cell"
	"github.com/cacheproxy/cacheproxy/backend/internal/sqlconn"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Driver implements [backend.Driver].
type Driver struct{}

// Feed returns nil: SQLite tells no other process of its changes.
func (Driver) Feed(*policy.Source, []backend.Trigger) backend.Feed { return nil }

// Dialer opens whichever file is at the source's path at the time.
func (Driver) Dialer(source *policy.Source) (backend.Dialer, error) {
	path, err := filepath.Abs(strings.TrimPrefix(source.URL, "sqlite:"))
	if err != nil {
		return nil, err
	}
	// Without mode=rw, a missing file would be created. A query waits for a writer's lock until its own timeout.
	// SQLite's limit is well past that, because it counts a sleep in full even when a signal cuts it short.
	connector, err := sqlite.NewConnector(fmt.Sprintf("file:%s?mode=rw&_pragma=busy_timeout(%d)",
		url.PathEscape(filepath.ToSlash(path)), (source.Timeout + backend.CloseTimeout).Milliseconds()))
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context) (backend.Conn, error) {
		file, err := os.Stat(path)
		if err != nil {
			return nil, err
		}
		c := &conn{path: path, file: file}
		if c.Conn, err = sqlconn.Connect(ctx, connector, c); err != nil {
			return nil, err
		}
		return c, nil
	}, nil
}

type conn struct {
	*sqlconn.Conn
	path string
	file os.FileInfo // what path was when it was opened
}

// Query has SQLite compute a whole result before its first row, because the library lets a context
// interrupt a statement only until that row.
//
// An int is bound as a number. SQLite converts that to text for a TEXT column but not for an expression, so
// lower(code) = :id finds no row unless the query has CAST(:id AS TEXT). No cast suits every query: that one would miss
// the real 7.0 and the numbers in a column with no type, and a cast to INTEGER would make 42 find '042'.
func (c *conn) Query(ctx context.Context, s backend.Statement, into backend.RowSink) error {
	if s.Write || !s.Query.IsSelect() {
		return c.Run(ctx, s.SQL(sqlconn.Placeholder), s, into)
	}
	s.Query = s.Query.Trimmed()
	sql := s.SQL(sqlconn.Placeholder)
	return c.Run(ctx, "WITH cacheproxy_rows AS MATERIALIZED ("+sql+") SELECT * FROM cacheproxy_rows", s, ownNames{into, c.Driver.(describer), sql})
}

// describer is the library's documented way to learn a query's columns.
type describer interface {
	ColumnInfo(query string) ([]sqlite.ColumnInfo, error)
}

// ownNames gives a sink the column names of the query as written, since the WITH around it renames some columns.
type ownNames struct {
	backend.RowSink
	conn describer
	sql  string
}

func (o ownNames) SetColumns([]string) error {
	columns, err := o.conn.ColumnInfo(o.sql)
	if err != nil {
		return err
	}
	names := make([]string, len(columns))
	for i, column := range columns {
		names[i] = column.Name
	}
	return o.RowSink.SetColumns(names)
}

// Ping reads the file, which SELECT 1 would not.
func (c *conn) Ping(ctx context.Context) error {
	_, err := c.QueryText(ctx, "PRAGMA schema_version")
	return err
}

func (*conn) Server(context.Context) (backend.Server, error) { return backend.Server{}, nil }

// Usable is false once the file has been replaced: the connection would go on reading the old one.
func (c *conn) Usable() bool {
	file, err := os.Stat(c.path)
	return err == nil && os.SameFile(file, c.file) && c.Driver.IsValid()
}

func (*conn) Reusable(backend.Statement) bool { return true }

func (*conn) Abandon(rows driver.Rows) { _ = rows.Close() }

// Rejects does not blame a write's values for the general SQLITE_ERROR, since a missing table gives that code too.
func (*conn) Rejects(err error, s backend.Statement) bool {
	failure, ok := errors.AsType[*sqlite.Error](err)
	if !ok {
		return false
	}
	code := failure.Code() & 0xff
	return code == sqlite3.SQLITE_CONSTRAINT || code == sqlite3.SQLITE_MISMATCH || code == sqlite3.SQLITE_TOOBIG ||
		code == sqlite3.SQLITE_ERROR && !s.Write
}

func (*conn) ColumnTypeQuery(schema, table, column string) string {
	return fmt.Sprintf("SELECT type FROM pragma_table_info('%s', '%s') WHERE name = '%s' COLLATE NOCASE", table, cmp.Or(schema, "main"), column)
}

// Cell follows the column's declared type only if the value fits it, since SQLite stores anything in any column.
func (*conn) Cell(value driver.Value, declared string) backend.Cell {
	if t, ok := value.(time.Time); ok {
		if declared == "DATE" && t.Equal(t.Truncate(24*time.Hour)) {
			return cell.Text(t.UTC().AppendFormat(nil, time.DateOnly))
		}
		return cell.Time(t)
	}
	plain := sqlconn.PlainCell(value)
	switch declared {
	case "BOOL", "BOOLEAN":
		if value == int64(0) || value == int64(1) {
			return cell.Bool(value == int64(1))
		}
	case "JSON", "JSONB":
		if document := cell.JSONOrText(plain.Bytes); document.Kind == backend.JSON {
			return document
		}
	}
	return plain
}
