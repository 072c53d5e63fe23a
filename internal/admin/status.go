package admin

import (
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	model "github.com/prometheus/client_model/go"

	"github.com/cacheproxy/cacheproxy/internal/sample"
	"github.com/cacheproxy/cacheproxy/policy"
)

const shownHotKeys = 10

// status is what the page polls. Its counts are totals: the page works out the rates.
type status struct {
	Time           float64         `json:"time"` // in Unix seconds
	Commands       float64         `json:"commands"`
	Clients        float64         `json:"clients"`
	ReloadFailing  bool            `json:"reloadFailing"`
	RestartPending bool            `json:"restartPending"`
	Redis          redisStatus     `json:"redis"`
	Rules          []ruleStatus    `json:"rules,omitempty"`
	HotKeys        []sample.HotKey `json:"hotKeys,omitempty"`
	Sources        []sourceStatus  `json:"sources,omitempty"`
}

type redisStatus struct {
	Problem     string  `json:"problem"`
	Connections float64 `json:"connections"`
	Errors      float64 `json:"errors"`
}

type ruleStatus struct {
	Name        string  `json:"name"`
	Kind        string  `json:"kind"`
	Hits        float64 `json:"hits"` // negative ones too
	Misses      float64 `json:"misses"`
	Saved       float64 `json:"saved"` // reads that needed no load of their own
	Loads       float64 `json:"loads"`
	Errors      float64 `json:"errors"`
	TimedLoads  float64 `json:"timedLoads"`
	LoadSeconds float64 `json:"loadSeconds"`
	HoldPaused  bool    `json:"holdPaused"`
}

type sourceStatus struct {
	Name        string      `json:"name"`
	Driver      string      `json:"driver"`
	Problem     string      `json:"problem"`
	BreakerOpen bool        `json:"breakerOpen"`
	Running     float64     `json:"running"`
	Limit       int         `json:"limit"`
	Queued      float64     `json:"queued"`
	Queries     float64     `json:"queries"`
	Feed        *feedStatus `json:"feed,omitempty"`
}

type feedStatus struct {
	Problem   string  `json:"problem"`
	Following bool    `json:"following"`
	Lag       float64 `json:"lag"` // in seconds
}

func (p Proxy) serveStatus(w http.ResponseWriter, r *http.Request) {
	problems := map[string]string{}
	for _, check := range run(r.Context(), p.Health) {
		if check.Err != nil {
			problems[check.Name] = check.Err.Error()
		}
	}
	// Gather returns what it could get along with any error.
	families, _ := p.Metrics.Gather()
	m, cfg := index(families), p.Config()
	s := status{
		Time:           float64(time.Now().UnixMilli()) / 1000,
		Commands:       m.value("commands_total", ""),
		Clients:        m.value("clients", ""),
		ReloadFailing:  m.value("reload_failing", "") > 0,
		RestartPending: m.value("restart_pending", "") > 0,
		Redis:          redisStatus{problems["proxy"] + problems["redis"], m.value("redis_connections", ""), m.value("redis_errors_total", "")},
	}
	for _, rule := range cfg.Rules {
		if rule.Kind.Caches() {
			s.Rules = append(s.Rules, m.rule(rule))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(cfg.Sources)) {
		s.Sources = append(s.Sources, m.source(cfg.Sources[name], problems))
	}
	if p.Sampler != nil {
		s.HotKeys = p.Sampler.Hot(cfg, shownHotKeys)
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(s)
}

// series is a metric's name without cacheproxy_, and its only label's value, if it has a label.
type series struct{ name, label string }

type metrics map[series]*model.Metric

func index(families []*model.MetricFamily) metrics {
	m := metrics{}
	for _, family := range families {
		for _, metric := range family.Metric {
			s := series{name: strings.TrimPrefix(family.GetName(), "cacheproxy_")}
			for _, label := range metric.Label {
				s.label = label.GetValue()
			}
			m[s] = metric
		}
	}
	return m
}

func (m metrics) value(name, label string) float64 {
	metric := m[series{name, label}]
	return metric.GetCounter().GetValue() + metric.GetGauge().GetValue()
}

func (m metrics) rule(rule *policy.Rule) ruleStatus {
	name := rule.Name
	hits := m.value("hits_total", name) + m.value("negative_hits_total", name)
	loadTime := m[series{"load_seconds", name}].GetHistogram()
	return ruleStatus{
		Name:        name,
		Kind:        rule.Kind.String(),
		Hits:        hits,
		Misses:      m.value("misses_total", name),
		Saved:       hits + m.value("coalesced_total", name),
		Loads:       m.value("loads_total", name),
		Errors:      m.value("load_errors_total", name),
		TimedLoads:  float64(loadTime.GetSampleCount()),
		LoadSeconds: loadTime.GetSampleSum(),
		HoldPaused:  m.value("hold_paused", name) > 0,
	}
}

func (m metrics) source(source *policy.Source, problems map[string]string) sourceStatus {
	name := source.Name
	s := sourceStatus{
		Name:        name,
		Driver:      source.Driver.String(),
		Problem:     problems["source "+name],
		BreakerOpen: m.value("source_breaker_open", name) > 0,
		Running:     m.value("source_running", name),
		Limit:       source.MaxConcurrent,
		Queued:      m.value("source_queued", name),
		Queries:     m.value("source_queries_total", name),
	}
	if m[series{"feed_following", name}] != nil {
		s.Feed = &feedStatus{problems["feed "+name], m.value("feed_following", name) > 0, m.value("feed_lag_seconds", name)}
	}
	return s
}
