// Package keyformat notices that the keys of a read-through rule are already cached in another format than the rule's, as they are
// when a framework serializes them. It reads a bounded number of keys, changes nothing, and shows no value. It cannot tell a
// framework's JSON from the rule's.
package keyformat

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

// One SCAN goes through about a thousand keys. A starting proxy makes fewer SCANs than the check command, since a whole fleet may
// start at once.
const scansOfCheck, scansOfStart = 1000, 50

const advice = ". An application cannot read what the proxy loads unless it expects that format. " +
	"For an unchanged framework, use a cache-aside rule with invalidate_on in place of load"

// Check returns a finding for each read-through rule.
func Check(ctx context.Context, redis *upstream.Redis, cfg *policy.Config) []feature.Check {
	checks, err := look(ctx, redis, cfg, readThroughRules(cfg), scansOfCheck)
	if err != nil {
		return []feature.Check{{Name: "format of cached keys", Err: err}}
	}
	return checks
}

func readThroughRules(cfg *policy.Config) []*policy.Rule {
	return slices.DeleteFunc(slices.Clone(cfg.Rules), func(rule *policy.Rule) bool { return rule.Kind != policy.ReadThrough })
}

// look returns a finding for each of the rules, in their order. It fails if Redis does not answer.
func look(ctx context.Context, redis *upstream.Redis, cfg *policy.Config, rules []*policy.Rule, scans int) ([]feature.Check, error) {
	byDB := map[int][]*policy.Rule{}
	for _, rule := range rules {
		byDB[rule.DB] = append(byDB[rule.DB], rule)
	}
	checks := make([]feature.Check, len(rules))
	for db, ofDB := range byDB {
		found, err := search(ctx, redis, cfg, ofDB, scans)
		if err != nil {
			return nil, err
		}
		for _, c := range found {
			if checks[slices.Index(rules, c.rule)], err = c.judge(ctx, redis.Own(db)); err != nil {
				return nil, err
			}
		}
	}
	return checks, nil
}

// judge fails a rule only if a key holds a serialization that the rule cannot have stored itself. Any other mismatch is a warning: it
// may be left from the rule's former `as`, which the proxy replaces, and under raw the source itself may hold serialized values.
func (c *candidates) judge(ctx context.Context, client redis.UniversalClient) (feature.Check, error) {
	check, shape := feature.Check{Name: "format of " + c.rule.Name}, c.rule.Load.As
	seen := 0
	for _, key := range c.own {
		held, err := formatOf(ctx, client, key)
		switch {
		case refused(err):
			check.Warning = fmt.Sprintf("the proxy's user cannot look at %.200q (%v)", key, err)
			return check, nil
		case err != nil:
			return check, err
		case held == absent:
			continue
		}
		if seen++; held.fits(shape) {
			continue
		}
		finding := fmt.Sprintf("%.200q holds %s, but the rule stores %s (as: %v)", key, held, storedAs[shape], shape) + advice
		if held.serialized() && shape != policy.Raw {
			return feature.Check{Name: check.Name, Err: errors.New(finding)}, nil
		}
		check.Warning = cmp.Or(check.Warning, finding)
	}
	if seen > 0 {
		return check, nil
	}

	none := fmt.Sprintf("none of its keys was found, and the rule will store %s (as: %v)", storedAs[shape], shape)
	if sign := c.signOfFramework(ctx, client); sign != "" {
		check.Warning = none + ", but " + sign + advice
	} else if c.refusal != nil {
		check.Warning = fmt.Sprintf("%s. They cannot be listed (%v), so make sure that the application expects that", none, c.refusal)
	} else {
		check.Detail = none + ": the application must expect that"
	}
	return check, nil
}

// djangoPrefix is how Django's keys start unless KEY_PREFIX is set.
var djangoPrefix = regexp.MustCompile(`^:\d+:`)

// signOfFramework returns a reason to think that a framework will read the keys of a rule that has none yet, or "".
func (c *candidates) signOfFramework(ctx context.Context, client redis.UniversalClient) string {
	for _, key := range c.neighbors {
		held, err := formatOf(ctx, client, key)
		if err != nil {
			break // A user that is confined to the rule's keys is denied every neighbor.
		}
		if held.serialized() {
			return fmt.Sprintf("another key under %q holds %s", namespace(c.rule.Prefix)+"*", held)
		}
	}
	if djangoPrefix.MatchString(c.rule.Prefix) {
		return "its prefix is Django's, which by default expects a Python pickle"
	}
	return ""
}
