// Package suggest proposes cache-aside rules for the prefixes under which sampled traffic repeats its loads.
// It proposes only what is safe over any keys, and leaves it to the user to say that keys are a cache.
package suggest

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/sample"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	maxRules = 5
	// A prefix needs minShare of all the wasted time to get a rule.
	minShare = 0.02
	// A rule's hold is for the loads that make up heldShare of its wasted time, so that one stall does not decide it.
	heldShare = 0.9
	// usualHold is the default of the setting hold.
	usualHold = 200 * time.Millisecond
)

// Rules returns a configuration file with the rules to add to those of cfg.
func Rules(report sample.Report, cfg *policy.Config) string {
	var all sample.Tally
	for i := range report.Families {
		all.Add(&report.Families[i].Tally)
	}
	rules := group(report.Families, func(f *sample.Family) (scope, bool) { return scopeOf(f, cfg), true })
	rules = slices.DeleteFunc(rules, func(r *rule) bool {
		return r.Repeats == 0 || r.Wasted.Total().Seconds() < minShare*all.Wasted.Total().Seconds()
	})
	rules = rules[:min(len(rules), maxRules)]
	// A rule also takes the keys under longer prefixes that have got none of their own.
	rules = group(report.Families, func(f *sample.Family) (scope, bool) { return narrowest(rules, f) })
	return text(report, &all, rules, cfg)
}

// scope is the keys that a rule covers.
type scope struct {
	db     int
	prefix string
}

// rule is a rule of the proposed file, with what was seen of its keys.
type rule struct {
	scope
	sample.Tally
	families []*sample.Family
}

// scopeOf returns the scope of a new rule for a family. If a rule in force has a shorter prefix of the same keys, it uses that prefix.
// A longer prefix would take keys away from the rule in force, whereas an equal prefix later in the list takes none.
func scopeOf(f *sample.Family, cfg *policy.Config) scope {
	s := scope{f.DB, f.Shape.Prefix()}
	for _, old := range cfg.Rules {
		if old.DB == s.db && strings.HasPrefix(s.prefix, old.Prefix) {
			s.prefix = old.Prefix
		}
	}
	return s
}

// narrowest returns the scope of the rule that a family would fall under.
func narrowest(rules []*rule, f *sample.Family) (best scope, found bool) {
	for _, r := range rules {
		if r.db == f.DB && strings.HasPrefix(f.Shape.Prefix(), r.prefix) && len(r.prefix) >= len(best.prefix) {
			best, found = r.scope, true
		}
	}
	return best, found
}

// group makes a rule for each scope that place gives to a family. The one that would save most comes first.
func group(families []sample.Family, place func(*sample.Family) (scope, bool)) []*rule {
	rules := map[scope]*rule{}
	for i := range families {
		f := &families[i]
		s, ok := place(f)
		if !ok {
			continue
		}
		if rules[s] == nil {
			rules[s] = &rule{scope: s}
		}
		rules[s].Add(&f.Tally)
		rules[s].families = append(rules[s].families, f)
	}
	return slices.SortedFunc(maps.Values(rules), func(a, b *rule) int {
		return cmp.Or(cmp.Compare(b.Wasted.Total(), a.Wasted.Total()), cmp.Compare(a.db, b.db), cmp.Compare(a.prefix, b.prefix))
	})
}

// loadTime is the longest load time of the rule's keys, apart from outliers.
func (r *rule) loadTime() time.Duration { return r.Wasted.Within(heldShare) }

// most returns the family with the highest count, and the sum of the counts.
func (r *rule) most(count func(*sample.Family) float64) (top *sample.Family, sum float64) {
	for _, f := range r.families {
		sum += count(f)
	}
	return slices.MaxFunc(r.families, func(a, b *sample.Family) int { return cmp.Compare(count(a), count(b)) }), sum
}
