package admin_test

import (
	"encoding/json"
	"io/fs"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/goccy/go-yaml"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

type metric struct {
	kind, help  string
	labels      []string
	fixedValues []string // of the labels whose values do not come from the configuration or from Redis
}

// exported returns the metrics of a proxy that has every kind of rule.
func exported(t *testing.T) map[string]metric {
	p := proxytest.Start(t, proxytest.On(testenv.NewRedis(t))+downSource(t)+`
rules:
  - prefix: "user:"
    params: "<id:int>"
    ttl: 1m
    local: 1s
    audit: 1h
    load: {source: shop, query: "SELECT :id"}
    invalidate_on: [{source: shop, table: users}]
  - {prefix: "page:", hold: 1s, max_loads: 1}
  - {prefix: "lock:", lock: {ttl: 1s}}
  - {prefix: "rate:", limit: {rate: 1, per: 1s}}
  - {prefix: "stock:", stock: {record: {source: shop, query: "INSERT INTO sales VALUES (:event, :key, :units)"}}}
`)
	_, page := p.Get("/metrics")
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(page))
	if err != nil {
		t.Fatal(err)
	}
	all := map[string]metric{}
	for name, family := range families {
		if strings.HasPrefix(name, "cacheproxy_") {
			m := metric{kind: strings.ToLower(family.GetType().String()), help: family.GetHelp()}
			for _, label := range family.Metric[0].Label {
				m.labels = append(m.labels, label.GetName())
			}
			for _, series := range family.Metric {
				for _, label := range series.Label {
					if !slices.Contains([]string{"rule", "source", "version", "hash", "policy"}, label.GetName()) {
						m.fixedValues = append(m.fixedValues, label.GetValue())
					}
				}
			}
			all[name] = m
		}
	}
	return all
}

func read(t *testing.T, path string) []byte {
	data, err := os.ReadFile("../../" + path)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

// Users' dashboards and alerts rest on the names, types and labels in testdata/metrics.txt. Add a line for a new metric, and change none.
func TestMetricsKeepTheirReleasedNamesTypesAndLabels(t *testing.T) {
	t.Parallel()
	released := map[string]bool{}
	for line := range strings.Lines(string(read(t, "internal/admin/testdata/metrics.txt"))) {
		released[strings.TrimSpace(line)] = true
	}
	for name, m := range exported(t) {
		line := strings.Join(append([]string{name, m.kind}, m.labels...), " ")
		if !released[line] {
			t.Errorf("testdata/metrics.txt lacks %q", line)
		}
		delete(released, line)
	}
	for _, line := range slices.Sorted(maps.Keys(released)) {
		t.Errorf("the proxy no longer exports %q", line)
	}
}

// The help text is a metric's only documentation.
func TestEachMetricsHelpNamesTheValuesOfItsLabels(t *testing.T) {
	t.Parallel()
	for name, m := range exported(t) {
		for _, value := range m.fixedValues {
			if !slices.Contains(regexp.MustCompile(`\w+`).FindAllString(m.help, -1), value) {
				t.Errorf("the help of %s does not explain %q: %s", name, value, m.help)
			}
		}
	}
}

func TestEveryMetricThatIsMentionedExists(t *testing.T) {
	t.Parallel()
	pages, err := fs.Glob(os.DirFS("../.."), "docs/*.md")
	if err != nil || len(pages) == 0 {
		t.Fatalf("the manual has no pages: %v", err)
	}
	const feedApplicationName = "cacheproxy_feed" // names a connection to PostgreSQL, and is no metric
	mention := regexp.MustCompile(`\b(cacheproxy_[a-z_]+?)(?:_bucket|_sum|_count)?\b`)
	all := exported(t)
	for _, path := range append(pages, "README.md", "deploy/alerts.yaml", "deploy/grafana-dashboard.json") {
		for _, found := range mention.FindAllStringSubmatch(string(read(t, path)), -1) {
			if _, ok := all[found[1]]; !ok && found[1] != feedApplicationName {
				t.Errorf("%s mentions %s, which the proxy does not export", path, found[0])
			}
		}
	}
}

var (
	metricName = regexp.MustCompile(`cacheproxy_\w+`)
	labelUse   = regexp.MustCompile(`by \(([\w, ]+)\)|(\w+)=~?"|{{(?: \$labels\.)?(\w+)`)
)

// checkQuery checks the metrics in a query, and the labels that it and its caption use.
func checkQuery(t *testing.T, all map[string]metric, query, caption string) {
	t.Helper()
	known := []string{"job", "instance"}
	for _, name := range metricName.FindAllString(query, -1) {
		m, ok := all[name]
		if base, isBucket := strings.CutSuffix(name, "_bucket"); isBucket {
			m, known = all[base], append(known, "le")
			ok = m.kind == "histogram"
		}
		if !ok {
			t.Errorf("%s: there is no metric %s", query, name)
		}
		if rated := strings.Contains(query, "rate("+name) || strings.Contains(query, "increase("+name); rated == (m.kind == "gauge") {
			t.Errorf("%s: %s is a %s", query, name, m.kind)
		}
		known = append(known, m.labels...)
	}
	for _, use := range labelUse.FindAllStringSubmatch(query+caption, -1) {
		for label := range strings.SplitSeq(use[1]+use[2]+use[3], ", ") {
			if !slices.Contains(known, label) {
				t.Errorf("%s: there is no label %s", query, label)
			}
		}
	}
}

func TestTheDashboardAndTheAlertsUseMetricsThatExist(t *testing.T) {
	t.Parallel()
	var dashboard struct {
		Panels []struct {
			Targets []struct{ Expr, LegendFormat string }
		}
	}
	var alerts struct {
		Groups []struct {
			Rules []struct {
				Expr        string
				Annotations struct{ Summary string }
			}
		}
	}
	if err := json.Unmarshal(read(t, "deploy/grafana-dashboard.json"), &dashboard); err != nil || len(dashboard.Panels) == 0 {
		t.Fatalf("the dashboard has no panels: %v", err)
	}
	if err := yaml.Unmarshal(read(t, "deploy/alerts.yaml"), &alerts); err != nil || len(alerts.Groups) != 1 {
		t.Fatalf("the alerts are not one group: %v", err)
	}
	all := exported(t)
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			checkQuery(t, all, target.Expr, target.LegendFormat)
		}
	}
	for _, rule := range alerts.Groups[0].Rules {
		checkQuery(t, all, rule.Expr, rule.Annotations.Summary)
	}
}
