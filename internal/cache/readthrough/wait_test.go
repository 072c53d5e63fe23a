package readthrough_test

import (
	"context"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/cache/base"
	"github.com/cacheproxy/cacheproxy/internal/cache/readthrough"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/policy"
)

// proxies are several proxies with one rule and one store, in a synctest bubble.
type proxies struct {
	store *memory
	loads atomic.Int32
	start func() *readthrough.Rule
}

func withProxies(t *testing.T, loadTime time.Duration, scenario func(*proxies)) {
	cfg, err := policy.Parse("test.yaml", []byte("sources: {db: {custom: true, timeout: 4s}}\nrules: [{prefix: 'row:', params: '<id:int>', ttl: 1h, load: {source: db}}]"))
	if err != nil {
		t.Fatal(err)
	}
	rule, p := cfg.Rules[0], &proxies{store: newMemory()}
	counters := base.NewStats(stats.Metrics{Registerer: prometheus.NewRegistry()})(rule)
	loader := backend.LoaderFunc(func(context.Context, backend.Request) (backend.Value, error) {
		p.loads.Add(1)
		time.Sleep(loadTime)
		return backend.Value{Bytes: []byte("v")}, nil
	})
	synctest.Test(t, func(*testing.T) {
		tasks := feature.NewTasks()
		defer tasks.Close()
		p.start = func() *readthrough.Rule {
			runtime := &base.Runtime{Rule: rule, Stats: counters, Tasks: tasks, Log: slog.New(slog.DiscardHandler), Now: time.Now, Random: base.SystemRandom{Rule: rule}}
			return readthrough.New(runtime, p.store, loader, func([]byte) bool { return false })
		}
		scenario(p)
		time.Sleep(loadTime + time.Second) // The loads and their renewals end.
	})
}

// behindAnother returns what a reader gets, and when, while another proxy needs so long for its load.
func behindAnother(t *testing.T, loadTime time.Duration) (out *readthrough.Outcome, waited time.Duration) {
	withProxies(t, loadTime, func(p *proxies) {
		go p.start().Resolve(name(1), time.Now(), 1)
		synctest.Wait()
		began := time.Now()
		out = p.start().Resolve(name(1), began, 1)
		waited = time.Since(began)
		if n := p.loads.Load(); n != 1 {
			t.Errorf("there were %d loads", n)
		}
	})
	return out, waited
}

func TestADeadHoldersLeaseIsRevokedAfterASecond(t *testing.T) {
	// A lone wait polls with the script, and many waits peek.
	for _, keys := range []int{1, 50} {
		withProxies(t, 0, func(p *proxies) {
			rule, died := p.start(), time.Now()
			var readers sync.WaitGroup
			for key := range keys {
				p.store.Acquire(t.Context(), 0, readthrough.Lease{Key: name(key), Token: "dead"})
				readers.Go(func() {
					out := rule.Resolve(name(key), died, 1)
					if waited := time.Since(died); !out.Stored || waited < time.Second || waited > 1100*time.Millisecond {
						t.Errorf("one of %d readers got %+v after %v", keys, out, waited)
					}
				})
			}
			readers.Wait()
		})
	}
}

func TestAReaderWaitsForAnotherProxyAsLongAsForItsOwnQueueAndQuery(t *testing.T) {
	if out, waited := behindAnother(t, 63*time.Second); string(out.Value.Bytes) != "v" || waited.Truncate(time.Second) != 63*time.Second {
		t.Errorf("got %q, %v after %v", out.Value.Bytes, out.Err, waited)
	}
	out, waited := behindAnother(t, 2*time.Minute)
	if out.Err == nil || !strings.Contains(out.Err.Error(), "no proxy has loaded the key") || waited.Truncate(time.Second) != 64*time.Second {
		t.Errorf("got %v after %v", out.Err, waited)
	}
}
