package source

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
)

func TestACustomLoaderGetsTheKeyAndItsParameters(t *testing.T) {
	errBroken := errors.New("two\nlines")
	f := setup{params: "<shop:int>:<sku:text>", custom: backend.LoaderFunc(func(_ context.Context, req backend.Request) (backend.Value, error) {
		switch req.Arg("sku").Text {
		case "missing":
			return backend.Value{}, fmt.Errorf("asking the API: %w", backend.ErrNotFound)
		case "broken":
			return backend.Value{}, errBroken
		case "panic":
			panic("boom")
		case "exit":
			runtime.Goexit()
		}
		return backend.Value{Bytes: fmt.Append(nil, req.Key, " ", req.Arg("shop").Int+1)}, nil
	}), limits: "max_concurrent: 1"}.open(t)

	f.lacks("1:missing")
	f.fails("1:panic", "panicked: boom")
	f.fails("1:exit", "ended its goroutine")
	_, err := f.load(t.Context(), "1:broken")
	failure(t, err, "two lines")
	if !errors.Is(err, errBroken) {
		t.Errorf("%v does not wrap the loader's error", err)
	}
	f.gives("41:a", "k:41:a 42")
	must(t, f.sources.Ping(t.Context(), "shop"))
	must(t, f.sources.Prepare(t.Context(), f.rule))
}

func TestOpenWantsALoaderForEachCustomSourceAndNoOther(t *testing.T) {
	_, err := newRegistry(nil).Open(setup{}.config(t))
	failure(t, err, "no Loader")
	_, err = newRegistry(map[string]backend.Loader{"shop": backend.LoaderFunc(nil)}).Open(setup{url: "sqlite:shop.db", query: userQuery}.config(t))
	failure(t, err, "custom: true")
}

func TestLimitsHoldForALoaderThatIgnoresItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var started atomic.Int32
		stuck := make(chan struct{})
		f := setup{timeout: "4s", limits: "max_concurrent: 2", custom: backend.LoaderFunc(func(context.Context, backend.Request) (backend.Value, error) {
			started.Add(1)
			<-stuck
			return backend.Value{Bytes: []byte("v")}, nil
		})}.open(t)

		begin := time.Now()
		first, second := f.start(t.Context(), "1"), f.start(t.Context(), "2")
		failure(t, <-first, "timed out after 4s waiting for an answer")
		failure(t, <-second, "timed out after 4s waiting for an answer")
		f.fails("3", "timed out after 10s waiting for a turn (2 at once)")
		if took, n := time.Since(begin), started.Load(); took != 14*time.Second || n != 2 {
			t.Errorf("%d loads started in %v, want 2 in 14s", n, took)
		}
		close(stuck)
		f.gives("4", "v")
	})
}

func TestATimeoutIsNeverNotFound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		setup{custom: backend.LoaderFunc(func(ctx context.Context, _ backend.Request) (backend.Value, error) {
			<-ctx.Done()
			return backend.Value{}, backend.ErrNotFound
		})}.open(t).fails("1", "timed out")
	})
}

// Such a loader wakes at the same instant as the context's timer, and either may run first.
func TestALoaderThatKeepsTheDeadlineItselfTimesOut(t *testing.T) {
	for _, gaveUp := range []error{backend.ErrNotFound, errors.New("gave up")} {
		synctest.Test(t, func(t *testing.T) {
			f := setup{custom: backend.LoaderFunc(func(ctx context.Context, _ backend.Request) (backend.Value, error) {
				deadline, _ := ctx.Deadline()
				time.Sleep(time.Until(deadline))
				return backend.Value{}, gaveUp
			})}.open(t)
			for range 100 {
				f.fails("1", "timed out")
			}
		})
	}
}
