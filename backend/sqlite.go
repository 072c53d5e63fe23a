package backend

import (
	"context"
	"database/sql/driver"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"time"

	"modernc.org/libc"
	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"

	"github.com/cacheproxy/cacheproxy/policy"
)

func sqliteDialer(source *policy.Source) (dialFunc, error) {
	path, err := filepath.Abs(strings.TrimPrefix(source.URL, "sqlite:"))
	if err != nil {
		return nil, err
	}
	// Without mode=rw, a missing file would be created. A reader waits out a writer's lock for as
	// long as anyone waits for the reader.
	connector, err := sqlite.NewConnector(fmt.Sprintf("file:%s?mode=rw&_pragma=busy_timeout(%d)",
		url.PathEscape(filepath.ToSlash(path)), source.Timeout.Milliseconds()+1))
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context) (connection, error) {
		file, err := os.Stat(path)
		if err != nil {
			return nil, err
		}
		conn, err := connect(ctx, connector)
		if err != nil {
			return nil, err
		}
		conn.toCell = sqliteCell
		conn.abandon = func(rows driver.Rows) { _ = rows.Close() }
		return &sqliteConn{driverConn: conn, path: path, file: file}, nil
	}, nil
}

type sqliteConn struct {
	driverConn
	path string
	file os.FileInfo // what path was when it was opened
}

// query interrupts the statement when ctx ends, which the driver does only up to the first row.
func (c *sqliteConn) query(ctx context.Context, s statement, into sink) error {
	interrupted := make(chan struct{})
	// The driver has no accessor for its handle. Interrupting is the one call on it that SQLite
	// allows from another thread, as long as the handle is open.
	handle := uintptr(reflect.ValueOf(c.conn).Elem().FieldByName("db").Uint())
	stop := context.AfterFunc(ctx, func() {
		defer close(interrupted)
		thread := libc.NewTLS()
		defer thread.Close()
		sqlite3.Xsqlite3_interrupt(thread, handle)
	})
	defer func() {
		if !stop() {
			<-interrupted
		}
	}()
	return c.driverConn.query(ctx, s, into)
}

func (c *sqliteConn) columns(ctx context.Context, q policy.Query) ([]string, error) {
	return columnsByRunning(ctx, c, q)
}

// ping reads the file, which SELECT 1 would not.
func (c *sqliteConn) ping(ctx context.Context) error {
	_, err := c.queryText(ctx, "PRAGMA schema_version")
	return err
}

// usable is false once the file has been replaced: the connection would go on reading the old one.
func (c *sqliteConn) usable() bool {
	file, err := os.Stat(c.path)
	return err == nil && os.SameFile(file, c.file) && c.conn.IsValid()
}

func (c *sqliteConn) close() {
	for _, statement := range c.statements {
		_ = statement.Close()
	}
	_ = c.conn.Close()
}

// sqliteCell follows the column's declared type only if the value fits it, since SQLite stores
// anything in any column.
func sqliteCell(value driver.Value, declared string) cell {
	if t, ok := value.(time.Time); ok {
		if declared == "DATE" && t.Equal(t.Truncate(24*time.Hour)) {
			return cell{textKind, t.UTC().AppendFormat(nil, time.DateOnly)}
		}
		return timeCell(t)
	}
	c := plainCell(value)
	switch declared {
	case "BOOL", "BOOLEAN":
		if value == int64(0) || value == int64(1) {
			return boolCell(value == int64(1))
		}
	case "JSON", "JSONB":
		if document := jsonOrText(c.bytes); document.kind == jsonKind {
			return document
		}
	}
	return c
}
