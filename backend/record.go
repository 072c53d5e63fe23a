package backend

import (
	"context"
	"errors"
	"slices"
	"strconv"

	"github.com/go-sql-driver/mysql"
	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"

	"github.com/cacheproxy/cacheproxy/policy"
)

// ErrRejected says that the database refused a [Sale] for its values, and would do so again.
var ErrRejected = errors.New("rejected")

// Sale is one take or return of stock.
type Sale struct {
	Event string // the same each time this sale is recorded
	Key   string
	Order string // empty if it has none, which is NULL
	Units int64  // negative for a return
	At    int64  // Unix time in milliseconds
}

// A Recorder writes sales with a stock rule's record query. It is safe for concurrent use.
type Recorder struct {
	gate gate
	pool *pool
	rule *policy.Rule
}

// Recorder returns the recorder of a rule of the configuration given to [Open], or nil if the rule
// records nothing. It shares the source's limits with the loads.
func (s *Sources) Recorder(rule *policy.Rule) *Recorder { return s.recorders[rule] }

// Record runs the query, perhaps twice, and returns nil once it is committed.
// After any error but [ErrRejected] the sale may or may not be there, and another try may succeed.
func (r *Recorder) Record(ctx context.Context, sale Sale) error {
	s := r.statement(sale)
	return r.gate.timed(ctx, func(ctx context.Context) error {
		return r.gate.run(ctx, func(ctx context.Context) error {
			err := r.pool.use(ctx, func(ctx context.Context, conn connection) error { return conn.query(ctx, s, new(columnNames)) })
			if isRowFault(err) {
				return rejection{err}
			}
			return err
		})
	})
}

func (r *Recorder) statement(sale Sale) statement {
	record := r.rule.Record()
	text := func(name, value string) policy.Arg { return policy.Arg{Name: name, Type: policy.Text, Text: value} }
	number := func(name string, n int64) policy.Arg {
		return policy.Arg{Name: name, Type: policy.Int, Text: strconv.FormatInt(n, 10), Int: n}
	}
	values := Request{Args: append(r.rule.Args([]byte(sale.Key)),
		text(policy.RecordEvent, sale.Event), text(policy.RecordKey, sale.Key),
		number(policy.RecordUnits, sale.Units), number(policy.RecordAt, sale.At))}
	if sale.Order != "" {
		values.Args = append(values.Args, text(policy.RecordOrder, sale.Order))
	}
	s := statement{query: record.Query}
	for _, name := range parameterNames(record.Query) {
		arg := values.Arg(name)
		if record.Source.Driver == policy.Postgres {
			// A load takes a number that is too large for its column to mean "no row". Here it must stay an error.
			arg.Int = 0
		}
		s.args = append(s.args, arg)
	}
	return s
}

type rejection struct{ error }

func (r rejection) Unwrap() []error { return []error{r.error, ErrRejected} }

var (
	// SQLSTATE classes: cardinality, data, constraints, a view's check, what a trigger raises, and too large for an index.
	rowFaultClasses = []string{"21", "22", "23", "44", "45", "P0", "54"}
	// MySQL files these under general classes: truncated data, a value of the wrong type, a failed CHECK.
	mysqlRowFaults  = []uint16{1265, 1366, 3819}
	sqliteRowFaults = []int{sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_MISMATCH, sqlite3.SQLITE_TOOBIG}
)

// mysqlColumnCount is a mistake in the statement, though its class is cardinality.
const mysqlColumnCount = 1136

// isRowFault is false for what an operator can repair, such as a missing table or privilege.
func isRowFault(err error) bool {
	if sqliteErr, ok := errors.AsType[*sqlite.Error](err); ok {
		return slices.Contains(sqliteRowFaults, sqliteErr.Code()&0xff)
	}
	state := sqlState(err)
	if mysqlErr, ok := errors.AsType[*mysql.MySQLError](err); ok && mysqlErr.Number != mysqlColumnCount {
		if slices.Contains(mysqlRowFaults, mysqlErr.Number) {
			return true
		}
		state = string(mysqlErr.SQLState[:])
	}
	return len(state) > 2 && slices.Contains(rowFaultClasses, state[:2])
}
