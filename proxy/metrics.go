package proxy

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/stats"
)

type metrics struct {
	stats.Metrics
	reloaded, reloadFailed        prometheus.Counter
	reloadFailing, restartPending prometheus.Gauge
}

func (p *Proxy) registerMetrics() {
	m := stats.Metrics{Registerer: p.registry}
	reloads := m.Counter("cacheproxy_reloads_total", "Attempts to reload the configuration. outcome is ok or failed.", "outcome")
	p.metrics = metrics{
		Metrics: m, reloaded: reloads("ok"), reloadFailed: reloads("failed"),
		reloadFailing:  m.Gauge("cacheproxy_reload_failing", "1 if the last reload failed, so that the configuration in force is not the one in the file.")(),
		restartPending: m.Gauge("cacheproxy_restart_pending", "Settings that a reload found changed, and that take effect only after a restart.")(),
	}
	perSource := func(name, help string, value func(source.Stats) float64) {
		m.Func(name, help, func(emit stats.Emit) {
			for _, s := range p.current.Load().sources.Stats() {
				emit(value(s), s.Name)
			}
		}, "source")
	}
	perSource("cacheproxy_source_running", "Statements that are running on the source.", func(s source.Stats) float64 { return float64(s.Running) })
	perSource("cacheproxy_source_queued", "Loads that are waiting because max_concurrent statements are running on the source.", func(s source.Stats) float64 { return float64(s.Queued) })
	perSource("cacheproxy_source_queries_total", "Queries sent to the source. A batch of keys counts as one.", func(s source.Stats) float64 { return float64(s.Queries) })
	perSource("cacheproxy_source_breaker_open", "1 while the circuit breaker of any rule on this source is open, so that the rule's loads fail without a query.",
		func(s source.Stats) float64 { return stats.OneIf(s.BreakerOpen) })
	perSource("cacheproxy_source_rejected_total", "Loads that a full queue or an open breaker turned down.",
		func(s source.Stats) float64 { return float64(s.Rejected) })
}
