package invalidate

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/cache/group"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/rollback"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// clearRetry is the pause after a clear that failed.
const clearRetry = 2 * time.Second

// Recovery keeps a proxy's invalidations in force when Redis goes back to an earlier state. It outlives reloads.
type Recovery struct {
	Journal Journal

	env      feature.Env
	tasks    *feature.Tasks
	current  atomic.Pointer[Invalidator]
	watching sync.Once

	anyClears atomic.Bool // spares a read the lock
	mu        sync.Mutex
	clears    []*lostClear // under way, or ended so lately that a reply from before may still come
}

// lostClear deletes the keys of some rules from a primary that has lost more invalidations than the journal holds.
type lostClear struct {
	rules []string
	loss  *rollback.Loss
	ended atomic.Bool
}

// NewRecovery returns a Recovery whose background work ends with tasks.
func NewRecovery(env feature.Env, tasks *feature.Tasks) *Recovery {
	return &Recovery{Journal: Journal{forgotten: map[string]rollback.Serial{}}, env: env, tasks: tasks}
}

// Configure puts a configuration in force, and returns its Invalidator.
func (r *Recovery) Configure(cfg *policy.Config, indexes *group.Indexes, observer Observer) *Invalidator {
	v := &Invalidator{redis: r.env.Redis, journal: &r.Journal, config: cfg, indexes: indexes, observer: observer}
	r.current.Store(v)
	if slices.ContainsFunc(cfg.Rules, func(rule *policy.Rule) bool { return rule.Kind.Caches() }) {
		r.watching.Do(func() { rollback.Start(r.env, r.tasks, cfg.Redis.DB, rollback.Expiring, r) })
	}
	return v
}

// Distrusts reports whether a key is due to be cleared because Redis has lost some of its rule's invalidations. The clear can take
// minutes, so no connection waits for it, and the key's readers must load instead.
// With a nil key it reports whether a clear of the rule is running or has just ended. A reply under the rule may then be older than the
// clear, and its key must be read again.
func (r *Recovery) Distrusts(rule *policy.Rule, key []byte) bool {
	if !r.anyClears.Load() || rule.Kind != policy.ReadThrough {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.ContainsFunc(r.clears, func(c *lostClear) bool {
		return slices.Contains(c.rules, rule.Name) && (key == nil || !c.ended.Load() && c.loss.Covers(key))
	})
}

// clearing names the rules that are being cleared in the slots of a loss.
func (r *Recovery) clearing(loss *rollback.Loss) (names []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.clears {
		if !c.ended.Load() && c.loss.Overlaps(loss) {
			names = append(names, c.rules...)
		}
	}
	return names
}

// distrust makes Distrusts report the clear's rules until trust is called.
func (r *Recovery) distrust(c *lostClear) (trust func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.clears = append(r.clears, c)
	r.anyClears.Store(true)
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.clears = slices.DeleteFunc(r.clears, func(other *lostClear) bool { return other == c })
		r.anyClears.Store(len(r.clears) > 0)
	}
}

// clearLost clears the read-through rules among names, on one primary. It spares cache-aside rules, whose keys may be locks or sessions.
func (r *Recovery) clearLost(names []string, loss *rollback.Loss) {
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	lost := &lostClear{rules: names, loss: loss}
	trust := r.distrust(lost)
	r.env.Log.Warn("Redis has lost more invalidations than the proxy remembers: read-through rules are cleared, cache-aside rules are not", "rules", names)
	spared := func(rule *policy.Rule) bool {
		return rule.Kind != policy.ReadThrough || !slices.Contains(names, rule.Name)
	}
	r.tasks.Go(func() {
		defer trust()
		for range wake.Every(r.tasks.Context(), clearRetry) {
			v := r.current.Load()
			err := v.clear(r.tasks.Context(), slices.DeleteFunc(slices.Clone(v.config.Rules), spared), loss.Covers)
			if err == nil {
				lost.ended.Store(true)
				wake.Sleep(r.tasks.Context(), r.env.Redis.Patience())
				return
			}
			r.env.Log.Warn("cannot clear the rules yet, so each of their reads loads", "error", err)
		}
	})
}

// repeatGroups invalidates the groups among entries again, and the other spellings of their keys. That needs
// the index, which may be slow, so it runs in the background. Repair has already deleted the members that were known.
func (r *Recovery) repeatGroups(db int, entries []entry) {
	r.tasks.Go(func() {
		for range wake.Every(r.tasks.Context(), clearRetry) {
			v := r.current.Load()
			search := v.indexes.Search(db)
			var keys [][]byte
			for _, e := range entries {
				if e.group == "" && v.isReadThrough(e) {
					keys = append(keys, []byte(e.key))
				}
				for _, rule := range v.config.Rules {
					if rule.Name == e.group && rule.DB == db && rule.Kind == policy.ReadThrough {
						search.Group(policy.Group{Rule: rule, Start: e.key})
					}
				}
			}
			_, err := v.deleteFound(r.tasks.Context(), db, search.Spellings(keys), search)
			if err == nil {
				return
			}
			r.env.Log.Warn("cannot repeat the invalidations of groups and spellings", "error", err)
			if acl.Refused(err) {
				return
			}
		}
	})
}

// isReadThrough reports whether an entry's key is under a read-through rule now. A reload may have changed its rule since the entry was made.
func (v *Invalidator) isReadThrough(e entry) bool {
	rule := v.config.Match(e.db, []byte(e.key))
	return rule != nil && rule.Kind == policy.ReadThrough
}

// isRepeatable reports whether an entry's key may be deleted again. A reload may have changed its rule since the entry was made.
func (v *Invalidator) isRepeatable(e entry) bool {
	key := []byte(e.key)
	now := useUnder(v.config.Match(e.db, key))
	return now == declared || now == e.use && !v.isNoCache(e.db, key)
}
