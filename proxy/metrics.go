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

	reloads                       *prometheus.CounterVec
	reloadFailing, restartPending prometheus.Gauge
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
	p.metrics.reloads = factory.NewCounterVec(prometheus.CounterOpts{
		Name: "cacheproxy_reloads_total", Help: "Attempts to reload the configuration.",
	}, []string{"outcome"})
	p.metrics.reloadFailing = factory.NewGauge(prometheus.GaugeOpts{
		Name: "cacheproxy_reload_failing", Help: "1 if the last reload failed, so that the file is not what is in force.",
	})
	p.metrics.restartPending = factory.NewGauge(prometheus.GaugeOpts{
		Name: "cacheproxy_restart_pending", Help: "Changed settings that wait for a restart.",
	})
	p.registry.MustRegister(prometheus.CollectorFunc(p.collectSources))

	p.metrics.reloads.WithLabelValues("ok")
	p.metrics.reloads.WithLabelValues("failed")
	for _, limit := range []string{"request_size", "request_size_before_auth", "arguments", "clients", "client_buffer", "total_buffer"} {
		p.metrics.limited.WithLabelValues(limit)
	}
	for _, reason := range []string{"tls", "protected_mode", "local_only"} {
		p.metrics.denied.WithLabelValues(reason)
	}
}

func sourceMetric(name, help string) *prometheus.Desc {
	return prometheus.NewDesc("cacheproxy_source_"+name, help, []string{"source"}, nil)
}

var (
	sourceRunning  = sourceMetric("running", "Statements that are running.")
	sourceQueued   = sourceMetric("queued", "Loads that wait for one of max_concurrent.")
	sourceBreaker  = sourceMetric("breaker_open", "1 while any rule's loads from this source fail at once.")
	sourceQueries  = sourceMetric("queries_total", "Queries sent. A batch is one.")
	sourceRejected = sourceMetric("rejected_total", "Loads that a full queue or an open breaker turned down.")
)

func (p *Proxy) collectSources(out chan<- prometheus.Metric) {
	g := p.current.Load()
	if g == nil {
		return
	}
	for _, s := range g.sources.Stats() {
		open := 0.0
		if s.BreakerOpen {
			open = 1
		}
		out <- prometheus.MustNewConstMetric(sourceRunning, prometheus.GaugeValue, float64(s.Running), s.Name)
		out <- prometheus.MustNewConstMetric(sourceQueued, prometheus.GaugeValue, float64(s.Queued), s.Name)
		out <- prometheus.MustNewConstMetric(sourceBreaker, prometheus.GaugeValue, open, s.Name)
		out <- prometheus.MustNewConstMetric(sourceQueries, prometheus.CounterValue, float64(s.Queries), s.Name)
		out <- prometheus.MustNewConstMetric(sourceRejected, prometheus.CounterValue, float64(s.Rejected), s.Name)
	}
}
