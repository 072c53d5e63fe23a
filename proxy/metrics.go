package proxy

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/cacheproxy/cacheproxy/internal/stats"
)

type metrics struct {
	commands stats.Counter
	accepted prometheus.Counter
	limited  *prometheus.CounterVec
	denied   *prometheus.CounterVec
}

func (p *Proxy) registerMetrics() {
	factory := promauto.With(p.registry)
	factory.NewCounterFunc(prometheus.CounterOpts{
		Name: "cacheproxy_commands_total", Help: "Commands that clients have sent.",
	}, p.metrics.commands.Value)
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "cacheproxy_clients", Help: "Clients that are connected.",
	}, func() float64 {
		p.mu.Lock()
		defer p.mu.Unlock()
		return float64(len(p.clients))
	})
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "cacheproxy_buffered_bytes", Help: "Unfinished requests and unread replies, as counted against limits.total_buffer.",
	}, func() float64 { return float64(p.buffered.Load()) })
	p.metrics.accepted = factory.NewCounter(prometheus.CounterOpts{
		Name: "cacheproxy_connections_total", Help: "Client connections accepted.",
	})
	p.metrics.limited = factory.NewCounterVec(prometheus.CounterOpts{
		Name: "cacheproxy_limit_exceeded_total", Help: "Clients disconnected for passing a limit.",
	}, []string{"limit"})
	p.metrics.denied = factory.NewCounterVec(prometheus.CounterOpts{
		Name: "cacheproxy_denied_total", Help: "Connections and commands that the proxy's own access checks refused.",
	}, []string{"reason"})
	for _, limit := range []string{"request_size", "request_size_before_auth", "arguments", "clients", "client_buffer", "total_buffer"} {
		p.metrics.limited.WithLabelValues(limit)
	}
	for _, reason := range []string{"tls", "protected_mode", "local_only"} {
		p.metrics.denied.WithLabelValues(reason)
	}
}
