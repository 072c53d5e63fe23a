package mysql

import (
	"context"
	"database/sql/driver"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/cell"
	"github.com/cacheproxy/cacheproxy/backend/internal/sqlconn"
	"github.com/cacheproxy/cacheproxy/policy"
)

var errColumnsChanged = errors.New("the query's columns have just changed")

// jsonColumns says which columns of a statement are JSON on MariaDB, which sends them as text.
type jsonColumns struct {
	indexes []int
	count   int      // of all columns
	names   []string // as they were in the statement's first result
	found   time.Time
}

// jsonColumnsOf returns nil if there is nothing to mark.
func (c *conn) jsonColumnsOf(ctx context.Context, s backend.Statement) (_ *jsonColumns, err error) {
	if !c.mariaDB || s.Write || !s.Query.IsSelect() {
		return nil, nil
	}
	sql := s.SQL(sqlconn.Placeholder)
	columns := c.json[sql]
	if columns == nil || time.Since(columns.found) > typesLife {
		if columns, err = c.findJSONColumns(ctx, s); errorNumber(err) == errParse || errorNumber(err) == errDuplicateColumn {
			return nil, nil // not every query can be a subquery
		} else if err != nil {
			return nil, err
		}
		c.json[sql] = columns
	}
	return columns, nil
}

func (j *jsonColumns) onTheWayTo(into backend.RowSink) backend.RowSink {
	if j == nil {
		return into
	}
	return jsonSink{into, j}
}

// findJSONColumns asks the server, without running the query. The library does not read the metadata in
// which MariaDB marks JSON. But JSON_ARRAY nests a JSON value and quotes any other, and COALESCE of a
// column and a JSON value is JSON only if the column is.
func (c *conn) findJSONColumns(ctx context.Context, s backend.Statement) (*jsonColumns, error) {
	s.Query = s.Query.Trimmed()
	// The optimizer evaluates a derived table that has at most one row. With NULL for the key, or LIMIT 0, it has none.
	s.Args = make([]policy.Arg, len(s.Args))
	noRows := "(" + s.SQL(sqlconn.Placeholder) + ") LIMIT 0"
	if s.Query.Verb() == "with" { // MariaDB does not allow WITH in bare parentheses.
		noRows = "SELECT * FROM (" + s.SQL(sqlconn.Placeholder) + ") cacheproxy_query LIMIT 0"
	}
	var types []string
	err := c.Rows(ctx, noRows, s, func(rows driver.Rows) error {
		types = sqlconn.ColumnTypes(rows)
		return nil
	})
	if err != nil {
		return nil, err
	}
	columns := &jsonColumns{count: len(types), found: time.Now()}
	if !slices.ContainsFunc(types, isText) {
		return columns, nil
	}
	names, tests := make([]string, len(types)), make([]string, len(types))
	for i, typeName := range types {
		names[i], tests[i] = fmt.Sprint("c", i), "NULL"
		if isText(typeName) {
			tests[i] = "COALESCE(" + names[i] + ", JSON_ARRAY())"
		}
	}
	sql := fmt.Sprintf("WITH cacheproxy_rows (%s) AS (%s) SELECT JSON_ARRAY(%s) FROM (SELECT 1) one LEFT JOIN cacheproxy_rows ON FALSE",
		strings.Join(names, ", "), noRows, strings.Join(tests, ", "))
	return columns, c.Rows(ctx, sql, s, func(rows driver.Rows) error {
		text, err := sqlconn.FirstText(rows)
		if err != nil {
			return err
		}
		var results []json.RawMessage
		err = json.Unmarshal([]byte(text), &results)
		for i, result := range results {
			if string(result) == "[]" {
				columns.indexes = append(columns.indexes, i)
			}
		}
		return err
	})
}

func isText(typeName string) bool {
	return strings.HasSuffix(typeName, "TEXT") || typeName == "VARCHAR"
}

// jsonSink marks the JSON cells on their way to a sink.
type jsonSink struct {
	backend.RowSink
	columns *jsonColumns
}

func (j jsonSink) SetColumns(names []string) error {
	if j.columns.names == nil {
		j.columns.names = names
	}
	if len(names) != j.columns.count || !slices.Equal(names, j.columns.names) {
		return errColumnsChanged // this ends the connection, so the query is run again on a new one
	}
	return j.RowSink.SetColumns(names)
}

func (j jsonSink) AddRow(cells []backend.Cell) error {
	for _, i := range j.columns.indexes {
		if cells[i].Kind == backend.Text {
			cells[i] = cell.JSONOrText(cells[i].Bytes)
		}
	}
	return j.RowSink.AddRow(cells)
}
