package main

import (
	"context"
	"io"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/maintain"
	"github.com/cacheproxy/cacheproxy/policy"
)

type auditCommand struct {
	keysFlags
	Repair  bool          `help:"Invalidate the stale keys, with their dependents."`
	Rate    keyRate       `default:"500" placeholder:"N" help:"Keys a second, at most. By default 500."`
	Settle  time.Duration `default:"2s" placeholder:"TIME" help:"How long a delete may take to follow a change of its row. By default 2s."`
	Pattern string        `arg:"" default:"*" help:"A Redis glob. By default every key."`
}

func (c *auditCommand) Run(ctx context.Context, out io.Writer) error {
	return c.with(func(_ *policy.Config, keys maintain.Keys, db int) error {
		t := newTally(out, maintain.Same, maintain.Stale, maintain.Changing, maintain.Unstable, maintain.Failed)
		options := maintain.AuditOptions{Rate: int(c.Rate), Settle: c.Settle, Repair: c.Repair}
		err := keys.Audit(ctx, db, c.Pattern, options, func(r maintain.Result) { t.add(r, c.describe(r)...) })
		return t.finish(ctx, err, "audited", maintain.Stale, maintain.Unstable, maintain.Failed)
	})
}

func (c *auditCommand) describe(r maintain.Result) []string {
	switch r.Outcome {
	case maintain.Stale:
		verdict := "stale     "
		if c.Repair && r.Err == nil {
			verdict = "repaired  "
		}
		return []string{verdict + maintain.Printable(r.Key), "  cached  " + r.Cached.Text, "  source  " + r.Source.Text}
	case maintain.Unstable:
		return []string{"unstable  " + maintain.Printable(r.Key) + ": the query gives a different answer each time"}
	default:
		return nil
	}
}
