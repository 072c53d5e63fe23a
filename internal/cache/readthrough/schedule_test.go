package readthrough_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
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
	"github.com/cacheproxy/cacheproxy/internal/test/history"
	"github.com/cacheproxy/cacheproxy/policy"
)

var errInjected = errors.New("an injected fault")

// world is a few proxies, one store and one database, in a synctest bubble. A seed draws every delay and fault.
type world struct {
	scenario
	store *memory
	began time.Time
	calm  atomic.Bool // no more faults

	mu       sync.Mutex
	random   *rand.Rand
	versions [keys]int64
	queries  [keys]int
	ops      []history.Op
	broken   []string
	tally    tally
}

const keys = 2

// scenario is what the schedules of one test have in common.
type scenario struct {
	settings           string
	writes, increments float64 // shares of the operations
	faults             float64 // the chance of each
	sabotage           func(*memory)
}

// tally shows that the schedules reached what they are meant to check.
type tally struct{ answers, failures, missing, resent int }

// Version 1 is the first of each row. Every third is a delete.
func exists(key int, version int64) bool { return (version+int64(key))%3 != 2 }

func name(key int) []byte { return fmt.Append(nil, "row:", key) }

func (w *world) locked(do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	do()
}

func (w *world) draw() (f float64) {
	w.locked(func() { f = w.random.Float64() })
	return f
}

func (w *world) fault() bool { return w.draw() < w.faults && !w.calm.Load() }

// pause mostly takes a small part of longest, and now and then nearly all of it.
func (w *world) pause(longest time.Duration) {
	f := w.draw()
	time.Sleep(1 + time.Duration(f*f*f*f*float64(longest)))
}

func (w *world) breaks(promise int, format string, args ...any) {
	w.locked(func() { w.broken = append(w.broken, fmt.Sprintf("promise %d: ", promise)+fmt.Sprintf(format, args...)) })
}

// roundTrip runs a step on the store. The request or its reply may be lost, or held up past a lease's life.
func (w *world) roundTrip(step func()) error {
	w.pause(20 * time.Millisecond)
	if w.fault() {
		w.pause(8 * time.Second)
	}
	if w.fault() {
		return errInjected
	}
	step()
	w.pause(20 * time.Millisecond)
	if w.fault() {
		return errInjected
	}
	return nil
}

// link is a proxy's way to the store.
type link struct {
	*memory
	w *world
}

func (l link) Acquire(ctx context.Context, below time.Duration, leases ...readthrough.Lease) (found []readthrough.Finding) {
	if l.w.fault() {
		return slices.Repeat([]readthrough.Finding{{State: readthrough.Refused, Text: "out of memory"}}, len(leases))
	}
	if err := l.w.roundTrip(func() { found = l.memory.Acquire(ctx, below, leases...) }); err != nil {
		return slices.Repeat([]readthrough.Finding{{Err: err}}, len(leases))
	}
	return found
}

func (l link) Fill(ctx context.Context, fills ...readthrough.Fill) (filled []readthrough.Filled) {
	if l.w.fault() {
		l.remove(l.companions, fills[0].Key) // The lease is evicted.
	}
	if err := l.w.roundTrip(func() { filled = l.memory.Fill(ctx, fills...) }); err != nil {
		return slices.Repeat([]readthrough.Filled{{Err: err}}, len(fills))
	}
	return filled
}

func (l link) Renew(ctx context.Context, life time.Duration, leases ...readthrough.Lease) {
	_ = l.w.roundTrip(func() { l.memory.Renew(ctx, life, leases...) })
}

// Load reads the row first and is slow afterwards, as a query with a snapshot is.
func (w *world) Load(_ context.Context, request backend.Request) (backend.Value, error) {
	key := int(request.Arg("id").Int)
	var version int64
	w.pause(5 * time.Millisecond)
	w.locked(func() {
		w.queries[key]++
		version = w.versions[key]
	})
	w.pause(2 * time.Second)
	switch {
	case w.fault():
		return backend.Value{}, errInjected
	case !exists(key, version):
		return backend.Value{}, backend.ErrNotFound
	}
	return backend.Value{Bytes: fmt.Append(nil, key, " ", version)}, nil
}

// draws is the rules' base.Random.
type draws struct {
	w    *world
	rule *policy.Rule
}

func (d draws) Token() string                   { return fmt.Sprint(d.w.draw()) }
func (d draws) EntryTTL() time.Duration         { return d.rule.TTL + time.Duration(d.w.draw()*1e6) }
func (d draws) NegativeEntryTTL() time.Duration { return d.rule.NegativeTTL }

func (w *world) commit(key int) (version int64) {
	w.locked(func() {
		w.versions[key]++
		version = w.versions[key]
	})
	return version
}

// write deletes the companion before and after the key, as a proxy does with a client's DEL.
func (w *world) write(key int) {
	op := history.Op{Write: true, Key: key, Version: w.commit(key)}
	for _, from := range []map[string]expiring{w.store.companions, w.store.entries, w.store.companions} {
		for w.roundTrip(func() { w.store.remove(from, name(key)) }) != nil {
			w.pause(time.Millisecond) // The application tries again until it is acknowledged.
		}
	}
	op.End = time.Since(w.began)
	w.locked(func() { w.ops = append(w.ops, op) })
}

func (w *world) read(r *readthrough.Rule, key int) {
	op := history.Op{Key: key, Start: time.Since(w.began)}
	var value string
	var hit bool
	if w.roundTrip(func() { value, hit = w.store.get(name(key)) }) != nil {
		return
	}
	out := &readthrough.Outcome{Value: backend.Value{Bytes: []byte(value)}}
	if hit {
		r.RefreshIfDue(name(key))
	} else {
		out = r.Resolve(name(key), time.Now(), 1)
	}
	if op.Version = w.versionIn(out, key); op.Version > 0 {
		w.locked(func() { w.ops = append(w.ops, op) })
	}
}

// versionIn returns the newest version that an answer can stand for, or 0 for an error.
func (w *world) versionIn(out *readthrough.Outcome, key int) (version int64) {
	switch {
	case out.Err != nil:
		w.locked(func() { w.tally.failures++ })
		if w.faults == 0 || out.Missing {
			w.breaks(4, "an error with no fault, or as a missing row: %v", out.Err)
		}
		return 0
	case out.Missing:
		w.locked(func() { version, w.tally.missing = w.versions[key], w.tally.missing+1 })
		for version > 0 && exists(key, version) {
			version--
		}
		if version == 0 {
			w.breaks(4, "key %d is said to be missing, and never was", key)
		}
		return version
	}
	w.locked(func() { w.tally.answers++ })
	var owner int
	if _, err := fmt.Sscan(string(out.Value.Bytes), &owner, &version); err != nil || owner != key {
		w.breaks(5, "key %d was answered with %q", key, out.Value.Bytes)
	}
	return version
}

// increment changes only a cached key, as a guarded one does, and voids no load.
func (w *world) increment(r *readthrough.Rule, key int) {
	committed, applied := w.commit(key), 0
	w.pause(time.Millisecond)
	arrived := time.Now()
	send := func() (done bool) {
		lost := w.roundTrip(func() {
			if _, done = w.store.get(name(key)); done {
				applied++
			}
		})
		return done || lost != nil
	}
	if send() {
		return
	}
	out := r.Increment(name(key), arrived, 1, func() bool {
		w.locked(func() { w.tally.resent++ })
		return send()
	})
	if applied > 1 || applied == 1 && out != nil {
		w.breaks(5, "an increment was applied %d times, and answered from a load: %v", applied, out != nil)
	}
	if out != nil && !out.Stored && out.Err == nil && w.versionIn(out, key) < committed {
		w.breaks(3, "an increment was answered from a load that lacks it")
	}
}

func (w *world) run(settings *policy.Rule, stats base.Stats) {
	tasks := feature.NewTasks()
	defer tasks.Close()
	proxies := make([]*readthrough.Rule, 1+int(3*w.draw()))
	for i := range proxies {
		proxies[i] = readthrough.New(&base.Runtime{
			Rule: settings, Stats: stats, Due: new(base.DueTable).For(settings, time.Now), Tasks: tasks,
			Log: slog.New(slog.DiscardHandler), Now: time.Now, Random: draws{w, settings},
		}, link{w.store, w}, w, func([]byte) bool { return false })
	}
	var clients sync.WaitGroup
	for range 3 + int(6*w.draw()) {
		clients.Go(func() {
			for range 4 {
				w.pause(time.Second)
				r, key := proxies[int(w.draw()*float64(len(proxies)))], int(w.draw()*keys)
				switch kind := w.draw(); {
				case kind < w.writes:
					w.write(key)
				case kind < w.writes+w.increments:
					w.increment(r, key)
				default:
					w.read(r, key)
				}
			}
		})
	}
	clients.Wait()

	// Once the faults end, every row can be read: no failure has been cached.
	w.calm.Store(true)
	time.Sleep(10 * time.Second)
	failures := w.tally.failures
	for key := range keys {
		w.read(proxies[0], key)
	}
	if w.tally.failures > failures {
		w.breaks(4, "a read failed after the faults had ended")
	}
}

func (w *world) check() {
	for _, stale := range history.Check(w.ops, 0) {
		w.breaks(3, "%v", stale)
	}
	// After three voided leases in a row, a flight may load without one.
	for key := 0; key < keys && w.faults == 0 && w.increments == 0 && w.settings == longLived; key++ {
		if voided := w.store.removed[string(name(key))]; voided < 3 && w.queries[key] > 1+voided {
			w.breaks(2, "key %d was queried %d times, and voided %d times", key, w.queries[key], voided)
		}
	}
}

// play runs the schedules of so many seeds, and returns the first promise that one breaks.
func play(t *testing.T, s scenario, seeds uint64) (broken string, total tally) {
	cfg, err := policy.Parse("test.yaml", []byte("sources: {db: {custom: true, timeout: 8s}}\n"+
		"rules: [{prefix: 'row:', params: '<id:int>', load: {source: db}, "+s.settings+"}]"))
	if err != nil {
		t.Fatal(err)
	}
	stats := base.NewStats(stats.Metrics{Registerer: prometheus.NewRegistry()})(cfg.Rules[0])
	for seed := uint64(0); seed < seeds && broken == ""; seed++ {
		w := &world{scenario: s, store: newMemory(), random: rand.New(rand.NewPCG(seed, 0)), versions: [keys]int64{1, 1}, tally: total}
		if s.sabotage != nil {
			s.sabotage(w.store)
		}
		synctest.Test(t, func(*testing.T) {
			w.began = time.Now()
			w.run(cfg.Rules[0], stats)
			time.Sleep(time.Minute) // Renewals that were under way end.
		})
		w.check()
		if total = w.tally; w.broken != nil {
			broken = fmt.Sprintf("%s (seed %d)", w.broken[0], seed)
		}
	}
	return broken, total
}

const longLived = "ttl: 1h, negative_ttl: 1h"

func TestRandomSchedulesKeepThePromises(t *testing.T) {
	for name, s := range map[string]scenario{
		"a stampede":           {settings: longLived},
		"writes":               {settings: longLived, writes: 0.2},
		"writes and faults":    {settings: longLived, writes: 0.25, faults: 0.05},
		"expiry and refreshes": {settings: "ttl: 1s, negative_ttl: 300ms, refresh_ahead: 500ms, stale_for: 1s", writes: 0.2, faults: 0.03},
		"increments":           {settings: longLived + ", on_write: apply", writes: 0.15, increments: 0.3, faults: 0.02},
	} {
		t.Run(name, func(t *testing.T) {
			broken, seen := play(t, s, 600)
			if broken != "" {
				t.Fatal(broken)
			}
			if seen.answers == 0 || seen.missing == 0 || (seen.failures > 0) != (s.faults > 0) || (seen.resent > 0) != (s.increments > 0) {
				t.Errorf("the schedules saw %+v", seen)
			}
		})
	}
}

func TestTheSchedulesCatchABrokenStore(t *testing.T) {
	for promise, sabotage := range map[string]func(*memory){
		"promise 2": func(m *memory) { m.leasesToAll = true },
		"promise 3": func(m *memory) { m.fillsBlindly = true },
	} {
		if broken, _ := play(t, scenario{settings: longLived, writes: 0.2, sabotage: sabotage}, 200); !strings.HasPrefix(broken, promise) {
			t.Errorf("want a breach of %s, got %q", promise, broken)
		}
	}
}
