package mysql

import (
	"errors"
	"slices"

	protocol "github.com/go-mysql-org/go-mysql/mysql"
	"github.com/go-sql-driver/mysql"

	"github.com/cacheproxy/cacheproxy/backend"
)

// Error numbers that MySQL and MariaDB share.
const (
	errDatabaseDenied  = 1044
	errAccessDenied    = 1045
	errNoDatabase      = 1049
	errShuttingDown    = 1053
	errNoColumn        = 1054
	errDuplicateColumn = 1060
	errParse           = 1064
	errColumnCount     = 1136 // a mistake in the statement, though its SQLSTATE class is cardinality
	errTableDenied     = 1142
	errNoTable         = 1146
	errLockTimeout     = 1205
	errNeedsPrivilege  = 1227
	errCannotReadLog   = 1236
	errCollationMix    = 1270
	errUnknownTimeZone = 1298
	errViewHidesTables = 1345
	errInvalidView     = 1356
	errNeedsPrepare    = 1615
	errBeingAltered    = 1684
)

// errOperandTypes is MariaDB's alone.
const errOperandTypes = 4078

// A statement has passed MySQL's max_execution_time, or MariaDB's max_statement_time.
const errExecutionTime, errStatementTime = 3024, 1969

// noRoom refuses a login for the server's max_connections, its max_user_connections, or the account's own limit.
var noRoom = []uint16{1040, 1203, 1226}

// errorList classes errors whose SQLSTATE says too little. From 1900 on, each server has its own numbers.
type errorList struct {
	closing   []uint16 // the server is about to close the connection
	unhealthy []uint16 // any statement could have failed so, whatever its values
	badValue  []uint16 // a value cannot be stored or compared
	tooSlow   uint16   // a statement timeout, which one slow key can cause
}

var (
	sharedErrors = errorList{
		closing: []uint16{errShuttingDown},
		// A full disk, a failing engine, no memory, a missing privilege or table, a crashed table, a lock timeout, a quota.
		unhealthy: []uint16{3, 1021, 1030, 1034, 1041, 1114, errTableDenied, 1143, errNoTable, 1194, 1195, errLockTimeout, 1226, 1290, 1370, errNeedsPrepare},
		// Too large a row, truncation, characters that the column lacks, a wrong value, a view's check, no partition.
		badValue: []uint16{1118, 1265, 1267, errCollationMix, 1271, 1300, 1366, 1369, 1411, 1525, 1526, 1591},
	}
	mysqlErrors = sharedErrors.with(errorList{
		closing:  []uint16{3169, 4031}, // killed, idle for too long
		tooSlow:  errExecutionTime,
		badValue: []uint16{3751, 3752, 3819, 3854, 3988}, // functional indexes, CHECK, characters that the column lacks
	})
	mariaDBErrors = sharedErrors.with(errorList{
		closing:  []uint16{1927},                   // killed
		badValue: []uint16{1918, 1977, 4037, 4038}, // an illegal value or character, broken JSON
		tooSlow:  errStatementTime,
	})

	// SQLSTATE classes: the connection, the login, a deadlock, an interruption.
	unhealthyClasses = []string{"08", "28", "40", "70"}
	// SQLSTATE classes: cardinality, data, constraints, a view's check, and what a trigger signals.
	badValueClasses = []string{"21", "22", "23", "44", "45"}
)

// Errors in this range come from a router, such as ProxySQL, that could not reach the server.
const firstRouterError, lastRouterError = 9000, 9999

func (l errorList) with(more errorList) errorList {
	return errorList{slices.Concat(l.closing, more.closing), slices.Concat(l.unhealthy, more.unhealthy), slices.Concat(l.badValue, more.badValue), more.tooSlow}
}

// Rejects reports whether the statement's values are to blame for err. For a read, they are unless the error is known to
// have another cause, so that no key can open a breaker. For a write, they are only if the error is known to come of
// values, so that no sale is set aside over something that an operator can repair.
func (c *conn) Rejects(err error, s backend.Statement) bool {
	failure, ok := errors.AsType[*mysql.MySQLError](err)
	if !ok {
		return false
	}
	number, class := failure.Number, string(failure.SQLState[:2])
	if s.Write {
		return slices.Contains(c.errors.badValue, number) || slices.Contains(badValueClasses, class) && number != errColumnCount
	}
	return number == c.errors.tooSlow || !slices.Contains(unhealthyClasses, class) && string(failure.SQLState[:]) != "HY001" && // out of memory
		!slices.Contains(c.errors.unhealthy, number) && !slices.Contains(c.errors.closing, number) &&
		(number < firstRouterError || number > lastRouterError)
}

// errorNumber is 0 unless err came from the server.
func errorNumber(err error) uint16 {
	if failure, ok := errors.AsType[*mysql.MySQLError](err); ok {
		return failure.Number
	}
	if failure, ok := errors.AsType[*protocol.MyError](err); ok {
		return failure.Code
	}
	return 0
}
