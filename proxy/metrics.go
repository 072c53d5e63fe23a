package proxy

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	reloads                       *prometheus.CounterVec
	reloadFailing, restartPending prometheus.Gauge
}

func (p *Proxy) registerMetrics() {
	factory := promauto.With(p.registry)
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

// exported is the proxy's metrics for another registry. That knows a collector by its descriptions, which a reload must therefore not change.
type exported struct {
	*prometheus.Registry
	descriptions []*prometheus.Desc
}

func exportMetrics(registry *prometheus.Registry) *exported {
	e, described := &exported{Registry: registry}, make(chan *prometheus.Desc)
	go func() {
		registry.Describe(described)
		close(described)
	}()
	for description := range described {
		e.descriptions = append(e.descriptions, description)
	}
	return e
}

func (e *exported) Describe(out chan<- *prometheus.Desc) {
	for _, description := range e.descriptions {
		out <- description
	}
}
