package sqlite

import (
	"errors"
	"slices"

	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"
)

var unfitCodes = []int{sqlite3.SQLITE_CONSTRAINT_CHECK, sqlite3.SQLITE_CONSTRAINT_DATATYPE, sqlite3.SQLITE_MISMATCH, sqlite3.SQLITE_TOOBIG}

// IsUnfit reports whether a write failed because a value does not fit its column or a CHECK.
// Unlike a missing parent row, no later commit can make such a write succeed.
func IsUnfit(err error) bool {
	failure, ok := errors.AsType[*sqlite.Error](err)
	return ok && slices.Contains(unfitCodes, failure.Code())
}
