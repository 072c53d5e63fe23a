package maintain

import (
	"context"
	"log/slog"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/cache"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Auditor is the service behind the rule setting audit. It must be configured after the cache.
type Auditor struct {
	redis    *upstream.Redis
	cache    *cache.Cache
	log      *slog.Logger
	warnings stats.Throttle
	audits   func(...string) prometheus.Counter
	tasks    *feature.Tasks
	stop     context.CancelFunc // ends the audits of the rules in force
}

// NewAuditor returns an Auditor with no rules.
func NewAuditor(env feature.Env, cache *cache.Cache) *Auditor {
	return &Auditor{
		redis: env.Redis, cache: cache, log: env.Log, tasks: feature.NewTasks(), stop: func() {},
		audits: env.Metrics.Counter("cacheproxy_audits_total", "Cached keys that the setting audit has compared with their source. outcome is same, stale (and repaired), changing (written meanwhile), unstable (the query's answer keeps changing) or failed.", "rule", "outcome"),
	}
}

// Configure implements feature.Service.
func (a *Auditor) Configure(cfg *policy.Config, sources *source.Set) {
	a.stop()
	ctx, stop := context.WithCancel(a.tasks.Context())
	a.stop = stop
	keys := NewKeys(a.redis, a.cache, cfg, sources)
	for _, rule := range cfg.Rules {
		if rule.Audit == 0 || rule.Kind != policy.ReadThrough {
			continue
		}
		for _, outcome := range []Outcome{Same, Stale, Changing, Unstable, Failed} {
			a.audits(rule.Name, string(outcome))
		}
		a.tasks.Go(func() {
			for walk := newWalk(keys, rule); wake.Sleep(ctx, rule.Audit); {
				if result := auditNext(ctx, walk); result.Outcome != "" && ctx.Err() == nil {
					a.count(rule, result)
				}
			}
		})
	}
}

// Close implements feature.Service.
func (a *Auditor) Close() { a.tasks.Close() }

// auditNext audits the next key of a rule. The proxies take turns by SET NX on one key that lives for a period, so the whole fleet
// audits one key in each period. The result has no outcome if another proxy has had this turn, or if no key is found.
func auditNext(ctx context.Context, w *walk) Result {
	k, rule := w.keys, w.rule
	j := &job{rule: rule}
	ours, err := k.redis.Own(rule.DB).SetNX(ctx, policy.ReservedPrefix+"audit:"+rule.Name, "", rule.Audit).Result()
	found := false
	if ours {
		j.Key, found, err = w.next(ctx)
	}
	if err != nil {
		j.fail(err)
	}
	for found && j.Outcome == "" && sleepUntil(ctx, j.recheck) == nil {
		k.compare(ctx, j, AuditOptions{Settle: DefaultSettle, Repair: true})
	}
	return j.Result
}

// count counts and logs a result. It leaves the key out of the log, since a key may be a secret.
func (a *Auditor) count(rule *policy.Rule, result Result) {
	a.audits(rule.Name, string(result.Outcome)).Inc()
	switch {
	case result.Err != nil:
		a.warnings.Warn(a.log, "an audit failed", "rule", rule.Name, "error", result.Err)
	case result.Outcome == Stale:
		a.log.Warn("the audit found a stale key, and invalidated it", "rule", rule.Name)
	case result.Outcome == Unstable:
		a.log.Warn("the audit cannot judge a key whose query gives a different answer each time", "rule", rule.Name)
	}
}
