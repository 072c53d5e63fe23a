package source

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// naps is a database on a fake clock, for scenarios in which one key must time out and another must not.
// Each key has a row with its id, and takes that many milliseconds to find.
type naps struct {
	backend.Driver
	hangs atomic.Bool // It answers nothing, not even a ping.
}

const endlessKey = "600000"

func (n *naps) Dialer(*policy.Source) (backend.Dialer, error) {
	return func(context.Context) (backend.Conn, error) { return n, nil }, nil
}

func (n *naps) nap(ctx context.Context, ms int64) error {
	if n.hangs.Load() {
		<-ctx.Done()
	}
	wake.Sleep(ctx, time.Duration(ms)*time.Millisecond)
	return ctx.Err()
}

func (*naps) Prepare(_ context.Context, _ backend.Statement, into backend.RowSink) error {
	return into.SetColumns([]string{"id"})
}

func (n *naps) Query(ctx context.Context, s backend.Statement, into backend.RowSink) error {
	err := n.Prepare(ctx, s, into)
	for _, id := range slices.Compact(s.Args) {
		if err == nil {
			err = n.nap(ctx, id.Int)
		}
		if err == nil {
			err = into.AddRow([]backend.Cell{{Kind: backend.JSON, Bytes: []byte(id.Text)}})
		}
	}
	return err
}

func (n *naps) QueryBatch(ctx context.Context, statements []backend.Statement, into []backend.RowSink) error {
	for i, s := range statements {
		if err := n.Query(ctx, s, into[i]); err != nil {
			return err
		}
	}
	return nil
}

func (n *naps) Ping(ctx context.Context) error               { return n.nap(ctx, 0) }
func (*naps) Server(context.Context) (backend.Server, error) { return backend.Server{}, nil }
func (*naps) Usable() bool                                   { return true }
func (*naps) Close()                                         {}

func (n *naps) open(t *testing.T, batchQuery string) fixture {
	return setup{url: "postgres://app@localhost/shop", timeout: "4s", limits: "max_concurrent: 2", query: "SELECT :id", batch: batchQuery}.openWith(t, n)
}

func TestASlowKeyTimesOutAlone(t *testing.T) {
	const timeout = 4 * time.Second
	for batchQuery, batchLimit := range map[string]time.Duration{"": timeout / 16, "SELECT id FROM t WHERE id IN (:id)": timeout} {
		synctest.Test(t, func(t *testing.T) {
			f := new(naps).open(t, batchQuery)
			began := time.Now()
			got := f.atOnce(endlessKey, "1", "2")
			failure(t, got[0].err, "timed out after 4s waiting for an answer")
			noneFails(t, got[1:])
			if took := time.Since(began).Truncate(10 * time.Millisecond); took != batchLimit+timeout { // The quick keys may go first.
				t.Errorf("it took %v, want %v for the batch and %v for the slow key", took, batchLimit, timeout)
			}
			f.shows(Stats{Queries: 4})
		})
	}
}

func TestSlowQueriesAreNotBatched(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := new(naps).open(t, "")
		noneFails(t, f.startAll("9", "10", "11", "12", "13", "14", "15", "16")())
		f.shows(Stats{Queries: 8})
	})
}

func TestKeysThatTimeOutInADatabaseThatAnswersOpenNoBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := new(naps).open(t, "")
		for range failuresToOpen + 2 {
			f.fails(endlessKey, "timed out after 4s waiting for an answer")
		}
		f.shows(Stats{Queries: failuresToOpen + 2})
	})
}

func TestADatabaseThatHangsOpensTheBreakerAndEmptiesTheQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		db := new(naps)
		db.hangs.Store(true)
		f := db.open(t, "")
		failure(t, f.startAll(numbers(100)...)()[50].err, "circuit breaker open): the database answers neither a query nor a ping")
		db.hangs.Store(false)
		time.Sleep(probeInterval)
		f.gives("1", `{"id":1}`)
	})
}

func TestKeysThatPassPostgresOwnTimeoutOpenNoBreaker_sqlVersions(t *testing.T) {
	t.Parallel()
	f := setup{url: testenv.NewPostgres(t).URL + "&statement_timeout=300", query: engines[0].endless[0]}.open(t)
	for _, a := range f.startAll(numbers(failuresToOpen + 2)...)() {
		failure(t, a.err, "statement timeout")
	}
	if stats := f.stats(); stats.BreakerOpen {
		t.Errorf("got %+v", stats)
	}
}

func TestABatchThatIsGivenUpEndsInTheDatabase(t *testing.T) {
	t.Parallel()
	db := testenv.NewPostgres(t)
	db.Exec(t, "CREATE FUNCTION nap(ms int) RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(ms / 1000.0); RETURN ms; END'")
	f := setup{url: db.URL, query: "SELECT nap(:id) AS endless"}.open(t)
	f.seemQuick()
	await := f.startAll("1", endlessKey)
	testenv.Eventually(t, "the batch to run", func() bool { return engines[0].countRunning(t, db) == 1 })
	f.registry.Close()
	failure(t, await()[1].err, "closed")
	testenv.Eventually(t, "the batch to end", func() bool { return engines[0].countRunning(t, db) == 0 })
}
