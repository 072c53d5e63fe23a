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

// invalidate takes the changes' keys and their dependents, each once.
func (t target) invalidate(ctx context.Context, changes []backend.Change) error {
	type ruleKey struct {
		rule *policy.Rule
		key  string
	}
	byDB, seen := map[int][][]byte{}, map[ruleKey]bool{}
	for _, change := range changes {
		r, key := t.counterpart(change.Rule), change.Key
		// A row's text may spell a key that is another rule's, or no cache at all.
		if id := (ruleKey{r, string(key)}); r != nil && key != nil && !seen[id] && t.config.Match(r.DB, key) == r {
			seen[id] = true
			byDB[r.DB] = append(append(byDB[r.DB], key), t.config.Dependents(r, key)...)
		}
	}
	for db, keys := range byDB {
		if err := t.invalidator.Invalidate(ctx, db, keys); err != nil {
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
