// Package status works out what the status page shows: what is wrong now, and what has happened in the last hour.
package status

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/sample"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// checkTimeout is longer than that of /readyz, since a false alarm would stay among the events for an hour.
	checkTimeout = 2 * time.Second
	// freshFor is how long one refresh is reused, so that many open pages cause no more checks than one.
	freshFor       = 500 * time.Millisecond
	shownHotKeys   = 10
	hotKeysOfEvent = 3
)

// Proxy is what a Monitor watches.
type Proxy struct {
	Config  func() *policy.Config
	Metrics prometheus.Gatherer
	// Health checks Redis and the feeds, and the sources too if asked.
	Health func(ctx context.Context, sources bool) []feature.Check
	// Writes returns the failed checks of the primaries, as CheckWrites does.
	Writes func(context.Context) []feature.Check
	// Prepare has a rule's source check its query without running it.
	Prepare        func(ctx context.Context, rule string) error
	Members        func() (self fleet.Member, differing []fleet.Member)
	NeedingRestart func() (settings []string)
	Cache          Cache
	Causes         *Causes
	Sampler        *sample.Sampler // nil if there is none
}

// Cache has what the metrics cannot say about cache rules.
type Cache interface {
	Shapes(*policy.Rule) map[string]aside.Tally
	LastLoad(*policy.Rule) *stats.LastLoad
}

// Monitor records a proxy's metrics and checks its health: at each step, and whenever it is asked for a report.
type Monitor struct {
	proxy   Proxy
	started time.Time
	tasks   *feature.Tasks
	start   sync.Once

	mu        sync.Mutex
	history   history
	problems  []Problem
	lasted    map[string]time.Time // by a recent problem's ID, the latest time at which it may have held
	refused   map[string]bool      // the rules whose source does not accept their query
	events    events
	refreshed time.Time
	// pingedSources says whether the last refresh checked the sources.
	pingedSources bool
}

// NewMonitor returns a Monitor that does nothing until Start.
func NewMonitor(p Proxy) *Monitor {
	m := &Monitor{
		proxy: p, started: time.Now(), tasks: feature.NewTasks(), lasted: map[string]time.Time{},
		history: history{columns: map[series]int{}, grew: map[series]time.Time{}},
	}
	m.events.note("The proxy started", m.started, m.started)
	return m
}

// Start begins the history, unless it has begun. It must come before Report.
func (m *Monitor) Start() {
	m.start.Do(func() {
		m.record()
		m.tasks.Go(m.run)
	})
}

// Close stops the Monitor.
func (m *Monitor) Close() { m.tasks.Close() }

func (m *Monitor) run() {
	for wait := step; wake.Sleep(m.tasks.Context(), wait); {
		m.mu.Lock()
		m.refresh(false)
		wait = time.Until(m.history.points[len(m.history.points)-1].time.Add(step))
		m.mu.Unlock()
	}
}

func (m *Monitor) record() {
	// Gather returns what it could get along with any error.
	families, _ := m.proxy.Metrics.Gather()
	// Round(0) drops the monotonic clock, which stops while a machine sleeps. The charts show wall-clock time.
	now := time.Now().Round(0)
	if before := m.history.now.time; now.Before(before) {
		m.history.points = slices.DeleteFunc(m.history.points, func(p point) bool { return p.time.After(now) })
	}
	m.history.record(now, families)
}

// refresh brings the history, the problems and the events up to date. The caller holds mu.
func (m *Monitor) refresh(pageIsOpen bool) {
	before := m.history.now
	m.record()
	since := period{&m.history, before, m.history.now, []string{""}}
	m.noteChanges(since)

	// While nobody watches and nothing is wrong, an idle database is left alone.
	pingSources := pageIsOpen || len(m.problems) > 0 || since.of(m.history.subjects("load_errors_total")...).count("load_errors_total") > 0
	checks := m.check(pingSources)
	if pingSources {
		m.retryQueries(checks)
	}
	m.problems = m.findProblems(checks)
	m.events.follow(m.history.now.time, m.problems, sync.OnceValue(func() []sample.HotKey { return m.hotKeys(hotKeysOfEvent) }))
	m.refreshed, m.pingedSources = time.Now(), pingSources
}

func (m *Monitor) check(pingSources bool) []feature.Check {
	ctx, cancel := context.WithTimeout(m.tasks.Context(), checkTimeout)
	defer cancel()
	// The probe gives up a little sooner than the wait for it, so that it has time to report a silent primary.
	probing, stop := context.WithTimeout(ctx, checkTimeout*9/10)
	defer stop()
	var failedWrites []feature.Check
	var probe sync.WaitGroup
	probe.Go(func() { failedWrites, _ = wake.Await(ctx, func() []feature.Check { return m.proxy.Writes(probing) }) })
	checks := m.proxy.Health(ctx, pingSources)
	probe.Wait()
	return append(checks, failedWrites...)
}

func (m *Monitor) noteChanges(since period) {
	from, now := since.from.time, since.to.time
	if now.Sub(from) > longestStep {
		m.events.note("The proxy did not run: it was suspended, or had no CPU", from, now)
	}
	if since.count("reloads_total/ok") > 0 {
		m.events.note("The configuration was reloaded", now, now)
	}
	for _, rule := range m.history.subjects("rule_clears_total") {
		if since.of(rule).count("rule_clears_total") > 0 {
			m.events.note("Every key of "+rule+" was deleted", now, now)
		}
	}
}

func (m *Monitor) hotKeys(n int) []sample.HotKey {
	if m.proxy.Sampler == nil {
		return nil
	}
	return m.proxy.Sampler.Hot(m.proxy.Config(), n)
}
