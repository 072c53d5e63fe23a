// Package stats has counters for the hot path, which clients on different
// cores can raise without touching the same cache line.
package stats

import (
	"sync"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
)

const shards = 8

// Counter is a sum that only rises.
type Counter struct {
	shards [shards]struct {
		n atomic.Uint64
		_ [56]byte
	}
}

// Add raises the counter. clientID is any number that differs between clients.
func (c *Counter) Add(clientID, n int) { c.shards[uint(clientID)%shards].n.Add(uint64(n)) }

// Value returns the sum.
func (c *Counter) Value() float64 {
	var sum uint64
	for i := range c.shards {
		sum += c.shards[i].n.Load()
	}
	return float64(sum)
}

// PerRule is a Prometheus counter with a Counter for each rule.
type PerRule struct {
	desc     *prometheus.Desc
	counters sync.Map // rule name to *Counter
}

// NewPerRule registers a counter with the label "rule".
func NewPerRule(metrics prometheus.Registerer, name, help string) *PerRule {
	p := &PerRule{desc: prometheus.NewDesc(name, help, []string{"rule"}, nil)}
	metrics.MustRegister(p)
	return p
}

// For returns a rule's counter.
func (p *PerRule) For(rule string) *Counter {
	counter, _ := p.counters.LoadOrStore(rule, new(Counter))
	return counter.(*Counter)
}

// Describe implements prometheus.Collector.
func (p *PerRule) Describe(out chan<- *prometheus.Desc) { out <- p.desc }

// Collect implements prometheus.Collector.
func (p *PerRule) Collect(out chan<- prometheus.Metric) {
	for rule, counter := range p.counters.Range {
		out <- prometheus.MustNewConstMetric(p.desc, prometheus.CounterValue, counter.(*Counter).Value(), rule.(string))
	}
}
