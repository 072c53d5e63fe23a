package source

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestALiteralNowIsNotFrozen_sqlVersions(t *testing.T) {
	t.Parallel()
	f := setup{url: testenv.NewPostgres(t).URL, as: "raw", query: "SELECT 'now'::timestamptz WHERE :id > 0"}.open(t)
	first, _ := f.load(t.Context(), "1")
	if second, err := f.load(t.Context(), "1"); err != nil || second == first {
		t.Errorf("two loads gave %q and %q, %v", first, second, err)
	}
}

func TestAQueryIsPreparedOnlyOnADirectConnection(t *testing.T) {
	t.Parallel()
	db := testenv.NewPostgres(t)
	const query = "SELECT count(*) FROM pg_prepared_statements WHERE :id > 0"
	setup{url: db.URL, as: "raw", query: query}.open(t).gives("1", "1")
	setup{url: testenv.NewPgBouncer(t, db), as: "raw", query: query}.open(t).gives("1", "0")
}

// A pooler that passed on the server's process ID and then changed sessions would look like this.
func TestAConnectionThatLosesItsStatementsStopsPreparing(t *testing.T) {
	t.Parallel()
	db := testenv.NewPostgres(t)
	db.Exec(t, "CREATE FUNCTION forget(n int) RETURNS int LANGUAGE plpgsql AS $$ BEGIN IF n = 1 THEN DEALLOCATE ALL; END IF; RETURN 0; END $$")
	f := setup{url: db.URL, as: "raw", query: "SELECT forget(:id) + (SELECT count(*) FROM pg_prepared_statements)"}.open(t)
	f.gives("2", "1")
	f.gives("1", "0")
	f.gives("2", "0")
}
