// Package servercheck finds out whether each primary has what the rules need, and what it may evict.
package servercheck

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

//go:embed probe.lua
var probeLua string

// probeKey is named in the probe, since ElastiCache Serverless refuses a script with no key. It is never written.
const probeKey = policy.ReservedPrefix + "check"

// unknownPolicy stands for the eviction policy of a server whose INFO does not give one.
const unknownPolicy = "unknown"

// server is what one primary has said.
type server struct {
	node      string
	unreached error
	lacks     []string // a sentence for each rule that will not work
	policy    string   // its maxmemory-policy
	unlimited bool     // it has no maxmemory, and so evicts nothing
}

func (s server) volatile() bool { return strings.HasPrefix(s.policy, "volatile-") }

// A volatile-* policy evicts only keys that have an expiry, as a lock taken with SET NX does. Pinned locks, stock, orders and sales
// have no expiry, so only an allkeys-* policy evicts them.
func (s server) evictsLocks() bool { return s.evictsSales() || !s.unlimited && s.volatile() }
func (s server) evictsSales() bool { return !s.unlimited && strings.HasPrefix(s.policy, "allkeys-") }

// Check asks each primary, and changes nothing.
func Check(ctx context.Context, redis *upstream.Redis, cfg *policy.Config) (checks []feature.Check) {
	for _, s := range askAll(ctx, redis, cfg) {
		checks = append(checks, s.checks(cfg)...)
	}
	return checks
}

func (s server) checks(cfg *policy.Config) []feature.Check {
	on := ""
	if s.node != "" {
		on = " on " + s.node
	}
	commands, eviction := feature.Check{Name: "commands" + on, Err: s.unreached}, feature.Check{Name: "eviction" + on}
	switch {
	case s.unreached != nil && len(cfg.Rules) == 0:
		return nil // A relay works without credentials of its own.
	case s.unreached != nil:
		return []feature.Check{commands}
	case s.lacks != nil:
		commands.Err = errors.New(strings.Join(s.lacks, "; "))
	}
	switch {
	case s.evictsSales():
		eviction.Warning = "maxmemory-policy " + s.policy + " can evict held locks, stock, remembered orders and unrecorded sales; noeviction does not"
	case s.evictsLocks():
		eviction.Warning = "maxmemory-policy " + s.policy + " can evict locks that are taken with SET NX, though not those of LOCK.ACQUIRE; noeviction does not"
	case s.policy == unknownPolicy && keepsState(cfg):
		eviction.Warning = "INFO does not give the proxy's user the maxmemory-policy; any but noeviction can evict held locks"
	case s.policy == unknownPolicy:
		return []feature.Check{commands}
	}
	return []feature.Check{commands, eviction}
}

// keepsState reports whether there is a lock or stock rule.
func keepsState(cfg *policy.Config) bool {
	return slices.ContainsFunc(cfg.Rules, func(r *policy.Rule) bool { return r.Kind == policy.Locking || r.Kind == policy.Stocking })
}

func askAll(ctx context.Context, redis *upstream.Redis, cfg *policy.Config) []server {
	if redis.Clustered() {
		redis.AwaitCommands() // The primaries are known by then.
	}
	nodes := redis.Primaries()
	servers := make([]server, len(nodes))
	var group sync.WaitGroup
	for i, node := range nodes {
		group.Go(func() { servers[i] = ask(ctx, redis, cfg, node) })
	}
	group.Wait()
	return servers
}

func ask(ctx context.Context, redis *upstream.Redis, cfg *policy.Config, node string) server {
	conn := redis.OpenUnchecked(node, redis.OwnIdentity(cfg.Redis.DB, 2), nil)
	defer conn.Close()
	defer context.AfterFunc(ctx, conn.Close)()

	// Managed services take CONFIG away, but not INFO.
	replies, err := do(conn, resp.Command("INFO", "memory"))
	s := server{node: node, unreached: err, policy: unknownPolicy}
	for line := range strings.Lines(string(resp.Text(replies[0]))) {
		switch name, value, _ := strings.Cut(strings.TrimSpace(line), ":"); name {
		case "maxmemory_policy":
			s.policy = value
		case "maxmemory":
			s.unlimited = value == "0"
		}
	}
	db, keys := cfg.Redis.DB, []string{probeKey}
	if len(redis.Primaries()) > 1 {
		keys = nil // The key would belong to one of them, and the others would redirect the probe.
	}
	for _, rule := range cfg.Rules {
		if s.unreached != nil || rule.Kind == policy.Bypass {
			continue
		}
		commands := [][]byte{probe(cfg, rule, keys)}
		if rule.DB != db {
			db, commands = rule.DB, [][]byte{resp.Command("SELECT", strconv.Itoa(rule.DB)), commands[0]}
		}
		replies, s.unreached = do(conn, commands...)
		if lacking := lacking(rule, replies); lacking != "" {
			s.lacks = append(s.lacks, fmt.Sprintf("rule %s needs %s", rule.Name, lacking))
		}
	}
	return s
}

// do runs commands. It also returns an error if the server is busy with a script or loading its data, since such a reply says nothing
// about what the server supports.
func do(conn *upstream.Conn, commands ...[]byte) ([][]byte, error) {
	replies, err := conn.Do(commands...)
	if failure := resp.FirstError(replies); resp.HasCode(failure, "BUSY ") || resp.HasCode(failure, "LOADING ") {
		err = errors.New(string(resp.Text(failure)))
	}
	return replies, err
}

func probe(cfg *policy.Config, rule *policy.Rule, keys []string) []byte {
	args := append([]string{"EVAL", probeLua, strconv.Itoa(len(keys))}, keys...)
	for _, name := range needs(cfg, rule) {
		args = append(args, strings.Join(acl.Example(name, probeKey), " "))
	}
	return resp.Command(args...)
}

// lacking says what a rule needs and does not get, given the replies to its probe and to any SELECT before that.
func lacking(rule *policy.Rule, replies [][]byte) string {
	if len(replies) > 1 && resp.IsError(replies[0]) {
		return fmt.Sprintf("database %d (%s)", rule.DB, resp.Text(replies[0]))
	}
	reply := replies[len(replies)-1]
	answers := resp.Elements(reply)
	if len(answers) < 2 {
		cause, _, _ := strings.Cut(string(resp.Text(reply)), ", with args") // The rest quotes the script.
		return "EVAL (" + cause + ")"
	}
	hasACLCheck, hasExpiryOptions, unusable := answers[0], answers[1], answers[2:]
	var names, parts []string
	for _, name := range unusable {
		names = append(names, string(resp.Text(name)))
	}
	if has, _ := resp.Int(hasACLCheck); has == 0 && checksACL(rule) {
		parts = append(parts, "Redis 7's redis.acl_check_cmd")
	}
	if has, _ := resp.Int(hasExpiryOptions); has == 0 && rule.Kind.Caches() {
		parts = append(parts, "Redis 7's options of PEXPIRE")
	}
	if names != nil {
		parts = append(parts, strings.Join(names, ", ")+" (unknown, or denied to the proxy's user)")
	}
	return strings.Join(parts, ", and ")
}
