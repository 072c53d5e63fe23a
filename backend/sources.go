package backend

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/cacheproxy/cacheproxy/policy"
)

var errClosed = errors.New("closed")

// Sources is every source of a configuration. It is safe for concurrent use.
type Sources struct {
	byName map[string]*source
	stop   context.CancelFunc
}

// source has either a pool or a custom loader.
type source struct {
	pool   *pool
	custom Loader
	loads  *gate
	checks *gate // apart from loads, so that a busy source does not look like a dead one
}

// Open readies the sources of cfg. custom holds the Loader of each custom source, by name.
// Connections are made when they are first needed, so Open succeeds while a database is down.
func Open(cfg *policy.Config, custom map[string]Loader) (*Sources, error) {
	lifetime, stop := context.WithCancel(context.Background())
	s := &Sources{byName: map[string]*source{}, stop: stop}
	var problems []error
	for _, name := range slices.Sorted(maps.Keys(cfg.Sources)) {
		settings := cfg.Sources[name]
		newGate := func(size int) *gate {
			return &gate{settings: settings, lifetime: lifetime, size: size, slots: semaphore.NewWeighted(int64(size))}
		}
		src := &source{custom: custom[name], loads: newGate(settings.MaxConcurrent), checks: newGate(1)}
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
	return s, nil
}

// Loader returns the loader of a read-through rule of the configuration. It keeps to the
// source's max_concurrent and timeout, and turns a panic into an error. A timeout is a
// [context.DeadlineExceeded]. Every error but [ErrNotFound] is one line that names the source.
func (s *Sources) Loader(rule *policy.Rule) Loader {
	src := s.byName[rule.Load.Source.Name]
	loader := src.custom
	if src.pool != nil {
		loader = sqlLoader{src.pool, rule.Load}
	}
	return LoaderFunc(func(ctx context.Context, req Request) (Value, error) {
		var value Value
		err := src.loads.run(ctx, func(ctx context.Context) (err error) {
			value, err = loader.Load(ctx, req)
			return err
		})
		if err != nil {
			return Value{}, err // the load may still be running, and about to write value
		}
		return value, nil
	})
}

// Ping reports whether a source answers. A custom source always does.
func (s *Sources) Ping(ctx context.Context, name string) error {
	return s.check(ctx, name, func(ctx context.Context, conn connection) error { return conn.ping(ctx) })
}

// Prepare has the database check the query of a rule, if it has one, without running it.
func (s *Sources) Prepare(ctx context.Context, rule *policy.Rule) error {
	if rule.Load == nil {
		return nil
	}
	return s.check(ctx, rule.Load.Source.Name, func(ctx context.Context, conn connection) error {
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
	return src.checks.run(ctx, func(ctx context.Context) error { return src.pool.use(ctx, do) })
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
				src.checks.drain()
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
	var rows *result
	err := l.pool.use(ctx, func(ctx context.Context, conn connection) error {
		rows = newResult(l.load.As)
		return conn.query(ctx, l.load.Query, req, rows)
	})
	if err != nil {
		return Value{}, err
	}
	return rows.value()
}

// arguments returns the parameter for each placeholder of a statement.
func (r Request) arguments(names []string) ([]policy.Arg, error) {
	args := make([]policy.Arg, len(names))
	for i, name := range names {
		if args[i] = r.Arg(name); args[i].Name == "" {
			return nil, fmt.Errorf("the request has no value for :%s", name)
		}
	}
	return args, nil
}
