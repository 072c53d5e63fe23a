package backend

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/go-sql-driver/mysql"
	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"
)

// maxQueued is how many loads of one rule may wait for their query to begin.
const maxQueued = 20_000

// refusal is the error of a load that was turned away, and never reached the source.
type refusal string

func (r refusal) Error() string { return string(r) }

// lane is the way of one rule's loads to their source: breaker, queue, slot, query. A rule has its
// own of the first two and a share of the slots, so that its trouble stays its own.
type lane struct {
	gate
	loader  Loader
	batcher *batcher // nil without a batch_query
	breaker *breaker

	queued            atomic.Int64
	queries, rejected atomic.Uint64
}

func (l *lane) Load(caller context.Context, req Request) (value Value, err error) {
	err = l.timed(caller, func(ctx context.Context) (err error) {
		if l.batcher != nil {
			value, err = l.batcher.load(ctx, req)
		}
		if l.batcher == nil || errors.Is(err, errLoadAlone) {
			value, err = l.loadAlone(ctx, req)
		}
		return err
	})
	if _, refused := errors.AsType[refusal](err); refused {
		l.rejected.Add(1)
	}
	return value, err
}

func (l *lane) loadAlone(ctx context.Context, req Request) (Value, error) {
	if err := l.enqueue(); err != nil {
		return Value{}, err
	}
	dequeue := sync.OnceFunc(func() { l.queued.Add(-1) })
	defer dequeue()

	var value Value
	err := l.send(ctx, func(ctx context.Context) (err error) {
		dequeue()
		value, err = l.loader.Load(ctx, req)
		return err
	})
	if err != nil {
		return Value{}, err // the load may still be running, and about to write value
	}
	return value, nil
}

func (l *lane) enqueue() error {
	if l.queued.Add(1) > maxQueued {
		l.queued.Add(-1)
		return refusal(fmt.Sprintf("the queue is full: %d loads of this rule are waiting", maxQueued))
	}
	return nil
}

// send runs one query, if the breaker lets it and a slot comes free in time.
func (l *lane) send(ctx context.Context, query func(context.Context) error) error {
	permit, err := l.breaker.allow(ctx)
	if err != nil {
		return err
	}
	err = l.run(ctx, func(ctx context.Context) error {
		// The breaker may have opened during the wait.
		if err := l.breaker.check(); err != nil && !permit.isProbe {
			return err
		}
		l.queries.Add(1)
		return query(ctx)
	})
	permit.report(l.outcome(ctx, err))
	return err
}

// outcome is what the breaker is told of a query that ended in err.
func (l *lane) outcome(ctx context.Context, err error) error {
	doing, interrupted := errors.AsType[interruption](err)
	_, refused := errors.AsType[refusal](err)
	switch {
	case err == nil, errors.Is(err, ErrNotFound):
		return nil
	case refused, isKeyFault(err),
		interrupted && !errors.Is(context.Cause(ctx), errTimedOut),
		doing == awaitingTurn && !l.share.holdsAny(): // other rules kept it waiting
		return errNoVerdict
	case interrupted:
		return fmt.Errorf("%w %w", errTimedOut, doing)
	}
	return err
}

// keyFaultClasses are the SQLSTATE classes of errors that some rows cause and others do not:
// cardinality, data (such as a division by zero), and what a routine raises.
var keyFaultClasses = []string{"21", "22", "2F", "38", "39", "45", "P0"}

// isKeyFault reports whether err comes of the key or its rows, so that other keys may well load.
func isKeyFault(err error) bool {
	state := sqlState(err)
	if mysqlErr, ok := errors.AsType[*mysql.MySQLError](err); ok {
		state = string(mysqlErr.SQLState[:])
	}
	if sqliteErr, ok := errors.AsType[*sqlite.Error](err); ok {
		return sqliteErr.Code() == sqlite3.SQLITE_ERROR || sqliteErr.Code() == sqlite3.SQLITE_TOOBIG
	}
	return errors.As(err, new(unfitError)) || errors.As(err, new(repeatedError)) ||
		len(state) > 2 && slices.Contains(keyFaultClasses, state[:2])
}

// customLoader lets each key count once towards opening the breaker. Nothing else tells a custom
// source's few bad keys from its outage.
type customLoader struct {
	Loader

	mu     sync.Mutex
	failed []string // keys, since the last answer; no more than it takes to open the breaker
}

type repeatedError struct{ error }

func (e repeatedError) Unwrap() error { return e.error }

func (c *customLoader) Load(ctx context.Context, req Request) (Value, error) {
	value, err := c.Loader.Load(ctx, req)
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case ctx.Err() != nil:
	case err == nil, errors.Is(err, ErrNotFound):
		c.failed = nil
	case len(c.failed) == failuresToOpen:
	case slices.Contains(c.failed, req.Key):
		err = repeatedError{err}
	default:
		c.failed = append(c.failed, req.Key)
	}
	return value, err
}
