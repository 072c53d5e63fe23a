package cache

import (
	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Shapes returns what has become of a cache-aside rule's misses, for each shape of key. It is empty for a rule that is not in force.
func (c *Cache) Shapes(settings *policy.Rule) map[string]aside.Tally {
	for _, r := range c.current.Load().rules {
		if r != nil && r.Rule == settings && r.aside != nil {
			return r.aside.Shapes()
		}
	}
	return nil
}

// LastLoad returns how a read-through rule's last load ended. It outlives a reload.
func (c *Cache) LastLoad(settings *policy.Rule) *stats.LastLoad { return c.statsOf(settings).LastLoad }
