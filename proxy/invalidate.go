package proxy

import (
	"cmp"
	"context"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// Invalidate deletes cached keys in a Redis database, with their negative entries and what also_invalidate reaches from
// them, and voids their running loads. Once it has returned nil, no proxy serves a read-through value that was loaded before
// the call, other proxies' local copies aside. If a key falls under no cache rule, it deletes nothing and returns an error.
//
// It is safe for concurrent use. If ctx ends first it returns ctx's error, and the keys may still be deleted.
func (p *Proxy) Invalidate(ctx context.Context, db int, keys ...string) error {
	if p.isClosed() {
		return ErrClosed
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	keys = slices.Clone(keys)
	failure, err := wake.Await(ctx, func() error { return p.cache.Invalidate(ctx, db, keys) })
	return cmp.Or(err, failure)
}
