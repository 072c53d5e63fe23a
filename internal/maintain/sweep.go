package maintain

import (
	"cmp"
	"context"
	"slices"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/policy"
)

// A sweep compares at most sweepRate keys a second, with a quarter of the source's max_concurrent. Readers reload only the keys that
// the sweep has invalidated, so on a slow source their extra loads slow down with the sweep.
const sweepRate, sweepTurnsDivisor = 500, 4

// sweep is one pass over a family's entries. It invalidates those that differ from what the query in force gives.
type sweep struct {
	Keys
	member member
	rules  family
	owed   int64
	stop   context.CancelFunc
	done   chan struct{}

	workingKey  *job // the last key for which the query gave a row, or nil
	invalidated int
	complete    bool
	failure     error // the error of a key that could not be compared, and was left cached
}

func (s *sweep) run(ctx context.Context) error {
	pace, db := s.newPacer(sweepRate, sweepTurnsDivisor), s.member.db
	var prefixes []string
	for _, rule := range s.rules {
		prefixes = append(prefixes, rule.Prefix)
	}
	err := s.matching(ctx, db, store.GlobFor(prefixes), func(keys []string, _ bool) error {
		var jobs []*job
		for _, key := range keys {
			if rule := s.readThroughRule(db, key); slices.Contains(s.rules, rule) {
				jobs = append(jobs, &job{Result: Result{Key: key}, rule: rule})
			}
		}
		for burst := range slices.Chunk(jobs, pace.burst()) {
			if err := pace.each(ctx, burst, func(j *job) { s.judge(ctx, j) }, func(Result) {}); err != nil {
				return err
			}
			if err := s.invalidate(ctx, burst); err != nil {
				return err
			}
		}
		return nil
	})
	err = cmp.Or(err, s.failure)
	s.complete = err == nil
	return err
}

// judge compares a key with its source. Unlike an audit it does so only once, since invalidating a key that was merely being changed
// costs only one load.
func (s *sweep) judge(ctx context.Context, j *job) {
	if !s.readEntry(ctx, j) {
		return
	}
	var err error
	switch j.Source, err = s.Query(ctx, j.rule, j.Key); {
	case err != nil:
		j.fail(err)
	case j.Source.Equal(j.entry.Content):
		j.Outcome = Same
	default:
		j.Outcome = Stale
	}
}

// hasRow reports whether the source gave a row. An empty answer does not show that a query works, since a query that fails on every
// row still gives one.
func hasRow(j *job) bool {
	none := noRow
	if j.rule.Load.As == policy.Rows {
		none = contentOf(policy.Rows, backend.Value{Bytes: []byte("[]")})
	}
	return !j.Source.Equal(none)
}

// invalidate deletes a burst's stale keys. It also deletes those whose query failed, but only if the query still gives a row for
// workingKey: a mistake in the new query, or a source that is down, must not empty the cache.
func (s *sweep) invalidate(ctx context.Context, burst []*job) error {
	var stale, failed []string
	var failure error
	for _, j := range burst {
		switch j.Outcome {
		case Failed:
			failed, failure = append(failed, j.Key), j.Err
		case Stale:
			stale = append(stale, j.Key)
			fallthrough
		case Same:
			if hasRow(j) {
				s.workingKey = j
			}
		default:
		}
	}
	if failed != nil && s.workingKey != nil {
		_, failure = s.Query(ctx, s.workingKey.rule, s.workingKey.Key)
	}
	if failure != nil {
		s.failure = failure
	} else {
		stale = append(stale, failed...)
	}
	s.invalidated += len(stale)
	return s.cache.Invalidate(ctx, s.member.db, stale)
}
