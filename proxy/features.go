package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/cache"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/lock"
	"github.com/cacheproxy/cacheproxy/internal/ratelimit"
	"github.com/cacheproxy/cacheproxy/internal/stock"
)

// newFeatures lists the features in the order in which they are offered each command.
// The cache comes last, since it takes any command that it does not know for a write.
func newFeatures(env feature.Env) []feature.Feature {
	return []feature.Feature{
		stock.New(env),
		ratelimit.New(env),
		lock.New(env),
		cache.New(env),
	}
}
