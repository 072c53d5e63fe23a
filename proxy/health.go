package proxy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/local"
	"github.com/cacheproxy/cacheproxy/internal/changefeed"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/keyformat"
	"github.com/cacheproxy/cacheproxy/internal/servercheck"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Finding is the state of one thing that the proxy depends on. Err is nil if that thing works, and never holds a password.
type Finding = feature.Check

// Check tries what cfg needs without serving it or changing anything: its
// certificates, Redis, each source, each statement and each feed.
func Check(ctx context.Context, cfg *policy.Config, options Options) []Finding {
	options.Logger = slog.New(slog.DiscardHandler)
	cfg, err := cfg.Indexed()
	if err != nil {
		return []Finding{{Name: "rules", Err: err}}
	}
	p, err := connect(cfg, options)
	if err != nil {
		return []Finding{{Name: "setup", Err: err}}
	}
	defer p.close()

	findings := p.health(ctx, true)
	reachable := findings[0].Err == nil
	if reachable && p.redis.Clustered() {
		for _, node := range p.redis.Primaries() {
			err := p.redis.PingPrimary(node)
			findings, reachable = append(findings, Finding{Name: "redis primary " + node, Err: err}), reachable && err == nil
		}
	}
	if reachable {
		findings = append(findings, servercheck.Check(ctx, p.redis, cfg)...)
		findings = append(findings, keyformat.Check(ctx, p.redis, cfg)...)
		findings = append(findings, local.Check(p.redis, cfg)...)
	}
	for _, rule := range cfg.Rules {
		source := sourceOf(rule)
		unreachable := func(f Finding) bool { return f.Err != nil && f.Name == sourceName(source.Name) }
		if source != nil && !slices.ContainsFunc(findings, unreachable) {
			findings = append(findings, Finding{Name: fmt.Sprintf("rule %s (line %d)", rule.Name, rule.Line), Err: p.current.Load().sources.Prepare(ctx, rule)})
		}
	}
	return append(findings, changefeed.Check(ctx, cfg, p.current.Load().sources)...)
}

// sourceOf returns where a rule's statement runs, or nil if it has none.
func sourceOf(rule *policy.Rule) *policy.Source {
	if record := rule.Record(); record != nil {
		return record.Source
	}
	if rule.Load != nil {
		return rule.Load.Source
	}
	return nil
}

func sourceName(name string) string { return "source " + name }

var errDraining = errors.New("the proxy is about to shut down")

// Drain makes the proxy report that it is not ready, while it goes on serving.
// It returns drain_delay, which is how long the caller should wait before Shutdown.
func (p *Proxy) Drain() time.Duration {
	p.draining.Store(true)
	return p.current.Load().config.DrainDelay
}

// relaying reports whether commands get through to Redis.
func (p *Proxy) relaying(ctx context.Context) []Finding {
	if p.isClosed() {
		return []Finding{{Name: "proxy", Err: ErrClosed}}
	}
	if p.draining.Load() {
		return []Finding{{Name: "proxy", Err: errDraining}}
	}
	// The ping of a Cluster ignores ctx, and its own timeout is longer than a probe waits.
	failure, err := wake.Await(ctx, func() error { return p.redis.Ping(ctx, len(p.config().Rules) > 0) })
	if err != nil {
		failure = fmt.Errorf("no answer: %w", err)
	}
	return []Finding{{Name: "redis", Err: failure}}
}

// health checks Redis, the change feeds and, if withSources, every source. Redis's finding comes first.
func (p *Proxy) health(ctx context.Context, withSources bool) []Finding {
	if p.isClosed() {
		return p.relaying(ctx)
	}
	g := p.current.Load()
	var names []string
	if withSources {
		names = slices.Sorted(maps.Keys(g.config.Sources))
	}
	findings := make([]Finding, 1+len(names))
	var group sync.WaitGroup
	group.Go(func() { findings[0] = p.relaying(ctx)[0] })
	for i, name := range names {
		group.Go(func() { findings[1+i] = Finding{Name: sourceName(name), Err: g.sources.Ping(ctx, name)} })
	}
	group.Wait()
	if p.feeds != nil {
		findings = append(findings, p.feeds.Health()...)
	}
	return findings
}
