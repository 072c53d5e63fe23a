package proxy

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/admin"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Finding is the state of one thing that the proxy depends on. Err is nil if it works, and never holds a password.
type Finding = admin.Check

// Check tries what cfg needs without serving it or changing anything: its
// certificates, Redis, each source, each statement and each feed.
func Check(ctx context.Context, cfg *policy.Config, options Options) []Finding {
	options.Logger = slog.New(slog.DiscardHandler)
	p, err := connect(cfg, options)
	if err != nil {
		return []Finding{{Name: "setup", Err: err}}
	}
	defer p.close()

	findings := p.health(ctx)
	for _, rule := range cfg.Rules {
		unreachable := func(f Finding) bool { return f.Err != nil && f.Name == sourceName(rule.Load.Source.Name) }
		if rule.Load != nil && !slices.ContainsFunc(findings, unreachable) {
			findings = append(findings, Finding{Name: fmt.Sprintf("rule %s (line %d)", rule.Name, rule.Line), Err: p.current.Load().sources.Prepare(ctx, rule)})
		}
	}
	feeds := backend.Feeds(cfg)
	for _, name := range slices.Sorted(maps.Keys(feeds)) {
		findings = append(findings, Finding{Name: "feed " + name, Err: feeds[name].Verify(ctx)})
		feeds[name].Close()
	}
	return findings
}

func sourceName(name string) string { return "source " + name }

// health reaches Redis and every source, side by side.
func (p *Proxy) health(ctx context.Context) []Finding {
	if p.isClosed() {
		return []Finding{{Name: "proxy", Err: ErrClosed}}
	}
	g := p.current.Load()
	names := slices.Sorted(maps.Keys(g.config.Sources))
	findings := make([]Finding, 1+len(names))
	var group sync.WaitGroup
	group.Go(func() { findings[0] = Finding{Name: "redis", Err: p.redis.Ping(ctx, len(g.config.Rules) > 0)} })
	for i, name := range names {
		group.Go(func() { findings[1+i] = Finding{Name: sourceName(name), Err: g.sources.Ping(ctx, name)} })
	}
	group.Wait()
	for _, f := range p.features {
		if reporter, ok := f.(interface{ Health() []Finding }); ok {
			findings = append(findings, reporter.Health()...)
		}
	}
	return findings
}
