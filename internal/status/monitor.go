// Package status works out what the status page shows: what is wrong now, and what has happened in the last hour.
package status

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/sample"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// checkTimeout leaves a slow server more time than a probe does, since a false alarm stays among the events.
	checkTimeout = 2 * time.Second
	// freshFor is how long one look at the proxy serves all who ask.
	freshFor       = 500 * time.Millisecond
	shownHotKeys   = 10
	hotKeysOfEvent = 3
)

// Proxy is what a Monitor watches.
type Proxy struct {
	Config  func() *policy.Config
	Metrics prometheus.Gatherer
	// Health checks Redis and the feeds, and the sources too if asked.
	Health  func(ctx context.Context, sources bool) []feature.Check
	Redis   *upstream.Redis
	Fleet   *fleet.Fleet
	Causes  *Causes
	Sampler *sample.Sampler // nil if there is none
}

// Monitor looks at a proxy at each step, and whenever it is asked for a report.
type Monitor struct {
	proxy   Proxy
	started time.Time
	tasks   *feature.Tasks
	start   sync.Once

	mu       sync.Mutex
	history  history
	problems []Problem
	events   events
	looked   time.Time
	// pingedSources is whether the last look included the sources.
	pingedSources bool
}

// NewMonitor returns a Monitor that does nothing until Start or the first Report.
func NewMonitor(p Proxy) *Monitor {
	m := &Monitor{proxy: p, started: time.Now(), tasks: feature.NewTasks(), history: history{columns: map[series]int{}}}
	m.events.note("The proxy started", m.started, m.started)
	return m
}

// Start begins the history.
func (m *Monitor) Start() {
	m.start.Do(func() {
		m.record()
		m.tasks.Go(m.run)
	})
}

// Close ends it.
func (m *Monitor) Close() { m.tasks.Close() }

func (m *Monitor) run() {
	for wait := step; m.tasks.Sleep(wait); {
		m.mu.Lock()
		// While nobody watches and nothing is wrong, an idle database is left alone.
		m.look(len(m.problems) > 0)
		wait = time.Until(m.history.points[len(m.history.points)-1].time.Add(step))
		m.mu.Unlock()
	}
}

func (m *Monitor) record() {
	// Gather returns what it could get along with any error.
	families, _ := m.proxy.Metrics.Gather()
	// A machine that sleeps stops the monotonic clock, and the charts are on the wall clock.
	now := time.Now().Round(0)
	if before := m.history.now.time; now.Before(before) {
		m.history.points = slices.DeleteFunc(m.history.points, func(p point) bool { return p.time.After(now) })
	}
	m.history.record(now, families)
}

// look needs mu.
func (m *Monitor) look(pingSources bool) {
	before := m.history.now
	m.record()
	m.noteChanges(period{&m.history, before, m.history.now, []string{""}})

	ctx, cancel := context.WithTimeout(m.tasks.Context(), checkTimeout)
	defer cancel()
	writes := make(chan []feature.Check, 1)
	go func() {
		// A primary that is silent must be reported before the wait below ends.
		ctx, cancel := context.WithTimeout(ctx, checkTimeout*9/10)
		defer cancel()
		writes <- checkWrites(ctx, m.proxy.Redis)
	}()
	checks := m.proxy.Health(ctx, pingSources)
	select {
	case failed := <-writes:
		checks = append(checks, failed...)
	case <-time.After(time.Until(m.history.now.time.Add(checkTimeout))):
	}

	_, differing := m.proxy.Fleet.Members()
	m.problems = findProblems(checks, &m.history, m.proxy.Causes, differing)
	m.events.follow(m.history.now.time, m.problems, sync.OnceValue(func() []sample.HotKey { return m.hotKeys(hotKeysOfEvent) }))
	m.looked, m.pingedSources = time.Now(), pingSources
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
