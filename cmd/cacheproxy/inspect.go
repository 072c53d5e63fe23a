package main

import (
	"context"
	"fmt"
	"io"
	"text/tabwriter"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/maintain"
	"github.com/cacheproxy/cacheproxy/policy"
)

type inspectCommand struct {
	keysFlags
	Key string `arg:"" help:"The key."`
}

func (*inspectCommand) Help() string {
	return `It shows the key's rule, its entry, the entry's remaining life and whether a load is running. For a read-through key it also runs
the query, and says whether the answer differs from the entry.

It exits with 1 if Redis or the query fails, but not for a difference.` + keysHelp
}

func (c *inspectCommand) Run(ctx context.Context, out io.Writer) error {
	return c.with(func(cfg *policy.Config, keys maintain.Keys, db int) error {
		entry, err := keys.Inspect(ctx, db, c.Key)
		if err != nil {
			return fmt.Errorf("redis: %w", err)
		}
		t := table{tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)}
		defer t.Flush()
		t.row("key", "%s in database %d", maintain.Printable(c.Key), db)
		rule := cfg.Match(db, []byte(c.Key))
		if rule == nil {
			t.row("rule", "none: cacheproxy explain says why")
		} else {
			t.row("rule", "%s, %v, on line %d", maintain.Printable(rule.Name), rule.Kind, rule.Line)
		}
		t.entry(entry)
		if rule != nil && rule.Kind == policy.CacheAside {
			t.rowIf(entry.Loading, "load", "a reader has had a nil, and may still fill the key")
		} else {
			t.rowIf(entry.Loading, "load", "one is running, and holds the lease")
		}
		if rule == nil || rule.Kind != policy.ReadThrough {
			return nil
		}
		answer, err := keys.Query(ctx, rule, c.Key)
		if err != nil {
			return fmt.Errorf("the query fails: %s", maintain.Printable(err.Error()))
		}
		t.row("source", "%s", answer.Text)
		switch {
		case !entry.HasValue && !entry.Negative:
		case answer.Equal(entry.Content):
			t.row("compared", "the same")
		default:
			t.row("compared", "DIFFERENT, unless the row is being changed right now")
		}
		return nil
	})
}

func (t table) entry(entry maintain.Entry) {
	switch {
	case entry.HasValue:
		t.row("cached", "%s", entry.Content.Text)
	case entry.Negative:
		t.row("cached", "a negative entry: the last load found no row")
	default:
		t.row("cached", "nothing")
	}
	t.rowIf(entry.Life > 0, "expires", "in %v", entry.Life.Round(time.Millisecond))
	t.rowIf(entry.HasValue && entry.Life < 0, "expires", "never")
}
