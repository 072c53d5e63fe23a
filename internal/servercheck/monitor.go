package servercheck

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Redis announces no change of its settings, so the check is repeated: after checkPause, or sooner if a primary did not answer.
const (
	checkPause     = time.Minute
	unreachedPause = 5 * time.Second
)

// monitor repeats the check while the proxy serves. It logs each new finding, and keeps a metric.
type monitor struct {
	redis       *upstream.Redis
	log         *slog.Logger
	setVolatile func(bool)
	servers     atomic.Pointer[[]server]

	// Only check uses these.
	findings map[string]string // the last finding of each check, by the check's name
	volatile bool
}

// NewMonitor returns the service that repeats the check. After each, it tells setVolatile whether any
// primary has a volatile-* eviction policy.
func NewMonitor(env feature.Env, setVolatile func(bool)) feature.Service {
	m := &monitor{redis: env.Redis, log: env.Log, setVolatile: setVolatile, findings: map[string]string{}}
	m.servers.Store(&[]server{{policy: unknownPolicy}})
	env.Metrics.Func("cacheproxy_redis_evictable", "1 if a Redis primary can evict this data, which is locks or sales. policy is its maxmemory-policy, or unknown if INFO does not give that. It is read once a minute.", m.evictable, "data", "policy")
	return feature.NewRoutine(m.check)
}

func (m *monitor) check(ctx context.Context, cfg *policy.Config) time.Duration {
	servers, pause := askAll(ctx, m.redis, cfg), checkPause
	for _, s := range servers {
		if s.unreached != nil {
			pause = unreachedPause
			continue
		}
		for _, check := range s.checks(cfg) {
			m.report(ctx, check, cfg)
		}
	}
	// A primary that does not answer is taken to have kept its policy.
	m.volatile = slices.ContainsFunc(servers, func(s server) bool { return s.volatile() || m.volatile && s.policy == unknownPolicy })
	m.setVolatile(m.volatile)
	m.servers.Store(&servers)
	return pause
}

// report logs a check's finding, unless the previous round had the same finding.
func (m *monitor) report(ctx context.Context, check feature.Check, cfg *policy.Config) {
	// Locks and stock need no rule, so a policy that evicts them is mentioned even if there is none.
	level, message, finding := slog.LevelInfo, "Redis may evict locks or stock", check.Warning
	if check.Err != nil {
		level, message, finding = slog.LevelError, "Redis lacks what a rule needs", check.Err.Error()
	} else if keepsState(cfg) {
		level = slog.LevelWarn
	}
	if finding != "" && finding != m.findings[check.Name] {
		m.log.Log(ctx, level, message, "check", check.Name, "finding", finding)
	}
	m.findings[check.Name] = finding
}

func (m *monitor) evictable(emit stats.Emit) {
	locks, sales := map[string]bool{}, map[string]bool{} // by policy
	for _, s := range *m.servers.Load() {
		locks[s.policy], sales[s.policy] = locks[s.policy] || s.evictsLocks(), sales[s.policy] || s.evictsSales()
	}
	for policy := range locks {
		emit(stats.OneIf(locks[policy]), "locks", policy)
		emit(stats.OneIf(sales[policy]), "sales", policy)
	}
}
