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

// Admin returns the handler for the admin address: the status page, metrics, health and suggested rules.
// Hot keys and suggestions need a configuration whose admin is not off.
func (p *Proxy) Admin() http.Handler {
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

// LogHotKeys logs the names of the hottest keys. The status page hides those under no cache rule, since they may be secrets.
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

// watchStatus keeps a history from the start in a proxy that has a name or a version. Any other begins one when its page is first opened.
func (p *Proxy) watchStatus(named bool) {
	p.status = status.NewMonitor(status.Proxy{
		Config: p.config, Metrics: p.registry, Health: p.health, Redis: p.redis, Fleet: p.fleet, Causes: &p.causes, Sampler: p.sampler,
	})
	if named && p.started.Admin != "" {
		p.status.Start()
	}
}

func (p *Proxy) config() *policy.Config { return p.current.Load().config }
