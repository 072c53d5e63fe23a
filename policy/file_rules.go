package policy

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// ruleKind says how the file spells one Kind.
type ruleKind struct {
	kind     Kind
	chosen   func(*section) bool
	settings []string // those that it takes beside prefix, params and db
	read     func(*ruleDraft)
}

// ruleKinds are tried in order.
var ruleKinds = []ruleKind{
	{
		kind: Bypass,
		chosen: func(s *section) (bypass bool) {
			read(s.get("bypass"), &bypass, parseBool)
			return bypass
		},
		read: func(*ruleDraft) {},
	},
	{
		kind:     ReadThrough,
		chosen:   func(s *section) bool { return s.get("load").isSet() },
		settings: []string{"load", "ttl", "jitter", "negative_ttl", "negative_value"},
		read:     (*ruleDraft).readThrough,
	},
}

// ruleDraft is a rule while it is being read.
type ruleDraft struct {
	*Rule
	from    *section
	sources map[string]*Source
}

func (c *Config) readRules(items []setting) {
	var covering []ruleDraft // those for which it is clear which keys they cover
	for i, item := range items {
		item.section(func(s *section) {
			d := ruleDraft{&Rule{Index: i, Line: s.line, DB: c.Redis.DB}, s, c.Sources}
			if d.readKeys() {
				c.index.insert(d.Rule)
				covering = append(covering, d)
			}
			d.readKind()
			c.Rules = append(c.Rules, d.Rule)
		})
	}
	for _, d := range covering {
		if by := c.index.shadow(d.Rule); by != nil {
			d.from.failf("can never match, as the rule on line %d takes all its keys: remove one, or put the narrower one first", by.Line)
		}
	}
	c.nameRules()
}

// readKeys reads which keys the rule covers, and reports whether that went well.
func (d *ruleDraft) readKeys() bool {
	before := len(d.from.reader.problems)
	read(d.from.get("prefix").required(`prefix: "user:"`), &d.Prefix, parsePrefix)
	params := d.from.get("params")
	if read(params, &d.Params, parseParams) && strings.HasPrefix(d.head(), ReservedPrefix) {
		params.failf("%v", errReserved)
	}
	read(d.from.get("db"), &d.DB, intFrom(0))
	return len(d.from.reader.problems) == before
}

var errReserved = fmt.Errorf("overlaps %s, under which the proxy keeps its own keys: choose another", ReservedPrefix)

func parsePrefix(s string) (string, error) {
	switch {
	case s != "" && strings.HasPrefix(ReservedPrefix, s), strings.HasPrefix(s, ReservedPrefix):
		return "", errReserved
	case strings.HasSuffix(s, "*"):
		return "", errors.New("is plain text, not a pattern: drop the * (if keys do hold one, start params with it)")
	case paramSyntax.MatchString(s):
		return "", errors.New("is plain text, with no parameters: move the first <name:type> and all after it to params")
	}
	return s, nil
}

func (d *ruleDraft) readKind() {
	chosen := slices.IndexFunc(ruleKinds, func(k ruleKind) bool { return k.chosen(d.from) })
	if chosen < 0 {
		d.from.failf("does nothing: add load, to read through to a source, or bypass: true")
	} else {
		d.Kind = ruleKinds[chosen].kind
		ruleKinds[chosen].read(d)
	}
	for _, other := range ruleKinds {
		for _, name := range other.settings {
			seen := slices.Contains(d.from.known, name)
			if s := d.from.get(name); chosen >= 0 && !seen && !slices.Contains(ruleKinds[chosen].settings, name) {
				s.refuse("in a " + d.Kind.String() + " rule")
			}
		}
	}
}

func (d *ruleDraft) readThrough() {
	d.from.get("params").required(`params: "<id:int>", or params: "" if the prefix is the whole key`)
	d.Load = &Load{}
	d.from.get("load").section(d.readLoad)

	hasTTL := read(d.from.get("ttl").required("ttl: 5m"), &d.TTL, parseDuration)
	jitter := d.from.get("jitter")
	d.Jitter = Jitter{Percent: defaultJitter}
	read(jitter, &d.Jitter, parseJitter)
	if lo, _ := d.TTLRange(); hasTTL && lo < minTTL {
		jitter.failf("leaves less than %v of ttl: write a smaller jitter, or a longer ttl", minTTL)
	}

	negativeTTL, negativeValue := d.from.get("negative_ttl"), d.from.get("negative_value")
	d.NegativeTTL = min(defaultNegativeTTL, d.TTL)
	if d.Load.As == Rows {
		const where = "with as: rows, which stores [] for no rows"
		negativeTTL.refuse(where)
		negativeValue.refuse(where)
		return
	}
	if read(negativeTTL, &d.NegativeTTL, parseDurationOrZero) && hasTTL && d.NegativeTTL > d.TTL {
		negativeTTL.failf("is above ttl: write %v or less", d.TTL)
	}
	var value string
	if read(negativeValue, &value, parseText) {
		d.NegativeValue = &value
	}
}

func (d *ruleDraft) readLoad(s *section) {
	read(s.get("source").required("source: shop"), &d.Load.Source, d.parseSource)
	query, as := s.get("query"), s.get("as")
	var driver Driver
	if d.Load.Source != nil {
		driver = d.Load.Source.Driver
	}
	if driver == Custom {
		const where = "with a custom source, whose loader makes the value"
		query.refuse(where)
		as.refuse(where)
		return
	}
	read(as, &d.Load.As, choice[Shape](shapeNames))
	if driver == 0 {
		return // the source is wrong, so the dialect is unknown
	}
	query.required("query: SELECT name FROM users WHERE id = :id")
	read(query, &d.Load.Query, func(sql string) (Query, error) { return parseQuery(sql, driver) })
	if !d.Params.written {
		return
	}
	reported := map[string]bool{}
	for _, m := range d.Load.Query.marks {
		if !d.Params.has(m.name) && !reported[m.name] {
			reported[m.name] = true
			query.failf("uses :%s, which is not in params: add <%[1]s:type> there, or use a name that it has", m.name)
		}
	}
}

func (d *ruleDraft) parseSource(name string) (*Source, error) {
	if source := d.sources[name]; source != nil {
		return source, nil
	}
	if len(d.sources) == 0 {
		return nil, errors.New("names no source: declare it under sources")
	}
	return nil, errors.New("names no source: " + suggest(name, slices.Sorted(maps.Keys(d.sources))))
}

// nameRules names each rule after its keys: user:<id:int>, or user:* with no
// params. Among rules that share that name, those outside the default database
// get theirs added: user:<id:int>@2.
func (c *Config) nameRules() {
	count := map[string]int{}
	for _, r := range c.Rules {
		rest := "*"
		if r.Params.written {
			rest = r.Params.pattern
		}
		r.Name = strings.ToValidUTF8(r.Prefix+rest, "\uFFFD")
		count[r.Name]++
	}
	taken := map[string]bool{"": true} // to Prometheus, an empty label is no label
	for _, r := range c.Rules {
		if count[r.Name] > 1 && r.DB != c.Redis.DB {
			r.Name = fmt.Sprintf("%s@%d", r.Name, r.DB)
		}
		for taken[r.Name] { // a literal * or @2 can still clash
			r.Name += "'"
		}
		taken[r.Name] = true
	}
}
