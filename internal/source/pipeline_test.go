package source

import (
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

type loaded struct {
	text string
	err  error
}

// inPipeline has the loads of ids form one pipeline, in their order, by keeping every turn until all have joined.
func (f fixture) inPipeline(ids ...string) (results []chan loaded) {
	l := f.sources.loaders[f.rule]
	l.pipeliner.sql.pace.mu.Lock()
	l.pipeliner.sql.pace.average = time.Microsecond
	l.pipeliner.sql.pace.mu.Unlock()
	for range l.share.of.limit() {
		l.share.acquire(f.t.Context())
		defer l.share.release()
	}
	for i, id := range ids {
		result := make(chan loaded, 1)
		results = append(results, result)
		go func() {
			text, err := f.load(f.t.Context(), id)
			result <- loaded{text, err}
		}()
		testenv.Eventually(f.t, "the load to be queued", func() bool { return f.stats().Queued == i+1 })
	}
	return results
}

func TestEachLoadOfAPipelineHasItsOwnRowsAndError_sqlVersions(t *testing.T) {
	db := testenv.NewPostgres(t)
	db.Exec(t, "CREATE TABLE t (id int, n int); INSERT INTO t VALUES (1, 1), (2, 2), (3, 0), (4, 4), (5, 5), (5, 5)")
	f := setup{url: db.URL, as: "raw", query: "SELECT 100 / n || ' at ' || now() FROM t WHERE id = :id"}.open(t)

	results := f.inPipeline("1", "9", "3000000000", "2", "3", "4")
	first, second := <-results[0], <-results[3]
	if first.err != nil || second.err != nil || first.text[:4] != "100 " || second.text != "50"+first.text[3:] {
		t.Errorf("got %v and %v, want two values from one transaction", first, second)
	}
	for _, absent := range results[1:3] {
		if got := <-absent; !errors.Is(got.err, backend.ErrNotFound) {
			t.Errorf("a key with no row got %v", got)
		}
	}
	failure(t, (<-results[4]).err, "division by zero")
	if got := <-results[5]; got.err != nil || got.text[:3] != "25 " {
		t.Errorf("the load behind a failed query got %v", got)
	}
	if queries := f.stats().Queries; queries != 6 {
		t.Errorf("six loads counted %d queries", queries)
	}

	results = f.inPipeline("5", "2")
	failure(t, (<-results[0]).err, "more than one row")
	if got := <-results[1]; got.err != nil || got.text[:3] != "50 " {
		t.Errorf("the load behind rows that do not fit got %v", got)
	}
	results = f.inPipeline("1", "5", "2")
	if first, last := <-results[0], <-results[2]; first.err != nil || last.text != "50"+first.text[3:] {
		t.Errorf("got %v and %v around rows that do not fit, want two values from one transaction", first, last)
	}
}

func TestALiteralNowIsNotFrozen_sqlVersions(t *testing.T) {
	f := setup{url: testenv.NewPostgres(t).URL, as: "raw", query: "SELECT 'now'::timestamptz WHERE :id > 0"}.open(t)
	first, _ := f.load(t.Context(), "1")
	if second, err := f.load(t.Context(), "1"); err != nil || second == first {
		t.Errorf("two loads gave %q and %q, %v", first, second, err)
	}
}

func TestASlowLoadOfAPipelineTimesOutAloneAndEndsInTheDatabase_sqlVersions(t *testing.T) {
	db := testenv.NewPostgres(t)
	f := setup{url: db.URL, as: "raw", timeout: "2s", query: "SELECT id AS endless FROM (SELECT :id::int AS id) k, pg_sleep(id / 100 * 600)"}.open(t)
	results := f.inPipeline("1", "100", "2", "3")
	for i, want := range map[int]string{0: "1", 2: "2", 3: "3"} {
		if got := <-results[i]; got != (loaded{text: want}) {
			t.Errorf("the neighbour %s of a slow load got %v", want, got)
		}
	}
	failure(t, (<-results[1]).err, "timed out after 2s waiting for an answer")
	testenv.Eventually(t, "the query to end", func() bool { return engines[0].countRunning(t, db) == 0 && f.stats().Running == 0 })
	if fit := f.sources.loaders[f.rule].pipeliner.sql.pace.within(maxPipelineTime); fit > 1 {
		t.Errorf("after a slow query, a pipeline would still take %d loads", fit)
	}
}

func TestAPipelineFollowsAlterTable_sqlVersions(t *testing.T) {
	db := testenv.NewPostgres(t)
	db.Exec(t, "CREATE TABLE t AS SELECT generate_series(1, 3) AS id; CREATE TYPE mood AS ENUM ('calm')")
	f := setup{url: db.URL, query: "SELECT * FROM t WHERE id = :id", limits: "max_concurrent: 1"}.open(t)
	for _, step := range []struct{ change, ending string }{
		{"ALTER id SET NOT NULL", "}"},
		{"ADD m mood[] DEFAULT '{calm}'", `,"m":["calm"]}`},
		{"RENAME m TO n", `,"n":["calm"]}`},
		{"DROP n, ALTER id TYPE bigint", "}"},
	} {
		db.Exec(t, "ALTER TABLE t "+step.change)
		for i, result := range f.inPipeline("1", "2", "3") {
			if got, want := <-result, `{"id":`+strconv.Itoa(i+1)+step.ending; got != (loaded{text: want}) {
				t.Errorf("after %s: got %v, want %s", step.change, got, want)
			}
		}
	}
}

func TestAQueryIsPreparedOnlyOnADirectConnection(t *testing.T) {
	db := testenv.NewPostgres(t)
	const query = "SELECT count(*) FROM pg_prepared_statements WHERE :id > 0"
	setup{url: db.URL, as: "raw", query: query}.open(t).gives("1", "1")
	setup{url: testenv.NewPgBouncer(t, db), as: "raw", query: query}.open(t).gives("1", "0")
}

// A pooler that passed on the server's process ID and then changed sessions would look like this.
func TestAConnectionThatLosesItsStatementsStopsPreparing(t *testing.T) {
	db := testenv.NewPostgres(t)
	db.Exec(t, "CREATE FUNCTION forget(n int) RETURNS int LANGUAGE plpgsql AS $$ BEGIN IF n = 1 THEN DEALLOCATE ALL; END IF; RETURN 0; END $$")
	// A load is answered before its connection is free, so with more turns the next could open another.
	f := setup{url: db.URL, as: "raw", query: "SELECT forget(:id) + (SELECT count(*) FROM pg_prepared_statements)", limits: "max_concurrent: 1"}.open(t)
	f.gives("2", "1")
	f.gives("1", "0")
	f.gives("2", "0")
}
