package maintain

import (
	"cmp"
	"context"
	"slices"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/policy"
)

// A sweep takes sweepRate keys a second at most, and one in sweepTurnsDivisor of the source's turns. Readers load
// again no more keys than it has invalidated, so a slow source slows both.
const sweepRate, sweepTurnsDivisor = 500, 4

// sweep is one pass over a family's entries, which invalidates those that the query in force does not give.
type sweep struct {
	Keys
	member member
	rules  family
	owed   int64
	stop   context.CancelFunc
	done   chan struct{}

	workingKey  *job // a key for which the query has given a row, or nil
	invalidated int
	complete    bool
	failure     error // of a key that has been left as it was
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

// judge needs no second look, unlike an audit: to invalidate a key that was only changing costs one load.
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

// hasRow is false for an answer that a query can give even if it fails on every row.
func hasRow(j *job) bool {
	none := noRow
	if j.rule.Load.As == policy.Rows {
		none = contentOf(policy.Rows, backend.Value{Bytes: []byte("[]")})
	}
	return !j.Source.Equal(none)
}

// invalidate takes a key that has failed only if the query still gives a row for another.
// A mistake in the new query, or a source that is down, must not empty the cache.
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
