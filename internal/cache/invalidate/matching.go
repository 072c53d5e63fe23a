package invalidate

import (
	"context"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
)

// Matching calls page, one call at a time, with the keys of cache rules that match a Redis glob. The keys that have a companion come
// first, and then those that have a value. A fill turns a lease into a value, so in that order no load that began earlier is missed.
func (v *Invalidator) Matching(ctx context.Context, db int, glob string, page func(keys [][]byte, companions bool) error) error {
	var mu sync.Mutex
	return store.DB{Redis: v.redis, Number: db}.Scan(ctx, glob, func(names []string, companions bool) error {
		keys := v.Select(db, glob, names, companions)
		mu.Lock()
		defer mu.Unlock()
		return page(keys, companions)
	})
}

// Select returns the keys of cache rules that match glob, among the names from a SCAN or among the owners of those names.
func (v *Invalidator) Select(db int, glob string, names []string, companions bool) (keys [][]byte) {
	for _, name := range names {
		key := keyOf(name, companions)
		if r := v.config.Match(db, key); key != nil && r != nil && r.Kind.Caches() && command.MatchGlob(glob, string(key)) {
			keys = append(keys, key)
		}
	}
	return keys
}
