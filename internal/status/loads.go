package status

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/policy"
)

// prepareTimeout is short, since /readyz waits for the same connection to the source.
const prepareTimeout = 500 * time.Millisecond

func loadsID(rule *policy.Rule) string { return "loads " + rule.Name }

// failingLoads returns one problem for each read-through rule whose loads fail, or whose last load did.
func (m *Monitor) failingLoads() (found []Problem) {
	h := &m.history
	now := h.now.time
	for _, rule := range m.proxy.Config().Rules {
		if rule.Load == nil {
			continue
		}
		failure, lasts := m.proxy.Cache.LastLoad(rule).Failure()
		grew, recent := h.grewAt("load_errors_total", rule.Name), h.last(step).of(rule.Name)
		p := Problem{id: loadsID(rule), Subject: "rule " + rule.Name, follows: []string{redisCheck, "source " + rule.Load.Source.Name}}
		switch {
		case now.Sub(grew) < recoveredAfter:
			p.Title, p.Detail = "A few loads of "+rule.Name+" fail", howMany(h, "load_errors_total", rule.Name, time.Minute)
			if p.Critical = recent.count("load_errors_total") > 0.05*recent.count("loads_total"); p.Critical {
				p.Title = "Loads of " + rule.Name + " fail"
			}
		case lasts && m.refused[rule.Name]:
			p.Title, p.Critical, p.Detail = "The last load of "+rule.Name+" failed", true, "The source still does not accept its query."
		case lasts && now.Sub(grew) < kept:
			p.Title, p.Detail = "The last load of "+rule.Name+" failed", "There has been none since."
		default:
			continue
		}
		if !lasts {
			p.last, p.lingers = grew, recoveredAfter
		}
		if failure != nil && (lasts || now.Sub(failure.Time) < time.Minute) {
			p.Cause, p.Key = fmt.Sprintf("%.500s", failure.Err), strconv.Quote(failure.Key)
		} else {
			p.Cause = m.proxy.Causes.latest(rule.Name, "ask Redis for a lease")
		}
		found = append(found, p)
	}
	return found
}

// retryQueries has the source prepare the query of each rule whose last load failed. A quiet rule may not load again for a long time,
// and its problem would stay on the page until then.
//
// If a query that the source refused is now accepted, the problem ends. If the source accepted the query all along, the load failed
// for another reason, and the problem stays.
func (m *Monitor) retryQueries(checks []feature.Check) {
	ctx, cancel := context.WithTimeout(m.tasks.Context(), prepareTimeout)
	defer cancel()
	refused := map[string]bool{}
	for _, rule := range m.proxy.Config().Rules {
		if rule.Load == nil {
			continue
		}
		last := m.proxy.Cache.LastLoad(rule)
		failure, lasts := last.Failure()
		if !lasts {
			continue
		}
		refused[rule.Name] = m.refused[rule.Name]
		if slices.ContainsFunc(checks, func(c feature.Check) bool { return c.Err != nil && c.Name == "source "+rule.Load.Source.Name }) {
			refused[rule.Name] = true
			continue
		}
		if !refused[rule.Name] && errors.Is(failure.Err, context.DeadlineExceeded) {
			continue // Its table may be locked, and the check would only wait too.
		}
		if err := m.proxy.Prepare(ctx, rule.Name); err == nil && refused[rule.Name] {
			last.Succeeded()
		} else if err != nil && ctx.Err() == nil {
			refused[rule.Name] = true
		}
	}
	m.refused = refused
}
