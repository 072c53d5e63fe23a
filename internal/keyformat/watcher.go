package keyformat

import (
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

const retryPause = 5 * time.Second

// Watcher looks once at the keys of each read-through rule that a start or a reload brings, in the background, and logs what it finds.
type Watcher struct {
	redis    *upstream.Redis
	log      *slog.Logger
	tasks    *feature.Tasks
	start    sync.Once
	reloaded chan struct{}
	config   atomic.Pointer[policy.Config]
}

// NewWatcher returns a Watcher that begins with its first configuration.
func NewWatcher(env feature.Env) *Watcher {
	return &Watcher{redis: env.Redis, log: env.Log, tasks: feature.NewTasks(), reloaded: make(chan struct{}, 1)}
}

// Configure implements feature.Service.
func (w *Watcher) Configure(cfg *policy.Config, _ *source.Set) {
	w.config.Store(cfg)
	wake.Signal(w.reloaded)
	w.start.Do(func() { w.tasks.Go(w.run) })
}

// Close implements feature.Service.
func (w *Watcher) Close() { w.tasks.Close() }

func (w *Watcher) run() {
	var done []*policy.Rule
	for wake.SleepUnless(w.tasks.Context(), retryPause, w.reloaded) {
		cfg := w.config.Load()
		rules := slices.DeleteFunc(readThroughRules(cfg), func(rule *policy.Rule) bool {
			// A rule whose `as` has changed is not new: the former entries are the proxy's own, and it replaces them.
			return slices.ContainsFunc(done, func(old *policy.Rule) bool { return old.Name == rule.Name && old.DB == rule.DB })
		})
		checks, err := look(w.tasks.Context(), w.redis, cfg, rules, scansOfStart)
		if err != nil { // An outage is reported elsewhere.
			w.log.Debug("cannot look at the format of cached keys", "error", err)
			continue
		}
		for i, check := range checks {
			if check.Err != nil {
				w.log.Error("cached keys are not in their rule's format", "rule", rules[i].Name, "finding", check.Err)
			} else if check.Warning != "" {
				w.log.Warn("the application may not read a rule's format", "rule", rules[i].Name, "finding", check.Warning)
			}
		}
		done = readThroughRules(cfg)
	}
}
