package maintain

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// DefaultSettle is how long the delete of a key may lag behind the change of its row.
	DefaultSettle = 2 * time.Second
	// unstableAfter is how many different answers in a row make a key Unstable.
	unstableAfter = 3
	// maxSuspects bounds the keys that differed once, and wait to be compared again.
	maxSuspects = 5000
)

// AuditOptions say how to audit.
type AuditOptions struct {
	Rate   int           // keys a second, repeated comparisons included
	Settle time.Duration // how long a difference must last
	Repair bool          // invalidate the stale keys, and their also_invalidate
}

// Audit compares the values and negative entries of the read-through keys that match a Redis glob with their sources.
func (k Keys) Audit(ctx context.Context, db int, glob string, options AuditOptions, report func(Result)) error {
	if !k.canMatch(db, glob, func(kind policy.Kind) bool { return kind == policy.ReadThrough }) {
		return errors.New("no key of a read-through rule in this database can match the pattern, and only those have a query to compare with")
	}
	pace := k.newPacer(options.Rate, 1)
	var suspects []*job // in the order in which they are due
	compare := func(jobs []*job) error {
		err := pace.each(ctx, jobs, func(j *job) { k.compare(ctx, j, options) }, report)
		suspects = append(suspects, slices.DeleteFunc(jobs, func(j *job) bool { return j.Outcome != "" })...)
		return err
	}
	// recheck compares again the suspects that are due. If more than limit suspects remain, it waits for those too.
	recheck := func(limit int) error {
		for {
			n, now := 0, time.Now()
			for n < min(len(suspects), pace.burst()) && (len(suspects) > limit || !suspects[n].recheck.After(now)) {
				n++
			}
			if n == 0 {
				return nil
			}
			due := slices.Clone(suspects[:n])
			suspects = suspects[len(due):]
			if err := sleepUntil(ctx, due[len(due)-1].recheck); err != nil {
				return err
			}
			if err := compare(due); err != nil {
				return err
			}
		}
	}

	// A page can have few keys that match, so they are gathered into bursts.
	var fresh []*job
	err := k.matching(ctx, db, glob, func(keys []string, _ bool) error {
		for _, key := range keys {
			if rule := k.readThroughRule(db, key); rule != nil {
				fresh = append(fresh, &job{Result: Result{Key: key}, rule: rule})
			}
			if len(fresh) == pace.burst() {
				burst := fresh
				fresh = nil
				if err := compare(burst); err != nil {
					return err
				}
			}
		}
		return recheck(maxSuspects)
	})
	if err != nil {
		return err
	}
	if err := compare(fresh); err != nil {
		return err
	}
	return recheck(0)
}

// compare compares a key's entry with its source once. It leaves the job with no outcome if it must be compared again.
//
// One difference proves nothing, since there is one for a moment during every change:
//
//  1. the application commits a new row;
//  2. the audit reads the old entry, and the new row;
//  3. the application, or the change feed, deletes the key.
//
// So a key is stale only if, after the settling time, the source still gives that row and the entry has not been rewritten.
func (k Keys) compare(ctx context.Context, j *job, options AuditOptions) {
	first := j.answers == 0
	if first && !k.readEntry(ctx, j) {
		return
	}
	answer, err := k.Query(ctx, j.rule, j.Key)
	if err != nil {
		j.fail(err)
		return
	}
	if answer.Equal(j.entry.Content) {
		j.Outcome = Same
		return
	}
	if !first && !k.readEntry(ctx, j) {
		return
	}
	if first || !answer.Equal(j.Source) {
		j.Cached, j.Source, j.recheck = j.entry.Content, answer, time.Now().Add(options.Settle)
		if j.answers++; j.answers == unstableAfter {
			j.Outcome = Unstable
		}
		return
	}
	j.Outcome = Stale
	if options.Repair {
		if err := k.cache.Invalidate(ctx, j.rule.DB, []string{j.Key}); err != nil {
			j.Err = fmt.Errorf("not repaired: %w", err)
		}
	}
}

// readEntry reads a key's entry into the job. It reports whether there is one, and that it has not changed since any earlier read. If
// it reports false, it has set the job's outcome.
func (k Keys) readEntry(ctx context.Context, j *job) bool {
	entry, err := k.Inspect(ctx, j.rule.DB, j.Key)
	switch {
	case err != nil:
		j.fail(err)
	case !entry.HasValue && !entry.Negative, j.answers > 0 && (entry.deadline != j.entry.deadline || !entry.Content.Equal(j.entry.Content)):
		j.Outcome = Changing
	}
	j.entry = entry
	return j.Outcome == ""
}
