package status

import (
	"slices"
	"sort"
	"strings"
	"time"

	model "github.com/prometheus/client_model/go"
)

const (
	// step is the time between two points of the history, and kept is how far back it goes.
	step = 5 * time.Second
	kept = time.Hour
	// If two points are more than longestStep apart, the proxy did not run in between, and the charts show a gap.
	longestStep = 3 * step
)

// series identifies one time series. metric is the name without "cacheproxy_", and subject is a rule, a source or a limit.
type series struct{ metric, subject, outcome string }

// point is every series' value at one moment, indexed by history.columns. A series that began later has no value in it.
type point struct {
	time   time.Time
	values []float64
}

// history is the proxy's metrics now, and at each step of the last hour.
type history struct {
	columns map[series]int
	points  []point
	now     point
	grew    map[series]time.Time // when each series was last seen to have grown
}

func (h *history) record(at time.Time, families []*model.MetricFamily) {
	before := h.now
	h.now = point{at, make([]float64, len(h.columns))}
	for _, family := range families {
		name := strings.TrimPrefix(family.GetName(), "cacheproxy_")
		for _, metric := range family.Metric {
			s := series{metric: name}
			for _, label := range metric.Label {
				switch label.GetName() {
				case "rule", "source", "limit":
					s.subject = label.GetValue()
				case "outcome", "state", "reason":
					s.outcome = label.GetValue()
				}
			}
			if histogram := metric.Histogram; histogram != nil {
				h.add(series{name + "_sum", s.subject, ""}, histogram.GetSampleSum())
				h.add(series{name + "_count", s.subject, ""}, float64(histogram.GetSampleCount()))
			} else {
				h.add(s, metric.GetCounter().GetValue()+metric.GetGauge().GetValue())
			}
		}
	}
	for s := range h.columns {
		if len(h.points) > 0 && h.at(h.now, s) > h.at(before, s) {
			h.grew[s] = at
		}
	}
	// The refresh that is due after one step can come a little early, and must still add a point.
	if n := len(h.points); n == 0 || at.Sub(h.points[n-1].time) >= step*9/10 {
		h.points = slices.DeleteFunc(append(h.points, h.now), func(p point) bool { return at.Sub(p.time) > kept })
	}
}

func (h *history) add(s series, value float64) {
	column, known := h.columns[s]
	if !known {
		column = len(h.columns)
		h.columns[s], h.now.values = column, append(h.now.values, 0)
	}
	h.now.values[column] += value
}

func (h *history) at(p point, s series) float64 {
	if column, known := h.columns[s]; known && column < len(p.values) {
		return p.values[column]
	}
	return 0
}

// grewAt returns when a counter, named as for period.count, was last seen to have grown. It is zero if it never was.
func (h *history) grewAt(counter, subject string) time.Time {
	metric, outcome, _ := strings.Cut(counter, "/")
	return h.grew[series{metric, subject, outcome}]
}

// subjects returns the rules, sources or limits that a metric has series for, sorted.
func (h *history) subjects(metric string) (subjects []string) {
	for s := range h.columns {
		if s.metric == metric {
			subjects = append(subjects, s.subject)
		}
	}
	slices.Sort(subjects)
	return slices.Compact(subjects)
}

// last returns the period of about the given length that ends now, or the whole history if that is shorter.
func (h *history) last(length time.Duration) period {
	later := sort.Search(len(h.points), func(i int) bool { return h.now.time.Sub(h.points[i].time) < length })
	return period{history: h, from: h.points[max(later-1, 0)], to: h.now, subjects: []string{""}}
}

// period gives the figures between two points, summed over some subjects.
type period struct {
	history  *history
	from, to point
	subjects []string
}

func (p period) of(subjects ...string) period {
	p.subjects = subjects
	return p
}

func (p period) seconds() float64 { return p.to.time.Sub(p.from.time).Seconds() }

// count is how much some counters have grown. Each is a metric's name, perhaps with a slash and an outcome.
func (p period) count(counters ...string) (sum float64) {
	for _, counter := range counters {
		metric, outcome, _ := strings.Cut(counter, "/")
		for _, subject := range p.subjects {
			s := series{metric, subject, outcome}
			sum += max(p.history.at(p.to, s)-p.history.at(p.from, s), 0)
		}
	}
	return sum
}

func (p period) rate(counters ...string) float64 { return p.count(counters...) / p.seconds() }

// gauge is a metric's value at the period's end. It is named as for count.
func (p period) gauge(name string) (sum float64) {
	metric, outcome, _ := strings.Cut(name, "/")
	for _, subject := range p.subjects {
		sum += p.history.at(p.to, series{metric, subject, outcome})
	}
	return sum
}
