package cache

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/policy"
)

// clearRetry is the pause after a clear that failed.
const clearRetry = 200 * time.Millisecond

// distrust holds the read-through rules that are being cleared because Redis has lost some of their
// invalidations. A scan can take minutes, so no connection waits for it: their readers load instead.
type distrust struct {
	clears atomic.Int32 // under way
	mu     sync.Mutex
	rules  map[string]int
}

func (d *distrust) add(rules []string, delta int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.rules == nil {
		d.rules = map[string]int{}
	}
	for _, name := range rules {
		d.rules[name] += delta
	}
	d.clears.Add(int32(delta))
}

// distrusted reports whether what Redis holds under the rule may be older than a write.
func (r *rule) distrusted() bool {
	d := &r.set.distrust
	if d.clears.Load() == 0 || !r.readsThrough() {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.rules[r.Name] > 0
}

// clearLost clears the read-through rules among names. Any key of a cache-aside rule may be a lock or a session.
func (c *Cache) clearLost(names []string) {
	c.distrust.add(names, 1)
	c.log.Warn("Redis has lost more invalidations than the proxy remembers: read-through rules are cleared, cache-aside rules are not", "rules", names)
	c.tasks.Go(func() {
		defer c.distrust.add(names, -1)
		for {
			s, sweeps := c.rules.Load(), map[int]*sweep{}
			for _, r := range s.config.Rules {
				if r.Kind != policy.ReadThrough || !slices.Contains(names, r.Name) {
					continue
				}
				if sweeps[r.DB] == nil {
					sweeps[r.DB] = &sweep{set: s, db: r.DB, rules: map[*policy.Rule]bool{}}
				}
				w := sweeps[r.DB]
				w.rules[r], w.prefixes = true, append(w.prefixes, r.Prefix)
			}
			if s.runSweeps(c.tasks.Context(), sweeps) == nil || !c.tasks.Sleep(clearRetry) {
				return
			}
		}
	})
}
