package main

import (
	"context"
	"io"

	"github.com/cacheproxy/cacheproxy/internal/maintain"
	"github.com/cacheproxy/cacheproxy/policy"
)

type purgeCommand struct {
	keysFlags
	DryRun  bool   `help:"List the keys, and change nothing."`
	Pattern string `arg:"" help:"A Redis glob, such as 'product:*'."`
}

func (*purgeCommand) Help() string {
	return `It deletes the matching keys with their negative entries and their also_invalidate, and keeps running loads from storing them.
It touches no key outside the cache rules. Each key is loaded again when it is next read, so do not purge while the database is overloaded.

It exits with 1 if no key of a cache rule can match the pattern, or if Redis fails.` + keysHelp
}

func (c *purgeCommand) Run(ctx context.Context, out io.Writer) error {
	return c.with(func(_ *policy.Config, keys maintain.Keys, db int) error {
		t := newTally(out, maintain.Purged, maintain.PurgedCompanion)
		if !c.DryRun {
			return t.finish(ctx, keys.Purge(ctx, db, c.Pattern, false, func(r maintain.Result) { t.add(r) }), "purged")
		}
		return t.finish(ctx, keys.Purge(ctx, db, c.Pattern, true, func(r maintain.Result) { t.add(r, maintain.Printable(r.Key)) }), "would purge")
	})
}
