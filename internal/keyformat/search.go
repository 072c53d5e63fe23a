package keyformat

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

// keysOfRule is the most keys of a rule that are read, and also the most of its neighbors.
const keysOfRule = 50

// candidates are the keys that may show what format the readers of a rule's keys expect.
type candidates struct {
	rule *policy.Rule
	own  []string
	// neighbors are keys in the rule's namespace that fall under no read-through rule. Their names may be secrets.
	neighbors []string
	refusal   error // Redis's error, if it denies or lacks SCAN
}

// namespace is a prefix without its last part, such as Django's :1: for :1:user:.
func namespace(prefix string) string {
	return prefix[:strings.LastIndexAny(strings.TrimRight(prefix, ":/"), ":/")+1]
}

var errEnough = errors.New("the search has gone far enough")

// search finds candidates for rules that share one database. It stops after about scans SCANs, counted over all primaries.
func search(ctx context.Context, redis *upstream.Redis, cfg *policy.Config, rules []*policy.Rule, scans int) ([]*candidates, error) {
	var all []*candidates
	var namespaces []string
	for _, rule := range rules {
		all, namespaces = append(all, &candidates{rule: rule}), append(namespaces, namespace(rule.Prefix))
	}
	var mu sync.Mutex
	db := rules[0].DB
	err := redis.Scan(ctx, db, store.GlobFor(namespaces), func(names []string) error {
		mu.Lock()
		defer mu.Unlock()
		for _, name := range names {
			under := cfg.Match(db, []byte(name))
			neighbor := (under == nil || under.Kind != policy.ReadThrough) && !strings.HasPrefix(name, policy.ReservedPrefix)
			for i, c := range all {
				if under == c.rule && len(c.own) < keysOfRule {
					c.own = append(c.own, name)
				} else if neighbor && len(c.neighbors) < keysOfRule && strings.HasPrefix(name, namespaces[i]) {
					c.neighbors = append(c.neighbors, name)
				}
			}
		}
		if scans--; scans <= 0 || !slices.ContainsFunc(all, func(c *candidates) bool { return len(c.own) < keysOfRule }) {
			return errEnough
		}
		return nil
	})
	if err == nil || !errors.Is(err, errEnough) && !refused(err) {
		return all, err
	}
	for _, c := range all {
		if refused(err) {
			c.refusal = err
		}
		if c.own == nil {
			c.own = firstKeys(cfg, c.rule)
		}
	}
	return all, nil
}

var parameter = regexp.MustCompile(`<\w+:\w+>`)

// firstKeys guesses a rule's keys, by putting 1, 2, 3 and so on for its parameters. They are tried when SCAN is refused, or has
// stopped before it found any.
func firstKeys(cfg *policy.Config, rule *policy.Rule) (keys []string) {
	for id := 1; id <= keysOfRule; id++ {
		key := rule.Prefix + parameter.ReplaceAllString(rule.Params.String(), strconv.Itoa(id))
		if cfg.Match(rule.DB, []byte(key)) == rule {
			keys = append(keys, key)
		}
	}
	return slices.Compact(keys)
}
