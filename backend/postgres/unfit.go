package postgres

import (
	"errors"

	"github.com/jackc/pgx/v5/pgconn"
)

// IsUnfit reports whether a write failed because a value does not fit its column or a CHECK.
// Unlike a missing parent row, no later commit can make such a write succeed.
func IsUnfit(err error) bool {
	const dataException, checkViolation = "22", "23514"
	// A row for which no partition exists yet gives checkViolation too, but with no constraint's name.
	failure, ok := errors.AsType[*pgconn.PgError](err)
	return ok && (hasState(err, dataException) || failure.Code == checkViolation && failure.ConstraintName != "")
}
