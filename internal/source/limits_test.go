package source

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

// byID is a source on which a load takes its id in seconds. A negative id fails.
var byID = backend.LoaderFunc(func(ctx context.Context, req backend.Request) (backend.Value, error) {
	seconds := req.Arg("id").Int
	if seconds < 0 {
		return backend.Value{}, errors.New("broken")
	}
	select {
	case <-time.After(time.Duration(seconds) * time.Second):
		return backend.Value{Bytes: []byte("v")}, nil
	case <-ctx.Done():
		return backend.Value{}, ctx.Err()
	}
})

// flood starts n loads, and lets them get as far as they can.
func (f fixture) flood(n int, id string) (loads []<-chan error) {
	for range n {
		loads = append(loads, f.start(f.t.Context(), id))
	}
	synctest.Wait()
	return loads
}

func (f fixture) shows(want Stats) {
	f.t.Helper()
	synctest.Wait()
	if want.Name = "shop"; f.stats() != want {
		f.t.Errorf("got %+v, want %+v", f.stats(), want)
	}
}

func takes(t *testing.T, want time.Duration, do func()) {
	t.Helper()
	begin := time.Now()
	if do(); time.Since(begin) != want {
		t.Errorf("it took %v, want %v", time.Since(begin), want)
	}
}

func (f fixture) failTimes(n int) {
	f.t.Helper()
	for i := range n {
		f.fails(strconv.Itoa(-1-i), "shop: broken")
	}
}

func TestAnOnlyRuleUsesEverySlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{custom: byID}.open(t)
		f.flood(20, "1")
		f.shows(Stats{Running: 16, Queued: 4, Queries: 16})
	})
}

func TestASlowRuleFillsNeitherAnothersSlotsNorItsQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slow := setup{custom: byID, others: 1}.open(t)
		slow.flood(12, "600")
		slow.flood(maxQueued, "600")
		takes(t, 0, func() { slow.fails("0", "the queue is full") })
		slow.shows(Stats{Running: 12, Queued: maxQueued, Queries: 12, Rejected: 1})
		takes(t, time.Second, func() {
			for _, done := range slow.other(1).flood(4, "1") {
				must(t, <-done)
			}
		})
	})
}

func TestSeveralSlowRulesLeaveASlotForAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{custom: byID, others: 3}.open(t)
		for rule := range 3 {
			f.other(rule).flood(50, "600")
		}
		takes(t, 0, func() { f.other(3).gives("0", "v") })
	})
}

func TestRulesTakeTurnsAtASingleSlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{custom: byID, others: 1, limits: "max_concurrent: 1"}.open(t)
		f.flood(20, "1")
		takes(t, time.Second, func() { f.other(1).gives("0", "v") })
	})
}

func TestTheBreakerOpensForOneRuleProbesAndCloses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{custom: byID, others: 1}.open(t)
		f.failTimes(failuresToOpen - 1)
		f.gives("0", "v")
		f.failTimes(failuresToOpen)
		takes(t, 0, func() { f.fails("0", "circuit breaker open): broken") })
		f.other(1).gives("0", "v")
		f.shows(Stats{BreakerOpen: true, Queries: 2*failuresToOpen + 1, Rejected: 1})

		time.Sleep(probeInterval + 1)
		f.failTimes(1)
		f.fails("0", "circuit breaker open")
		time.Sleep(probeInterval + 1)
		for _, done := range f.flood(100, "0") { // all but the probe wait for its verdict
			must(t, <-done)
		}
	})
}

func TestAProbeThatHangsDoesNotPutOffRecovery(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{custom: byID}.open(t)
		f.failTimes(failuresToOpen)
		time.Sleep(probeInterval + 1)
		f.flood(1, "600")
		takes(t, probeWait, func() { f.fails("0", "circuit breaker open") })
		takes(t, 0, func() { f.fails("0", "circuit breaker open") })
		time.Sleep(2*probeInterval - probeWait + 1)
		f.gives("3", "v") // a slow success counts too
		f.shows(Stats{Running: 1, Queries: failuresToOpen + 2, Rejected: 2})
	})
}

func TestFailuresAreForgotten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{custom: byID}.open(t)
		f.failTimes(failuresToOpen)
		time.Sleep(failureMemory + 1)
		for _, done := range f.flood(2, "1") {
			must(t, <-done)
		}
	})
}

func TestCancellationsAndAFewBadKeysDoNotOpenTheBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{custom: byID}.open(t)
		for range 2 * failuresToOpen {
			f.failTimes(3)
			ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
			failure(t, <-f.start(ctx, "600"), "deadline exceeded")
			cancel()
		}
		f.gives("0", "v")
	})
}

func TestKeysThatALoaderRejectsDoNotOpenTheBreaker(t *testing.T) {
	f := setup{custom: backend.LoaderFunc(func(context.Context, backend.Request) (backend.Value, error) {
		return backend.Value{}, backend.Reject(errors.New("no such product line"))
	})}.open(t)
	for id := range 2 * failuresToOpen {
		f.fails(strconv.Itoa(id), "shop: no such product line")
	}
}

func TestAReplacedSetWorksForItsLastUserAndKeepsNoConnection(t *testing.T) {
	onEveryServer(t, func(t *testing.T, link *testenv.Link, url string) {
		old := setup{url: url, query: userQuery, timeout: "10s"}.open(t)
		old.gives("1", ada)
		for _, file := range []*policy.Config{setup{url: url, query: userQuery}.config(t), {}} {
			next, err := old.registry.Open(file)
			must(t, err)
			old.registry.Activate(next)
			old.gives("1", ada)
			testenv.Eventually(t, "its connection to close", func() bool { return link.Connections() == 0 })
		}
	})
}

func TestMissingAndBadRowsDoNotOpenTheBreaker_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, _ engine, db *testenv.Database) {
		f := setup{url: db.URL, query: "SELECT abs(-9223372036854775807 - (team - 7)) AS n FROM users WHERE team = :id"}.open(t)
		for _, id := range []string{"404", "7", "8"} { // no row, two rows, an overflow
			for range failuresToOpen + 1 {
				if _, err := f.load(t.Context(), id); err == nil || f.stats().BreakerOpen {
					t.Fatalf("key %s: got %v and %+v", id, err, f.stats())
				}
			}
		}
	})
}

func TestAnOutageOpensTheBreakerUntilTheDatabaseIsBack_sqlVersions(t *testing.T) {
	onEveryServer(t, func(t *testing.T, link *testenv.Link, url string) {
		f := setup{url: url, query: userQuery, batch: userBatch}.open(t)
		link.Refuse(true)
		testenv.Eventually(t, "a refusal", func() bool {
			_, err := f.load(t.Context(), "1")
			failure(t, err, "connection refused")
			return strings.Contains(err.Error(), "circuit breaker open")
		})
		link.Refuse(false)
		testenv.Eventually(t, "a probe to succeed", func() bool { return <-f.start(t.Context(), "1") == nil })
		f.batches(1, "1", "2")
	})
}

func TestTenThousandLoadsAtOnceAreAllAnswered(t *testing.T) {
	t.Parallel()
	db := testenv.NewPostgres(t)
	f := setup{url: db.URL, as: "raw", query: "SELECT :id::int"}.open(t)
	var loads sync.WaitGroup
	f.whileQueued(10_000, func() {
		for id := range 10_000 {
			loads.Go(func() { f.gives(strconv.Itoa(id), strconv.Itoa(id)) })
		}
	})
	loads.Wait()
}
