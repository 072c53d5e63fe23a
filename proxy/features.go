package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/cache"
	"github.com/cacheproxy/cacheproxy/internal/changefeed"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/keyformat"
	"github.com/cacheproxy/cacheproxy/internal/lock"
	"github.com/cacheproxy/cacheproxy/internal/maintain"
	"github.com/cacheproxy/cacheproxy/internal/ratelimit"
	"github.com/cacheproxy/cacheproxy/internal/sample"
	"github.com/cacheproxy/cacheproxy/internal/servercheck"
	"github.com/cacheproxy/cacheproxy/internal/stock"
	"github.com/cacheproxy/cacheproxy/policy"
)

// parts is everything that acts on rules.
type parts struct {
	services []feature.Service // in the order in which they are configured
	features []feature.Feature // in the order in which they are offered each command
	observer feature.Observer

	cache   *cache.Cache
	locks   *lock.Locks
	feeds   *changefeed.Followers
	fleet   *fleet.Fleet
	sampler *sample.Sampler // nil without an admin address, since nobody could then see the sample
}

func newParts(cfg *policy.Config, env feature.Env, options Options) (p parts) {
	stocks, limits, locks := stock.New(env), ratelimit.New(env), lock.New(env)
	p.cache, p.locks = cache.New(env), locks
	p.feeds = changefeed.New(env, func() changefeed.Invalidator { return p.cache.Invalidator() })
	p.fleet = fleet.New(env, options.Instance, options.Version)
	p.services = []feature.Service{stocks, limits, locks, p.cache, p.cache.Upkeep(), p.feeds, maintain.NewAuditor(env, p.cache), servercheck.NewMonitor(env, locks.SetVolatile)}
	p.services = append(p.services, maintain.NewRetractor(env, p.cache), maintain.NewReplacer(env, p.cache), keyformat.NewWatcher(env), p.fleet)
	// The cache comes after the added commands, since it treats any command that it does not know as a write.
	p.features = []feature.Feature{stocks, limits, locks, p.cache.KeyLimit(), p.cache}
	if cfg.Admin != "" {
		p.sampler = sample.New()
		p.services, p.features, p.observer = append(p.services, p.sampler), append(p.features, p.sampler), p.sampler
	}
	return p
}
