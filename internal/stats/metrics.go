package stats

import (
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// Metrics registers a proxy's metrics. Most of its methods return a function that looks up a series by the values of its
// labels.
type Metrics struct{ prometheus.Registerer }

// Counter registers a counter.
func (m Metrics) Counter(name, help string, labels ...string) func(...string) prometheus.Counter {
	return promauto.With(m).NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels).WithLabelValues
}

// Gauge registers a gauge.
func (m Metrics) Gauge(name, help string, labels ...string) func(...string) prometheus.Gauge {
	return promauto.With(m).NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, labels).WithLabelValues
}

// Histogram registers a histogram with the label "rule".
func (m Metrics) Histogram(name, help string, buckets []float64) func(...string) prometheus.Observer {
	return promauto.With(m).NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, []string{"rule"}).WithLabelValues
}

// HotCounter registers a counter with the label "rule", for the hot path.
func (m Metrics) HotCounter(name, help string) func(rule string) *Counter {
	var byRule sync.Map
	m.Func(name, help, func(emit Emit) {
		for rule, counter := range byRule.Range {
			emit(counter.(*Counter).Value(), rule.(string))
		}
	}, "rule")
	return func(rule string) *Counter {
		counter, _ := byRule.LoadOrStore(rule, new(Counter))
		return counter.(*Counter)
	}
}

// Emit gives the value of one series.
type Emit func(value float64, labels ...string)

// Func registers a metric whose series are worked out at each scrape. It is a counter if its name ends in _total, and else a gauge.
func (m Metrics) Func(name, help string, series func(Emit), labels ...string) {
	kind := prometheus.GaugeValue
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	m.MustRegister(&collector{prometheus.NewDesc(name, help, labels, nil), kind, series})
}

// collector implements Func. It describes its metric even while there are no series, since a registry identifies a collector by
// its description.
type collector struct {
	desc   *prometheus.Desc
	kind   prometheus.ValueType
	series func(Emit)
}

func (c *collector) Describe(out chan<- *prometheus.Desc) { out <- c.desc }

func (c *collector) Collect(out chan<- prometheus.Metric) {
	c.series(func(value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(c.desc, c.kind, value, labels...)
	})
}

// OneIf is the value of a gauge that says yes or no.
func OneIf(yes bool) float64 {
	if yes {
		return 1
	}
	return 0
}
