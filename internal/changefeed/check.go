package changefeed

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/changefeed/derived"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Check verifies each feed and lookup of a configuration that is not being served, shows what is derived
// from its queries, and looks for tables that no entry follows.
func Check(ctx context.Context, cfg *policy.Config, sources *source.Set) (checks []feature.Check) {
	for _, name := range slices.Sorted(maps.Keys(sources.Feeds())) {
		feed := sources.Feeds()[name]
		warnings, err := feed.Verify(ctx)
		checks = appendWarned(checks, feature.Check{Name: "feed " + name, Err: err}, warnings)
		if sources.Ping(ctx, name) == nil {
			for _, rule := range cfg.Rules {
				for _, t := range rule.InvalidateOn {
					if t.Source.Name == name {
						checks = append(checks, checkLookup(ctx, sources, t)...)
					}
				}
				if t := tablesQuery(rule); t.Source != nil && t.Source.Name == name {
					checks = append(checks, checkTables(ctx, cfg, feed, t)...)
				}
			}
		}
		if f, derives := feed.(*derived.Feed); derives {
			checks = append(checks, checkDerived(ctx, sources, f)...)
		}
		feed.Close()
	}
	return checks
}

func appendWarned(checks []feature.Check, c feature.Check, warnings []string) []feature.Check {
	checks = append(checks, c)
	for _, warning := range warnings {
		checks = append(checks, feature.Check{Name: c.Name, Warning: warning})
	}
	return checks
}

func checkLookup(ctx context.Context, sources *source.Set, t policy.Trigger) []feature.Check {
	if t.Lookup == nil {
		return nil
	}
	return []feature.Check{{Name: fmt.Sprintf("lookup for %s (line %d)", t.Table, t.Line), Err: sources.PrepareLookup(ctx, t)}}
}

// checkDerived shows the entries of each query, and checks their lookups. Verify has already reported the queries that failed.
func checkDerived(ctx context.Context, sources *source.Set, feed *derived.Feed) (checks []feature.Check) {
	for _, q := range feed.Queries() {
		if q.Result == nil {
			continue
		}
		name := fmt.Sprintf("entries of rule %s (line %d)", q.Rule.Name, q.Line)
		checks = appendWarned(checks, feature.Check{Name: name, Detail: q.Result.YAML()}, q.Result.Warnings())
		for _, e := range q.Result.Entries {
			checks = append(checks, checkLookup(ctx, sources, e.Trigger)...)
		}
	}
	return checks
}
