// Package maintain keeps cached keys in line with their source, outside the path of a request. It has the operator's commands
// (inspect, purge, warm and audit), and the services that audit keys, and that invalidate what a former query or a former primary has
// cached.
//
// It loads and deletes through package cache, so the cache's guarantees hold beside live traffic.
package maintain

import (
	"context"
	"errors"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/cache"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Keys works on the cached keys of one configuration.
type Keys struct {
	redis   *upstream.Redis
	cache   *cache.Cache
	config  *policy.Config
	sources *source.Set
}

// NewKeys takes a cache that has been configured with cfg and sources.
func NewKeys(redis *upstream.Redis, cache *cache.Cache, cfg *policy.Config, sources *source.Set) Keys {
	return Keys{redis, cache, cfg, sources}
}

// Outcome is what became of one key.
type Outcome string

// The outcomes.
const (
	Failed Outcome = "failed"

	// Of a purge.
	Purged          Outcome = "values"
	PurgedCompanion Outcome = "negative entries or running loads"

	// Of warming.
	Loaded        Outcome = "loaded"
	AlreadyCached Outcome = "already cached"
	NoRow         Outcome = "with no row"
	Written       Outcome = "written meanwhile" // or deleted, which outdates the load

	// Of an audit.
	Same     Outcome = "same"
	Stale    Outcome = "stale"
	Changing Outcome = "changing" // it was written, deleted or reloaded meanwhile
	Unstable Outcome = "unstable" // the source gave another answer each time
)

// Result is reported for each key, one call at a time.
type Result struct {
	Key            string
	Outcome        Outcome
	Err            error
	Cached, Source Content // of a Stale or Unstable key
}

// Purge invalidates the keys of cache rules that match a Redis glob, and their also_invalidate. A dry run only reports the keys.
func (k Keys) Purge(ctx context.Context, db int, glob string, dryRun bool, report func(Result)) error {
	if !k.canMatch(db, glob, policy.Kind.Caches) {
		return errors.New("no key of a cache rule in this database can match the pattern")
	}
	return k.matching(ctx, db, glob, func(keys []string, companions bool) error {
		if !dryRun {
			if err := k.cache.Invalidate(ctx, db, keys); err != nil {
				return err
			}
		}
		outcome := Purged
		if companions {
			outcome = PurgedCompanion
		}
		for _, key := range keys {
			report(Result{Key: key, Outcome: outcome})
		}
		return nil
	})
}

func (k Keys) matching(ctx context.Context, db int, glob string, page func(keys []string, companions bool) error) error {
	return k.cache.Invalidator().Matching(ctx, db, glob, func(found [][]byte, companions bool) error {
		keys := make([]string, len(found))
		for i, key := range found {
			keys[i] = string(key)
		}
		return page(keys, companions)
	})
}

// canMatch reports whether the glob can match a key of a wanted kind of rule. Without this check, a mistyped pattern or database would
// look like an empty cache.
func (k Keys) canMatch(db int, glob string, wanted func(policy.Kind) bool) bool {
	start := command.GlobPrefix(glob)
	for _, rule := range k.config.Rules {
		if rule.DB == db && wanted(rule.Kind) && (strings.HasPrefix(start, rule.Prefix) || strings.HasPrefix(rule.Prefix, start)) {
			return true
		}
	}
	return false
}

// readThroughRule returns nil for a key under any other kind of rule, or none.
func (k Keys) readThroughRule(db int, key string) *policy.Rule {
	if rule := k.config.Match(db, []byte(key)); rule != nil && rule.Kind == policy.ReadThrough {
		return rule
	}
	return nil
}
