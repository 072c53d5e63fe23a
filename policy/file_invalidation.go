package policy

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// readInvalidation reads what read-through and cache-aside rules have in common.
func (d *ruleDraft) readInvalidation() {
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
	d.InvalidateOn = append(d.InvalidateOn, trigger)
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

// linkRules finds the rules that each also_invalidate leads to, and refuses cycles.
func (c *Config) linkRules(drafts []ruleDraft) {
	type link struct{ from, to *Rule }
	written := map[link]setting{}
	for _, d := range drafts {
		for i, t := range d.AlsoInvalidate {
			rules, last := c.reach(d.Rule, t)
			if len(rules) == 0 && last != nil {
				d.dependents[i].failf("falls under the %v rule on line %d, whose keys are no cache: name a cached key, or one under no rule", last.Kind, last.Line)
			}
			for _, to := range rules {
				if l := (link{d.Rule, to}); !written[l].isSet() {
					written[l], d.reaches = d.dependents[i], append(d.reaches, to)
				}
			}
		}
	}
	named := map[*Rule]bool{} // a tangle has far more cycles than rules
	cycles(c.Rules, func(chain []*Rule) {
		closer := chain[len(chain)-1]
		if named[closer] {
			return
		}
		var names []string
		for _, r := range slices.Concat([]*Rule{closer}, chain) {
			named[r] = true
			names = append(names, fmt.Sprintf("%q (line %d)", r.Name, r.Line))
		}
		written[link{closer, chain[0]}].failf("closes a cycle, %s: remove one link, or give the keys prefixes that tell them apart", strings.Join(names, " -> "))
	})
}
