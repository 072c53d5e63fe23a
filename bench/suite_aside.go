package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/cacheaside"
)

func asideSuite(l *lab) {
	var rows [][]string
	for _, c := range cacheaside.Cases {
		l.workload(c.Name, func(l *lab) error {
			plain, proxied, err := playAside(l, c)
			if err != nil {
				return err
			}
			rows = append(rows, []string{c.Name, describeOutcome(c, plain), describeOutcome(c, proxied)})
			for _, goal := range c.Goals {
				bound := goal.Most
				if goal.OverPlain {
					bound += plain[goal.Figure]
				}
				l.atMost(fmt.Sprintf("%s: %v", c.Name, goal.Figure), proxied[goal.Figure], bound, unitOf(goal.Figure))
			}
			return nil
		})
	}
	if len(rows) > 0 {
		l.paragraph("%d callers in four processes use two proxies, whose one rule is a prefix. Each figure is the worst after the first %d bursts.",
			cacheaside.Callers, cacheaside.LearningBursts)
	}
	l.table([]string{"Case", "Plain Redis", "Through the proxies"}, rows...)
}

// playAside returns the worst of each figure, on plain Redis and through two new proxies.
func playAside(l *lab, c cacheaside.Case) (plain, proxied cacheaside.Outcome, err error) {
	redis, err := l.startRedis()
	if err != nil {
		return plain, proxied, err
	}
	const prefix = "c:"
	config := inFrontOf(redis.Addr) + cacheaside.Rule(prefix)
	proxies, err := l.startProxies(config, config)
	if err != nil {
		return plain, proxied, err
	}
	options := cacheaside.Options{Addrs: []string{redis.Addr}, Prefix: "plain:", Bursts: l.rounds(someRounds), PoolSlack: 20 * time.Millisecond, Speedup: sized(l, 1, 10)}
	if plain, err = worst(c.Play(l.ctx, options)); err != nil {
		return plain, proxied, err
	}
	options.Addrs, options.Prefix = []string{proxies[0].addr, proxies[1].addr}, prefix
	options.Held = func() (sum float64, err error) {
		for _, p := range proxies {
			held, err := p.metric("cacheproxy_holds_total")
			if err != nil {
				return 0, err
			}
			sum += held
		}
		return sum, nil
	}
	proxied, err = worst(c.Play(l.ctx, options))
	return plain, proxied, err
}

func worst(outcomes []cacheaside.Outcome, err error) (all cacheaside.Outcome, _ error) {
	for _, outcome := range outcomes {
		for figure, value := range outcome {
			all[figure] = max(all[figure], value)
		}
	}
	return all, err
}

// describeOutcome gives the figures that have a goal, and the loads and the time wherever they were taken.
func describeOutcome(c cacheaside.Case, outcome cacheaside.Outcome) string {
	var parts []string
	for i, value := range outcome {
		figure := cacheaside.Figure(i)
		hasGoal := slices.ContainsFunc(c.Goals, func(g cacheaside.Goal) bool { return g.Figure == figure })
		if hasGoal || value > 0 && figure != cacheaside.Held {
			parts = append(parts, fmt.Sprintf("%v: %s", figure, unitOf(figure)(value)))
		}
	}
	return strings.Join(parts, ", ")
}

func unitOf(figure cacheaside.Figure) unit {
	switch figure {
	case cacheaside.Slowest:
		return seconds
	case cacheaside.TTLLost:
		return func(s float64) string { return count(s) + " s" }
	}
	// The loads for each expiry are a mean.
	return func(n float64) string { return strings.TrimSuffix(fmt.Sprintf("%.1f", n), ".0") }
}
