package cache

import (
	"context"
	"errors"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Invalidator deletes cached keys by the rules of one configuration, also after a reload has replaced it.
type Invalidator struct{ rules *ruleset }

// Invalidator returns that of the rules in force.
func (c *Cache) Invalidator() Invalidator { return Invalidator{c.rules.Load()} }

// Invalidate deletes exactly these keys, with their negative entries, and voids their loads.
func (i Invalidator) Invalidate(_ context.Context, db int, keys [][]byte) error {
	return replyError(i.rules.invalidate(db, keys))
}

// Clear invalidates every key of the rules, and all that also_invalidate reaches from them.
func (i Invalidator) Clear(ctx context.Context, rules []*policy.Rule) error {
	return i.rules.clear(ctx, rules)
}

// replyError turns an error reply, or nil, into an error.
func replyError(failure []byte) error {
	if failure == nil {
		return nil
	}
	return errors.New(string(resp.Text(failure)))
}
