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
	// After maxFailures failed questions in a row about a query that the database accepts, the answer is "not by bytes".
	// Fewer failures could come of a migration's lock.
	maxFailures = 3
	// A Judge connects anew this often, since a source's name may have moved to a server with other definitions.
	judgeConnectionLife = time.Minute
)

// A Judge asks the sources whether rules' queries compare their text parameters byte by byte. If so, name:ada and
// name:ADA never load one row, and the rule needs no index of spellings. It keeps a connection to each source that has a feed.
type Judge struct {
	set       *Set
	feeds     map[*policy.Source]backend.Feed
	failures  map[*policy.Query]int
	connected time.Time
}

// byteComparer is a [backend.Conn] that can answer the question itself, for a database with no [backend.Deriver].
type byteComparer interface {
	ComparesBytes(ctx context.Context, query policy.Query) (bool, error)
}

// NewJudge returns a Judge for one goroutine, which closes it.
func (s *Set) NewJudge() *Judge {
	return &Judge{set: s, feeds: map[*policy.Source]backend.Feed{}, failures: map[*policy.Query]int{}}
}

// ComparesBytes reports whether all the rule's queries compare bytes. It reports false for a query that the database
// accepts but cannot analyze. It returns an error if the query cannot be run, as while the source is down.
// Nothing new is cached then, so the caller can keep its last answer.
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
	// A replaced driver may override only Dialer, and its Feed would then fail to log in. So its Feed is used only if the
	// source has a feed anyway.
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
