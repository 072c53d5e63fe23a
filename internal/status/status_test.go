package status

import (
	"math"
	"os"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/cacheproxy/cacheproxy/internal/sample"
	"github.com/cacheproxy/cacheproxy/policy"
)

// simulation feeds a history on a clock of its own.
type simulation struct {
	history
	events
	registry *prometheus.Registry
	clock    time.Time
}

func simulate() *simulation {
	s := &simulation{history: history{columns: map[series]int{}}, registry: prometheus.NewRegistry(), clock: time.Unix(1e9, 0)}
	s.record(s.clock, nil)
	return s
}

func (s *simulation) counter(name string) prometheus.Counter {
	return promauto.With(s.registry).NewCounterVec(prometheus.CounterOpts{Name: "cacheproxy_" + name}, []string{"rule"}).WithLabelValues("a:*")
}

func (s *simulation) pass(length time.Duration, eachStep func()) (problems []Problem) {
	for range length / step {
		eachStep()
		s.clock = s.clock.Add(step)
		families, _ := s.registry.Gather()
		s.record(s.clock, families)
		problems = findProblems(nil, &s.history, new(Causes), nil)
		s.follow(s.clock, problems, func() []sample.HotKey { return []sample.HotKey{{Name: "a:1"}} })
	}
	return problems
}

func idle() {}

func TestAnOutageIsKeptForAnHourWithItsTimes(t *testing.T) {
	s := simulate()
	failed := s.counter("load_errors_total")
	s.pass(time.Minute, idle)
	began := s.clock
	if problems := s.pass(2*time.Minute, failed.Inc); len(problems) != 1 || !problems[0].Critical {
		t.Fatalf("during the outage: %v", problems)
	}
	ended := s.clock
	if problems := s.pass(10*time.Minute, idle); len(problems) != 0 || len(s.events) != 1 {
		t.Fatalf("ten minutes later: %v, %v", problems, s.events)
	}
	if e := s.events[0]; e.Start != began.Add(step).UnixMilli() || e.End != ended.UnixMilli() || e.HotKeys[0].Name != "a:1" {
		t.Errorf("the outage from %d to %d is kept as %+v", began.UnixMilli(), ended.UnixMilli(), e)
	}
	if peak := slices.Max(s.charts(cacheCharts, "a:*")[3].Values); peak != 0.2 {
		t.Errorf("the chart of failed loads peaks at %v", peak)
	}
	s.pass(2*time.Hour, idle)
	if len(s.events) != 0 || len(s.points) != int(kept/step)+1 {
		t.Errorf("after two hours there are %d events and %d points", len(s.events), len(s.points))
	}
}

func TestEventsAreBounded(t *testing.T) {
	var all events
	for i := range 1000 {
		all.follow(time.Unix(int64(1e9+i), 0), []Problem{{Title: "lasting"}, {Title: strconv.Itoa(i)}}, func() []sample.HotKey { return nil })
	}
	if len(all) != keptEvents || all[0].Title != "lasting" || all[keptEvents-1].Title != "999" {
		t.Errorf("%d events, from %v", len(all), all[0])
	}
}

func TestAQuietRuleHasARatioOverAStatedPeriod(t *testing.T) {
	s, rule := simulate(), &policy.Rule{Name: "a:*", Kind: policy.ReadThrough}
	hits, misses := s.counter("hits_total"), s.counter("misses_total")
	s.pass(time.Hour, idle)
	hits.Add(3)
	misses.Inc()
	for _, want := range []float64{300, 3600} {
		s.pass(4*time.Minute, idle)
		if use := s.recentUse(rule); use.seconds() != want || hitRatio.of(use) != 0.75 {
			t.Errorf("the ratio is %v over %v s, want 0.75 over %v s", hitRatio.of(use), use.seconds(), want)
		}
	}
}

func TestASuspensionIsAGap(t *testing.T) {
	s := simulate()
	hits := s.counter("hits_total")
	s.pass(step, hits.Inc)
	s.clock = s.clock.Add(20 * time.Second)
	s.pass(2*step, hits.Inc)
	if v := s.charts(cacheRow, "a:*")[0].Values; v[0] != 0.2 || !math.IsNaN(float64(v[1])) || v[2] != 0.2 {
		t.Errorf("the chart has %v", v)
	}
}

func TestEveryAlertShowsOnThePage(t *testing.T) {
	text, err := os.ReadFile("../../deploy/alerts.yaml")
	alerts := regexp.MustCompile(`(?s)alert: (\w+).*?severity: (\w+)`).FindAllStringSubmatch(string(text), -1)
	if len(alerts) == 0 {
		t.Fatal("there are no alerts: ", err)
	}
	for _, alert := range alerts {
		// The page sees the first by itself, and the second comes from the fleet.
		name, critical := alert[1], alert[2] == "critical"
		if name != "CacheproxyDown" && name != "CacheproxyRulesDiffer" &&
			!slices.ContainsFunc(conditions, func(c condition) bool { return c.alert == name && c.critical == critical }) {
			t.Errorf("no condition of the same severity stands for %s", name)
		}
	}
}
