package backend

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/policy"
)

var errClosed = errors.New("closed")

// Sources is every source of a configuration. It is safe for concurrent use.
type Sources struct {
	byName    map[string]*source
	lanes     map[*policy.Rule]*lane
	recorders map[*policy.Rule]*Recorder
	stop      context.CancelFunc
}

// source has either a pool or a custom loader.
type source struct {
	pool   *pool
	custom Loader
	loads  *slots
	lanes  []*lane
	checks gate // apart from loads, so that a busy source does not look like a dead one
}

// Open readies the sources of cfg. custom holds the Loader of each custom source, by name.
// Connections are made when they are first needed, so Open succeeds while a database is down.
func Open(cfg *policy.Config, custom map[string]Loader) (*Sources, error) {
	lifetime, stop := context.WithCancel(context.Background())
	s := &Sources{byName: map[string]*source{}, lanes: map[*policy.Rule]*lane{}, recorders: map[*policy.Rule]*Recorder{}, stop: stop}
	var problems []error
	for _, name := range slices.Sorted(maps.Keys(cfg.Sources)) {
		settings := cfg.Sources[name]
		src := &source{custom: custom[name], loads: newSlots(settings.MaxConcurrent), checks: gate{settings, lifetime, newSlots(1).newShare()}}
		var err error
		if settings.Driver != policy.Custom {
			src.pool, err = newPool(settings)
		} else if src.custom == nil {
			err = errors.New("it is custom, but the program has given no Loader for it")
		}
		if err != nil {
			problems = append(problems, &sourceError{name, err})
		}
		s.byName[name] = src
	}
	for _, name := range slices.Sorted(maps.Keys(custom)) {
		if settings := cfg.Sources[name]; settings == nil || settings.Driver != policy.Custom {
			problems = append(problems, &sourceError{name, errors.New("it has a Loader, but the configuration does not give it custom: true")})
		}
	}
	if len(problems) > 0 {
		stop()
		return nil, errors.Join(problems...)
	}
	for _, rule := range cfg.Rules {
		if rule.Load != nil {
			s.lanes[rule] = s.byName[rule.Load.Source.Name].addLane(lifetime, rule)
		}
		if record := rule.Record(); record != nil {
			src := s.byName[record.Source.Name]
			s.recorders[rule] = &Recorder{gate{record.Source, lifetime, src.loads.newShare()}, src.pool, rule}
		}
	}
	return s, nil
}

func (src *source) addLane(lifetime context.Context, rule *policy.Rule) *lane {
	l := &lane{gate: gate{rule.Load.Source, lifetime, src.loads.newShare()}, breaker: newBreaker()}
	if src.pool != nil {
		l.loader = sqlLoader{src.pool, rule.Load}
	} else {
		l.loader = &customLoader{Loader: src.custom}
	}
	if rule.Load.BatchQuery != nil {
		l.batcher = &batcher{lane: l, query: newBatchQuery(src.pool, rule)}
	}
	src.lanes = append(src.lanes, l)
	return l
}

// Loader returns the loader of a read-through rule of the configuration given to [Open]. It keeps
// to the source's limits, joins concurrent loads if the rule has a batch_query, and turns a panic
// into an error. The query that answers a load begins after Load was called. Loads of one key may
// share the memory of their Value.
//
// A timeout is a [context.DeadlineExceeded]. Every error but [ErrNotFound] is one line that names
// the source.
func (s *Sources) Loader(rule *policy.Rule) Loader { return s.lanes[rule] }

// SourceStats is what a source is doing, and has done since [Open].
type SourceStats struct {
	Name        string
	Running     int    // queries that hold one of max_concurrent's slots
	Queued      int    // loads whose query has not begun
	BreakerOpen bool   // for at least one of its rules
	Queries     uint64 // sent or attempted; a batch is one
	Rejected    uint64 // loads refused by a full queue or an open breaker
}

// Stats returns the figures of every source, in the order of their names.
func (s *Sources) Stats() []SourceStats {
	var all []SourceStats
	for _, name := range slices.Sorted(maps.Keys(s.byName)) {
		src := s.byName[name]
		stats := SourceStats{Name: name, Running: src.loads.running()}
		for _, l := range src.lanes {
			stats.Queued += int(l.queued.Load())
			stats.BreakerOpen = stats.BreakerOpen || l.breaker.check() != nil
			stats.Queries += l.queries.Load()
			stats.Rejected += l.rejected.Load()
		}
		all = append(all, stats)
	}
	return all
}

// Ping reports whether a source answers. A custom source always does.
func (s *Sources) Ping(ctx context.Context, name string) error {
	return s.check(ctx, name, func(ctx context.Context, conn connection) error { return conn.ping(ctx) })
}

// Prepare has the database check the query of a rule, if it has one, without running it. With a
// batch_query it also compares the two, for which MySQL and SQLite run them with NULL for the key.
func (s *Sources) Prepare(ctx context.Context, rule *policy.Rule) error {
	if record := rule.Record(); record != nil {
		return s.check(ctx, record.Source.Name, func(ctx context.Context, conn connection) error {
			return conn.check(ctx, record.Query, new(columnNames))
		})
	}
	if rule.Load == nil {
		return nil
	}
	return s.check(ctx, rule.Load.Source.Name, func(ctx context.Context, conn connection) error {
		if rule.Load.BatchQuery != nil {
			_, err := s.lanes[rule].batcher.query.findLayout(ctx, conn)
			return err
		}
		return conn.check(ctx, rule.Load.Query, newResult(rule.Load.As))
	})
}

func (s *Sources) check(ctx context.Context, name string, do func(context.Context, connection) error) error {
	src, known := s.byName[name]
	if !known {
		return &sourceError{name, errors.New("there is no such source")}
	}
	if src.pool == nil {
		return nil
	}
	return src.checks.timed(ctx, func(ctx context.Context) error {
		return src.checks.run(ctx, func(ctx context.Context) error { return src.pool.use(ctx, do) })
	})
}

// Close fails the loads that are running, cancels their queries, and closes every connection.
// It does not wait for custom Loaders.
func (s *Sources) Close() error {
	s.stop()
	var closing sync.WaitGroup
	for _, src := range s.byName {
		if src.pool != nil {
			closing.Go(func() {
				src.loads.drain()
				src.checks.share.of.drain()
				src.pool.closeIdle()
			})
		}
	}
	closing.Wait()
	return nil
}

type sqlLoader struct {
	pool *pool
	load *policy.Load
}

func (l sqlLoader) Load(ctx context.Context, req Request) (Value, error) {
	s, err := keyStatement(l.load.Query, req)
	if err != nil {
		return Value{}, err
	}
	var rows *result
	err = l.pool.use(ctx, func(ctx context.Context, conn connection) error {
		rows = newResult(l.load.As)
		return conn.query(ctx, s, rows)
	})
	if err != nil {
		return Value{}, err
	}
	return rows.value()
}
