package proxy

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/cacheproxy/cacheproxy/internal/admin"
	"github.com/cacheproxy/cacheproxy/internal/sample"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Admin returns the handler for the admin address: the status page, metrics, health and suggested rules.
// Hot keys and suggestions need a configuration whose admin is not off.
func (p *Proxy) Admin() http.Handler {
	runtime := prometheus.NewRegistry()
	runtime.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	subject := admin.Proxy{
		Address:  p.started.Admin,
		Config:   func() *policy.Config { return p.current.Load().config },
		Metrics:  prometheus.Gatherers{p.registry, runtime},
		Health:   p.health,
		Relaying: p.relaying,
	}
	if first, ok := p.features[0].(sample.First); ok {
		subject.Sampler = first.Sampler
	}
	return admin.Handler(subject)
}
