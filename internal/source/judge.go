package source

import (
	"context"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// questionTime bounds a question, so that one source that hangs does not keep the rules of the others waiting for long.
	questionTime = 5 * time.Second
	// A query that runs, but gets no verdict so many times in a row, is taken to have spellings. Fewer could be a migration's lock.
	maxFailures = 3
	// A Judge connects anew this often, since a source's name may have moved to a server with other definitions.
	judgeConnectionLife = time.Minute
)

// A Judge asks the sources whether rules' queries compare their text parameters byte by byte. It keeps a connection to each that has a feed.
type Judge struct {
	set       *Set
	feeds     map[*policy.Source]backend.Feed
	failures  map[*policy.Query]int
	connected time.Time
}

// byteComparer is a [backend.Conn] that can tell, where there is no [backend.Deriver].
type byteComparer interface {
	ComparesBytes(ctx context.Context, query policy.Query) (bool, error)
}

// NewJudge returns a Judge for one goroutine, which closes it.
func (s *Set) NewJudge() *Judge {
	return &Judge{set: s, feeds: map[*policy.Source]backend.Feed{}, failures: map[*policy.Query]int{}}
}

// ComparesBytes reports false for a query that runs but cannot be judged. One that does not run, as while
// its source is down, caches nothing new. That is an error, so that the caller can keep what is cached.
func (j *Judge) ComparesBytes(ctx context.Context, rule *policy.Rule) (bool, error) {
	if time.Since(j.connected) > judgeConnectionLife {
		j.Close()
		j.connected = time.Now()
	}
	for _, t := range rule.MadeOf() {
		byBytes, err := j.ask(ctx, t, backend.ParamsOf(rule))
		if err == nil || !j.runs(ctx, rule, t) {
			j.failures[t.Query] = 0
		} else if j.failures[t.Query]++; j.failures[t.Query] >= maxFailures {
			return false, nil
		}
		if err != nil || !byBytes {
			return false, err
		}
	}
	return true, nil
}

func (j *Judge) runs(ctx context.Context, rule *policy.Rule, t policy.Trigger) bool {
	ctx, cancel := context.WithTimeout(ctx, questionTime)
	defer cancel()
	return j.set.check(ctx, t.Source.Name, func(ctx context.Context, conn backend.Conn) error {
		return conn.Prepare(ctx, nullStatement(rule, *t.Query), new(columnSink))
	}) == nil
}

func (j *Judge) ask(ctx context.Context, t policy.Trigger, params []backend.Param) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, questionTime)
	defer cancel()
	// An embedder's driver that logs in its own way may not do so for a feed, if it has never needed one.
	driver := j.set.sources[t.Source.Name].driver
	if j.feeds[t.Source] == nil && (driver == builtInDrivers[t.Source.Driver] || j.set.feeds[t.Source.Name] != nil) {
		j.feeds[t.Source] = driver.Feed(t.Source, nil)
	}
	if deriver, ok := j.feeds[t.Source].(backend.Deriver); ok {
		d, err := deriver.Derive(ctx, *t.Query, params)
		return !slices.ContainsFunc(params, func(p backend.Param) bool {
			return p.Type == policy.Text && slices.Contains(t.Query.Names(), p.Name) && !slices.Contains(d.ByBytes, p.Name)
		}), err
	}
	var byBytes bool
	err := j.set.check(ctx, t.Source.Name, func(ctx context.Context, conn backend.Conn) (err error) {
		if comparer, ok := conn.(byteComparer); ok {
			byBytes, err = comparer.ComparesBytes(ctx, *t.Query)
		}
		return err
	})
	return err == nil && byBytes, err
}

// Close releases the connections. A later question opens them again.
func (j *Judge) Close() {
	for _, feed := range j.feeds {
		if feed != nil {
			feed.Close()
		}
	}
}
