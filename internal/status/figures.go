package status

import (
	"math"
	"strconv"

	"github.com/cacheproxy/cacheproxy/policy"
)

// number is a figure that is NaN, and null in JSON, if there was nothing to compute it from.
type number float64

func (n number) MarshalJSON() ([]byte, error) {
	if math.IsNaN(float64(n)) || math.IsInf(float64(n), 0) {
		return []byte("null"), nil
	}
	return strconv.AppendFloat(nil, float64(n), 'g', 6, 64), nil
}

// measure is something that can be worked out for any period. Its unit is count, rate, percent or seconds.
type measure struct {
	title, unit string
	of          func(period) float64
}

func counted(title string, counters ...string) measure {
	return measure{title, "count", func(p period) float64 { return p.count(counters...) }}
}

func perSecond(title string, counters ...string) measure {
	return measure{title, "rate", func(p period) float64 { return p.rate(counters...) }}
}

func share(title string, part, whole []string) measure {
	return measure{title, "percent", func(p period) float64 { return p.count(part...) / p.count(whole...) }}
}

func mean(title, histogram string) measure {
	return measure{title, "seconds", func(p period) float64 { return p.count(histogram+"_sum") / p.count(histogram+"_count") }}
}

var (
	reads = []string{"hits_total", "negative_hits_total", "misses_total"}
	// Plain Redis would have served the hits too, so they are not among the loads saved.
	saved     = []string{"coalesced_total", "negative_hits_total"}
	acquires  = []string{"lock_acquires_total/granted", "lock_acquires_total/busy"}
	rateTakes = []string{"rate_takes_total/allowed", "rate_takes_total/denied"}
	takes     = []string{"stock_takes_total/taken", "stock_takes_total/short", "stock_takes_total/repeated"}

	hitRatio = share("Hit ratio", reads[:2], reads)
	loadTime = mean("Load time", "load_seconds")

	cacheTotals = []measure{counted("Loads saved", saved...), hitRatio, counted("Loads", "loads_total"), counted("Failed loads", "load_errors_total")}
	cacheCharts = []measure{perSecond("Loads saved", saved...), hitRatio, loadTime, perSecond("Failed loads", "load_errors_total")}
	relayCharts = []measure{perSecond("Commands", "commands_total"), perSecond("Unanswered by Redis", "redis_errors_total")}

	cacheRow = []measure{counted("Reads", reads...), hitRatio, counted("Saved", saved...), loadTime}
	// ruleRows has the figures of each kind of rule.
	ruleRows = map[policy.Kind][]measure{
		policy.ReadThrough: cacheRow,
		policy.CacheAside:  cacheRow,
		policy.Locking: {counted("Acquires", acquires...), share("Busy", acquires[1:], acquires),
			counted("Lost", "lock_lost_total"), mean("Mean wait", "lock_wait_seconds")},
		policy.Limiting: {counted("Calls", rateTakes...), share("Denied", rateTakes[1:], rateTakes)},
		policy.Stocking: {counted("Takes", takes...), share("Short", takes[1:2], takes),
			counted("Recorded", "stock_records_total/written"), counted("Rejected", "stock_records_total/rejected")},
	}
)

// Figure is one measure over one period.
type Figure struct {
	Title string `json:"title"`
	Unit  string `json:"unit"`
	Value number `json:"value"`
}

func figures(p period, measures []measure) (all []Figure) {
	for _, m := range measures {
		all = append(all, Figure{m.title, m.unit, number(m.of(p))})
	}
	return all
}

// Chart is one measure over the history. Each value is for the step that ends at the same index of Report.Times.
type Chart struct {
	Title  string   `json:"title"`
	Unit   string   `json:"unit"`
	Values []number `json:"values"`
}

func (h *history) times() (times []int64) {
	for _, p := range h.points[1:] {
		times = append(times, p.time.UnixMilli())
	}
	return times
}

func (h *history) charts(measures []measure, subjects ...string) (all []Chart) {
	for _, m := range measures {
		chart := Chart{Title: m.title, Unit: m.unit}
		for i, to := range h.points[1:] {
			p, value := period{h, h.points[i], to, subjects}, math.NaN()
			if p.to.time.Sub(p.from.time) <= longestStep {
				value = m.of(p)
			}
			if m.unit == "count" {
				value, chart.Unit = value/p.seconds(), "rate"
			}
			chart.Values = append(chart.Values, number(value))
		}
		all = append(all, chart)
	}
	return all
}
