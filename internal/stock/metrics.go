package stock

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct{ takes, returns, records, failures *prometheus.CounterVec }

type ruleMetrics struct {
	taken, short, repeated, returns prometheus.Counter
	recorded, rejected, failures    prometheus.Counter // nil without record
}

func newMetrics(registry prometheus.Registerer, backlog func() float64) *metrics {
	promauto.With(registry).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "cacheproxy_stock_unrecorded_keys", Help: "Keys that this proxy knows to have sales on their way to SQL.",
	}, backlog)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return promauto.With(registry).NewCounterVec(prometheus.CounterOpts{Name: "cacheproxy_stock_" + name, Help: help}, labels)
	}
	return &metrics{
		takes:    counter("takes_total", "STOCK.TAKE commands: taken, short of units, or repeated under a known ID.", "rule", "outcome"),
		returns:  counter("returns_total", "Orders whose units were returned.", "rule"),
		records:  counter("records_total", "Sales that SQL has seen: written, or rejected and set aside.", "rule", "outcome"),
		failures: counter("record_errors_total", "Failures to record sales, which will be tried again.", "rule"),
	}
}

func (m *metrics) forRule(name string, records bool) ruleMetrics {
	r := ruleMetrics{
		taken:    m.takes.WithLabelValues(name, "taken"),
		short:    m.takes.WithLabelValues(name, "short"),
		repeated: m.takes.WithLabelValues(name, "repeated"),
		returns:  m.returns.WithLabelValues(name),
	}
	if records {
		r.recorded, r.rejected = m.records.WithLabelValues(name, "written"), m.records.WithLabelValues(name, "rejected")
		r.failures = m.failures.WithLabelValues(name)
	}
	return r
}
