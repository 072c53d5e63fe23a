package source

import (
	"context"
	"errors"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

func numbers(n int) (ids []string) {
	for id := range n {
		ids = append(ids, strconv.Itoa(1+id))
	}
	return ids
}

func noneFails(t *testing.T, answers []answer) {
	t.Helper()
	for _, a := range answers {
		must(t, a.err)
	}
}

func TestTwoHundredSlowKeysAllLoadAtTheDefaults(t *testing.T) {
	for _, rules := range []string{"", `, {prefix: "other:", params: "<id:int>", ttl: 1m, load: {source: shop}}`} {
		synctest.Test(t, func(t *testing.T) {
			cfg, err := policy.Parse("test.yaml", []byte(`sources: {shop: {custom: true}}
rules: [{prefix: "k:", params: "<id:int>", ttl: 1m, load: {source: shop}}`+rules+"]"))
			must(t, err)
			f := openConfig(t, cfg, map[string]backend.Loader{"shop": backend.LoaderFunc(func(context.Context, backend.Request) (backend.Value, error) {
				time.Sleep(1500 * time.Millisecond)
				return backend.Value{}, nil
			})})
			noneFails(t, f.startAll(numbers(200)...)())
			f.shows(Stats{Queries: 200})
		})
	}
}

// fickle is an Asker that can lose interest.
type fickle struct {
	waiter
	gone *atomic.Bool
}

func (f fickle) Wanted() bool { return !f.gone.Load() }

func TestALoadThatNobodyWantsIsDroppedUnlessItHasBeenSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, gone := setup{custom: byID, limits: "max_concurrent: 1"}.open(t), new(atomic.Bool)
		sent, queued, late := fickle{make(waiter, 1), gone}, fickle{make(waiter, 1), gone}, fickle{make(waiter, 1), gone}
		f.sources.Loader(f.rule).Start(t.Context(), Load{f.request("3"), sent}, Load{f.request("3"), queued})
		synctest.Wait()
		gone.Store(true)
		dropped := func(asker fickle) {
			if a := <-asker.waiter; !errors.Is(a.err, ErrUnwanted) {
				t.Errorf("got %v", a)
			}
		}
		takes(t, sweepPause, func() { dropped(queued) })
		must(t, (<-sent.waiter).err)
		f.sources.Loader(f.rule).Start(t.Context(), Load{f.request("3"), late})
		takes(t, 0, func() { dropped(late) })
		f.shows(Stats{Queries: 1})
	})
}

func TestALoadWaitsForAMinuteAtMost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{custom: byID, timeout: "8s", limits: "max_concurrent: 1"}.open(t)
		answers := f.startAll(slices.Repeat([]string{"7"}, 30)...)()
		noneFails(t, answers[:9])
		for _, a := range answers[9:] {
			failure(t, a.err, "timed out after 1m0s waiting for a turn (1 at once)")
		}
		f.shows(Stats{Queries: 9})
	})
}

func TestARuleThatWaitsForManyOthersMovesWithThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{custom: byID, others: 9, timeout: "4s", limits: "max_concurrent: 1"}.open(t)
		for rule := range 9 {
			f.other(rule).flood(1, "3")
		}
		takes(t, 27*time.Second, func() { f.other(9).gives("0", "v") })
	})
}

func TestSlowKeysOpenNoBreakerAndKeepNoQuickKeyOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{custom: byID, timeout: "4s", limits: "max_concurrent: 8"}.open(t)
		slow := f.startAll(slices.Repeat([]string{"600"}, 40)...)
		noneFails(t, f.startAll(slices.Repeat([]string{"0"}, 3)...)())
		for _, a := range slow() {
			failure(t, a.err, "timed out")
		}
		f.gives("0", "v")
		if stats := f.stats(); stats.Rejected > 0 {
			t.Errorf("got %+v", stats)
		}
	})
}

func TestAQueueThatDoesNotMoveFailsLongBeforeAMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{custom: byID, timeout: "4s", limits: "max_concurrent: 8"}.open(t)
		takes(t, 12*time.Second, func() {
			failure(t, f.startAll(slices.Repeat([]string{"600"}, 600)...)()[300].err, "after 10s waiting for a turn (8 at once), as no query is answered: timed out after 4s")
		})
	})
}

func TestLoadsUseTheConnectionsThatTheDatabaseAllows_sqlVersions(t *testing.T) {
	t.Parallel()
	for name, limited := range map[string]func(*testing.T) (address, query string){
		"role": func(t *testing.T) (string, string) {
			db := testenv.NewPostgres(t)
			db.Exec(t, "CREATE ROLE two_at_most LOGIN PASSWORD 'pw' CONNECTION LIMIT 2")
			t.Cleanup(func() { db.Exec(t, "DROP ROLE two_at_most") })
			return editURL(t, db.URL, func(u *url.URL) { u.User = url.UserPassword("two_at_most", "pw") }), "SELECT :id::int FROM pg_sleep(0.01)"
		},
		"pooler": func(t *testing.T) (string, string) {
			return testenv.NewPgBouncer(t, testenv.NewPostgres(t), "max_client_conn = 2"), "SELECT :id::int FROM pg_sleep(0.01)"
		},
		"account": func(t *testing.T) (string, string) {
			db := testenv.NewMariaDB(t)
			db.Exec(t, "CREATE USER two_at_most IDENTIFIED BY 'pw' WITH MAX_USER_CONNECTIONS 2; GRANT SELECT ON *.* TO two_at_most")
			t.Cleanup(func() { db.Exec(t, "DROP USER two_at_most") })
			return editURL(t, db.URL, func(u *url.URL) { u.User = url.UserPassword("two_at_most", "pw") }), "SELECT :id + SLEEP(0.01)"
		},
	} {
		t.Run(name, func(t *testing.T) {
			address, query := limited(t)
			f := setup{url: address, as: "raw", query: query}.open(t)
			for i, a := range f.startAll(numbers(40)...)() {
				if a.err != nil || strings.TrimSuffix(spell(a.value), ".0") != strconv.Itoa(i+1) {
					t.Errorf("key %d: got %s, %v", i+1, spell(a.value), a.err)
				}
			}
			if stats := f.stats(); stats.BreakerOpen || stats.Rejected > 0 {
				t.Errorf("got %+v", stats)
			}
		})
	}
}

func TestLoadsWaitForADatabaseThatHasNoConnectionLeftAndThenUseEveryTurnAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var full atomic.Bool
		full.Store(true)
		f := setup{timeout: "4s", custom: backend.LoaderFunc(func(ctx context.Context, req backend.Request) (backend.Value, error) {
			if full.Load() {
				return backend.Value{}, backend.ErrTooManyConnections
			}
			return byID(ctx, req)
		})}.open(t)
		// A try for a connection is due at the same moment as the sweep, which misses the load if that try comes first.
		began := time.Now()
		f.fails("0", "as no query is answered: no room for another connection")
		if took := time.Since(began); took != 10*time.Second && took != 10*time.Second+sweepPause {
			t.Errorf("it took %v", took)
		}
		time.AfterFunc(5*time.Second, func() { full.Store(false) })
		noneFails(t, f.startAll(slices.Repeat([]string{"1"}, 100)...)())
		takes(t, time.Second, func() { noneFails(t, f.startAll(slices.Repeat([]string{"1"}, 16)...)()) })
	})
}
