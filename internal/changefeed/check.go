package changefeed

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Check verifies each feed and lookup of a configuration that is not being served, and looks for tables that no entry follows.
func Check(ctx context.Context, cfg *policy.Config, sources *source.Set) (checks []feature.Check) {
	for _, name := range slices.Sorted(maps.Keys(sources.Feeds())) {
		feed := sources.Feeds()[name]
		warnings, err := feed.Verify(ctx)
		checks = append(checks, feature.Check{Name: "feed " + name, Err: err})
		for _, warning := range warnings {
			checks = append(checks, feature.Check{Name: "feed " + name, Warning: warning})
		}
		if sources.Ping(ctx, name) == nil {
			for _, rule := range cfg.Rules {
				checks = append(checks, checkLookups(ctx, sources, name, rule)...)
				if tablesSource(rule) == name {
					checks = append(checks, feature.Check{
						Name:    fmt.Sprintf("tables of rule %s (line %d)", rule.Name, rule.Line),
						Warning: forgotten(feed.Unfollowed(ctx, rule.Load.Query, followedTables(cfg, rule))),
					})
				}
			}
		}
		feed.Close()
	}
	return checks
}

func checkLookups(ctx context.Context, sources *source.Set, name string, rule *policy.Rule) (checks []feature.Check) {
	for _, t := range rule.InvalidateOn {
		if t.Source.Name == name && t.Lookup != nil {
			checks = append(checks, feature.Check{Name: fmt.Sprintf("lookup for %s (line %d)", t.Table, t.Line), Err: sources.PrepareLookup(ctx, t)})
		}
	}
	return checks
}

// tablesSource returns the name of the followed source that knows the tables of a rule's query, or "".
// Where loads go through a pooler or to a replica, that is not the query's own.
func tablesSource(rule *policy.Rule) (name string) {
	for _, t := range slices.Backward(rule.InvalidateOn) {
		if rule.Load != nil && t.Source.Driver == rule.Load.Source.Driver && name != rule.Load.Source.Name {
			name = t.Source.Name
		}
	}
	return name
}

// followedTables includes those that reach the rule by also_invalidate.
func followedTables(cfg *policy.Config, rule *policy.Rule) (tables []string) {
	for _, r := range cfg.Rules {
		if r != rule && !slices.Contains(cfg.DependentRules(r), rule) {
			continue
		}
		for _, t := range r.InvalidateOn {
			if t.Source.Driver == rule.Load.Source.Driver {
				tables = append(tables, t.Table)
			}
		}
	}
	return tables
}

// forgotten is only a warning, since a table that never changes needs no entry.
func forgotten(tables []string, err error) string {
	var parts []string
	if len(tables) > 0 {
		parts = append(parts, "the query reads "+strings.Join(tables, ", ")+", which no entry of invalidate_on follows, so a change there leaves keys stale")
	}
	if err != nil {
		parts = append(parts, "not all of the query's tables are known: "+err.Error())
	}
	return strings.Join(parts, "; ")
}
