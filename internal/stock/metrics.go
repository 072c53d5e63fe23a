package stock

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/stats"
)

type ruleMetrics struct {
	taken, short, repeated, returns        prometheus.Counter
	recorded, deferred, rejected, failures prometheus.Counter // nil without record
}

// newMetrics registers the metrics, and returns a function that gives a rule its own.
func newMetrics(m stats.Metrics, backlog, withdrawn func(stats.Emit)) func(rule string, records bool) ruleMetrics {
	m.Func("cacheproxy_stock_unrecorded_keys", "Stock keys that this proxy knows to have sales that are not yet recorded in SQL.", backlog)
	m.Func("cacheproxy_stock_withdrawn_keys", "Stock keys that this proxy has taken off sale because Redis lost sales, and that have not been set again.", withdrawn)
	takes := m.Counter("cacheproxy_stock_takes_total", "STOCK.TAKE commands. outcome is taken, short (too few units were left) or repeated (the order's ID was known). rule is empty for stock under no rule.", "rule", "outcome")
	returns := m.Counter("cacheproxy_stock_returns_total", "Orders whose units were returned.", "rule")
	sales := m.Counter("cacheproxy_stock_records_total", "Sales that were sent to SQL. outcome is written, deferred (it will be tried again) or rejected (it is set aside in Redis).", "rule", "outcome")
	failures := m.Counter("cacheproxy_stock_record_errors_total", "Failed attempts to record sales in SQL. Those sales will be tried again.", "rule")
	return func(rule string, records bool) ruleMetrics {
		r := ruleMetrics{taken: takes(rule, "taken"), short: takes(rule, "short"), repeated: takes(rule, "repeated"), returns: returns(rule)}
		if records {
			r.recorded, r.deferred, r.rejected, r.failures = sales(rule, "written"), sales(rule, "deferred"), sales(rule, "rejected"), failures(rule)
		}
		return r
	}
}
