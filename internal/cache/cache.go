// Package cache is the feature that applies cache rules to clients' commands. It plans each read (read.go) and write (write.go,
// execute.go). It leaves loading to package readthrough, holding to aside, local copies to local and deleting to invalidate.
package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/cache/base"
	"github.com/cacheproxy/cacheproxy/internal/cache/group"
	"github.com/cacheproxy/cacheproxy/internal/cache/invalidate"
	"github.com/cacheproxy/cacheproxy/internal/cache/local"
	"github.com/cacheproxy/cacheproxy/internal/cache/readthrough"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Cache is the feature. What outlives a change of rules lives here.
type Cache struct {
	redis    *upstream.Redis
	acl      *acl.Checker
	log      *slog.Logger
	statsOf  func(*policy.Rule) base.Stats
	tasks    *feature.Tasks
	recovery *invalidate.Recovery
	clients  *aside.Clients
	current  atomic.Pointer[ruleset]
	copies   atomic.Pointer[local.Copies] // nil unless a rule has local
}

// ruleset is the cache rules of one configuration. It never changes.
type ruleset struct {
	*Cache
	config      *policy.Config
	rules       []*rule // by policy.Rule.Index; nil for other kinds of rule
	empty       bool
	holds       bool // some rule is cache-aside
	indexes     *group.Indexes
	invalidator *invalidate.Invalidator
}

// rule is an entry of the rule table. Exactly one of through and aside is set, and holds the rule's state.
type rule struct {
	*base.Runtime
	set       *ruleset
	valueType command.Type // of a read-through rule
	through   *readthrough.Rule
	aside     *aside.Rule
	groups    *group.Index // nil unless its keys are in groups or have other spellings

	credits           bracketCredits
	getHook, readHook readHook // made once, so that a hit allocates nothing
}

// New returns a cache with no rules.
func New(env feature.Env) *Cache {
	c := &Cache{redis: env.Redis, acl: env.ACL, log: env.Log, statsOf: base.NewStats(env.Metrics), tasks: feature.NewTasks()}
	c.recovery = invalidate.NewRecovery(env, c.tasks)
	c.clients = aside.NewClients(c.tasks)
	local.RegisterMetrics(env.Metrics, c.copies.Load)
	return c
}

// Configure implements feature.Service.
func (c *Cache) Configure(cfg *policy.Config, sources *source.Set) {
	s := &ruleset{Cache: c, config: cfg, rules: make([]*rule, len(cfg.Rules)), empty: true}
	s.indexes = group.New(c.redis, c.log, c.tasks, cfg)
	var due base.DueTable
	for i, settings := range cfg.Rules {
		if settings.Kind.Caches() {
			s.rules[i], s.empty = s.newRule(settings, &due, sources), false
		}
	}
	s.invalidator = c.recovery.Configure(cfg, s.indexes, s)
	if old := c.current.Swap(s); old != nil {
		for _, r := range old.rules {
			if r != nil && r.through != nil {
				r.through.Retire()
			}
		}
	}
	c.setCopies(local.Start(c.redis, c.log, cfg))
}

var valueTypes = map[policy.Shape]command.Type{policy.Hash: command.Hash, policy.ZSet: command.SortedSet}

func (s *ruleset) newRule(settings *policy.Rule, due *base.DueTable, sources *source.Set) *rule {
	r := &rule{set: s, groups: s.indexes.Of(settings), Runtime: &base.Runtime{
		Rule: settings, Stats: s.statsOf(settings), Due: due.For(settings, time.Now),
		Tasks: s.tasks, Log: s.log, Now: time.Now, Random: base.SystemRandom{Rule: settings},
	}}
	r.getHook, r.readHook = readHook{rule: r, exact: true}, readHook{rule: r}
	if r.Kind == policy.CacheAside {
		r.aside = aside.New(r.Runtime, s.db(r.DB), s.clients)
		r.aside.Invalidated, s.holds = s.config.Invalidates(settings), true
		if r.groups != nil {
			r.aside.Expect = r.groups.Expect
		}
		return r
	}
	r.valueType = cmp.Or(valueTypes[r.Load.As], command.String)
	r.through = readthrough.New(r.Runtime, r.groups.Track(readthrough.NewRedisStore(s.db(r.DB), r.valueType)), sources.Loader(settings), r.distrusts)
	return r
}

func (c *Cache) setCopies(copies *local.Copies) {
	if old := c.copies.Swap(copies); old != nil {
		old.Close()
	}
}

// Close implements feature.Service. Loads that are running give up their leases.
func (c *Cache) Close() {
	c.setCopies(nil)
	c.tasks.Close()
}

// Handle implements feature.Feature.
func (c *Cache) Handle(client feature.Client, cmd *feature.Command) bool {
	switch s, op := c.current.Load(), cmd.Spec.Op(); {
	case op == command.ListKeys || op == command.ScanKeys:
		s.list(client, cmd)
		return true
	case op == command.RandomKey:
		return drawKey(client, cmd)
	case op == command.Flush || op == command.FlushDatabase || op == command.ChangeRights:
		return s.outdateAll(client, cmd)
	case s.empty:
		return false
	case cmd.Spec.Is(command.Write):
		return s.write(client, cmd)
	default:
		return s.read(client, cmd)
	}
}

// Invalidator returns the invalidator of the rules in force.
func (c *Cache) Invalidator() *invalidate.Invalidator { return c.current.Load().invalidator }

// Invalidate deletes keys of cache rules and their dependents. It deletes nothing if one falls under no such rule.
func (c *Cache) Invalidate(ctx context.Context, db int, keys []string) error {
	s := c.current.Load()
	var all [][]byte
	for i, key := range keys {
		if s.match(db, []byte(key)) == nil {
			return fmt.Errorf("keys[%d] falls under no cache rule in database %d", i, db)
		}
		all = append(all, []byte(key))
	}
	return s.invalidator.Invalidate(ctx, db, all)
}

// Warm does for a key what a reader's miss would, and counts no read.
func (c *Cache) Warm(db int, key []byte) *readthrough.Outcome {
	r := c.current.Load().match(db, key)
	if r == nil || r.through == nil {
		return &readthrough.Outcome{Err: errors.New("it falls under no read-through rule")}
	}
	out, _ := r.through.Await(key, readthrough.Reader{Arrived: time.Now()})
	return out
}

// Invalidated implements invalidate.Observer.
func (s *ruleset) Invalidated(settings *policy.Rule, key []byte) {
	r := s.rules[settings.Index]
	r.Stats.Invalidations.Inc()
	r.forget(key)
}

// Cleared implements invalidate.Observer.
func (s *ruleset) Cleared(settings *policy.Rule) { s.rules[settings.Index].Stats.Cleared() }

func (c *Cache) db(number int) store.DB { return store.DB{Redis: c.redis, Number: number} }

func (s *ruleset) match(db int, key []byte) *rule {
	if settings := s.config.Match(db, key); settings != nil {
		return s.rules[settings.Index]
	}
	return nil
}

// loader returns the rule that loads key now. A transaction may have been queued under an older configuration, whose loads store
// nothing. If no rule of the same type covers key any more, it returns r's own retired rule, and inForce is false.
func (r *rule) loader(key []byte) (_ *readthrough.Rule, inForce bool) {
	if now := r.set.current.Load().match(r.DB, key); now != nil && now.valueType == r.valueType {
		return now.through, true
	}
	return r.through, false
}

// distrusted reports whether the rule is being cleared because Redis has lost invalidations. Its cached entries may then be stale.
func (r *rule) distrusted() bool { return r.set.recovery.Distrusts(r.Rule, nil) }

// distrusts reports whether key's cached entry may be stale for the same reason.
func (r *rule) distrusts(key []byte) bool { return r.set.recovery.Distrusts(r.Rule, key) }

// forget updates what this proxy remembers of a key that has been written.
func (r *rule) forget(key []byte) {
	if copies := r.set.copies.Load(); copies != nil {
		copies.Drop(key)
	}
	if r.aside != nil {
		r.aside.Wake(key) // The write's events have updated the key's refresh time already.
	} else {
		r.Due.Forget(key)
	}
}
