package servercheck

import (
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Redis announces no change of its settings, so it is asked again after these pauses.
const (
	checkPause     = time.Minute
	unreachedPause = 5 * time.Second
)

// Monitor repeats the check while the proxy serves. It logs each new finding, and keeps a metric.
type Monitor struct {
	redis    *upstream.Redis
	log      *slog.Logger
	tasks    *feature.Tasks
	start    sync.Once
	reloaded chan struct{}
	config   atomic.Pointer[policy.Config]
	servers  atomic.Pointer[[]server]
	findings map[string]string // the last of each check, by its name; only run uses it

	setVolatile func(bool)
}

// NewMonitor returns a Monitor that begins with its first configuration. It tells setVolatile whether a primary has a volatile policy.
func NewMonitor(env feature.Env, setVolatile func(bool)) *Monitor {
	m := &Monitor{setVolatile: setVolatile, redis: env.Redis, log: env.Log, tasks: feature.NewTasks(), reloaded: make(chan struct{}, 1), findings: map[string]string{}}
	m.servers.Store(&[]server{{policy: unknownPolicy}})
	env.Metrics.Func("cacheproxy_redis_evictable", "1 if a Redis primary can evict this data, which is locks or sales. policy is its maxmemory-policy, or unknown if INFO does not give that. It is read once a minute.", m.evictable, "data", "policy")
	return m
}

// Configure implements feature.Service.
func (m *Monitor) Configure(cfg *policy.Config, _ *source.Set) {
	m.config.Store(cfg)
	wake.Signal(m.reloaded)
	m.start.Do(func() { m.tasks.Go(m.run) })
}

// Close implements feature.Service.
func (m *Monitor) Close() { m.tasks.Close() }

func (m *Monitor) run() {
	volatile := false
	for pause := checkPause; wake.SleepUnless(m.tasks.Context(), pause, m.reloaded); {
		cfg := m.config.Load()
		servers := askAll(m.tasks.Context(), m.redis, cfg)
		pause = checkPause
		for _, s := range servers {
			if s.unreached != nil {
				pause = unreachedPause
				continue
			}
			for _, check := range s.checks(cfg) {
				m.report(check, cfg)
			}
		}
		// A primary that does not answer is taken to have kept its policy.
		volatile = slices.ContainsFunc(servers, func(s server) bool { return s.volatile() || volatile && s.policy == unknownPolicy })
		m.setVolatile(volatile)
		m.servers.Store(&servers)
	}
}

// report logs what a check has found, unless it found the same last time.
func (m *Monitor) report(check feature.Check, cfg *policy.Config) {
	// Locks and stock need no rule, so a policy that evicts them is mentioned even if there is none.
	level, message, finding := slog.LevelInfo, "Redis may evict locks or stock", check.Warning
	if check.Err != nil {
		level, message, finding = slog.LevelError, "Redis lacks what a rule needs", check.Err.Error()
	} else if keepsState(cfg) {
		level = slog.LevelWarn
	}
	if finding != "" && finding != m.findings[check.Name] {
		m.log.Log(m.tasks.Context(), level, message, "check", check.Name, "finding", finding)
	}
	m.findings[check.Name] = finding
}

func (m *Monitor) evictable(emit stats.Emit) {
	locks, sales := map[string]bool{}, map[string]bool{} // by policy
	for _, s := range *m.servers.Load() {
		locks[s.policy], sales[s.policy] = locks[s.policy] || s.evictsLocks(), sales[s.policy] || s.evictsSales()
	}
	for policy := range locks {
		emit(stats.OneIf(locks[policy]), "locks", policy)
		emit(stats.OneIf(sales[policy]), "sales", policy)
	}
}
