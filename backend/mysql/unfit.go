package mysql

import (
	"errors"

	"github.com/go-sql-driver/mysql"
)

// IsUnfit reports whether a write failed because a value does not fit its column or a CHECK.
// Unlike a missing parent row, no later commit can make such a write succeed.
func IsUnfit(err error) bool {
	const dataException, checkOnMySQL, checkOnMariaDB = "22", 3819, 4025
	failure, ok := errors.AsType[*mysql.MySQLError](err)
	return ok && (string(failure.SQLState[:2]) == dataException || failure.Number == checkOnMySQL || failure.Number == checkOnMariaDB)
}
