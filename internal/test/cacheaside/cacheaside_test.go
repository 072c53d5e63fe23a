package cacheaside_test

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/cacheaside"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }

func TestABarePrefixHelpsAndDoesNoHarm(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the processes need loopback addresses of their own")
	}
	one, cluster := proxytest.Standalone(t), proxytest.Cluster(t)
	stalls := testenv.WatchStalls(t, slices.Concat(one.Primaries, cluster.Primaries)...)
	// The runs mostly sleep, so more go side by side than t.Parallel allows on a small machine. With all
	// at once, their bursts would stall each other under the race detector. They start apart for the same reason.
	running := make(chan struct{}, 6)
	var all sync.WaitGroup
	defer all.Wait()
	for _, c := range cacheaside.Cases {
		for _, side := range []struct {
			name  string
			start func(t *testing.T, prefix string) cacheaside.Options
		}{{"plain Redis", plain(one)}, {"one Redis", twoProxies(one)}, {"Cluster", twoProxies(cluster)}} {
			running <- struct{}{}
			all.Go(func() {
				defer func() { <-running }()
				t.Run(c.Name+"/"+side.name, func(t *testing.T) {
					stalls.Excuse(t, func() []string { return play(t, c, side.start(t, fmt.Sprintf("c%d:", runs.Add(1)))) })
				})
			})
			time.Sleep(200 * time.Millisecond)
		}
	}
}

var runs atomic.Int32

func plain(store *proxytest.Store) func(*testing.T, string) cacheaside.Options {
	return func(_ *testing.T, prefix string) cacheaside.Options {
		return cacheaside.Options{Addrs: []string{store.Primaries[0].Addr}, Prefix: prefix}
	}
}

func twoProxies(store *proxytest.Store) func(*testing.T, string) cacheaside.Options {
	return func(t *testing.T, prefix string) cacheaside.Options {
		const holds = "cacheproxy_holds_total"
		config := store.Config + cacheaside.Rule(prefix)
		a, b := proxytest.Start(t, config), proxytest.Start(t, config)
		held := func() (float64, error) { return float64(a.Metric(holds) + b.Metric(holds)), nil }
		return cacheaside.Options{Addrs: []string{a.Addr, b.Addr}, Prefix: prefix, Held: held}
	}
}

// play returns the goals that were missed. It leaves those for time to the benchmark.
func play(t *testing.T, c cacheaside.Case, options cacheaside.Options) (missed []string) {
	options.Bursts, options.PoolSlack = 3, 150*time.Millisecond
	outcomes, err := c.Play(t.Context(), options)
	if err != nil {
		t.Fatal(err)
	}
	var log []string
	for _, goal := range c.Goals {
		var figures []float64
		for _, outcome := range outcomes {
			figures = append(figures, outcome[goal.Figure])
		}
		log = append(log, fmt.Sprintf("%v: %.4g", goal.Figure, figures))
		worst := slices.Max(figures)
		miss := fmt.Sprintf("%v: %v, want %v at most", goal.Figure, worst, goal.Most)
		switch met := worst <= goal.Most; {
		case goal.Figure == cacheaside.Slowest || goal.Timed:
		case goal.Gain && options.Held == nil:
			if met {
				missed = append(missed, fmt.Sprintf("%v: %v, so the case shows nothing", goal.Figure, worst))
			}
		case met:
		case options.Held != nil && goal.Most == 0 && (goal.Figure == cacheaside.Stale || goal.Figure == cacheaside.TTLLost):
			t.Error(miss) // No stall excuses these.
		default:
			missed = append(missed, miss)
		}
	}
	t.Log(strings.Join(log, "; "))
	return missed
}
