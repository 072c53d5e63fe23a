package policy

import (
	"slices"
	"strings"
)

// Outdated is the keys and groups to invalidate in one database, without duplicates.
type Outdated struct {
	Keys   [][]byte
	Groups []Group
}

// Follow returns the given keys and groups, followed by all that also_invalidate reaches from them, nearest first. It leaves
// out a group that can have no member.
func (c *Config) Follow(db int, keys [][]byte, groups []Group) Outdated {
	w := chainWalk{config: c, seen: map[Group]bool{}}
	for _, key := range keys {
		w.addKey(key)
	}
	for _, g := range groups {
		w.addGroup(g)
	}
	for k, g := 0, 0; k < len(w.Keys) || g < len(w.Groups); { // This ends, because a configuration with a cycle is refused.
		if k == len(w.Keys) {
			args, _ := w.Groups[g].args()
			w.follow(w.Groups[g].Rule, args)
			g++
			continue
		}
		if r := c.Match(db, w.Keys[k]); r != nil && len(r.AlsoInvalidate) > 0 {
			w.follow(r, r.Args(w.Keys[k]))
		}
		k++
	}
	return w.Outdated
}

type chainWalk struct {
	Outdated
	config *Config
	seen   map[Group]bool // a single key is recorded as a Group with no Rule
}

func (w *chainWalk) addKey(key []byte) {
	if id := (Group{Start: string(key)}); !w.seen[id] {
		w.seen[id], w.Keys = true, append(w.Keys, key)
	}
}

func (w *chainWalk) addGroup(g Group) {
	if _, fits := g.args(); fits && !w.seen[g] {
		w.seen[g], w.Groups = true, append(w.Groups, g)
	}
}

// follow adds what r's also_invalidate names, given the values of r's leading parameters. A key gives all the parameters, and a
// group gives only those that its members share.
func (w *chainWalk) follow(r *Rule, args []Arg) {
	for i, t := range r.AlsoInvalidate {
		t = t.given(r.Params, len(args))
		next := t.Expand(func(name string) string { return args[r.Params.index(name)].Text })
		if !t.group {
			w.addKey(next)
			continue
		}
		for _, to := range w.config.groups.targets[entry{r, i}] {
			w.addGroup(Group{to, string(next)})
		}
	}
}

// DependentRules returns the rules that also_invalidate can reach from any key of rule, each once, nearest first. When in
// doubt, it includes a rule.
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

// reach returns the cache rules that t's keys can fall under, where t is filled in with from's params. last is the first rule,
// of any kind, that fits all of t's keys and so ends the search. It is nil if some keys may fall under no rule.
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

// bound returns a rule that fits all of t's keys, and perhaps more. If the literal after a placeholder does not clearly end its
// value, the rule accepts any text from that placeholder on.
func (t KeyTemplate) bound(values Params) *Rule {
	r := &Rule{Prefix: t.lead, Params: Params{written: true}}
	for i, s := range t.slots {
		q := values.params[values.index(s.name)]
		unmarked := s.then == "" && i < len(t.slots)-1 ||
			q.typ == Int && s.then != "" && isDigit(s.then[0]) ||
			q.typ == Text && s.then != string(q.then)
		if unmarked {
			r.Params.params = append(r.Params.params, param{typ: Text})
			return r
		}
		r.Params.params = append(r.Params.params, param{typ: q.typ, then: []byte(s.then)})
	}
	if t.group {
		r.Params.params = append(r.Params.params, param{typ: Text})
	}
	return r
}

// cycles calls found with chains of rules that lead back to their first rule. It does not list every cycle, but every cycle
// shares a link with a chain that it lists.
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
