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
	Repair  bool          `help:"Invalidate the stale keys, and their also_invalidate."`
	Rate    keyRate       `default:"500" placeholder:"N" help:"Keys a second, at most. By default 500."`
	Settle  time.Duration `default:"2s" placeholder:"TIME" help:"How long to wait before comparing a key that differs again: the time that its invalidation may take. By default 2s."`
	Pattern string        `arg:"" default:"*" help:"A Redis glob. By default every key."`
}

func (*auditCommand) Help() string {
	return `It ignores the spelling of JSON. Every change of a row causes a brief difference, so a key that differs is compared again
after --settle. Each key gets one outcome:

  same      The entry is what the source gives.
  stale     It still differs. That is expected under a rule that relies on
            its ttl alone. --repair invalidates it.
  changing  The entry was written or deleted meanwhile. It is not printed.
  unstable  The source's answer keeps changing, as with now() or without
            ORDER BY. It is not repaired.
  failed    Redis or the query gave an error.

It uses a quarter of each source's max_concurrent. Redis's eviction counts an audited key as used.

It exits with 1 if any key is stale (even if repaired), unstable or failed, or if no read-through key can match the pattern.` + keysHelp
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
