package servercheck

import (
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/cache/group"
	"github.com/cacheproxy/cacheproxy/internal/lock"
	"github.com/cacheproxy/cacheproxy/internal/ratelimit"
	"github.com/cacheproxy/cacheproxy/internal/stock"
	"github.com/cacheproxy/cacheproxy/policy"
)

// needs returns the commands, other than EVAL, without which a rule does not work. acl.Example must know each of them.
func needs(cfg *policy.Config, rule *policy.Rule) (commands []string) {
	add := func(when bool, names string) {
		if when {
			commands = append(commands, strings.Fields(names)...)
		}
	}
	switch rule.Kind {
	case policy.Locking:
		commands = lock.Needs(rule.Lock)
	case policy.Limiting:
		commands = ratelimit.Needs(rule.Limit)
	case policy.Stocking:
		commands = stock.Needs(rule.Stock)
	case policy.ReadThrough:
		add(true, "PEXPIRETIME TYPE UNLINK MULTI EXEC")
		add(rule.Load.As == policy.Hash, "HSET HGETALL EXISTS RENAME")
		add(rule.Load.As == policy.ZSet, "ZADD EXISTS RENAME")
	default:
	}
	add(rule.Kind.Caches(), "EVALSHA GET SET DEL PTTL PEXPIRE")
	add(aside.KeepsRecords(rule, cfg.Invalidates(rule)), "EXISTS MULTI EXEC")
	add(len(rule.InvalidateOn) > 0, "SCAN EXISTS HMGET HSET HINCRBY")
	add(group.Indexed(cfg, rule), group.Needs)
	slices.Sort(commands)
	return slices.Compact(commands)
}

// checksACL reports whether a rule's scripts call redis.acl_check_cmd.
func checksACL(rule *policy.Rule) bool {
	return rule.Kind == policy.Locking || rule.Kind == policy.Stocking || rule.Kind == policy.Limiting && rule.Limit.Algorithm == policy.Sliding
}
