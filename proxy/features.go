package proxy

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/cache"
	"github.com/cacheproxy/cacheproxy/internal/changefeed"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/lock"
	"github.com/cacheproxy/cacheproxy/internal/ratelimit"
	"github.com/cacheproxy/cacheproxy/internal/sample"
	"github.com/cacheproxy/cacheproxy/internal/servercheck"
	"github.com/cacheproxy/cacheproxy/internal/stock"
	"github.com/cacheproxy/cacheproxy/policy"
)

// newFeatures lists the features in the order in which they are offered each command.
// The cache comes after the other rules, since it takes any command that it does not know for a write.
func newFeatures(cfg *policy.Config, env feature.Env, caches *cache.Cache) []feature.Feature {
	features := []feature.Feature{
		stock.New(env),
		ratelimit.New(env),
		lock.New(env),
		caches,
		changefeed.New(env, func() changefeed.Invalidator { return caches.Invalidator() }), // configured after the cache
		servercheck.NewMonitor(env),
	}
	if cfg.Admin == "" {
		return features // Nobody could ask for a sample.
	}
	sampler := sample.New()
	return slices.Concat([]feature.Feature{sample.First{Sampler: sampler}}, features, []feature.Feature{sample.Last{Sampler: sampler}})
}
