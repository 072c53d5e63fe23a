// Package source runs the statements of rules on their sources, within each source's limits. It queues
// loads, shares max_concurrent among rules, joins loads into batches, and stops trying while they keep failing.
//
// A source has max_concurrent permits, and a query holds one while it runs. The manual calls a permit a turn.
package source

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/mysql"
	"github.com/cacheproxy/cacheproxy/backend/postgres"
	"github.com/cacheproxy/cacheproxy/backend/sqlite"
	"github.com/cacheproxy/cacheproxy/internal/changefeed/derived"
	"github.com/cacheproxy/cacheproxy/policy"
)

var builtInDrivers = map[policy.Driver]backend.Driver{
	policy.Postgres: postgres.Driver{},
	policy.MySQL:    mysql.Driver{},
	policy.SQLite:   sqlite.Driver{},
}

// Registry holds what outlasts a reload: each source's limit, connections and counters.
// Open, Activate and Close must not run at the same time.
type Registry struct {
	custom   map[string]backend.Loader
	drivers  map[policy.Driver]backend.Driver
	log      *slog.Logger
	lifetime context.Context
	stop     context.CancelCauseFunc
	byName   map[string]*state // of every source that any configuration has had
	outdated *mailbox

	stopWatching context.CancelFunc // of the sources in force
	watching     sync.WaitGroup
}

// state is the part of a source that outlasts a reload. Configurations share it by the source's name.
type state struct {
	loads   *permits
	checks  *permits // one permit for health checks, so that a busy source does not look like a dead one
	pool    *pool    // of the latest configuration that had the source; nil for a custom one
	servers *servers

	queued            atomic.Int64
	queries, rejected atomic.Uint64
	answers           atomic.Uint64 // counts the queries of loads that got a result or an error, and did not time out
}

// NewRegistry takes the Loader of each custom source, by name, and the drivers that replace built-in ones.
func NewRegistry(custom map[string]backend.Loader, drivers map[policy.Driver]backend.Driver, log *slog.Logger) *Registry {
	r := &Registry{custom: custom, drivers: maps.Clone(builtInDrivers), log: log, byName: map[string]*state{}}
	maps.Copy(r.drivers, drivers)
	r.outdated, r.stopWatching = &mailbox{ready: make(chan struct{}, 1)}, func() {}
	r.lifetime, r.stop = context.WithCancelCause(context.Background())
	return r
}

// Open readies the sources of cfg, and changes nothing for the configuration in force.
// Connections are made when they are first needed, so Open succeeds while a database is down.
func (r *Registry) Open(cfg *policy.Config) (*Set, error) {
	sources := map[string]*source{}
	var problems []error
	for _, name := range slices.Sorted(maps.Keys(cfg.Sources)) {
		var err error
		if sources[name], err = r.openSource(cfg.Sources[name]); err != nil {
			problems = append(problems, &sourceError{name, err})
		}
	}
	for _, name := range slices.Sorted(maps.Keys(r.custom)) {
		if settings := cfg.Sources[name]; settings == nil || settings.Driver != policy.Custom {
			problems = append(problems, &sourceError{name, errors.New("it has a Loader, but the configuration does not give it custom: true")})
		}
	}
	feeds := map[string]backend.Feed{}
	for settings, triggers := range triggersBySource(cfg) {
		if feeds[settings.Name] = derived.NewFeed(r.drivers[settings.Driver], settings, triggers, r.log); feeds[settings.Name] == nil {
			problems = append(problems, &sourceError{settings.Name, errors.New("invalidate_on names it, but its driver has no feed, or one that cannot derive entries from a query")})
		}
	}
	if len(problems) > 0 {
		return nil, errors.Join(problems...)
	}
	return newSet(cfg, sources, feeds, r.outdated), nil
}

func triggersBySource(cfg *policy.Config) map[*policy.Source][]backend.Trigger {
	triggers := map[*policy.Source][]backend.Trigger{}
	for _, rule := range cfg.Rules {
		for _, t := range rule.InvalidateOn {
			triggers[t.Source] = append(triggers[t.Source], backend.Trigger{Trigger: t, Rule: rule})
		}
	}
	return triggers
}

func (r *Registry) openSource(settings *policy.Source) (_ *source, err error) {
	shared := r.byName[settings.Name]
	if shared == nil {
		shared = &state{loads: newPermits(settings.MaxConcurrent), checks: newPermits(1), servers: newServers(settings.Name, r.log, r.outdated)}
		r.byName[settings.Name] = shared
	}
	src := &source{settings: settings, shared: shared, lifetime: r.lifetime, log: r.log}
	src.timedOut = timeoutError(fmt.Sprintf("timed out after %v waiting for an answer", settings.Timeout))
	if settings.Driver == policy.Custom {
		if src.custom = r.custom[settings.Name]; src.custom == nil {
			err = errors.New("it is custom, but the program has given no Loader for it")
		}
		return src, err
	}
	// The dialer is new even for a pool that stays, because the certificates that the URL names may be.
	src.driver = r.drivers[settings.Driver]
	src.dial, err = src.driver.Dialer(settings)
	if src.pool = shared.pool; src.pool == nil || src.pool.url != settings.URL || src.pool.timeout != settings.Timeout {
		src.pool = &pool{url: settings.URL, timeout: settings.Timeout, servers: shared.servers}
	}
	return src, err
}

// Activate puts the limits of a set in force. The sets before it go on working for whoever still uses them, such as a
// transaction that was queued before a reload. They count against the new limits, and keep no idle connection of their own.
func (r *Registry) Activate(set *Set) {
	r.stopWatching()
	inForce, stop := context.WithCancel(r.lifetime)
	r.stopWatching = stop
	for name, shared := range r.byName {
		src := set.sources[name]
		if shared.pool != nil && (src == nil || src.pool != shared.pool) {
			shared.pool.keepIdle(0)
		}
		if src == nil {
			continue
		}
		shared.loads.configure(src.settings.MaxConcurrent, src.shares)
		if shared.pool = src.pool; src.pool != nil {
			src.pool.dial.Store(&src.dial)
			src.pool.keepIdle(src.settings.MaxConcurrent + 1) // one is for health checks
			r.watching.Go(func() { src.watch(inForce) })
		}
	}
}

// Close fails the loads that are running, cancels their queries, and closes every connection.
// It does not wait for custom Loaders.
func (r *Registry) Close() {
	r.stop(errClosed)
	r.watching.Wait()
	var closing sync.WaitGroup
	for _, shared := range r.byName {
		if shared.pool != nil {
			closing.Go(func() {
				shared.loads.drain()
				shared.checks.drain()
				shared.pool.keepIdle(0)
			})
		}
	}
	closing.Wait()
}
