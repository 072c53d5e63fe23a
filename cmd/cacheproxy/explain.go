package main

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/cacheproxy/cacheproxy/policy"
)

type explainCommand struct {
	keysFlags
	Key string `arg:"" help:"The key."`
}

func (*explainCommand) Help() string {
	return `It reads only the configuration, and connects to nothing. Try it on your locks and sessions before you put a new rule in force.`
}

func (e *explainCommand) Run(out io.Writer) error {
	cfg, err := policy.ReadFile(e.Config, policy.Overrides{})
	if err != nil {
		return err
	}
	db, key := e.database(cfg), []byte(e.Key)
	rule := cfg.Match(db, key)
	if rule == nil {
		fmt.Fprintf(out, "%q in database %d is relayed untouched.\n\n", key, db)
	} else {
		fmt.Fprintf(out, "%q in database %d falls under the %v rule on line %d.\n\n", key, db, rule.Kind, rule.Line)
	}

	t := table{tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)}
	candidates := cfg.Explain(db, key)
	for _, c := range candidates {
		verdict := "no"
		if c.Outcome == policy.Won || c.Outcome == policy.Bypassed {
			verdict = "yes"
		}
		t.row(fmt.Sprint("line ", c.Rule.Line), "%q: %s, %s", c.Rule.Name, verdict, c.Reason)
	}
	if len(candidates) == 0 {
		fmt.Fprintln(out, "No rule has a prefix that starts it.")
	}
	if rule != nil {
		for _, arg := range rule.Args(key) {
			t.row(":"+arg.Name, "%q (%v)", arg.Text, arg.Type)
		}
		t.settings(rule)
		reached := cfg.Follow(rule.DB, [][]byte{key}, nil)
		for _, dependent := range reached.Keys[1:] {
			t.row("also_invalidate", "%q", dependent)
		}
		for _, group := range reached.Groups {
			t.row("also_invalidate", "every key of %q that begins with %q", group.Rule.Name, group.Start)
		}
	}
	return t.Flush()
}

type table struct{ *tabwriter.Writer }

func (t table) row(name, format string, args ...any) {
	value := strings.TrimSpace(fmt.Sprintf(format, args...))
	fmt.Fprintf(t, "%s\t%s\n", name, strings.ReplaceAll(value, "\n", "\n\t"))
}

func (t table) rowIf(set bool, name, format string, args ...any) {
	if set {
		t.row(name, format, args...)
	}
}

func (t table) statement(source *policy.Source, query policy.Query) {
	t.row("source", "%s (%v)", source.Name, source.Driver)
	t.rowIf(query.SQL != "", "query", "%s", query.SQL)
}

func (t table) settings(r *policy.Rule) {
	lo, hi := r.TTLRange()
	switch r.Kind {
	case policy.ReadThrough:
		t.statement(r.Load.Source, r.Load.Query)
		if batch := r.Load.BatchQuery; batch != nil {
			t.row("batch_query", "%s", batch.SQL)
		}
		t.row("as", "%v", r.Load.As)
		t.row("ttl", "%v to %v", lo, hi)
		t.rowIf(r.NegativeTTL > 0 && r.Load.As != policy.Rows, "negative_ttl", "up to %v", r.NegativeTTL)
		t.rowIf(r.StaleFor > 0, "stale_for", "%v", r.StaleFor)
		t.row("on_write", "%v", r.OnWrite)
		t.rowIf(r.Audit > 0, "audit", "one key in each %v", r.Audit)
	case policy.CacheAside:
		jitter := fmt.Sprintf("%v%%", r.Jitter.Percent)
		if r.Jitter.Fixed > 0 {
			jitter = fmt.Sprintf("%v, and by half at most", r.Jitter.Fixed)
		}
		t.row("recomputable", "%v", r.Recomputable)
		t.rowIf(r.Jitter == policy.Jitter{}, "ttl", "the application's")
		t.rowIf(r.Jitter != policy.Jitter{}, "ttl", "the application's, shortened by up to %s", jitter)
		t.rowIf(hi > 0, "", "%v to %v for a fill that brings none", lo, hi)
		t.row("hold", "%v", r.Hold)
		t.rowIf(r.MaxLoads > 0, "max_loads", "%d, over all proxies", r.MaxLoads)
		t.rowIf(r.LearnsRefresh, "refresh_ahead", "two load times")
		t.row("nx_is_fill", "%v", r.NXIsFill)
		t.rowIf(r.LateFillTTL > 0, "late_fill_ttl", "%v", r.LateFillTTL)
	case policy.Locking:
		t.row("lock", "ttl %v, max_hold %v, replicas %d", r.Lock.TTL, r.Lock.MaxHold, r.Lock.Replicas)
	case policy.Limiting:
		t.row("limit", "%v, %d per %v, up to %d at once", r.Limit.Algorithm, r.Limit.Rate, r.Limit.Per, r.Limit.Burst)
	case policy.Stocking:
		t.row("remember_ids", "%v", r.Stock.RememberIDs)
		if record := r.Record(); record != nil {
			t.statement(record.Source, record.Query)
		}
	}
	t.rowIf(r.RefreshAhead > 0, "refresh_ahead", "%v", r.RefreshAhead)
	t.rowIf(r.Local > 0, "local", "%v", r.Local)
	for _, trigger := range r.InvalidateOn {
		if trigger.Query != nil {
			t.row("invalidate_on", "what source %s derives from %s", trigger.Source.Name, strings.Join(strings.Fields(trigger.Query.SQL), " "))
			continue
		}
		t.row("invalidate_on", "table %s of source %s", trigger.Table, trigger.Source.Name)
		t.rowIf(trigger.Columns != nil, "", "not for an UPDATE that keeps the key and [%s]", strings.Join(trigger.Columns, ", "))
		if trigger.Lookup != nil {
			t.row("", "lookup %s", strings.Join(strings.Fields(trigger.Lookup.SQL), " "))
		}
	}
}
