package backend

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"

	"github.com/cacheproxy/cacheproxy/policy"
)

// sqlDriverConn is what both the MySQL and the SQLite driver's connections can do.
type sqlDriverConn interface {
	driver.Conn
	driver.ConnPrepareContext
	driver.QueryerContext
	driver.Validator
}

// driverConn is the part of a connection that is the same for every database/sql driver.
type driverConn struct {
	conn       sqlDriverConn
	statements map[string]driver.Stmt // by SQL
	// toCell converts a value that is not NULL, given the name of its column's type.
	toCell func(value driver.Value, typeName string) cell
	// abandon disposes of rows that will not be read to their end.
	abandon func(driver.Rows)
}

func connect(ctx context.Context, connector driver.Connector) (driverConn, error) {
	conn, err := connector.Connect(ctx)
	if err != nil {
		return driverConn{}, err
	}
	return driverConn{conn: conn.(sqlDriverConn), statements: map[string]driver.Stmt{}}, nil
}

func (c *driverConn) query(ctx context.Context, s statement, into sink) (err error) {
	values := make([]driver.NamedValue, len(s.args))
	for i, arg := range s.args {
		values[i].Ordinal = i + 1
		switch {
		case arg == policy.Arg{}:
		case arg.Type == policy.Int:
			values[i].Value = arg.Int
		default:
			values[i].Value = arg.Text
		}
	}
	sql := s.sql(questionMark)
	prepared, ok := c.statements[sql]
	if !ok {
		if prepared, err = c.conn.PrepareContext(ctx, sql); err != nil {
			return err
		}
		c.statements[sql] = prepared
	}
	rows, err := prepared.(driver.StmtQueryContext).QueryContext(ctx, values)
	if err != nil {
		delete(c.statements, sql) // the statement itself may be what is out of date
		_ = prepared.Close()
		return err
	}
	if err := c.read(rows, into); err != nil {
		c.abandon(rows)
		return err
	}
	return rows.Close()
}

func (c *driverConn) read(rows driver.Rows, into sink) error {
	columns := rows.Columns()
	if err := into.setColumns(columns); err != nil {
		return err
	}
	types := make([]string, len(columns))
	for i := range types {
		types[i] = rows.(driver.RowsColumnTypeDatabaseTypeName).ColumnTypeDatabaseTypeName(i)
	}
	values, cells := make([]driver.Value, len(columns)), make([]cell, len(columns))
	for {
		if err := rows.Next(values); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		for i, value := range values {
			if cells[i] = (cell{}); value != nil {
				cells[i] = c.toCell(value, types[i])
			}
		}
		if err := into.addRow(cells); err != nil {
			return err
		}
	}
}

func (c *driverConn) check(ctx context.Context, q policy.Query, _ sink) error {
	prepared, err := c.conn.PrepareContext(ctx, nullStatement(q).sql(questionMark))
	if err != nil {
		return err
	}
	return prepared.Close()
}

func columnsByRunning(ctx context.Context, conn connection, q policy.Query) ([]string, error) {
	var names columnNames
	err := conn.query(ctx, nullStatement(q), &names)
	return names, err
}

// columnNames is a sink that drops the rows.
type columnNames []string

func (c *columnNames) setColumns(names []string) error { *c = names; return nil }
func (*columnNames) addRow([]cell) error               { return nil }
func (*columnNames) hasRows() bool                     { return false }

// queryText runs a statement of our own, and returns its first value, or "" if it has no row.
func (c *driverConn) queryText(ctx context.Context, sql string) (string, error) {
	rows, err := c.conn.QueryContext(ctx, sql, nil)
	if err != nil {
		return "", err
	}
	defer rows.Close()
	values := make([]driver.Value, 1)
	if err := rows.Next(values); errors.Is(err, io.EOF) {
		return "", nil
	} else if err != nil {
		return "", err
	}
	return string(plainCell(values[0]).bytes), nil
}

// plainCell converts a value whose Go type says all there is to know.
func plainCell(value driver.Value) cell {
	switch v := value.(type) {
	case int64:
		return intCell(v)
	case bool:
		return boolCell(v)
	case float32:
		return floatCell(v)
	case float64:
		return floatCell(v)
	case []byte:
		return cell{binaryKind, v}
	}
	return cell{textKind, fmt.Append(nil, value)}
}
