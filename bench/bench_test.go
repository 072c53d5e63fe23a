package main

import (
	"encoding/xml"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// buildProxy builds with this test's own race setting, so that every package comes from Go's build cache.
// The benchmark's own build has other settings, and would compile them all again.
func buildProxy(t *testing.T) string {
	binary := filepath.Join(t.TempDir(), "cacheproxy")
	info, _ := debug.ReadBuildInfo()
	race := slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
	if _, err := output(command(t.Context(), "go", "build", fmt.Sprint("-race=", race), "-buildvcs=false", "-ldflags=-s -w", "-o", binary, proxyPackage)); err != nil {
		t.Fatal(err)
	}
	return binary
}

// Each suite runs one workload at its smallest size. The test asks only for what holds however slow the machine is.
func TestEverySuiteRuns(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the benchmark needs Linux")
	}
	testenv.Need(t, "redis-benchmark")
	testenv.Need(t, "postgres")
	binary, redis, charts := buildProxy(t), testenv.NewRedis(t), t.TempDir()
	if err := redis.Client().Set(t.Context(), "theirs", "kept", 0).Err(); err != nil {
		t.Fatal(err)
	}
	workloads := map[string]struct{ only, want string }{
		"relay":        {"^GET, 1 client$", "|  | another |"},
		"miss":         {"^cache-aside$", "| cache-aside: rate against direct |"},
		"write":        {"^DEL, recomputable$", "| DEL, recomputable: rate against direct |"},
		"stampede":     {"one proxy", "one proxy: queries |"},
		"incident":     {"", "| a flush: read-through, queries |"},
		"invalidation": {"fresh read, PostgreSQL", "| commit to fresh read, PostgreSQL | 50 |"},
		"memory":       {"MB, read-through", "read-through: peak memory |"},
		"sale":         {"one command", "STOCK.TAKE against the Lua decrement |"},
		"baseline":     {"relayed GET, pipeline 16", "| CPU per request, against the baseline |"},
	}
	// The suites mostly wait for their servers to start, so more run side by side than t.Parallel allows on a small machine.
	var running sync.WaitGroup
	for _, s := range suites {
		running.Go(func() {
			t.Run(s.name, func(t *testing.T) {
				workload, listed := workloads[s.name]
				if !listed {
					t.Fatal("this test has no workload for the suite")
				}
				report := runQuickly(t, s.name, "--only", workload.only, "--binary", binary, "--baseline", binary,
					"--redis", redis.Addr, "--compare", "another="+redis.Addr, "--out", charts)
				if !strings.Contains(report, workload.want) {
					t.Errorf("the report lacks %q:\n%s", workload.want, report)
				}
				if s.name == "incident" {
					checkXML(t, filepath.Join(charts, "incident.svg"))
				}
			})
		})
	}
	running.Wait()
	if keys := redis.Client().Keys(t.Context(), "*").Val(); !slices.Equal(keys, []string{"theirs"}) {
		t.Errorf("the given Redis is left with %d keys, not just its own", len(keys))
	}
}

func runQuickly(t *testing.T, args ...string) (report string) {
	var o options
	if _, err := newParser(&o).Parse(append(args, "--quick")); err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	if err := run(t.Context(), o, &out, t.Output()); err != nil {
		t.Fatalf("%v\n%s", err, &out)
	}
	return out.String()
}

func checkXML(t *testing.T, path string) {
	text, err := os.ReadFile(path)
	if err == nil {
		err = xml.Unmarshal(text, new(struct{}))
	}
	if err != nil {
		t.Error(err)
	}
}

func TestWrongFlagsAreRefused(t *testing.T) {
	for _, args := range []string{"rely", "--only=(", "--rounds=0", "--compare=direct=x"} {
		if _, err := newParser(new(options)).Parse([]string{args}); err == nil {
			t.Errorf("%s was accepted", args)
		}
	}
}

func TestAFailureIsReportedAndTheRunGoesOn(t *testing.T) {
	var out strings.Builder
	l := &lab{scope: scope{ctx: t.Context()}, options: &options{Only: regexp.MustCompile("broken|lacking|slow")}, report: &report{out: &out, log: t.Output()}}
	closed := false
	l.workload("not chosen", func(*lab) error { return os.ErrInvalid })
	l.workload("broken", func(l *lab) error {
		l.onClose(func() { closed = true })
		return os.ErrInvalid
	})
	l.workload("lacking", func(*lab) error {
		_, err := find("no-such-program", "its-package")
		return err
	})
	l.workload("slow", func(l *lab) error {
		l.atLeast("rate", spreadOf([]float64{0.95, 0.89, 0.8}), 0.9, ratio)
		l.under("nothing measured", spreadOf(nil), 1, ratio)
		return nil
	})
	l.endSuite()
	if err := l.finish(); err == nil || err.Error() != "1 of 3 workloads failed" || !closed {
		t.Errorf("the run ended with %v; the failed workload was cleaned up: %v", err, closed)
	}
	for _, want := range []string{"Failed: broken", "apt-get install its-package", "| slow: rate | 0.89 (0.80–0.95) | at least 0.90 | **missed** |", "Goals met: 0 of 2"} {
		if !strings.Contains(out.String(), want) {
			t.Errorf("the report lacks %q:\n%s", want, &out)
		}
	}
}
