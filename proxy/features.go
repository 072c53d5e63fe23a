package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/cache"
	"github.com/cacheproxy/cacheproxy/internal/feature"
)

// newFeatures lists the features in the order in which they are offered each command.
// The cache comes last, since it takes any command that it does not know for a write.
func newFeatures(env feature.Env) []feature.Feature {
	return []feature.Feature{
		cache.New(env),
	}
}
