package mysql

import (
	"compress/flate"
	"io"
	"slices"
	"strings"

	protocol "github.com/go-mysql-org/go-mysql/mysql"
	"github.com/go-mysql-org/go-mysql/replication"
)

// compressedMark ends the type of a column that MariaDB compresses.
const compressedMark = " COMPRESSED*/"

// maxExpanded bounds a compressed value that is to be part of a key.
const maxExpanded = 1 << 20

// plainTypes maps the log's types for compressed columns to the plain types with the same layout. The library knows only the latter.
var plainTypes = map[byte]byte{140: protocol.MYSQL_TYPE_BLOB, 141: protocol.MYSQL_TYPE_VARCHAR}

// usePlainTypes overwrites the types of compressed columns, and so the bytes that the event was parsed from. It reports whether there were any.
func usePlainTypes(event *replication.TableMapEvent) (found bool) {
	for i, logType := range event.ColumnType {
		if plain, compressed := plainTypes[logType]; compressed {
			event.ColumnType[i], found = plain, true
		}
	}
	return found
}

// unexpanded is a compressed value that serves only to be compared.
type unexpanded string

// expandKeyColumns decompresses the columns that make keys. The others are at most compared, and stay compressed.
func (t *table) expandKeyColumns(rows [][]any) {
	for _, i := range t.compressed {
		makesKey := func(r rowReader) bool {
			return slices.ContainsFunc(r.KeyColumns(), func(name string) bool { return t.columnIndex(name) == i })
		}
		if !slices.ContainsFunc(t.readers, makesKey) {
			continue
		}
		for _, row := range rows {
			if bytes, isBlob := row[i].([]byte); isBlob {
				row[i] = string(bytes)
			}
			if stored, present := row[i].(string); present {
				if text, ok := expand(stored); ok {
					row[i] = text
				} else {
					row[i] = unexpanded(stored)
				}
			}
		}
	}
}

// expand reads a stored value. Unless that is empty, its first byte is 0 before plain text. Otherwise the byte's high half
// names the method, the next bit says that zlib's header is left out, and the rest count the bytes of the length that follows.
func expand(stored string) (text string, ok bool) {
	const zlibMethod, noHeader, lengthBits, headerSize = 8, 8, 7, 2
	if stored == "" || stored[0] == 0 {
		return stored[min(1, len(stored)):], true
	}
	start := 1 + int(stored[0]&lengthBits)
	if stored[0]&noHeader == 0 {
		start += headerSize
	}
	if stored[0]>>4 != zlibMethod || start > len(stored) {
		return "", false
	}
	expanded, err := io.ReadAll(io.LimitReader(flate.NewReader(strings.NewReader(stored[start:])), maxExpanded))
	return string(expanded), err == nil && len(expanded) < maxExpanded
}
