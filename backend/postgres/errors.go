package postgres

import (
	"errors"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/cacheproxy/cacheproxy/backend"
)

// SQLSTATE codes.
const (
	protocolViolation     = "08P01"
	featureNotSupported   = "0A000" // as when the columns of a prepared statement have changed
	outOfRange            = "22003"
	uniqueViolation       = "23505"
	unknownStatement      = "26000"
	syntaxOrAccess        = "42"
	insufficientPrivilege = "42501"
	undefinedObject       = "42704"
	duplicateObject       = "42710"
	undefinedFunction     = "42883"
	tooManyConnections    = "53300"
	limitExceeded         = "53400"
	objectInUse           = "55006"
	queryCanceled         = "57014" // as by statement_timeout, which one slow key may reach
)

var (
	// Any statement could fail with these, whatever its values: the connection, the transaction's state, the
	// login, a conflict, a privilege, resources, a lock, an interruption, the disk, and corruption.
	unhealthyStates = []string{"08", "25", "28", "40", insufficientPrivilege, "53", "55", "57", "58", "XX001", "XX002"}
	// These come of values: cardinality, data, constraints, a view's check, too large for an index, and what a trigger raises.
	badValueStates = []string{"21", "22", "23", "44", "45", "54", "P0"}
)

// classify wraps the error of a statement that can be prepared in [backend.Reject], if its values are to blame.
// For a read, they are unless the error is known to have another cause, so that no key can open a breaker. For a write, they
// are only if the error is known to come of values, so that no sale is set aside over something that an operator can repair.
func classify(err error, s backend.Statement) error {
	if s.Write && hasState(err, badValueStates...) || !s.Write && sqlState(err) != "" && (!hasState(err, unhealthyStates...) || hasState(err, queryCanceled)) {
		return backend.Reject(err)
	}
	return err
}

// hasState reports whether the server sent err with one of these codes or classes.
func hasState(err error, states ...string) bool {
	state := sqlState(err)
	return slices.ContainsFunc(states, func(prefix string) bool { return strings.HasPrefix(state, prefix) })
}

// sqlState is empty unless err came from the server.
func sqlState(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pgErr.Code
	}
	return ""
}
