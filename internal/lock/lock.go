// Package lock adds locks that only their owner can extend or release, with
// fencing tokens, waiting and renewal.
package lock

import (
	_ "embed"
	"log/slog"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/script"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

var (
	//go:embed grant.lua
	grantLua string
	//go:embed holder.lua
	holderLua string
	//go:embed owner_only.lua
	ownerOnlyLua string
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
	//go:embed lapse.lua
	lapseLua string
	//go:embed relist.lua
	relistLua string
)

var (
	acquiring = newScript("lock.acquire", "GET SET", "PEXPIREAT", "", acquireLua)
	extending = newScript("lock.extend", "GET SET", "PEXPIREAT", ownerOnlyLua, extendLua)
	renewing  = newScript("lock.renew", "GET SET", "PEXPIREAT", ownerOnlyLua, renewLua)
	releasing = newScript("lock.release", "GET DEL", "DEL", ownerOnlyLua, releaseLua)
	lapsing   = script.New("lock.lapse", "", "TIME GET SET PTTL DEL", script.Commit, script.Clock, grantLua, lapseLua)
	settingNX = script.NewCommand("SETNX")
)

// newScript joins a lock script. guard runs before the clock is read, and may be empty.
func newScript(name, plain, calls, guard, body string) *script.Action {
	return script.New(name, plain, "TIME GET SET PEXPIRETIME "+calls, script.Commit, holderLua, guard, script.Clock, grantLua, stateLua, body)
}

// Needs returns the commands that a lock rule needs of Redis.
func Needs(settings *policy.Lock) []string {
	needs := script.Calls(acquiring, extending, renewing, releasing)
	if settings.Replicas > 0 {
		needs = append(needs, "WAIT")
	}
	return needs
}

// Locks is the feature. It holds the waiters and watchdogs, which outlive a change of rules.
type Locks struct {
	redis    *upstream.Redis
	runner   *script.Runner
	log      *slog.Logger
	warnings stats.Throttle
	metrics  func(rule string) ruleMetrics
	tasks    *feature.Tasks

	rules     atomic.Pointer[script.Rules[rule]]
	hasRule   atomic.Bool
	stopping  atomic.Bool
	pins      *pins
	queues    *queues
	watchdogs watchdogs
	waitPool  waitPool
}

type rule struct {
	*Locks
	policy.Lock
	stats ruleMetrics
}

// New returns the feature with no rules.
func New(env feature.Env) *Locks {
	tasks, runner := feature.NewTasks(), script.NewRunner(env)
	return &Locks{
		redis:     env.Redis,
		runner:    runner,
		log:       env.Log,
		metrics:   newMetrics(env.Metrics),
		tasks:     tasks,
		pins:      newPins(runner, env.Log, tasks),
		queues:    newQueues(env.Redis, tasks),
		watchdogs: watchdogs{running: map[lockKey]*watchdog{}},
		waitPool:  waitPool{idle: map[slotRange][]*upstream.Conn{}},
	}
}

// Configure implements feature.Service.
func (l *Locks) Configure(cfg *policy.Config, _ *source.Set) {
	build := func(r *policy.Rule) *rule { return &rule{l, *r.Lock, l.metrics(r.Name)} }
	l.rules.Store(script.NewRules(cfg, policy.Locking, build, &rule{l, policy.DefaultLock, l.metrics("")}))
	l.hasRule.Store(slices.ContainsFunc(cfg.Rules, func(r *policy.Rule) bool { return r.Kind == policy.Locking }))
}

// Stop says that the proxy is about to disconnect its clients, so a connection that ends no longer means that its holder has left.
func (l *Locks) Stop() { l.stopping.Store(true) }

// Close implements feature.Service. Locks that are held last until their leases end.
func (l *Locks) Close() {
	l.tasks.Close()
	l.pins.list()
	l.waitPool.close()
}

var commands = []script.Command[rule]{
	{Name: "lock.acquire", MinArgs: 3, MaxArgs: 8, Run: (*rule).acquire},
	{Name: "lock.extend", MinArgs: 3, MaxArgs: 5, Run: (*rule).extend},
	{Name: "lock.release", MinArgs: 3, MaxArgs: 3, Run: (*rule).release},
}

// Handle implements feature.Feature.
func (l *Locks) Handle(c feature.Client, cmd *feature.Command) bool {
	switch name := cmd.Spec.Name; {
	case !cmd.Spec.Is(command.Write):
		return false
	case name == "":
		return l.rules.Load().Handle(c, cmd, commands)
	case name == "set" || name == "setnx":
		return l.hasRule.Load() && l.addExpiry(c, cmd)
	}
	return l.queues.anyWaiting() && l.followRelease(c, cmd)
}

// lockKey is a lock's key with its database.
type lockKey struct {
	db  int
	key string
}

func grantOf(key string) string { return command.Companion("lock", []byte(key)) }

// channel returns where the lock's releases are announced.
func (n lockKey) channel() string {
	return command.ReservedPrefix + "lock:" + strconv.Itoa(n.db) + ":" + n.key
}
