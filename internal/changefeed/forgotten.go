package changefeed

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/changefeed/derived"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/policy"
)

// tablesQuery returns a rule's query, with the source to ask which tables it reads. That is a source of the rule's
// entries, which differs from the query's own if loads go through a pooler or to a replica.
// The Source is nil if there is no such source, or if the rule's entries are derived.
func tablesQuery(rule *policy.Rule) backend.Trigger {
	found := backend.Trigger{Rule: rule}
	if rule.Load == nil || slices.ContainsFunc(rule.InvalidateOn, func(t policy.Trigger) bool { return t.Query != nil }) {
		return found
	}
	for _, t := range slices.Backward(rule.InvalidateOn) {
		if t.Source.Driver == rule.Load.Source.Driver && found.Source != rule.Load.Source {
			found.Source, found.Query = t.Source, &rule.Load.Query
		}
	}
	return found
}

// checkTables names the tables that the query reads and no entry follows. It only warns, since a table that never changes needs no entry.
func checkTables(ctx context.Context, cfg *policy.Config, feed backend.Feed, t backend.Trigger) []feature.Check {
	deriver, derives := feed.(backend.Deriver)
	if !derives {
		return nil
	}
	c := feature.Check{Name: fmt.Sprintf("tables of rule %s (line %d)", t.Rule.Name, t.Rule.Line)}
	read, err := derived.Derive(ctx, deriver, t)
	if err != nil {
		c.Warning = "not all of the query's tables are known: " + err.Error()
		return []feature.Check{c}
	}
	followed := followedTables(ctx, cfg, deriver, t)
	missing := slices.DeleteFunc(read.Tables(), func(table string) bool { return slices.Contains(followed, table) })
	if len(missing) > 0 {
		c.Warning = "the query reads " + strings.Join(missing, ", ") + ", which no entry of invalidate_on follows, " +
			"so a change there leaves keys stale: write invalidate_on: auto, which stands for these entries"
		c.Detail = read.YAML()
	}
	return appendWarned(nil, c, read.UnseenWarnings())
}

// followedTables returns the tables whose changes reach a rule, by its own entries or by also_invalidate. A written entry
// may spell its table in many ways, so the name is taken from what the database derives for a SELECT of that table.
func followedTables(ctx context.Context, cfg *policy.Config, deriver backend.Deriver, of backend.Trigger) (tables []string) {
	for _, r := range cfg.Rules {
		if r != of.Rule && !slices.Contains(cfg.DependentRules(r), of.Rule) {
			continue
		}
		for _, t := range r.InvalidateOn {
			if t.Source.Driver != of.Source.Driver {
				continue
			}
			if t.Query == nil {
				t.Query = selectFrom(t.Table, t.Source.Driver)
			}
			if read, err := derived.Derive(ctx, deriver, backend.Trigger{Trigger: t, Rule: r}); err == nil { // The feed's check names a wrong table.
				tables = slices.Concat(tables, read.Tables(), read.Descendants)
			}
		}
	}
	return tables
}

var quotedName = regexp.MustCompile(`"([^"]|"")+"`)

// selectFrom returns a query of one table. invalidate_on quotes names with double quotes, which MySQL needs as backticks.
func selectFrom(table string, driver policy.Driver) *policy.Query {
	if driver == policy.MySQL {
		table = quotedName.ReplaceAllStringFunc(table, func(name string) string {
			return "`" + strings.NewReplacer(`""`, `"`, "`", "``").Replace(name[1:len(name)-1]) + "`"
		})
	}
	q, _ := policy.ParseSelect("SELECT 1 FROM "+table, driver) // The configuration's reader has checked the name.
	return &q
}
