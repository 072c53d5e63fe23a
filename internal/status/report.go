package status

import (
	"maps"
	"os"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/sample"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Report is all that the page shows. Times are in Unix milliseconds, and periods in seconds.
type Report struct {
	fleet.Member
	PID      int             `json:"pid"`
	Started  int64           `json:"started"`
	Time     int64           `json:"time"`
	Problems []Problem       `json:"problems,omitempty"`
	Events   []Event         `json:"events,omitempty"`
	Period   number          `json:"period"` // of Totals and of the rules' figures
	Totals   []Figure        `json:"totals"`
	Times    []int64         `json:"times,omitempty"`
	Charts   []Chart         `json:"charts"`
	Rules    []Rule          `json:"rules,omitempty"`
	HotKeys  []sample.HotKey `json:"hotKeys,omitempty"`
	Servers  []Server        `json:"servers"`
}

// Rule is one rule's row.
type Rule struct {
	Name    string   `json:"name"`
	Kind    string   `json:"kind"`
	Figures []Figure `json:"figures,omitempty"`
	Verdict Remark   `json:"verdict,omitzero"`
	Shapes  []Shape  `json:"shapes,omitempty"`
	Remarks []Remark `json:"remarks,omitempty"`
	Charts  []Chart  `json:"charts,omitempty"`
}

// Server is Redis, a source or a change feed.
type Server struct {
	Subject string   `json:"subject"` // as in Problem
	Name    string   `json:"name"`
	Kind    string   `json:"kind"`
	Figures []Figure `json:"figures"`
}

// Report returns the state of the proxy now, with charts for the rules that are named.
func (m *Monitor) Report(charted []string) Report {
	m.mu.Lock()
	defer m.mu.Unlock()
	if time.Since(m.refreshed) > freshFor || !m.pingedSources {
		m.refresh(true)
	}
	cfg, h := m.proxy.Config(), &m.history
	r := Report{
		PID: os.Getpid(), Started: m.started.UnixMilli(), Time: h.now.time.UnixMilli(), Problems: m.problems, Events: slices.Clone(m.events),
		Times: h.times(), HotKeys: m.hotKeys(shownHotKeys), Servers: servers(cfg, h),
	}
	r.Member, _ = m.proxy.Members()
	hour := h.last(kept)
	for _, rule := range cfg.Rules {
		row := m.ruleRow(cfg, rule, hour.of(rule.Name))
		if slices.Contains(charted, rule.Name) {
			row.Charts = h.charts(ruleRows[rule.Kind], rule.Name)
		}
		r.Rules = append(r.Rules, row)
	}
	// The totals include the rules that a reload has removed.
	caches := h.subjects("misses_total")
	r.Period, r.Totals = number(hour.seconds()), figures(hour.of(caches...), cacheTotals)
	r.Charts = append(h.charts(relayCharts, ""), h.charts(cacheCharts, caches...)...)
	return r
}

func (m *Monitor) ruleRow(cfg *policy.Config, rule *policy.Rule, p period) Rule {
	row := Rule{Name: rule.Name, Kind: rule.Kind.String(), Figures: figures(p, ruleRows[rule.Kind])}
	if !rule.Kind.Caches() {
		return row
	}
	if p.count(reads...)+p.count("loads_total") == 0 {
		row.Figures, row.Verdict = nil, Remark{Text: "No key was read.", Tone: plain}
		return row
	}
	if row.Verdict = verdict(rule, p); rule.Kind == policy.CacheAside {
		row.Shapes, row.Remarks = shapeRows(rule, m.proxy.Cache.Shapes(rule)), asideRemarks(cfg, rule, p)
		if s := row.Shapes; len(s) == 1 && s[0].Name == rule.Name && s[0].Advice.Tone != change {
			row.Shapes = nil // It would only repeat the rule's row.
		}
	}
	return row
}

func servers(cfg *policy.Config, h *history) []Server {
	recent := h.last(2 * step)
	gauge := func(title, unit, metric, subject string) Figure {
		return Figure{title, unit, number(recent.of(subject).gauge(metric))}
	}
	topology := "one server"
	if cfg.Redis.Cluster != nil {
		topology = "Cluster"
	} else if cfg.Redis.Sentinel != nil {
		topology = "Sentinel"
	}
	all := []Server{{"redis", "Redis", topology, []Figure{
		gauge("Connections", "count", "redis_connections", ""), gauge("Clients of the proxy", "count", "clients", ""),
	}}}
	for _, name := range slices.Sorted(maps.Keys(cfg.Sources)) {
		source := cfg.Sources[name]
		all = append(all, Server{"source " + name, name, source.Driver.String(), []Figure{
			{"Queries", "rate", number(recent.of(name).rate("source_queries_total"))}, gauge("Running", "count", "source_running", name),
			{"Limit", "count", number(source.MaxConcurrent)}, gauge("Queued", "count", "source_queued", name),
		}})
		if !followed(cfg, name) {
			continue
		}
		kind, lag := "not followed here", "Last report"
		if recent.of(name).gauge("feed_following") > 0 {
			kind, lag = "followed by this proxy", "Lag"
		}
		all = append(all, Server{"feed " + name, name + ": change feed", kind, []Figure{gauge(lag, "seconds", "feed_lag_seconds", name)}})
	}
	return all
}

func followed(cfg *policy.Config, source string) bool {
	return slices.ContainsFunc(cfg.Rules, func(rule *policy.Rule) bool {
		return slices.ContainsFunc(rule.InvalidateOn, func(t policy.Trigger) bool { return t.Source.Name == source })
	})
}
