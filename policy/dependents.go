package policy

import (
	"slices"
	"strings"
)

// Dependents returns every key that also_invalidate reaches from key, which
// falls under rule. Chains are followed in the rule's database. Each key comes
// once, nearest first, and key itself never. For a rule with no also_invalidate
// it returns nil and allocates nothing.
func (c *Config) Dependents(rule *Rule, key []byte) [][]byte {
	if len(rule.AlsoInvalidate) == 0 {
		return nil
	}
	var keys [][]byte
	seen := map[string]bool{string(key): true}
	follow := func(r *Rule, from []byte) {
		args := r.Args(from)
		if len(args) < len(r.Params.params) {
			return
		}
		for _, t := range r.AlsoInvalidate {
			next := t.Expand(func(name string) string { return args[r.Params.index(name)].Text })
			if !seen[string(next)] {
				seen[string(next)] = true
				keys = append(keys, next)
			}
		}
	}
	follow(rule, key)
	for i := 0; i < len(keys); i++ { // ends, as a file with a cycle is refused
		if r := c.Match(rule.DB, keys[i]); r != nil {
			follow(r, keys[i])
		}
	}
	return keys
}

// DependentRules returns the rules that the Dependents of any key of rule can
// fall under, each once, nearest first. In doubt it includes a rule.
func (c *Config) DependentRules(rule *Rule) []*Rule {
	rules := []*Rule{rule}
	seen := map[*Rule]bool{rule: true}
	for i := 0; i < len(rules); i++ {
		for _, next := range rules[i].reaches {
			if !seen[next] {
				seen[next] = true
				rules = append(rules, next)
			}
		}
	}
	if len(rules) == 1 {
		return nil
	}
	return rules[1:]
}

// reach returns the cache rules that t's keys can fall under, when from's
// params fill it in, and the rule that takes all the keys that those leave, if
// there is one.
func (c *Config) reach(from *Rule, t KeyTemplate) (rules []*Rule, last *Rule) {
	keys, bound := t.outline(from.Params), t.bound(from.Params)
	for _, r := range c.index.rulesAround(t.lead) {
		if r.DB != from.DB || !r.canTake(t, keys) {
			continue
		}
		if r.Kind.Caches() {
			rules = append(rules, r)
		}
		if strings.HasPrefix(t.lead, r.Prefix) && r.covers(bound) {
			return rules, r
		}
	}
	return rules, nil
}

// bound returns a rule that fits all of t's keys, and perhaps more: from the
// first value whose end the key might not mark, it takes any text.
func (t KeyTemplate) bound(values Params) *Rule {
	r := &Rule{Prefix: t.lead, Params: Params{written: true}}
	for i, s := range t.slots {
		q := values.params[values.index(s.name)]
		unmarked := s.then == "" && i < len(t.slots)-1 ||
			q.typ == Int && s.then != "" && isDigit(s.then[0]) ||
			q.typ == Text && s.then != string(q.then)
		if unmarked {
			r.Params.params = append(r.Params.params, param{typ: Text})
			break
		}
		r.Params.params = append(r.Params.params, param{typ: q.typ, then: []byte(s.then)})
	}
	return r
}

// cycles calls found with each chain of rules that leads back to its first.
// Every cycle has a link in one of them.
func cycles(rules []*Rule, found func(chain []*Rule)) {
	var path []*Rule
	onPath, visited := map[*Rule]bool{}, map[*Rule]bool{}
	var visit func(*Rule)
	visit = func(r *Rule) {
		if onPath[r] {
			found(path[slices.Index(path, r):])
		}
		if visited[r] {
			return
		}
		path, onPath[r], visited[r] = append(path, r), true, true
		for _, next := range r.reaches {
			visit(next)
		}
		path, onPath[r] = path[:len(path)-1], false
	}
	for _, r := range rules {
		visit(r)
	}
}
