package policy

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// readCacheSettings reads what read-through and cache-aside rules have in common.
func (d *ruleDraft) readCacheSettings() {
	read(d.from.get("local"), &d.Local, parseDurationOrZero)
	read(d.from.get("exact_keys"), &d.ExactKeys, parseBool)
	for _, item := range d.from.get("also_invalidate").items() {
		var t KeyTemplate
		if read(item, &t, d.parseDependent) && d.keysKnown {
			d.AlsoInvalidate, d.dependents = append(d.AlsoInvalidate, t), append(d.dependents, item)
		}
	}
	entries := d.from.get("invalidate_on")
	if entries.isSet() && entries.node.kind == scalarNode {
		d.readAuto(entries)
		return
	}
	for _, item := range entries.items() {
		if item.node.kind == scalarNode {
			d.readAuto(item)
		} else {
			item.section(d.readTrigger)
		}
	}
}

func (d *ruleDraft) readAuto(s setting) {
	var t Trigger
	if read(s, &t, d.parseAuto) && t.Query != nil {
		t.Line = s.line
		d.InvalidateOn = append(d.InvalidateOn, t)
	}
}

func (d *ruleDraft) parseAuto(word string) (Trigger, error) {
	switch {
	case strings.TrimSpace(word) != "auto":
		return Trigger{}, errors.New("is neither auto nor an entry: write auto, or a list of entries such as {source: shop, table: users}")
	case d.Load == nil:
		return Trigger{}, errors.New(`is auto, but the rule has no load to derive it from: say what the value is made of, as in [{source: shop, query: "SELECT * FROM users WHERE id = :id"}]`)
	case d.Load.Source == nil: // readLoad has already reported the wrong source.
		return Trigger{}, nil
	case !d.Load.Source.hasFeed():
		return Trigger{}, fmt.Errorf("is auto, but the rule loads from %w", noFeed(d.Load.Source))
	case d.Load.Query.SQL != "" && !d.Load.Query.IsSelect():
		return Trigger{}, errors.New("is auto, but the rule's query is no SELECT: write entries that name its tables, or a SELECT that reads the same")
	}
	return Trigger{Source: d.Load.Source, Query: &d.Load.Query}, nil
}

// hasFeed reports whether the source's changes can be followed. It is also true for a source with no driver, whose wrong URL
// has already been reported.
func (s *Source) hasFeed() bool { return slices.Contains([]Driver{Postgres, MySQL, 0}, s.Driver) }

func noFeed(s *Source) error {
	return fmt.Errorf("a %v source, and only the changes of PostgreSQL, MySQL and MariaDB can be followed: name such a source, or remove this and delete the keys after each write", s.Driver)
}

var reservedKeys = &Rule{Prefix: ReservedPrefix}

func (d *ruleDraft) parseDependent(text string) (KeyTemplate, error) {
	t, err := parseKeyTemplate(text)
	if err != nil || !d.keysKnown {
		return t, err
	}
	for _, name := range t.Names() {
		if !d.Params.has(name) {
			return t, fmt.Errorf("uses <%s>, which is not in params: add <%[1]s:type> there, or use a name that it has", name)
		}
	}
	if reservedKeys.canTake(t, t.outline(d.Params)) {
		return t, fmt.Errorf("can start with %s, under which the proxy keeps its own keys: start it with other text", ReservedPrefix)
	}
	return t, nil
}

func (d *ruleDraft) readTrigger(s *section) {
	trigger := Trigger{Line: s.line}
	source := s.get("source").required("source: shop")
	if read(source, &trigger.Source, d.parseSource) && !trigger.Source.hasFeed() {
		source.failf("is %v", noFeed(trigger.Source))
	}
	if query := s.get("query"); query.isSet() {
		for _, name := range []string{"table", "key", "columns", "lookup"} {
			s.get(name).refuse("beside query, from which it is derived")
		}
		if trigger.Query = readSelect(query, trigger.Source); trigger.Query != nil && d.keysKnown {
			d.checkNames(query, *trigger.Query)
		}
	} else {
		d.readTable(s, &trigger)
	}
	d.InvalidateOn = append(d.InvalidateOn, trigger)
}

func (d *ruleDraft) readTable(s *section, trigger *Trigger) {
	read(s.get("table").required("table: users, or else a query"), &trigger.Table, parseTable)
	var key KeyTemplate
	if read(s.get("key"), &key, d.parseRowKey) {
		trigger.Key = &key
	}
	trigger.Columns = readColumns(s.get("columns"))
	if lookup := s.get("lookup"); lookup.isSet() {
		s.get("key").required(`key: "product:<id>", where <id> is a column of the lookup's result`)
		trigger.Lookup = readSelect(lookup, trigger.Source)
	}
}

// readSelect reads a SELECT in the source's dialect. It returns nil if the setting is wrong, or if the source has no known
// dialect.
func readSelect(s setting, source *Source) *Query {
	var q Query
	if source == nil || dialects[source.Driver] == nil ||
		!read(s, &q, func(sql string) (Query, error) { return ParseSelect(sql, source.Driver) }) {
		return nil
	}
	return &q
}

// readColumns returns nil if the setting is absent, which means that every column matters. An empty list gives an empty slice,
// which means that only the key's columns matter.
func readColumns(list setting) (columns []string) {
	if !list.isSet() {
		return nil
	}
	if list.node.kind != listNode {
		list.failf("must be a list: write, for example, [price, name]")
		return nil
	}
	columns = []string{}
	for _, item := range list.items() {
		var name string
		if read(item, &name, parseColumn) && !slices.Contains(columns, name) {
			columns = append(columns, name)
		}
	}
	return columns
}

func parseColumn(s string) (string, error) {
	if s = strings.TrimSpace(s); s == "" || s == "*" {
		return "", errors.New("is not a column's name: write one, or leave columns out so that every column counts")
	}
	return s, nil
}

// ParseSelect reads a SELECT with :name parameters, in the dialect of a SQL driver.
func ParseSelect(sql string, driver Driver) (Query, error) {
	q, err := parseQuery(sql, driver)
	if err == nil && !q.IsSelect() {
		err = errors.New("is no SELECT: write one, such as SELECT id FROM products WHERE brand = :id")
	}
	return q, err
}

const identifier = `([\pL_][\pL\d_$]*|"([^"\x00]|"")+")`

var tableSyntax = regexp.MustCompile(`^` + identifier + `(\.` + identifier + `)?$`)

func parseTable(s string) (string, error) {
	if s = strings.TrimSpace(s); !tableSyntax.MatchString(s) {
		return "", errors.New(`is not a table's name: write one as in SQL, such as users, shop.users or '"Order Lines"'`)
	}
	return s, nil
}

func (d *ruleDraft) parseRowKey(text string) (KeyTemplate, error) {
	t, err := parseKeyTemplate(text)
	switch {
	case err != nil || !d.keysKnown:
		return t, err
	case !strings.HasPrefix(t.lead, d.Prefix):
		return t, errors.New("does not start with the rule's prefix: write the whole key, or move this to the rule that the key falls under")
	case !d.canTake(t, t.outline(Params{})):
		return t, errors.New("cannot fit the rule's params: write the prefix and then params, with a <column> in place of each <name:type>")
	case t.group && !d.startsParameter(t):
		return t, errMisplacedStar
	}
	return t, nil
}

// linkRules resolves also_invalidate and plans the groups. It reports each faulty entry on the line where it is written.
func (c *Config) linkRules(drafts []ruleDraft) {
	var rules []*Rule
	written := map[*Rule][]setting{}
	for _, d := range drafts {
		rules, written[d.Rule] = append(rules, d.Rule), d.dependents
	}
	refuse := func(e entry, err error) { written[e.rule][e.at].failf("%v", err) }
	c.link(rules, refuse)
	c.planGroups(rules, refuse)
}
