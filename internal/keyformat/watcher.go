package keyformat

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

const retryPause = 5 * time.Second

// watcher looks once at the keys of each read-through rule that a start or a reload brings, and logs what it finds.
type watcher struct {
	redis   *upstream.Redis
	log     *slog.Logger
	checked []*policy.Rule
}

// NewWatcher returns the service that checks the format of new rules' keys while the proxy serves.
func NewWatcher(env feature.Env) feature.Service {
	w := &watcher{redis: env.Redis, log: env.Log}
	return feature.NewRoutine(w.checkNewRules)
}

func (w *watcher) checkNewRules(ctx context.Context, cfg *policy.Config) time.Duration {
	rules := slices.DeleteFunc(readThroughRules(cfg), func(rule *policy.Rule) bool {
		// A rule whose `as` has changed is not new: the proxy stored its former entries, and replaces them itself.
		return slices.ContainsFunc(w.checked, func(old *policy.Rule) bool { return old.Name == rule.Name && old.DB == rule.DB })
	})
	checks, err := look(ctx, w.redis, cfg, rules, scansOfStart)
	if err != nil { // An outage is reported elsewhere.
		w.log.Debug("cannot look at the format of cached keys", "error", err)
		return retryPause
	}
	for i, check := range checks {
		if check.Err != nil {
			w.log.Error("cached keys are not in their rule's format", "rule", rules[i].Name, "finding", check.Err)
		} else if check.Warning != "" {
			w.log.Warn("the application may not read a rule's format", "rule", rules[i].Name, "finding", check.Warning)
		}
	}
	w.checked = readThroughRules(cfg)
	return retryPause
}
