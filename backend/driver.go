package backend

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/policy"
)

// CloseTimeout is how long a database gets to confirm that an abandoned statement has ended.
const CloseTimeout = 2 * time.Second

// A Driver is all that the proxy knows of one kind of database. Neither method connects.
//
// proxy.Options.Drivers replaces a built-in driver, for example by a wrapper that traces queries or logs in with a token
// that expires. A feed makes its own connections, so a wrapper that must apply to those overrides Feed as well as Dialer.
type Driver interface {
	// Dialer returns the way to connect to a source, or what is wrong with its URL.
	Dialer(source *policy.Source) (Dialer, error)
	// Feed returns the feed of a source's changes, or nil if this kind of database has none.
	Feed(source *policy.Source, triggers []Trigger) Feed
}

// A Dialer opens a connection. It is called from many goroutines at once.
// If the database has no room for another, the error is an [ErrTooManyConnections].
type Dialer func(ctx context.Context) (Conn, error)

// A Conn is a connection to a database. One goroutine uses it at a time.
type Conn interface {
	// Query runs a statement and gives its columns and rows to into. It stops at into's first error.
	// An error that comes of the statement's values, or of the rows that they find, is an [ErrRejected].
	Query(ctx context.Context, s Statement, into RowSink) error
	// Prepare checks a statement without running it. It gives into the columns, if the database tells them.
	Prepare(ctx context.Context, s Statement, into RowSink) error
	Ping(ctx context.Context) error
	// Server asks which server the connection leads to now. It returns the zero Server if the database cannot tell.
	Server(ctx context.Context) (Server, error)
	// Usable is false once the connection is lost, or was left in the middle of a statement.
	Usable() bool
	// Close also ends a statement that is still running. It takes at most [CloseTimeout].
	Close()
}

// Server is one of the servers that a source's host name may lead to.
type Server struct {
	ID       string // differs between servers
	ReadOnly bool   // as a replica is, and a primary that is being replaced
}

// A Batcher is a [Conn] that can run one query for many keys in one round trip. Any other Conn gets a query for each
// key, unless the rule has a batch_query. So a wrapper of a built-in Conn must implement Batcher too, to keep its batches.
type Batcher interface {
	// QueryBatch gives each sink exactly what [Conn.Query] would for the statement at its index. The statements are
	// reads of one query. After an error the sinks are dropped, and each statement is run by itself.
	QueryBatch(ctx context.Context, statements []Statement, into []RowSink) error
}

// A RowSink takes the answer to a statement.
type RowSink interface {
	// SetColumns comes before the rows. It may come again, if the columns turn out to have changed.
	SetColumns(names []string) error
	// AddRow keeps neither the cells nor their bytes. It may overwrite the cells.
	AddRow(cells []Cell) error
	// HasRows reports whether AddRow has been called, after which the statement cannot be tried again.
	HasRows() bool
}

// Statement is a query and what to bind to it.
type Statement struct {
	Query policy.Query
	// Args has a value for each placeholder. One whose Text is empty is NULL.
	Args []policy.Arg
	// Batch says that the query's only :name stands for the list of all Args.
	Batch bool
	// Write says that the statement stores its values. After an [ErrRejected] the write may be set aside,
	// so a driver returns that only for errors that are known to come of the values.
	Write bool
}

// SQL spells the statement with a database's placeholders, which count from 1.
func (s Statement) SQL(placeholder func(n int) string) string {
	sql, _ := s.Query.Bind(func(n int, _ string) string {
		if !s.Batch {
			return placeholder(n)
		}
		list := make([]string, len(s.Args))
		for i := range list {
			list[i] = placeholder(i + 1)
		}
		return strings.Join(list, ",")
	})
	return sql
}

// ErrRejected marks an error that comes of one key or its rows, and says nothing of the source's health.
// Such an error does not count towards opening a circuit breaker.
var ErrRejected = errors.New("rejected")

// ErrNoBatch says that a query is not fit for a batch, whatever its keys. The rule then loads singly for a while.
var ErrNoBatch = Reject(errors.New("no batches"))

// NoBatch returns an [ErrNoBatch] that gives its cause.
func NoBatch(cause string) error { return fmt.Errorf("%w: %s", ErrNoBatch, cause) }

// ErrTooManyConnections marks a refusal after which loads wait for the connections that are open.
var ErrTooManyConnections = errors.New("no room for another connection")

// Reject returns an error that reads like err, and is also an [ErrRejected]. A [Loader] or [Conn] uses it when the key is
// to blame and the source is healthy. The reader still gets the error, but no number of such keys opens the circuit breaker.
func Reject(err error) error { return rejection{err} }

type rejection struct{ error }

func (r rejection) Unwrap() []error { return []error{r.error, ErrRejected} }
