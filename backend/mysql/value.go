package mysql

import (
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	protocol "github.com/go-mysql-org/go-mysql/mysql"
	"github.com/go-mysql-org/go-mysql/replication"
	"github.com/google/uuid"
	"golang.org/x/text/encoding/charmap"

	"github.com/cacheproxy/cacheproxy/backend"
)

// column is what it takes to print a value of the log, which has no signs, labels or character sets.
type column struct {
	name      string
	sqlType   string
	typeName  string // without its length or attributes
	unsigned  bool
	charset   string
	collation string
	invisible bool // so that * leaves it out
	generated bool
	labels    []string // of an ENUM, from its value 0 on
}

var (
	integerBits = map[string]int{"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64, "bit": 64, "year": 64}
	textTypes   = []string{"char", "varchar", "tinytext", "text", "mediumtext", "longtext"}
	// The library prints these as the server does.
	printedTypes = []string{"decimal", "date", "datetime", "time"}
	// These character sets do not spell ASCII as ASCII.
	wideCharsets = []string{"ucs2", "utf16", "utf16le", "utf32", "swe7"}
	labelSyntax  = regexp.MustCompile(`'((?:[^']|'')*)'`)
)

func newColumn(name, sqlType, collation, extra string) column {
	c := column{name: name, sqlType: sqlType, collation: collation, typeName: sqlType[:strings.IndexAny(sqlType+" ", "( ")]}
	c.unsigned = strings.Contains(sqlType, " unsigned") || c.typeName == "bit"
	c.generated, c.invisible = strings.Contains(extra, " GENERATED"), strings.Contains(extra, "INVISIBLE")
	c.charset, _, _ = strings.Cut(collation, "_")
	if c.typeName == "enum" {
		c.labels = []string{""}
		for _, match := range labelSyntax.FindAllStringSubmatch(sqlType, -1) {
			c.labels = append(c.labels, strings.ReplaceAll(match[1], "''", "'"))
		}
	}
	return c
}

// printable reports whether the column's values can be part of a key.
func (c column) printable() bool {
	return integerBits[c.typeName] > 0 || c.typeName == "enum" || c.typeName == "uuid" || slices.Contains(printedTypes, c.typeName) ||
		slices.Contains(textTypes, c.typeName) && !slices.Contains(wideCharsets, c.charset)
}

// fits reports whether the log's type could be this column's.
func (c column) fits(logType byte) bool {
	bits := map[byte]int{
		protocol.MYSQL_TYPE_TINY: 8, protocol.MYSQL_TYPE_SHORT: 16, protocol.MYSQL_TYPE_INT24: 24, protocol.MYSQL_TYPE_LONG: 32,
		protocol.MYSQL_TYPE_LONGLONG: 64, protocol.MYSQL_TYPE_BIT: 64, protocol.MYSQL_TYPE_YEAR: 64,
	}
	return bits[logType] == integerBits[c.typeName]
}

// fits reports whether the log's rows have the table's columns. More may follow, which the server hides.
func (t *table) fits(logged *replication.TableMapEvent) bool {
	return len(t.columns) > 0 && len(logged.ColumnType) >= len(t.columns) &&
		slices.EqualFunc(t.columns, logged.ColumnType[:len(t.columns)], column.fits)
}

// rowImage is one version of a row, as the library decodes it.
type rowImage struct {
	values  []any
	skipped []int
}

func (r *rowImage) has(i int) bool { return !slices.Contains(r.skipped, i) }

// unassigned reports whether the image after an UPDATE says, by leaving a column out, that it is as it was.
// MariaDB also leaves out a generated column that has changed.
func (t *table) unassigned(after *rowImage, i int) bool {
	return !after.has(i) && !t.columns[i].generated
}

func (t *table) value(row *rowImage, i int) backend.RowValue {
	if !row.has(i) {
		return backend.RowValue{}
	}
	c := t.columns[i]
	switch v := row.values[i].(type) {
	case nil:
		return backend.RowValue{Kind: backend.NullValue}
	case *replication.JsonDiff:
		return backend.RowValue{}
	case int8, int16, int32, int64, int:
		return c.integer(reflect.ValueOf(v).Int())
	case string:
		return c.text(v)
	case []byte:
		return c.text(string(v))
	}
	return opaque(fmt.Sprint(row.values[i]))
}

func printed(text string) backend.RowValue {
	return backend.RowValue{Kind: backend.TextValue, Text: text}
}
func opaque(text string) backend.RowValue {
	return backend.RowValue{Kind: backend.OpaqueValue, Text: text}
}

func (c column) integer(n int64) backend.RowValue {
	switch bits := integerBits[c.typeName]; {
	case bits > 0 && c.unsigned:
		return printed(strconv.FormatUint(uint64(n)<<(64-bits)>>(64-bits), 10))
	case bits > 0:
		return printed(strconv.FormatInt(n, 10))
	case 0 <= n && n < int64(len(c.labels)) && !strings.ContainsAny(c.labels[n], `?\`): // SHOW prints ? or \ in place of some characters.
		return printed(c.labels[n])
	}
	return opaque(strconv.FormatInt(n, 10))
}

func (c column) text(raw string) backend.RowValue {
	switch {
	case !c.printable():
		return opaque(raw)
	case c.typeName == "uuid":
		var id uuid.UUID
		copy(id[:], raw) // the log drops zeros at the end
		return printed(id.String())
	case strings.HasPrefix(c.charset, "utf8") || isASCII(raw):
		return printed(raw)
	case c.charset == "latin1":
		if text, err := charmap.Windows1252.NewDecoder().String(raw); err == nil && !strings.ContainsRune(text, utf8.RuneError) {
			return printed(text)
		}
	}
	return opaque(raw)
}

// row converts the images of a change. before is nil for an INSERT, and after for a DELETE.
func (t *table) row(indexes map[string]int, before, after *rowImage) (row backend.Row) {
	values := func(image *rowImage) map[string]backend.RowValue {
		if image == nil {
			return nil
		}
		values := make(map[string]backend.RowValue, len(indexes))
		for name, i := range indexes {
			values[name] = t.value(image, i)
		}
		return values
	}
	row.Old, row.New = values(before), values(after)
	for name, i := range indexes {
		if before != nil && after != nil && t.unassigned(after, i) {
			row.New[name] = row.Old[name]
			if !before.has(i) {
				row.New[name] = backend.RowValue{Kind: backend.UnchangedValue}
			}
		}
	}
	return row
}
