// Package fleet lists the proxies on one Redis, so that each can warn when their rules differ. That matters because a write through a
// proxy that lacks a rule does not stop another proxy's running load from storing the old row.
//
// Proxies never talk to each other. Each one writes its description to a hash in Redis, and reads the others' from there.
package fleet

import (
	"cmp"
	"context"
	"crypto/rand"
	_ "embed"
	"encoding/json"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/script"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// key is in database 0 whatever redis.url names, so that all proxies find it.
	key           = policy.ReservedPrefix + "proxies"
	announcePause = 5 * time.Second
	// memberLife is how long a proxy that has crashed stays listed.
	memberLife   = 3 * announcePause
	leaveTimeout = time.Second
)

//go:embed announce.lua
var announceLua string

// Member describes one proxy.
type Member struct {
	Instance  string `json:"instance"`
	Version   string `json:"version"`
	RulesHash string `json:"rulesHash"`
}

// Fleet is what one proxy knows of the other proxies on its Redis.
type Fleet struct {
	redis   *upstream.Redis
	log     *slog.Logger
	id      string
	routine *feature.Routine

	mu        sync.Mutex
	self      Member
	hasRules  bool
	differing []Member
}

// New returns one proxy's Fleet. With no instance name it only keeps the metrics, and does not use Redis.
func New(env feature.Env, instance, version string) *Fleet {
	f := &Fleet{
		redis: env.Redis, log: env.Log, id: rand.Text(),
		self: Member{Instance: instance, Version: cmp.Or(version, "unknown")},
	}
	f.routine = feature.NewRoutine(f.round)
	env.Metrics.Gauge("cacheproxy_build_info", "Always 1. version is the proxy's version.", "version")(f.self.Version).Set(1)
	env.Metrics.Func("cacheproxy_config_info", "Always 1. hash is the hash of the rules in force, which should be the same on every proxy.", func(emit stats.Emit) {
		self, _ := f.Members()
		emit(1, self.RulesHash)
	}, "hash")
	env.Metrics.Func("cacheproxy_peers_differing", "Other proxies on this Redis that have different rules.", func(emit stats.Emit) {
		_, differing := f.Members()
		emit(float64(len(differing)))
	})
	return f
}

// Configure implements feature.Service. It announces the rules in force.
func (f *Fleet) Configure(cfg *policy.Config, sources *source.Set) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.self.RulesHash, f.hasRules = cfg.RulesHash(), len(cfg.Rules) > 0
	if f.self.Instance != "" {
		f.routine.Configure(cfg, sources)
	}
}

// Close implements feature.Service. It takes this proxy off the list.
func (f *Fleet) Close() {
	f.routine.Close()
	if self, _ := f.Members(); self.Instance == "" {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), leaveTimeout)
	defer cancel()
	_ = f.redis.Own(0).HDel(ctx, key, f.id).Err() // If this fails, the entry expires after memberLife.
}

// Members returns this proxy, and the others whose rules differ from its own.
func (f *Fleet) Members() (self Member, differing []Member) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.self, f.differing
}

func (f *Fleet) round(ctx context.Context, _ *policy.Config) time.Duration {
	// A failure is no warning: a proxy without rules needs no credentials of its own, and an outage is reported elsewhere.
	if err := f.announce(ctx); err != nil {
		f.log.Debug("cannot compare rules with the other proxies", "error", err)
	}
	return announcePause
}

func (f *Fleet) announce(ctx context.Context) error {
	f.mu.Lock()
	self, hasRules, known := f.self, f.hasRules, f.differing
	f.mu.Unlock()
	description, _ := json.Marshal(self)
	others, err := f.redis.Own(0).Eval(ctx, script.Clock+announceLua, []string{key}, f.id, description, memberLife.Milliseconds(), hasRules).StringSlice()
	if err != nil {
		return err
	}
	slices.Sort(others)
	var differing []Member
	for _, text := range others {
		var other Member
		if json.Unmarshal([]byte(text), &other) != nil || other.RulesHash == self.RulesHash {
			continue
		}
		differing = append(differing, other)
		if !slices.Contains(known, other) {
			f.log.Warn("another proxy on this Redis has different rules; a delete through one that lacks a rule can leave a stale value",
				"other", other.Instance, "other_version", other.Version, "other_rules_hash", other.RulesHash, "rules_hash", self.RulesHash)
		}
	}
	if known != nil && differing == nil {
		f.log.Info("all proxies on this Redis have the same rules again")
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.differing = differing
	return nil
}
