// Package lock adds locks that only their owner can extend or release, with
// fencing tokens, waiting and renewal.
package lock

import (
	_ "embed"
	"log/slog"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/recipe"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wire"
	"github.com/cacheproxy/cacheproxy/policy"
)

var (
	//go:embed state.lua
	stateLua string
	//go:embed acquire.lua
	acquireLua string
	//go:embed extend.lua
	extendLua string
	//go:embed renew.lua
	renewLua string
	//go:embed release.lua
	releaseLua string
)

// Locks is the feature. What outlives a change of rules lives here.
type Locks struct {
	redis       *upstream.Redis
	runner      recipe.Runner
	vigil       *wire.Vigil
	log         *slog.Logger
	lastWarning stats.Throttle
	metrics     *metrics
	tasks       *feature.Tasks

	acquiring, extending, renewing, releasing, settingNX *recipe.Action

	rules     atomic.Pointer[recipe.Rules[rule]]
	ruled     atomic.Bool // there is a lock rule
	queues    *queues
	watchdogs watchdogs
	spares    spares
}

type rule struct {
	*Locks
	policy.Lock
	stats ruleMetrics
}

// New returns the feature with no rules.
func New(env feature.Env) *Locks {
	script := func(body string, plain ...string) *recipe.Action {
		return recipe.NewScript(plain, recipe.Commit, recipe.Clock, stateLua, body)
	}
	tasks := feature.NewTasks()
	return &Locks{
		redis:     env.Redis,
		runner:    recipe.Runner{Redis: env.Redis},
		vigil:     env.Vigil,
		log:       env.Log,
		metrics:   newMetrics(env.Metrics),
		tasks:     tasks,
		acquiring: script(acquireLua, "GET", "SET"),
		extending: script(extendLua, "GET", "SET"),
		renewing:  script(renewLua, "GET", "SET"),
		releasing: script(releaseLua, "GET", "DEL"),
		settingNX: recipe.NewAction("SETNX"),
		queues:    newQueues(env.Redis, tasks),
		watchdogs: watchdogs{running: map[name]*watchdog{}},
		spares:    spares{idle: map[stripe][]*upstream.Conn{}},
	}
}

// Configure implements feature.Feature.
func (l *Locks) Configure(cfg *policy.Config, _ *backend.Sources) {
	build := func(r *policy.Rule) *rule { return &rule{l, *r.Lock, l.metrics.forRule(r.Name)} }
	l.rules.Store(recipe.NewRules(cfg, policy.Locking, build, &rule{l, policy.DefaultLock, l.metrics.forRule("")}))
	l.ruled.Store(slices.ContainsFunc(cfg.Rules, func(r *policy.Rule) bool { return r.Kind == policy.Locking }))
}

// Close implements feature.Feature. Locks that are held last until their leases end.
func (l *Locks) Close() {
	l.tasks.Close()
	l.spares.close()
}

var commands = []recipe.Command[rule]{
	{Name: "lock.acquire", Least: 3, Most: 8, Run: (*rule).acquire},
	{Name: "lock.extend", Least: 3, Most: 5, Run: (*rule).extend},
	{Name: "lock.release", Least: 3, Most: 3, Run: (*rule).release},
}

// Handle implements feature.Feature.
func (l *Locks) Handle(c feature.Client, cmd *feature.Command) bool {
	switch name := cmd.Spec.Name; {
	case !cmd.Spec.Is(command.Write):
		return false
	case name == "":
		return l.rules.Load().Handle(c, cmd, commands)
	case name == "set" || name == "setnx":
		return l.ruled.Load() && l.limitSetNX(c, cmd)
	}
	return l.queues.any() && l.followRelease(c, cmd)
}

// warn logs at most once a second. It names neither key nor owner, which may be secrets.
func (l *Locks) warn(message string, cause []byte) {
	if l.lastWarning.Allow() {
		l.log.Warn(message, "error", string(cause))
	}
}

// name is a lock's key with its database.
type name struct {
	db  int
	key string
}

// keys returns the lock's key and its grant's.
func (n name) keys() []string { return []string{n.key, command.Companion("lock", []byte(n.key))} }

// channel is where the lock's releases are announced.
func (n name) channel() string {
	return command.ReservedPrefix + "lock:" + strconv.Itoa(n.db) + ":" + n.key
}
