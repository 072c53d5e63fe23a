package changefeed

import (
	"context"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

// target is a configuration whose keys a follower invalidates. The follower's feed may be from an earlier one.
type target struct {
	config      *policy.Config
	invalidator Invalidator
}

// counterpart returns the target's cache rule for the same keys as rule, or nil.
func (t target) counterpart(rule *policy.Rule) *policy.Rule {
	for _, r := range t.config.Rules {
		if r.DB == rule.DB && r.Prefix == rule.Prefix && r.Params.String() == rule.Params.String() && r.Kind.Caches() {
			return r
		}
	}
	return nil
}

// invalidate deletes the changes' keys and groups, and their dependents. It skips lookups and clears.
func (t target) invalidate(ctx context.Context, changes []backend.Change) error {
	keys, groups := map[int][][]byte{}, map[int][]policy.Group{}
	var from, r *policy.Rule
	for _, change := range changes {
		if change.Rule != from {
			from, r = change.Rule, t.counterpart(change.Rule)
		}
		if r == nil || change.Key == nil {
			continue
		}
		switch key := r.SpellUUIDs(change.Key); {
		case change.Group:
			groups[r.DB] = append(groups[r.DB], policy.Group{Rule: r, Start: string(key)})
		case t.config.Match(r.DB, key) == r: // A row's text may spell a key that is another rule's, or no cache at all.
			keys[r.DB] = append(keys[r.DB], key)
		}
	}
	for db, list := range keys {
		if err := t.invalidator.Invalidate(ctx, db, list); err != nil {
			return err
		}
	}
	for db, list := range groups {
		if err := t.invalidator.InvalidateGroups(ctx, db, list); err != nil {
			return err
		}
	}
	return nil
}

func (t target) clear(ctx context.Context, rules []*policy.Rule) error {
	var own []*policy.Rule
	for _, rule := range rules {
		if r := t.counterpart(rule); r != nil {
			own = append(own, r)
		}
	}
	return t.invalidator.Clear(ctx, own)
}
