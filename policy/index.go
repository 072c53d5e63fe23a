package policy

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Indexed returns a copy of c whose Match reflects the current Rules. Call it after adding, removing or changing rules in code.
// The copy has its own rules, with Name and Index set anew.
func (c *Config) Indexed() (*Config, error) {
	next := *c
	next.index, next.Rules, next.Sources = trie{}, nil, map[string]*Source{}
	maps.Copy(next.Sources, c.Sources)
	for i, given := range c.Rules {
		if err := next.adopt(given); err != nil {
			return nil, fmt.Errorf("the rule at Rules[%d] %w", i, err)
		}
	}
	next.nameRules()
	var problems []error
	for _, r := range next.Rules {
		if by := next.index.shadow(r); by != nil {
			problems = append(problems, fmt.Errorf("the rule at Rules[%d] can never match, as Rules[%d] takes all its keys", r.Index, by.Index))
		}
	}
	next.link(next.Rules, func(e entry, err error) {
		problems = append(problems, fmt.Errorf("the key at Rules[%d].AlsoInvalidate[%d] %w", e.rule.Index, e.at, err))
	})
	if len(problems) > 0 {
		return nil, problems[0]
	}
	next.planGroups(next.Rules, func(entry, error) {}) // A faulty group is no error here: its entry invalidates what it can.
	return &next, nil
}

// link finds the rules that each entry of also_invalidate leads to. It refuses an entry whose keys all fall under a rule that
// is not a cache, one that closes a cycle, and one that passes the limits of limitFanOut.
func (c *Config) link(rules []*Rule, refuse func(entry, error)) {
	type link struct{ from, to *Rule }
	first := map[link]entry{}
	for _, r := range rules {
		for i, t := range r.AlsoInvalidate {
			reached, last := c.reach(r, t)
			if len(reached) == 0 && last != nil {
				refuse(entry{r, i}, fmt.Errorf("falls under the %v rule on line %d, whose keys are no cache: name a cached key, or one under no rule", last.Kind, last.Line))
			}
			for _, to := range reached {
				if l := (link{r, to}); first[l].rule == nil {
					first[l], r.reaches = entry{r, i}, append(r.reaches, to)
				}
			}
		}
	}
	named := map[*Rule]bool{} // A rule is named in one cycle only, since there can be far more cycles than rules.
	cycles(rules, func(chain []*Rule) {
		closer := chain[len(chain)-1]
		if named[closer] {
			return
		}
		var names []string
		for _, r := range slices.Concat([]*Rule{closer}, chain) {
			named[r] = true
			names = append(names, fmt.Sprintf("%q (line %d)", r.Name, r.Line))
		}
		refuse(first[link{closer, chain[0]}], fmt.Errorf("closes a cycle, %s: remove one link, or give the keys prefixes that tell them apart", strings.Join(names, " -> ")))
	})
	if len(named) == 0 {
		c.limitFanOut(rules, refuse)
	}
}

// adopt appends a copy of a rule, and adds any source of the rule that c lacks.
func (c *Config) adopt(given *Rule) error {
	if given == nil || !given.complete() {
		return errors.New("lacks its Kind, or the settings that its Kind requires: take it from Parse")
	}
	r := *given
	r.Index, r.reaches = len(c.Rules), nil
	for _, source := range r.sources() {
		if c.Sources[source.Name] == nil {
			c.Sources[source.Name] = source
		}
	}
	c.Rules = append(c.Rules, &r)
	c.index.insert(&r)
	return nil
}

func (r *Rule) complete() bool {
	switch r.Kind {
	case Bypass, CacheAside:
		return true
	case ReadThrough:
		return r.Load != nil && r.Load.Source != nil && r.TTL > 0
	case Locking:
		return r.Lock != nil
	case Limiting:
		return r.Limit != nil
	case Stocking:
		return r.Stock != nil
	}
	return false
}

func (r *Rule) sources() (sources []*Source) {
	if r.Load != nil {
		sources = append(sources, r.Load.Source)
	}
	if record := r.Record(); record != nil {
		sources = append(sources, record.Source)
	}
	for _, trigger := range r.InvalidateOn {
		sources = append(sources, trigger.Source)
	}
	return sources
}
