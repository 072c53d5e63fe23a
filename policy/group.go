package policy

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Group is the keys of one rule that begin with Start.
type Group struct {
	Rule  *Rule
	Start string
}

// args returns the values of the rule's leading parameters, which all members of the group share. It reports false if the group
// can have no member.
func (g Group) args() (args []Arg, fits bool) {
	rest, past := bytes.CutPrefix([]byte(g.Start), []byte(g.Rule.head()))
	if !past {
		return nil, strings.HasPrefix(g.Rule.head(), g.Start)
	}
	for _, q := range g.Rule.Params.params {
		n := q.length(rest)
		switch {
		case n == len(rest), n == 0 && q.typ != Text && strings.Trim(string(rest), "0123456789abcdef-") == "":
			return args, true // Start ends inside this value, so the members may differ in it.
		case n == 0:
			return nil, false
		}
		args = append(args, q.arg(string(rest[:n])))
		if !bytes.HasPrefix(rest[n:], q.then) {
			return args, bytes.HasPrefix(q.then, rest[n:])
		}
		rest = rest[n+len(q.then):]
	}
	return args, len(rest) == 0 || !g.Rule.Params.written
}

// HasSpellings reports whether keys of the rule that differ only in the case, accents or spaces of a text parameter may show
// the same row. For a cache-aside rule that is assumed only if invalidate_on ties its keys to rows, since they may otherwise be
// sessions.
func (r *Rule) HasSpellings() bool {
	isText := func(q param) bool { return q.typ == Text }
	hasKey := func(t Trigger) bool { return t.Key != nil || t.Query != nil }
	return !r.ExactKeys && slices.ContainsFunc(r.Params.params, isText) &&
		(r.Kind == ReadThrough || slices.ContainsFunc(r.InvalidateOn, hasKey))
}

// MadeOf returns the SQL queries that the rule's values are made of, as triggers. It returns nil if the queries do not describe
// a value in full: a text parameter occurs in none of them, or a cache-aside rule also has an invalidate_on entry with a key,
// whose table is part of the value too.
func (r *Rule) MadeOf() (queries []Trigger) {
	if r.Load != nil && r.Load.Source.Driver != Custom {
		queries = append(queries, Trigger{Source: r.Load.Source, Query: &r.Load.Query})
	}
	for _, t := range r.InvalidateOn {
		switch {
		case r.Load != nil:
		case t.Query != nil:
			queries = append(queries, t)
		case t.Key != nil:
			return nil
		}
	}
	for _, q := range r.Params.params {
		if q.typ == Text && !slices.ContainsFunc(queries, func(t Trigger) bool { return slices.Contains(t.Query.Names(), q.name) }) {
			return nil
		}
	}
	return queries
}

// Respell returns a key of the rule with each text parameter replaced by what spell makes of it.
func (r *Rule) Respell(key []byte, spell func(text string) string) []byte {
	respelled := append(make([]byte, 0, len(key)), r.head()...)
	for i, arg := range r.Args(key) {
		if arg.Type == Text {
			arg.Text = spell(arg.Text)
		}
		respelled = append(append(respelled, arg.Text...), r.Params.params[i].then...)
	}
	return respelled
}

// GroupsOf returns the kinds of group in which the rule's keys can be invalidated. Each is given as the literals around its
// placeholders: for cat:<cat>:page:* those are "cat:" and ":page:".
func (c *Config) GroupsOf(rule *Rule) [][]string { return c.groups.literals[rule] }

// groupLinks is what planGroups has worked out about a configuration's groups.
type groupLinks struct {
	targets  map[entry][]*Rule    // for each entry that can act as a group, the cache rules that its keys can fall under
	literals map[*Rule][][]string // the results of GroupsOf
}

// entry is one of a rule's AlsoInvalidate.
type entry struct {
	rule *Rule
	at   int
}

var errMisplacedStar = errors.New(`has its * in the middle of a word: end a group where a parameter starts, as in "cat:<cat>:page:*"`)

// planGroups fills in c.groups, and reports each faulty entry once.
func (c *Config) planGroups(rules []*Rule, refuse func(entry, error)) {
	c.groups = groupLinks{}
	p := groupPlanner{Config: c, refuse: refuse, followed: map[knownParams]bool{}}
	for _, r := range rules {
		p.follow(r, len(r.Params.params), nil)
	}
	for _, r := range rules {
		for _, trigger := range r.InvalidateOn {
			if trigger.Key != nil && trigger.Key.group {
				p.add(r, *trigger.Key)
			}
			for _, group := range r.derivableGroups(trigger.Query) {
				p.add(r, group)
			}
		}
	}
}

// derivableGroups returns every group that may be derived from a query, now or after a migration. Every proxy must index its
// fills for all of them, since it may fill a key before the database has said which groups the query needs.
func (r *Rule) derivableGroups(q *Query) (groups []KeyTemplate) {
	names := r.Params.Names()
	for n := 1; q != nil && n < len(names) && slices.Contains(q.Names(), names[n-1]); n++ {
		groups = append(groups, *r.KeyOf(names[:n]))
	}
	return groups
}

type groupPlanner struct {
	*Config
	refuse   func(entry, error)
	followed map[knownParams]bool
}

// knownParams is a rule of which only the first n parameters are known.
type knownParams struct {
	rule *Rule
	n    int
}

// add records that t is a group of r's keys. The group leaves some of r's parameters unknown, so r's also_invalidate entries
// that use them become groups too.
func (p *groupPlanner) add(r *Rule, t KeyTemplate) {
	if p.groups.literals == nil {
		p.groups.literals = map[*Rule][][]string{}
	}
	p.groups.literals[r] = append(p.groups.literals[r], t.literals())
	p.follow(r, r.fixedBy(t), &t)
}

// follow plans r's also_invalidate for the case that only its first n parameters are known. cause is the group that leaves the
// other parameters unknown, and serves only for messages.
func (p *groupPlanner) follow(r *Rule, n int, cause *KeyTemplate) {
	if p.followed[knownParams{r, n}] {
		return
	}
	p.followed[knownParams{r, n}] = true
	for i, written := range r.AlsoInvalidate {
		if t := written.given(r.Params, n); t.group {
			for _, to := range p.targets(entry{r, i}, cause) {
				p.add(to, t)
			}
		}
	}
}

// targets returns the cache rules that an entry's keys can fall under, and refuses the entry if it cannot work as a group.
func (p *groupPlanner) targets(e entry, cause *KeyTemplate) []*Rule {
	if rules, known := p.groups.targets[e]; known {
		return rules
	}
	t := e.rule.AlsoInvalidate[e.at]
	rules, last := p.reach(e.rule, t)
	switch {
	case len(rules) == 0 && last != nil: // Config.link has refused it.
	case len(rules) == 0 && t.group:
		p.refuse(e, errors.New("is a group under no cache rule, so nothing keeps track of its keys: add a rule that covers them"))
	case len(rules) == 0:
		p.refuse(e, fmt.Errorf("falls under no cache rule, so its keys cannot be found for the group %q: add a rule that covers them", cmp.Or(cause, &t)))
	case t.group && !slices.ContainsFunc(rules, func(r *Rule) bool { return r.startsParameter(t) }):
		p.refuse(e, errMisplacedStar)
	}
	if p.groups.targets == nil {
		p.groups.targets = map[entry][]*Rule{}
	}
	p.groups.targets[e] = rules
	return rules
}

// startsParameter reports whether the * of t stands at a plausible boundary: after a separator, or after the literal that
// precedes one of r's parameters.
func (r *Rule) startsParameter(t KeyTemplate) bool {
	last := t.literals()[len(t.slots)]
	ends := func(q param) bool { return len(q.then) > 0 && strings.HasSuffix(last, string(q.then)) }
	return !isWordByte(last[len(last)-1]) || last[len(last)-1] == '_' || last == r.head() || slices.ContainsFunc(r.Params.params, ends)
}

// fixedBy returns how many of r's parameters the keys of the group t share.
func (r *Rule) fixedBy(t KeyTemplate) (n int) {
	t.group = false
	start, o := t.outline(Params{}), outline{}.literal(r.head())
	for _, q := range r.Params.params {
		end := q.then
		if q.typ != Text {
			end = end[:min(len(end), 1)] // Any other byte ends a number.
		}
		if len(end) == 0 || !start.meets(append(slices.Clone(o).value(q).literal(string(end)), anyRest)) {
			break
		}
		o, n = o.value(q).literal(string(q.then)), n+1
	}
	return n
}
