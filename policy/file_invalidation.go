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
	for _, item := range d.from.get("invalidate_on").items() {
		item.section(d.readTrigger)
	}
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
	// A source with no driver has been reported already.
	if read(source, &trigger.Source, d.parseSource) && !slices.Contains([]Driver{Postgres, MySQL, 0}, trigger.Source.Driver) {
		source.failf("is a %v source, and only the changes of PostgreSQL, MySQL and MariaDB can be followed: name such a source, or remove this and delete the keys after each write", trigger.Source.Driver)
	}
	read(s.get("table").required("table: users"), &trigger.Table, parseTable)
	var key KeyTemplate
	if read(s.get("key"), &key, d.parseRowKey) {
		trigger.Key = &key
	}
	trigger.Columns = readColumns(s.get("columns"))
	if lookup := s.get("lookup"); lookup.isSet() {
		s.get("key").required(`key: "product:<id>", where <id> is a column of the lookup's result`)
		var q Query
		if trigger.Source != nil && dialects[trigger.Source.Driver] != nil &&
			read(lookup, &q, func(sql string) (Query, error) { return parseLookup(sql, trigger.Source.Driver) }) {
			trigger.Lookup = &q
		}
	}
	d.InvalidateOn = append(d.InvalidateOn, trigger)
}

// readColumns tells an empty list, by which only the key's columns matter, from none.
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

func parseLookup(sql string, driver Driver) (Query, error) {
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

// linkRules links the rules and plans their groups. It reports each faulty entry of also_invalidate where it is written.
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
