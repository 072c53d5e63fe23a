package maintain

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// keysPerRetraction keeps Redis busy for about a millisecond.
	keysPerRetraction = 500
	retryPause        = time.Second
)

// Retractor is the service that invalidates what a source has loaded from a server that was no longer its primary.
// It must be configured after the cache.
type Retractor struct {
	redis   *upstream.Redis
	cache   *cache.Cache
	log     *slog.Logger
	tasks   *feature.Tasks
	current atomic.Pointer[Keys]
}

// NewRetractor returns a Retractor with no rules.
func NewRetractor(env feature.Env, cache *cache.Cache) *Retractor {
	return &Retractor{redis: env.Redis, cache: cache, log: env.Log, tasks: feature.NewTasks()}
}

// Configure implements feature.Service.
func (r *Retractor) Configure(cfg *policy.Config, sources *source.Set) {
	keys := NewKeys(r.redis, r.cache, cfg, sources)
	if r.current.Swap(&keys) == nil {
		r.tasks.Go(func() { r.run(r.tasks.Context(), sources) })
	}
}

// Close implements feature.Service.
func (r *Retractor) Close() { r.tasks.Close() }

func (r *Retractor) run(ctx context.Context, sources *source.Set) {
	for {
		outdated, err := sources.AwaitOutdated(ctx)
		if err != nil {
			return
		}
		for some := range slices.Chunk(outdated.Keys, keysPerRetraction) {
			r.retry(func(k *Keys) error { return k.retract(ctx, some) })
		}
		for _, rule := range outdated.Rules {
			r.retry(func(k *Keys) error { return k.requestSweep(ctx, rule) })
		}
	}
}

// retry calls try with the configuration then in force, until try succeeds or the service closes.
func (r *Retractor) retry(try func(*Keys) error) {
	for r.tasks.Context().Err() == nil {
		err := try(r.current.Load())
		if err == nil {
			return
		}
		r.log.Warn("cannot invalidate what was loaded from a source's former server", "error", err)
		wake.Sleep(r.tasks.Context(), retryPause)
	}
}

// retract invalidates the keys. It skips any that a reload has taken out of its read-through rule.
func (k Keys) retract(ctx context.Context, loaded []source.LoadedKey) error {
	byDB := map[int][]string{}
	for _, one := range loaded {
		if db := one.Rule.DB; k.readThroughRule(db, one.Key) != nil {
			byDB[db] = append(byDB[db], one.Key)
		}
	}
	for db, keys := range byDB {
		if err := k.cache.Invalidate(ctx, db, keys); err != nil {
			return err
		}
	}
	return nil
}
