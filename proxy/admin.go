package proxy

import (
	"context"
	"math"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/cacheproxy/cacheproxy/internal/admin"
	"github.com/cacheproxy/cacheproxy/internal/sample"
	"github.com/cacheproxy/cacheproxy/internal/status"
	"github.com/cacheproxy/cacheproxy/policy"
)

const loggedHotKeys = 3

// Admin returns the handler for the admin address: the status page, metrics, health and suggested rules. Hot keys and suggestions need
// a configuration whose admin is not off.
//
// The first call starts the page's history, for which the proxy checks Redis every 5 seconds. A program that never calls Admin does
// not pay for that.
func (p *Proxy) Admin() http.Handler {
	p.status.Start()
	runtime := prometheus.NewRegistry()
	runtime.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return admin.Handler(admin.Proxy{
		Address:  p.started.Admin,
		Config:   p.config,
		Metrics:  prometheus.Gatherers{p.registry, runtime},
		Health:   func(ctx context.Context) []Finding { return p.health(ctx, true) },
		Relaying: p.relaying,
		Status:   p.status,
		Sampler:  p.sampler,
	})
}

// LogHotKeys logs the names of the hottest keys. The status page hides those that may be secrets.
func (p *Proxy) LogHotKeys() {
	var hot []sample.HotKey
	if p.sampler != nil {
		hot = p.sampler.Reveal(loggedHotKeys)
	}
	if len(hot) == 0 {
		p.log.Warn("no key is hot, or the setting admin is off")
	}
	for i, key := range hot {
		p.log.Warn("a hot key, as asked", "rank", i+1, "key", key.Name, "db", key.DB, "per_second", math.Round(key.Rate))
	}
}

func (p *Proxy) newMonitor() *status.Monitor {
	return status.NewMonitor(status.Proxy{
		Config: p.config, Metrics: p.registry, Health: p.health, Members: p.fleet.Members, Cache: p.cache, Causes: &p.causes, Sampler: p.sampler,
		Writes:         func(ctx context.Context) []Finding { return status.CheckWrites(ctx, p.redis) },
		Prepare:        p.prepare,
		NeedingRestart: func() []string { return needingRestart(p.started, p.config()) },
	})
}

// prepare has a rule's source check its query. It finds the rule by name, since a reload may have replaced the rule meanwhile.
func (p *Proxy) prepare(ctx context.Context, name string) error {
	g := p.current.Load()
	for _, rule := range g.config.Rules {
		if rule.Name == name {
			return g.sources.Prepare(ctx, rule)
		}
	}
	return nil
}

func (p *Proxy) config() *policy.Config { return p.current.Load().config }
