package status

import (
	"context"
	"errors"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/sample"
)

func TestARenamedTableIsOneEventWithItsCauseAndKey(t *testing.T) {
	play(t, productRule, func(s *scene) {
		rejected := s.metrics.Counter("cacheproxy_source_rejected_total", "", "source")("shop")
		s.watch(time.Minute, func() {
			for range 100 {
				s.load(nil)
			}
		})
		s.set("query", errNoTable)
		s.load(errNoTable)
		s.headerIs(s.watch(poll), "A few loads of product:<id:int> fail (critical: false)")
		r := s.watch(2*time.Minute, func() { s.load(errNoTable) }, rejected.Inc, func() {
			s.stats().LastLoad.Failed([]byte("product:8"), errors.New("circuit breaker open"), true)
		})
		s.headerIs(r, "Loads of product:<id:int> fail (critical: true)")
		if e := s.onlyEvent(r); e.Title != r.Problems[0].Title || e.End != 0 || e.Cause != errNoTable.Error() || e.Key != `"product:7"` || r.Problems[0].Key != e.Key {
			s.t.Errorf("%+v", e)
		}

		s.set("query", nil)
		back := time.Now()
		s.recoveredNear(s.watch(3*poll, func() { s.load(nil) }), back)
		time.Sleep(55 * time.Minute)
		s.onlyEvent(s.watch(poll))
		if r := s.watch(10 * time.Minute); len(r.Events) != 0 || len(r.Times) > int(kept/step)*10/9 {
			s.t.Errorf("after the hour there are %d events and %d points", len(r.Events), len(r.Times))
		}
	})
}

func TestRedisIsSaidToHaveRecoveredWithinSeconds(t *testing.T) {
	play(t, productRule, func(s *scene) {
		unanswered := s.metrics.Counter("cacheproxy_redis_errors_total", "")()
		s.set("redis", errors.New("connection refused"))
		s.headerIs(s.watch(time.Minute, unanswered.Inc, s.stats().Errors.Inc), "Redis is down (critical: true)")
		unanswered.Inc()
		s.set("redis", nil)
		back := time.Now()
		s.recoveredNear(s.watch(poll), back)
		s.recoveredNear(s.watch(time.Minute), back)
	})
}

func TestASilentPrimaryIsReportedAndAStuckProbeHoldsUpNoCheck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		checkWith := func(probe func(context.Context) []feature.Check) []feature.Check {
			m := NewMonitor(Proxy{Writes: probe, Health: func(context.Context, bool) []feature.Check { return nil }})
			defer m.Close()
			return m.check(false)
		}
		silent := func(ctx context.Context) []feature.Check {
			<-ctx.Done()
			return []feature.Check{{Name: primaryCheck, Err: ctx.Err()}}
		}
		if checks := checkWith(silent); len(checks) != 1 {
			t.Errorf("a silent primary gives %v", checks)
		}

		release, began := make(chan struct{}), time.Now()
		defer close(release)
		checkWith(func(context.Context) []feature.Check {
			<-release
			return nil
		})
		if took := time.Since(began); took != checkTimeout {
			t.Errorf("with a stuck probe, the check took %v", took)
		}
	})
}

func TestAQuietRuleIsInTroubleUntilItsTableIsBack(t *testing.T) {
	play(t, productRule, func(s *scene) {
		s.set("query", errNoTable)
		s.load(errNoTable)
		time.Sleep(2 * time.Hour)
		s.reload(productRule)
		r := s.watch(poll)
		s.headerIs(r, "The last load of product:<id:int> failed (critical: true)")
		if r.Problems[0].Cause != errNoTable.Error() {
			s.t.Errorf("%+v", r.Problems[0])
		}
		s.set("query", nil)
		back := time.Now()
		s.recoveredNear(s.watch(poll), back)
	})
}

func TestAQueryThatWasNeverRefusedDoesNotProveThatLoadsWork(t *testing.T) {
	for _, err := range []error{errors.New("division by zero"), context.DeadlineExceeded} {
		play(t, productRule, func(s *scene) {
			s.load(err)
			s.headerIs(s.watch(10*time.Minute), "The last load of product:<id:int> failed (critical: false)")
			s.load(nil)
			back := time.Now()
			s.recoveredNear(s.watch(poll), back)
		})
	}
}

func TestASourceThatIsDownIsOneEventEvenIfNobodyWatches(t *testing.T) {
	play(t, productRule, func(s *scene) {
		down := errors.New("connection refused")
		s.set("source shop", down)
		s.load(down)
		time.Sleep(time.Minute)
		r := s.watch(poll)
		s.headerIs(r, "Source shop is down (critical: true)")
		if !slices.ContainsFunc(r.Problems, func(p Problem) bool { return p.Effect && p.Subject == "rule product:<id:int>" }) {
			s.t.Errorf("the rule's row shows nothing: %+v", r.Problems)
		}
		s.set("source shop", nil)
		back := time.Now()
		s.recoveredNear(s.watch(poll), back)
	})
}

func TestAFailureThatOutlastsItsSupposedCauseIsReported(t *testing.T) {
	play(t, productRule, func(s *scene) {
		fail := func() { s.load(errNoTable) }
		s.set("query", errNoTable)
		s.set("source shop", errors.New("connection refused"))
		s.watch(time.Minute, fail)
		s.set("source shop", nil)
		s.headerIs(s.watch(4*poll, fail), "Loads of product:<id:int> fail (critical: true)")
	})
}

func TestFailuresNowAndThenAreOneEvent(t *testing.T) {
	play(t, productRule, func(s *scene) {
		for range 10 {
			s.load(errNoTable)
			s.watch(30*time.Second, func() { s.load(nil) })
		}
		s.onlyEvent(s.watch(poll))
	})
}

func TestAReloadNamesItsErrorOrWhatNeedsARestart(t *testing.T) {
	play(t, productRule, func(s *scene) {
		const cause = "cacheproxy.yaml:4: rules[0].ttl: not a duration"
		failing := s.metrics.Gauge("cacheproxy_reload_failing", "")()
		failing.Set(1)
		s.log.Error("the configuration was not reloaded; the previous one stays in force", "error", cause)
		if r := s.watch(time.Minute); r.Problems[0].Cause != cause || s.onlyEvent(r).Cause != cause {
			s.t.Errorf("%+v", r.Problems)
		}
		failing.Set(0)
		s.metrics.Gauge("cacheproxy_restart_pending", "")().Set(2)
		if r := s.watch(poll); len(r.Problems) != 1 || !strings.Contains(r.Problems[0].Detail, "listen, admin") {
			s.t.Errorf("%+v", r.Problems)
		}
	})
}

func TestEventsAreBounded(t *testing.T) {
	var all events
	for i := range 1000 {
		problems := []Problem{{id: "lasting", Title: "lasting"}, {id: strconv.Itoa(i), Title: strconv.Itoa(i)}}
		all.follow(time.Unix(int64(1e9+i), 0), problems, nil)
	}
	if len(all) != keptEvents || all[0].Title != "lasting" || all[keptEvents-1].Title != "999" {
		t.Errorf("%d events, from %v", len(all), all[0])
	}
}

func TestOnlyAnEventOfRedisHasTheHotKeys(t *testing.T) {
	var all events
	all.follow(time.Now(), []Problem{{id: "a", Subject: "redis"}, {id: "b", Subject: "rule b:*"}}, func() []sample.HotKey { return []sample.HotKey{{Name: "a:1"}} })
	if len(all[0].HotKeys) != 1 || all[1].HotKeys != nil {
		t.Errorf("%+v", all)
	}
}

func TestEveryAlertShowsOnThePage(t *testing.T) {
	text, err := os.ReadFile("../../deploy/alerts.yaml")
	alerts := regexp.MustCompile(`(?s)alert: (\w+).*?severity: (\w+)`).FindAllStringSubmatch(string(text), -1)
	if len(alerts) == 0 {
		t.Fatal("there are no alerts: ", err)
	}
	// The page itself, the fleet and failingLoads stand for these.
	elsewhere := []string{"CacheproxyDown", "CacheproxyRulesDiffer", "CacheproxyLoadsFailing"}
	for _, alert := range alerts {
		name, critical := alert[1], alert[2] == "critical"
		if !slices.Contains(elsewhere, name) && !slices.ContainsFunc(conditions, func(c condition) bool { return c.alert == name && c.critical == critical }) {
			t.Errorf("no condition of the same severity stands for %s", name)
		}
	}
}
