// Package cache applies the cache rules: it loads read-through keys once per
// stampede, holds the readers of cache-aside keys, and makes every write void
// what was loaded before it.
package cache

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/maypok86/otter/v2"
	"golang.org/x/sync/singleflight"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/cache/invalidate"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/local"
	loaders "github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Cache is the feature. What outlives a change of rules lives here.
type Cache struct {
	redis   *upstream.Redis
	acl     *acl.Checker
	log     *slog.Logger
	metrics *metrics
	tasks   *feature.Tasks
	rules   atomic.Pointer[ruleset]
	copies  atomic.Pointer[local.Copies] // nil unless a rule has local

	journal   invalidate.Journal
	distrust  distrust
	env       feature.Env
	replaying sync.Once
}

// ruleset is the cache rules of one configuration.
type ruleset struct {
	*Cache
	config  *policy.Config
	rules   []*rule // by policy.Rule.Index; nil for other kinds of rule
	empty   bool
	due     *dueTimes
	queried *otter.Cache[keyID, time.Time] // when the query began that a key under on_write: apply was last filled from
	locks   recentKeys                     // cache-aside keys whose last write was NX

	// A fill holds storing for reading, so that none lands once the rules are replaced.
	storing  sync.RWMutex
	replaced bool
}

// rule is a policy.Rule with what it needs at run time.
type rule struct {
	*policy.Rule
	set   *ruleset
	stats ruleMetrics
	// refreshBelow is the remaining life below which a read refreshes an entry, or 0.
	refreshBelow time.Duration
	lastWarning  stats.Throttle
	topics       [rights]string // of its questions about rights

	// For read-through rules.
	valueType command.Type
	loader    backend.Loader
	flights   singleflight.Group

	// For cache-aside rules.
	holds          holds
	fixedDeadlines atomic.Bool // the application has given a key a deadline, not a TTL
}

// New returns a cache with no rules.
func New(env feature.Env) *Cache {
	c := &Cache{
		env: env, redis: env.Redis, acl: env.ACL, log: env.Log, metrics: newMetrics(env.Metrics), tasks: feature.NewTasks(),
	}
	c.registerCopyMetrics(env.Metrics)
	return c
}

// Configure implements feature.Feature.
func (c *Cache) Configure(cfg *policy.Config, sources *loaders.Set) {
	s := &ruleset{Cache: c, config: cfg, rules: make([]*rule, len(cfg.Rules)), empty: true}
	for i, settings := range cfg.Rules {
		if !settings.Kind.Caches() {
			continue
		}
		r := &rule{Rule: settings, set: s, stats: c.metrics.forRule(settings), refreshBelow: settings.RefreshAhead + settings.StaleFor}
		for what := range r.topics {
			r.topics[what] = fmt.Sprint("cache ", what, " ", r.Name)
		}
		if r.readsThrough() {
			r.loader, r.valueType = sources.Loader(settings), typeOf(settings.Load.As)
		}
		if r.refreshBelow > 0 && s.due == nil {
			s.due = newDueTimes()
		}
		if r.OnWrite == policy.Apply && s.queried == nil {
			s.queried = otter.Must(&otter.Options[keyID, time.Time]{MaximumSize: rememberedKeys})
		}
		s.rules[i], s.empty = r, false
	}
	if old := c.rules.Swap(s); old != nil {
		old.storing.Lock()
		old.replaced = true
		old.storing.Unlock()
	}
	if !s.empty {
		c.replaying.Do(func() { invalidate.StartReplayer(c.env, c.tasks, &c.journal, cfg.Redis.DB, c.clearLost) })
	}
	s.startCopies()
}

// Close implements feature.Feature. Loads that are running give up their leases.
func (c *Cache) Close() {
	c.setCopies(nil)
	c.tasks.Close()
}

// Handle implements feature.Feature.
func (c *Cache) Handle(client feature.Client, cmd *feature.Command) bool {
	s := c.rules.Load()
	switch cmd.Spec.Op() {
	case command.ListKeys, command.ScanKeys:
		s.list(client, cmd)
		return true
	case command.RandomKey:
		if client.State()&feature.InMulti != 0 {
			return false
		}
		client.Reply(drawKey(client, cmd.Raw))
		return true
	case command.Flush, command.FlushDatabase:
		// Companions go with their keys, so running loads are voided with no help.
		client.Overtake(feature.AnyKey, false)
		client.AwaitKey(feature.AnyKey)
		return s.outdatesAll(client, cmd)
	case command.ChangeRights:
		return s.outdatesAll(client, cmd)
	default:
	}
	switch {
	case s.empty:
		return false
	case cmd.Spec.Is(command.Write):
		return s.write(client, cmd)
	}
	return s.read(client, cmd)
}

func (s *ruleset) match(db int, key []byte) *rule {
	if settings := s.config.Match(db, key); settings != nil {
		return s.rules[settings.Index]
	}
	return nil
}

// inForce returns the rule that loads key now. A transaction may have been queued under an older configuration, whose
// loads store nothing. If no rule of the same type covers key any more, that is r itself.
func (r *rule) inForce(key []byte) *rule {
	if now := r.set.Cache.rules.Load().match(r.DB, key); now != nil && now.readsThrough() && now.valueType == r.valueType {
		return now
	}
	return r
}

func (r *rule) readsThrough() bool { return r.Kind == policy.ReadThrough }

// entryTTL draws how long a new entry stays in Redis.
func (r *rule) entryTTL() time.Duration { return r.EntryTTL() + r.StaleFor }

// context ends when the proxy shuts down. No client's departure ends it.
func (r *rule) context() context.Context { return r.set.tasks.Context() }

// warn logs at most once a second for each rule. It never names a key, which may be a secret.
func (r *rule) warn(message string, err error) {
	r.lastWarning.Warn(r.set.log, message, "rule", r.Name, "error", err)
}

func typeOf(shape policy.Shape) command.Type {
	switch shape {
	case policy.Hash:
		return command.Hash
	case policy.ZSet:
		return command.SortedSet
	}
	return command.String
}
