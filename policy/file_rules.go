package policy

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
)

// ruleKind says how to recognize and read one Kind of rule.
type ruleKind struct {
	kind     Kind
	chosen   func(*section) bool
	where    string   // completes the phrase "has no effect"
	settings []string // the settings that the kind takes, besides prefix, params and db
	read     func(*ruleDraft)
}

// ruleKinds are tried in order. The last one matches every rule.
var ruleKinds = []ruleKind{
	{
		kind: Bypass,
		chosen: func(s *section) (bypass bool) {
			read(s.get("bypass"), &bypass, parseBool)
			return bypass
		},
		where: "in a bypass rule",
		read:  func(*ruleDraft) {},
	},
	{
		kind:   ReadThrough,
		chosen: func(s *section) bool { return s.get("load").isSet() },
		where:  "in a read-through rule (one with load)",
		settings: []string{
			"load", "ttl", "jitter", "negative_ttl", "negative_value", "refresh_ahead", "stale_for",
			"on_write", "audit", "local", "exact_keys", "also_invalidate", "invalidate_on",
		},
		read: (*ruleDraft).readThrough,
	},
	namedKind(Locking, (*ruleDraft).readLock),
	namedKind(Limiting, (*ruleDraft).readLimit),
	namedKind(Stocking, (*ruleDraft).readStock),
	{
		kind:   CacheAside,
		chosen: func(*section) bool { return true },
		where:  "in a cache-aside rule (one without load)",
		settings: []string{
			"recomputable", "ttl", "jitter", "hold", "max_loads", "nx_is_fill", "late_fill_ttl", "refresh_ahead", "local", "exact_keys", "also_invalidate", "invalidate_on",
		},
		read: (*ruleDraft).cacheAside,
	},
}

// namedKind is a kind whose settings all stand in a section of its name.
func namedKind(kind Kind, body func(*ruleDraft, *section)) ruleKind {
	name := kind.String()
	return ruleKind{
		kind:     kind,
		chosen:   func(s *section) bool { return s.get(name).isSet() },
		where:    "in a " + name + " rule",
		settings: []string{name},
		read:     func(d *ruleDraft) { d.from.get(name).section(func(s *section) { body(d, s) }) },
	}
}

// ruleDraft is a rule while it is being read.
type ruleDraft struct {
	*Rule
	from       *section
	sources    map[string]*Source
	inCluster  bool
	keysKnown  bool      // prefix, params and db were read without a problem
	dependents []setting // where each of AlsoInvalidate is written
}

func (c *Config) readRules(items []setting) {
	var covering []ruleDraft // the rules with keysKnown
	for i, item := range items {
		item.section(func(s *section) {
			d := ruleDraft{Rule: &Rule{Index: i, Line: s.line, DB: c.Redis.DB}, from: s, sources: c.Sources, inCluster: c.Redis.Cluster != nil}
			d.keysKnown = d.readKeys()
			d.readKind()
			if d.keysKnown {
				c.index.insert(d.Rule)
				covering = append(covering, d)
			}
			c.Rules = append(c.Rules, d.Rule)
		})
	}
	for _, d := range covering {
		if by := c.index.shadow(d.Rule); by != nil {
			d.from.failf("can never match, as the rule on line %d takes all its keys: remove one, or put the narrower one first", by.Line)
		}
	}
	c.nameRules()
	c.linkRules(covering)
}

// readKeys reads which keys the rule covers, and reports whether that went well.
func (d *ruleDraft) readKeys() bool {
	before := len(d.from.reader.problems)
	read(d.from.get("prefix").required(`prefix: "user:"`), &d.Prefix, parsePrefix)
	params := d.from.get("params")
	if read(params, &d.Params, parseParams) && strings.HasPrefix(d.head(), ReservedPrefix) {
		params.failf("%v", errReserved)
	}
	if db := d.from.get("db"); read(db, &d.DB, intFrom(0)) && d.inCluster && d.DB != 0 {
		db.failf("is not 0, the only database that a Cluster has: remove it")
	}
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

// readKind finds the rule's kind, reads its settings, and refuses the settings of other kinds.
func (d *ruleDraft) readKind() {
	chosen := ruleKinds[slices.IndexFunc(ruleKinds, func(k ruleKind) bool { return k.chosen(d.from) })]
	d.Kind = chosen.kind
	chosen.read(d)
	for _, other := range ruleKinds {
		for _, name := range other.settings {
			seen := slices.Contains(d.from.known, name)
			if s := d.from.get(name); !seen && !slices.Contains(chosen.settings, name) {
				s.refuse(chosen.where)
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
	d.readRefreshAhead()
	staleFor := d.from.get("stale_for")
	read(staleFor, &d.StaleFor, parseDurationOrZero)
	if _, hi := d.TTLRange(); d.StaleFor > math.MaxInt64-hi {
		staleFor.failf("makes, with ttl and jitter, a life above 292 years: write a shorter one")
	}
	d.readNegative(hasTTL)
	read(d.from.get("on_write"), &d.OnWrite, choice[OnWrite](onWriteNames))
	read(d.from.get("audit"), &d.Audit, parseDurationOrZero)
	d.readCacheSettings()
}

func (d *ruleDraft) cacheAside() {
	read(d.from.get("recomputable"), &d.Recomputable, parseBool)
	read(d.from.get("ttl"), &d.TTL, parseDuration)
	jitter := d.from.get("jitter")
	if d.Hold, d.NXIsFill = defaultHold, d.Recomputable; d.Recomputable {
		d.Jitter = Jitter{Percent: defaultJitter}
	}
	if read(jitter, &d.Jitter, parseJitter) && d.Jitter.Percent > maxShortening {
		jitter.failf("would cut the application's TTL by more than half: write %d%% or less", maxShortening)
	}
	hasHold := read(d.from.get("hold"), &d.Hold, parseDurationOrZero) && d.Hold > 0
	if maxLoads := d.from.get("max_loads"); read(maxLoads, &d.MaxLoads, intFrom(1)) && !hasHold {
		maxLoads.failf("needs hold, which is how long a miss may wait for its turn: write one below the client's read timeout, such as hold: 20s")
	}
	if nx := d.from.get("nx_is_fill"); read(nx, &d.NXIsFill, parseBool) && d.Recomputable && !d.NXIsFill {
		nx.failf("says that locks may live here, and recomputable that none do: remove one of the two")
	}
	read(d.from.get("late_fill_ttl"), &d.LateFillTTL, parseDuration)
	d.readRefreshAhead()
	d.readCacheSettings()
}

func (d *ruleDraft) readRefreshAhead() {
	ahead := d.from.get("refresh_ahead")
	d.LearnsRefresh = !read(ahead, &d.RefreshAhead, parseDurationOrZero) && d.Recomputable
	if lo, _ := d.TTLRange(); lo >= minTTL && d.RefreshAhead >= lo {
		ahead.failf("would refresh an entry as soon as it is stored: write less than %v, the shortest life that ttl and jitter give", lo)
	}
}

func (d *ruleDraft) readNegative(hasTTL bool) {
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
	if d.Load.As == Hash || d.Load.As == ZSet {
		negativeValue.refuse("with as: " + d.Load.As.String() + ", whose missing rows read as an absent key")
		return
	}
	var value string
	if read(negativeValue, &value, parseText) {
		d.NegativeValue = &value
	}
}

func (d *ruleDraft) readLoad(s *section) {
	read(s.get("source").required("source: shop"), &d.Load.Source, d.parseSource)
	query, batch, as := s.get("query"), s.get("batch_query"), s.get("as")
	var driver Driver
	if d.Load.Source != nil {
		driver = d.Load.Source.Driver
	}
	if driver == Custom {
		const where = "with a custom source, whose loader makes the value"
		query.refuse(where)
		batch.refuse(where)
		d.Load.As = Raw
		if read(as, &d.Load.As, choice[Shape](shapeNames)) && (d.Load.As == JSON || d.Load.As == Rows) {
			as.failf("needs SQL rows, which a custom source does not give: write raw, hash or zset")
		}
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
	read(batch, &d.Load.BatchQuery, d.parseBatchQuery)
	d.checkNames(query, d.Load.Query)
}

func (d *ruleDraft) checkNames(written setting, q Query) {
	for _, name := range q.Names() {
		if !d.Params.has(name) {
			written.failf("uses :%s, which is not in params: add <%[1]s:type> there, or use a name that it has", name)
		}
	}
}

func (d *ruleDraft) parseBatchQuery(sql string) (*Query, error) {
	driver, params := d.Load.Source.Driver, d.Params.params
	if len(params) != 1 || params[0].typ == Text {
		return nil, errors.New(`needs params with exactly one parameter, an int or a uuid: write params such as "<id:int>", or remove this`)
	}
	q, err := parseQuery(sql, driver)
	if err != nil {
		return nil, err
	}
	if name := params[0].name; len(q.marks) != 1 || q.marks[0].name != name || !q.fillsInList(q.marks[0]) {
		return nil, fmt.Errorf("must use :%s exactly once, as the whole of an IN list, and no other parameter: write WHERE column IN (:%[1]s)", name)
	}
	return &q, nil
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

// nameRules names each rule after its keys: user:<id:int>, or user:* if it has no params. If several rules have the same name,
// those outside the default database get their database's number added: user:<id:int>@2.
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
	taken := map[string]bool{"": true} // Prometheus treats an empty label as a missing one.
	for _, r := range c.Rules {
		if count[r.Name] > 1 && r.DB != c.Redis.DB {
			r.Name = fmt.Sprintf("%s@%d", r.Name, r.DB)
		}
		for taken[r.Name] { // Names can still clash if a prefix or params holds a literal * or @2.
			r.Name += "'"
		}
		taken[r.Name] = true
	}
}
