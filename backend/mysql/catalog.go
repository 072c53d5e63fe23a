package mysql

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/feedtext"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// tableName is spelled as the server compares it.
type tableName struct{ database, table string }

func (n tableName) String() string { return quoteName(n.database) + "." + quoteName(n.table) }

func (n tableName) errNoDatabase() error {
	return fmt.Errorf("table %s is in no database: name one in the source's url, or write it before the table", quoteName(n.table))
}

func quoteName(name string) string { return "`" + strings.ReplaceAll(name, "`", "``") + "`" }

const nameSyntax = "`(?:[^`]|``)+`" // as SHOW CREATE TABLE prints one

var namePart = regexp.MustCompile("\"(?:[^\"]|\"\")+\"|`(?:[^`]|``)+`|[^., ]+")

// splitNames unquotes the names in a list, or the parts of a qualified name.
func splitNames(text string) []string {
	names := namePart.FindAllString(text, -1)
	for i, name := range names {
		if quote := name[:1]; quote == `"` || quote == "`" {
			names[i] = strings.ReplaceAll(name[1:len(name)-1], quote+quote, quote)
		}
	}
	return names
}

func (s *server) resolve(text, database string) tableName {
	parts := append([]string{database}, splitNames(text)...)
	return tableName{s.fold(parts[len(parts)-2]), s.fold(parts[len(parts)-1])}
}

// table is a followed table, or one whose changes cascade into such a table.
type table struct {
	name        tableName
	denied      bool
	locked      bool // a lock kept its definition from being read
	outdated    bool // a statement in the log may have changed its definition since it was read
	isView      bool
	versioned   bool     // MariaDB keeps its history, and logs a DELETE as an UPDATE
	columns     []column // none if it is denied, locked or missing
	compressed  []int    // the indexes of those that MariaDB compresses
	foreignKeys []foreignKey
	created     string // by SHOW CREATE TABLE, less the counter of AUTO_INCREMENT
	definition  string // a hash of its columns and foreign keys

	readers  []rowReader
	cascades []cascade
	children []*link
}

// rules returns the rules that a change to the table's rows can reach.
func (t *table) rules() (rules []*policy.Rule) {
	for _, reader := range t.readers {
		rules = append(rules, reader.Rule)
	}
	for _, c := range t.cascades {
		rules = append(rules, c.rule)
	}
	return rules
}

// columnIndex returns -1 if there is no such column.
func (t *table) columnIndex(name string) int {
	return slices.IndexFunc(t.columns, func(c column) bool { return strings.EqualFold(c.name, name) })
}

// column returns the zero column if there is none of that name.
func (t *table) column(name string) column {
	if i := t.columnIndex(name); i >= 0 {
		return t.columns[i]
	}
	return column{}
}

// indexesOf leaves out the names that the table lacks.
func (t *table) indexesOf(names []string) map[string]int {
	indexes := map[string]int{}
	for _, name := range names {
		if i := t.columnIndex(name); i >= 0 {
			indexes[name] = i
		}
	}
	return indexes
}

// rowReader applies a trigger to the rows of its table.
type rowReader struct {
	backend.Trigger
	indexes map[string]int // the place in a row of each of the trigger's columns that the table has
}

func newRowReader(t *table, trigger backend.Trigger) (rowReader, error) {
	reader := rowReader{trigger, t.indexesOf(trigger.RowColumns())}
	bits := slices.DeleteFunc(trigger.KeyColumns(), func(name string) bool { return t.column(name).typeName != "bit" })
	if trigger.Lookup == nil || len(bits) == 0 {
		return reader, nil
	}
	// A lookup's values are bound as text, which an index on a BIT column would take for the bits themselves.
	// Without CONCAT, MySQL would make a signed number of it first.
	lookup, err := trigger.Lookup.Replace(bits, func(name string) string { return " CAST(CONCAT(:" + name + ") AS UNSIGNED)" })
	reader.Lookup = &lookup
	return reader, err
}

// catalog is the tables' definitions as they are now. The log does not name columns, so its rows are decoded by the catalog.
// Rows from before an ALTER may be misread, which is harmless: the ALTER comes after them, and clears their rules.
type catalog struct {
	tables map[tableName]*table
	order  []*table // as they were found
	views  map[tableName][]*policy.Rule
	// unlogged is what [server.unlogged] gave. It is part of the hash so that a follower clears the rules
	// if the server has replicated changes without logging them.
	unlogged string
}

// readCatalog reads the triggers' tables, and those that cascade into them. before has the tables of the last catalog, or is nil.
func readCatalog(ctx context.Context, conn *session, s *server, triggers []backend.Trigger, before map[tableName]*table) (*catalog, error) {
	c := &catalog{tables: map[tableName]*table{}, views: map[tableName][]*policy.Rule{}, unlogged: s.unlogged()}
	find := func(name tableName) (t *table, err error) {
		if t = c.tables[name]; t == nil {
			t, err = rereadTable(ctx, conn, s, name, before[name])
			c.tables[name], c.order = t, append(c.order, t)
		}
		return t, err
	}
	for _, trigger := range triggers {
		t, err := find(s.resolve(trigger.Table, conn.config.DBName))
		if err != nil {
			return nil, err
		}
		reader, err := newRowReader(t, trigger)
		if err != nil {
			return nil, err
		}
		t.readers = append(t.readers, reader)
		for _, view := range trigger.Views {
			name := s.resolve(view, conn.config.DBName)
			c.views[name] = append(c.views[name], trigger.Rule)
		}
		if err := addCascades(t, cascade{rule: trigger.Rule, onDelete: true}, true, find); err != nil {
			return nil, err
		}
	}
	for _, child := range c.order {
		for _, key := range child.foreignKeys {
			if parent := c.tables[key.parent]; parent != nil && key.onDelete+key.onUpdate != "" {
				parent.children = append(parent.children, newLink(parent, child, key))
			}
		}
	}
	return c, nil
}

// openQuery gives up after 50 ms on a table that cannot be opened. SHOW has no limit below a second.
const openQuery = "/*M! SET STATEMENT max_statement_time = 0.05 FOR */ SELECT /*+ MAX_EXECUTION_TIME(50) */ 1 FROM %s LIMIT 0"

func isLocked(ctx context.Context, conn *session, name tableName) bool {
	_, err := conn.query(ctx, fmt.Sprintf(openQuery, name))
	return slices.Contains([]uint16{errLockTimeout, errStatementTime, errExecutionTime}, errorNumber(err))
}

// rereadTable keeps the last definition of a table that is locked, as by FLUSH TABLES behind a long SELECT. Waiting would
// hold up the other tables' changes. If the definition later turns out to have changed, the table's rules are cleared then.
func rereadTable(ctx context.Context, conn *session, s *server, name tableName, before *table) (*table, error) {
	if before == nil || before.outdated {
		return readTable(ctx, conn, s, name)
	}
	if !isLocked(ctx, conn, name) {
		if t, err := readTable(ctx, conn, s, name); err != nil || !t.locked {
			return t, err
		}
	}
	kept := *before
	kept.readers, kept.cascades, kept.children = nil, nil, nil
	return &kept, nil
}

// alterPause is the time between tries to read the definition of a table that is being altered.
const alterPause = 20 * time.Millisecond

func readTable(ctx context.Context, conn *session, s *server, name tableName) (*table, error) {
	t := &table{name: name}
	if name.database == "" {
		return t, nil
	}
	var columns [][]string
	created, err := conn.query(ctx, "SHOW CREATE TABLE "+name.String())
	if err == nil {
		columns, err = conn.query(ctx, "SHOW FULL COLUMNS FROM "+name.String())
	}
	if number := errorNumber(err); number == errBeingAltered {
		// Failing would restart the feed, and clear every rule of the source.
		if !wake.Sleep(ctx, alterPause) {
			return nil, ctx.Err()
		}
		return readTable(ctx, conn, s, name)
	} else if number == errTableDenied || number == errNoTable || number == errNoDatabase || number == errLockTimeout {
		t.denied, t.locked = number == errTableDenied, number == errLockTimeout
		return t, nil
	} else if err != nil {
		return nil, err
	}
	sql := created[0][1]
	t.created = withoutCounter(sql)
	t.isView, t.versioned = len(created[0]) > 2, strings.Contains(sql, " WITH SYSTEM VERSIONING")
	t.foreignKeys = parseForeignKeys(sql, s, name.database)
	parts := []string{fmt.Sprint(t.foreignKeys, t.versioned)}
	for i, row := range columns {
		field, sqlType, collation, extra := row[0], row[1], row[2], row[6]
		if strings.HasSuffix(sqlType, compressedMark) {
			t.compressed = append(t.compressed, i)
		}
		t.columns, parts = append(t.columns, newColumn(field, sqlType, collation, extra)), append(parts, field, sqlType, collation)
	}
	t.definition = feedtext.Hash(parts...)
	return t, nil
}

var counterSyntax = regexp.MustCompile(`(\n\)[^\n]* ENGINE=\w+) AUTO_INCREMENT=\d+`)

func withoutCounter(created string) string { return counterSyntax.ReplaceAllString(created, "$1") }

func (c *catalog) hash() string {
	parts := strings.Fields(c.unlogged)
	for _, t := range c.order {
		parts = append(parts, t.name.String(), t.definition)
	}
	return feedtext.Hash(parts...)
}
