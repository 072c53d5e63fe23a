// Package derived follows the entries of invalidate_on that have a query. It has the database derive ordinary entries
// from each, gives those to the driver's feed, and does so again after a migration.
package derived

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

var errNoTables = errors.New("no query reads a table whose changes can be followed: remove invalidate_on, or add an entry that names one")

type derivingFeed interface {
	backend.Feed
	backend.Deriver
}

// Feed is a [backend.Feed] for triggers of which some have a query.
type Feed struct {
	driver  backend.Driver
	source  *policy.Source
	written []backend.Trigger // those that name a table
	lineage string
	log     *slog.Logger
	// deriver has a connection of its own, so that a query that waits for a migration holds up no change.
	deriver derivingFeed

	latest atomic.Pointer[state] // written by the watcher while there is a stream
	inner  backend.Feed          // the driver's feed of the entries; nil until there are any
	built  *state                // the state whose entries inner follows
}

// state is what has been derived from all the queries at one time. It is replaced whole, and never changed.
type state struct {
	queries []Query
	digests string // of the queries, with commas between
}

// NewFeed returns the driver's own feed unless a trigger has a query. It returns nil if the driver's feed cannot do what is asked.
func NewFeed(driver backend.Driver, source *policy.Source, triggers []backend.Trigger, log *slog.Logger) backend.Feed {
	f := &Feed{driver: driver, source: source, log: log.With("source", source.Name)}
	var queries []Query
	var names []string
	for _, t := range triggers {
		if t.Query == nil {
			f.written, names = append(f.written, t), append(names, t.Table)
		} else {
			queries, names = append(queries, Query{Trigger: t}), append(names, t.Query.SQL)
		}
	}
	if queries == nil {
		return driver.Feed(source, triggers)
	}
	var derives bool
	if f.deriver, derives = driver.Feed(source, nil).(derivingFeed); !derives {
		return nil
	}
	slices.Sort(names)
	f.lineage = strings.Join(slices.Compact(names), "\x00")
	f.latest.Store(&state{queries: queries})
	return f
}

// Queries returns what is known of each query. Any goroutine may call it.
func (f *Feed) Queries() []Query { return f.latest.Load().queries }

// Problem says which queries have failed for good. The others are followed all the same. Any goroutine may call it.
func (f *Feed) Problem() (problem error) {
	for _, q := range f.Queries() {
		if q.failed() {
			problem = errors.Join(problem, q.err)
		}
	}
	return problem
}

// refresh derives every query again. It fails only if a query has never had entries, and its error may be temporary.
func (f *Feed) refresh(ctx context.Context) error {
	queries := slices.Clone(f.Queries())
	var digests []string
	var passing error
	for i, before := range queries {
		if passing == nil {
			queries[i] = before.after(Derive(ctx, f.deriver, before.Trigger))
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		q := queries[i]
		if passing == nil && q.Result == nil && !q.failed() {
			passing = q.err
		}
		f.tell(before, q)
		digests = append(digests, q.digest())
	}
	f.latest.Store(&state{queries, strings.Join(digests, ",")})
	return passing
}

// tell logs what has changed about a query since it was last derived.
func (f *Feed) tell(before, q Query) {
	if q.err != nil && (before.err == nil || q.failed() && before.err.Error() != q.err.Error()) {
		f.log.Warn("the entries of a rule cannot be derived", "error", q.err)
	}
	if q.err != nil || q.digest() == before.digest() {
		return
	}
	f.log.Info("the entries of a rule are derived", "rule", q.Rule.Name, "entries", q.Result.YAML())
	for _, warning := range q.Result.Warnings() {
		if before.Result == nil || !slices.Contains(before.Result.Warnings(), warning) {
			f.log.Warn("a rule is not followed exactly", "rule", q.Rule.Name, "cause", warning)
		}
	}
}

// build makes inner follow the latest entries.
func (f *Feed) build() error {
	latest := f.latest.Load()
	if f.inner != nil && f.built.digests == latest.digests {
		return nil
	}
	triggers := slices.Clone(f.written)
	for _, q := range latest.queries {
		for i := 0; q.Result != nil && i < len(q.Result.Entries); i++ {
			triggers = append(triggers, backend.Trigger{Trigger: q.Result.Entries[i].Trigger, Rule: q.Rule, Views: q.Result.views})
		}
	}
	if len(triggers) == 0 {
		return cmp.Or(f.Problem(), errNoTables)
	}
	for i := range triggers {
		triggers[i].Lineage = f.lineage
	}
	if f.inner != nil {
		f.inner.Close()
	}
	f.inner, f.built = f.driver.Feed(f.source, triggers), latest
	return nil
}

// Verify implements [backend.Feed]. It first derives the entries, unless Follow has done so.
func (f *Feed) Verify(ctx context.Context) (warnings []string, err error) {
	if f.inner == nil {
		if err := f.refresh(ctx); err != nil {
			return nil, err
		}
		if err := f.build(); err != nil {
			return nil, err
		}
	}
	warnings, err = f.inner.Verify(ctx)
	return warnings, errors.Join(f.Problem(), err)
}

// Follow implements [backend.Feed]. Its stream first outdates each rule whose entries or definitions have changed since the position.
func (f *Feed) Follow(ctx context.Context, group string, after backend.Position) (backend.Stream, error) {
	// Only the proxy that is about to follow needs the latest entries.
	failing := slices.ContainsFunc(f.Queries(), func(q Query) bool { return q.err != nil })
	if bystander, can := f.inner.(backend.Bystander); can && !failing && bystander.Followed(ctx, group) {
		return nil, backend.ErrFollowed
	}
	err := f.refresh(ctx)
	f.deriver.Close() // The watcher connects anew, and so to the server that the stream is from.
	if err != nil {
		return nil, err
	}
	// A feed that has a position goes on for its other rules if a query is refused. A new feed does not start,
	// so that after a reload it does not displace a feed that works.
	if problem := f.Problem(); problem != nil && after == "" && f.inner == nil {
		return nil, problem
	}
	if err := f.build(); err != nil {
		return nil, err
	}
	from, digests := splitPosition(after)
	inner, err := f.inner.Follow(ctx, group, from)
	if err != nil {
		return nil, err
	}
	return f.newStream(inner, digests), nil
}

// Derive implements [backend.Deriver]. It must not be called while there is a stream.
func (f *Feed) Derive(ctx context.Context, query policy.Query, params []backend.Param) (backend.Derivation, error) {
	return f.deriver.Derive(ctx, query, params)
}

// Remove implements [backend.Remover].
func (f *Feed) Remove(ctx context.Context, group string) error {
	if remover, creates := f.inner.(backend.Remover); creates {
		return remover.Remove(ctx, group)
	}
	return nil
}

// Close implements [backend.Feed].
func (f *Feed) Close() {
	f.deriver.Close()
	if f.inner != nil {
		f.inner.Close()
	}
}
