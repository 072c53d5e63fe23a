package status

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
)

// An outage is over once failures have stopped for recoveredAfter. That is less than step, so one refresh that finds no new failure
// ends it.
const recoveredAfter = 4 * time.Second

// Problem is something that is wrong now.
type Problem struct {
	Title    string `json:"title"`
	Critical bool   `json:"critical"`
	Subject  string `json:"subject"` // "rule NAME", "source NAME", "feed NAME", "redis", or empty
	Detail   string `json:"detail"`
	Cause    string `json:"cause"`
	Key      string `json:"key,omitempty"` // whose load failed
	// Effect says that another problem explains this one. An effect is shown only beside its subject, and opens no event.
	Effect bool `json:"effect,omitempty"`

	id      string   // stays the same while the problem lasts
	follows []string // the IDs, or their first words, of the problems that would explain it
	// last and lingers are set only for a problem that is found in a counter. The counter grew at last, and the problem is shown for
	// lingers after that.
	last    time.Time
	lingers time.Duration
}

// failedCheck turns a check that has an error into a problem.
func failedCheck(check feature.Check) Problem {
	problem := Problem{id: check.Name, Title: check.Name + " fails", Critical: true, Subject: check.Name, Cause: check.Err.Error()}
	switch kind, name, _ := strings.Cut(check.Name, " "); kind {
	case "proxy":
		problem.Title = "The proxy is stopping"
	case redisCheck:
		problem.Title = "Redis is down"
	case writesCheck:
		problem.Title, problem.Subject = strings.TrimSpace("Redis refuses writes "+name), "redis"
	case primaryCheck:
		problem.Title, problem.Subject = "The primary "+name+" is down", "redis"
	case "source":
		problem.Title = "Source " + name + " is down"
	case "feed":
		problem.Title, problem.follows = "The change feed of "+name+" is failing", []string{redisCheck, "source " + name}
	}
	return problem
}

func differingRules(others []fleet.Member) Problem {
	first := others[0]
	return Problem{
		id:     "fleet",
		Title:  "Another proxy on this Redis has different rules",
		Detail: fmt.Sprintf("%d in all. A delete through a proxy that lacks a rule can leave a stale value.", len(others)),
		Cause:  fmt.Sprintf("%s, version %s, has rules %s", first.Instance, first.Version, first.RulesHash),
	}
}

// findProblems returns what is wrong now. Critical problems come first, and failed checks come before the problems that they may have
// caused.
func (m *Monitor) findProblems(checks []feature.Check) (problems []Problem) {
	for _, check := range checks {
		if check.Err != nil {
			problems = append(problems, failedCheck(check))
		}
	}
	problems = append(problems, m.failingLoads()...)
	for _, c := range conditions {
		problems = append(problems, m.find(c)...)
	}
	if _, differing := m.proxy.Members(); len(differing) > 0 {
		problems = append(problems, differingRules(differing))
	}
	m.markEffects(problems)
	critical := slices.DeleteFunc(slices.Clone(problems), func(p Problem) bool { return !p.Critical })
	return append(critical, slices.DeleteFunc(problems, func(p Problem) bool { return p.Critical })...)
}

// markEffects sets Effect on the problems that another explains. An effect may outlast its cause by a step, as while a circuit breaker
// is still open.
func (m *Monitor) markEffects(problems []Problem) {
	now := m.history.now.time
	maps.DeleteFunc(m.lasted, func(_ string, until time.Time) bool { return now.Sub(until) > time.Minute })
	// A problem that the previous refresh found may have lasted until just now.
	for _, p := range slices.Concat(m.problems, problems) {
		m.lasted[p.id] = now
	}
	for i, p := range problems {
		for id, until := range m.lasted {
			explains := slices.ContainsFunc(p.follows, func(cause string) bool { return strings.HasPrefix(id+" ", cause+" ") })
			if explains && cmp.Or(p.last, now).Sub(until) <= step {
				problems[i].Effect = true
			}
		}
	}
}
