package source

import (
	"context"
	"strconv"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/mysql"
	"github.com/cacheproxy/cacheproxy/backend/postgres"
	"github.com/cacheproxy/cacheproxy/backend/sqlite"
	"github.com/cacheproxy/cacheproxy/policy"
)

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
	runner runner
	rule   *policy.Rule
}

// Record runs the query, perhaps twice, and returns nil once it is committed. [backend.ErrRejected] says that the database
// refuses this sale's values, and others may pass. After any other error the sale may or may not be there, and another try may succeed.
func (r *Recorder) Record(ctx context.Context, sale Sale) error {
	text := func(name, value string) policy.Arg { return policy.Arg{Name: name, Type: policy.Text, Text: value} }
	number := func(name string, n int64) policy.Arg {
		return policy.Arg{Name: name, Type: policy.Int, Text: strconv.FormatInt(n, 10), Int: n}
	}
	query := r.rule.Record().Query
	s, err := bind(query, parameterNames(query), backend.Request{Args: append(r.rule.Args([]byte(sale.Key)),
		text(policy.RecordEvent, sale.Event), text(policy.RecordKey, sale.Key), text(policy.RecordOrder, sale.Order),
		number(policy.RecordUnits, sale.Units), number(policy.RecordAt, sale.At))})
	if err != nil {
		return &sourceError{r.runner.settings.Name, err}
	}
	s.Write = true
	return r.runner.onConn(ctx, func(ctx context.Context, conn backend.Conn) error { return conn.Query(ctx, s, new(columnSink)) })
}

// IsUnfit reports whether a rejected sale can never be recorded, as when a value does not fit its column.
// Other rejections, such as that of a foreign key, may pass after a later commit.
func IsUnfit(err error) bool {
	return postgres.IsUnfit(err) || mysql.IsUnfit(err) || sqlite.IsUnfit(err)
}
