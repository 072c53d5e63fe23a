package cache

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// followPause is the time between tries for a feed's stream.
	followPause = 500 * time.Millisecond
	// A follower that Redis has failed for this long leaves the stream to a proxy that may have a better link.
	redisPatience = 5 * time.Second
	// A stream whose follower has not written to this Redis for so long counts as not followed.
	maxSilence = 15 * time.Second
	// clearPause is the least time between two clears. What arrives meanwhile shares the next.
	clearPause = 100 * time.Millisecond
)

// follower tries for one source's stream and, while it has it, deletes the keys that the changes outdate.
type follower struct {
	set     *ruleset
	feed    backend.Feed
	log     *slog.Logger
	markKey string
	group   string // the mark's, to restore it if Redis loses it
	seen    mark

	mu      sync.Mutex
	problem error
	current *term     // nil unless this proxy has the stream
	heard   time.Time // when any follower was last seen to write the mark
}

func newFollower(s *ruleset, source string, feed backend.Feed) *follower {
	return &follower{
		set: s, feed: feed, log: s.log.With("source", source), markKey: markKey(s.config, source), group: rand.Text(),
		problem: errors.New("starting; a new slot waits for the transactions that are running"), heard: time.Now(),
	}
}

func (f *follower) run(ctx context.Context) {
	defer f.feed.Close()
	for {
		err := f.try(ctx)
		switch {
		case ctx.Err() != nil:
			return
		case errors.Is(err, backend.ErrFeedChanged) || errors.Is(err, errMarkLost):
			f.log.Info("the feed starts again", "cause", err)
		case !errors.Is(err, backend.ErrFollowed):
			f.setProblem(err)
		default:
			f.setProblem(f.silence())
		}
		if !pause(ctx, followPause) {
			return
		}
	}
}

// silence is for the follower's own goroutine, or one that holds mu.
func (f *follower) silence() error {
	if f.current != nil || time.Since(f.heard) < maxSilence {
		return nil
	}
	return fmt.Errorf("no follower reports to this Redis: either a new slot waits for a long transaction, "+
		"or this Redis is a copy of another that has the slot, and %s must be deleted here", f.markKey)
}

func (f *follower) setProblem(problem error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if problem != nil && (f.problem == nil || f.problem.Error() != problem.Error()) {
		f.log.Warn("invalidate_on is not being followed", "error", problem)
	}
	f.problem = problem
}

func (f *follower) setTerm(t *term) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.current, f.heard = t, time.Now()
}

// try follows the stream for as long as it can, and returns why no longer.
func (f *follower) try(ctx context.Context) error {
	if f.silence() != nil {
		f.group = rand.Text() // a mark that has led to no follower is not worth restoring
	}
	last, err := f.readMark()
	if err != nil {
		return err
	}
	if last != f.seen && last.follower != "" {
		f.setTerm(nil)
	}
	f.seen, f.group = last, last.group
	stream, err := f.feed.Follow(ctx, last.group, last.position)
	if err != nil {
		return err
	}
	defer stream.Close()
	t := &term{follower: f, stream: stream, backlog: newBacklog()}
	if t.mark, err = f.writeMark(last, rand.Text(), last.position); err != nil {
		return err
	}
	f.log.Info("this proxy now follows the source's changes")
	if err := f.feed.Verify(ctx); err != nil {
		f.log.Warn("the feed is followed, but could not be created as things are now", "error", err)
	}
	f.setTerm(t)
	defer f.setTerm(nil)

	work, ctx := errgroup.WithContext(ctx)
	work.Go(func() error { return t.deleteKeys(ctx) })
	work.Go(func() error { return t.clearRules(ctx) })
	return work.Wait()
}

// term is one spell of having the stream.
type term struct {
	*follower
	stream  backend.Stream
	backlog *backlog

	marking sync.Mutex
	mark    mark
}

func (t *term) deleteKeys(ctx context.Context) error {
	for {
		changes, err := t.stream.Next(ctx)
		if err != nil {
			return err
		}
		t.backlog.add(changes)
		keys := t.set.outdatedKeys(changes.List)
		err = t.persist(ctx, func() error {
			for db, list := range keys {
				if failure := t.set.invalidate(db, list); failure != nil {
					return replyError(failure)
				}
			}
			t.backlog.keysDeleted(changes.Reached)
			return nil
		})
		if err != nil {
			return err
		}
	}
}

// outdatedKeys returns the changes' keys and their dependents, each once, by database.
func (s *ruleset) outdatedKeys(changes []backend.Change) map[int][][]byte {
	type ruleKey struct {
		rule *policy.Rule
		key  string
	}
	keys, seen := map[int][][]byte{}, map[ruleKey]bool{}
	for _, change := range changes {
		r, key := change.Rule, change.Key
		// A row's text may spell a key that is another rule's, or no cache at all.
		if id := (ruleKey{r, string(key)}); key != nil && !seen[id] && s.config.Match(r.DB, key) == r {
			seen[id] = true
			keys[r.DB] = append(append(keys[r.DB], key), s.config.Dependents(r, key)...)
		}
	}
	return keys
}

// clearRules runs beside deleteKeys, so that a long scan delays no single key.
func (t *term) clearRules(ctx context.Context) error {
	for {
		rules, reached := t.backlog.awaitRules(ctx)
		if rules == nil {
			return ctx.Err()
		}
		began := time.Now()
		err := t.persist(ctx, func() error {
			err := t.set.clear(ctx, rules)
			if err == nil {
				t.backlog.rulesCleared(reached)
			}
			return err
		})
		if err != nil {
			return err
		}
		// Redis gets at least half of its time for other work.
		pause(ctx, max(clearPause, time.Since(began)))
	}
}

// persist runs deletes and then checkpoint, until both succeed in a row.
func (t *term) persist(ctx context.Context, deletes func() error) error {
	var giveUp time.Time
	for {
		err := deletes()
		if err == nil {
			err = t.checkpoint()
		}
		if giveUp.IsZero() {
			giveUp = time.Now().Add(redisPatience)
		}
		if err == nil || errors.Is(err, errMarkLost) || time.Now().After(giveUp) || !pause(ctx, followPause/5) {
			return err
		}
	}
}

// checkpoint confirms a position only once Redis has the deletes up to it, and has recorded that.
func (t *term) checkpoint() error {
	t.marking.Lock()
	defer t.marking.Unlock()
	done := t.backlog.position()
	written, err := t.writeMark(t.mark, t.mark.follower, cmp.Or(done, t.mark.position))
	if err != nil {
		return err
	}
	if t.mark = written; done != "" {
		t.stream.Confirm(done)
		t.setProblem(nil)
	}
	return nil
}

// pause reports false if ctx ends first.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
