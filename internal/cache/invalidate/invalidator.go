// Package invalidate deletes cached keys, groups and whole rules, for writes, the change feed
// and embedders alike. It deletes them again if Redis loses the deletes.
package invalidate

import (
	"bytes"
	"cmp"
	"context"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/cache/group"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Invalidator goes by the rules of one configuration, also after a reload has replaced it. Any goroutine may use it.
type Invalidator struct {
	redis    *upstream.Redis
	journal  *Journal
	config   *policy.Config
	indexes  *group.Indexes
	observer Observer
}

// Observer is told what an Invalidator has deleted under cache rules, before the call that deleted it returns.
type Observer interface {
	Invalidated(rule *policy.Rule, key []byte)
	Cleared(rule *policy.Rule)
}

// Invalidate deletes keys, their other spellings and all that also_invalidate reaches from them, with their negative entries, and voids their loads.
func (v *Invalidator) Invalidate(ctx context.Context, db int, keys [][]byte) error {
	return v.outdate(ctx, db, v.config.Follow(db, keys, nil))
}

// InvalidateGroups does the same for the members of groups. Their rules are of this configuration, and in db.
func (v *Invalidator) InvalidateGroups(ctx context.Context, db int, groups []policy.Group) error {
	return v.outdate(ctx, db, v.config.Follow(db, nil, groups))
}

// Dependents invalidates what also_invalidate reaches from keys.
func (v *Invalidator) Dependents(ctx context.Context, db int, keys ...[]byte) error {
	reached := v.reachedFrom(db, keys)
	return v.outdate(ctx, db, v.config.Follow(db, reached.Keys, reached.Groups))
}

// OtherSpellings invalidates the other spellings of keys, and their dependents. It does not delete keys themselves.
func (v *Invalidator) OtherSpellings(ctx context.Context, db int, keys ...[]byte) error {
	search := v.indexes.Search(db)
	spelled, err := v.deleteFound(ctx, db, search.Spellings(keys), search)
	if len(spelled) == 0 {
		return err
	}
	return cmp.Or(err, v.Dependents(ctx, db, spelled...))
}

func (v *Invalidator) outdate(ctx context.Context, db int, all policy.Outdated) error {
	// A template filled in with a parameter's text can name a key that is no cache, such as a lock or a stock.
	keys, search := slices.DeleteFunc(all.Keys, func(key []byte) bool { return v.isNoCache(db, key) }), v.indexes.Search(db)
	for _, g := range all.Groups {
		search.Group(g)
	}
	spelled, err := v.deleteFound(ctx, db, append(keys, search.Spellings(keys)...), search)
	beyond := v.reachedFrom(db, spelled)
	for _, g := range all.Groups {
		if g.Rule.Kind == policy.ReadThrough {
			v.journal.noteGroup(g)
		}
		if len(g.Rule.AlsoInvalidate) > 0 {
			one := v.config.Follow(db, nil, []policy.Group{g})
			beyond.Keys, beyond.Groups = append(beyond.Keys, one.Keys...), append(beyond.Groups, one.Groups[1:]...)
		}
	}
	if err != nil || beyond.Keys == nil && beyond.Groups == nil {
		return err
	}
	// The dependents of a group or a spelling were deleted before its keys were found. A reader may have rebuilt a dependent from an old
	// key meanwhile, so the dependents are deleted again.
	return v.outdate(ctx, db, v.config.Follow(db, beyond.Keys, beyond.Groups))
}

// reachedFrom returns what also_invalidate reaches from keys, perhaps more than once.
func (v *Invalidator) reachedFrom(db int, keys [][]byte) (reached policy.Outdated) {
	for _, key := range keys {
		one := v.config.Follow(db, [][]byte{key}, nil)
		reached.Keys, reached.Groups = append(reached.Keys, one.Keys[1:]...), append(reached.Groups, one.Groups...)
	}
	return reached
}

// deleteFound deletes keys, and then what search finds. It returns the deleted keys whose rules have both spellings and also_invalidate,
// since their dependents are still to be followed.
func (v *Invalidator) deleteFound(ctx context.Context, db int, keys [][]byte, search *group.Search) (spelled [][]byte, err error) {
	remove := func(keys [][]byte) error {
		for _, key := range keys {
			if r := v.config.Match(db, key); v.indexes.Of(r).HasSpellings() && len(r.AlsoInvalidate) > 0 {
				spelled = append(spelled, key)
			}
		}
		return v.delete(db, keys)
	}
	err = cmp.Or(remove(keys), search.Invalidate(ctx, remove))
	return spelled, err
}

// isNoCache reports whether key is known to be no cache: it is the proxy's own, is bypassed, or falls under a rule of another kind, such
// as a lock. Any other key under no rule may be a cache.
func (v *Invalidator) isNoCache(db int, key []byte) bool {
	if r := v.config.Match(db, key); r != nil {
		return !r.Kind.Caches()
	}
	bypassed := func(c policy.Candidate) bool { return c.Outcome == policy.Bypassed }
	return bytes.HasPrefix(key, []byte(command.ReservedPrefix)) || slices.ContainsFunc(v.config.Explain(db, key), bypassed)
}

// delete invalidates exactly these keys, and follows neither groups nor also_invalidate.
func (v *Invalidator) delete(db int, keys [][]byte) error {
	rules := make([]*policy.Rule, len(keys))
	var recorded [][]byte
	for i, key := range keys {
		if rules[i] = v.config.Match(db, key); rules[i] != nil && rules[i].Kind == policy.CacheAside {
			recorded = append(recorded, key)
		}
	}
	redis := store.DB{Redis: v.redis, Number: db}
	outdateErr := aside.Outdate(redis, recorded)
	_, err := redis.Do(store.Unlink(keys...)...)
	// Some may have been deleted even after an error.
	for i, r := range rules {
		if r != nil {
			v.observer.Invalidated(r, keys[i])
		}
		v.journal.Note(db, r, keys[i])
	}
	return cmp.Or(err, outdateErr)
}

// keyOf returns the key for a name that a scan has found. For a lease, negative entry or cache-aside record that is the key which owns it.
// For any other companion it is nil.
func keyOf(name string, companion bool) []byte {
	if !companion {
		return []byte(name)
	}
	if kind, key, _ := command.CompanionOwner(name); kind == "" || kind == aside.RecordKind {
		return key
	}
	return nil
}

// Maintain looks after the indexes until tasks is closed. former is the Invalidator of the configuration before, or nil.
func (v *Invalidator) Maintain(tasks *feature.Tasks, former *Invalidator, newJudge func() group.Judge) {
	if former != nil {
		tasks.Go(func() { former.indexes.Abandon(v.indexes) })
	}
	v.indexes.Maintain(tasks, newJudge, v.delete, v.Clear)
}
