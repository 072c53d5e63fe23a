package changefeed

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/changefeed/derived"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// retryPause is the time between tries for a feed's stream.
const retryPause = 500 * time.Millisecond

// resumePause replaces retryPause after a migration, while the database has yet to notice that the former stream has ended.
const resumePause = 10 * time.Millisecond

// removalLimit is how long a database that fails is asked to remove what a feed has created.
const removalLimit = time.Minute

// errRetired ends a follower whose stream this proxy no longer needs after a reload. What its feed has created is then removed.
var errRetired = errors.New("retired")

// explainPause keeps a cause that recurs with every write from flooding the log.
const explainPause = time.Minute

type explanation struct {
	rule  *policy.Rule
	cause string
}

// follower tries for one feed's stream, and applies its changes while it has it.
type follower struct {
	settings policy.Source
	feed     backend.Feed
	sources  *source.Set // of the feed's configuration, for its lookups
	mark     markStore
	log      *slog.Logger
	warnings stats.Throttle
	status   *status

	explained map[explanation]time.Time // belongs to the goroutine that reads the stream

	targets atomic.Pointer[[]target] // the first is the configuration that the mark's key stands for
	cancel  context.CancelCauseFunc
	// worked says that this proxy or another has been seen to apply the stream. lacksRoom says that the database
	// has refused to open one more stream. onProgress is called when either becomes true.
	worked, lacksRoom atomic.Bool
	onProgress        func()

	// These belong to the goroutine of run.
	group string // the group to give a new mark, so that the same slot or lock serves if Redis loses the mark
	seen  mark   // the mark as it was last read or written
}

// newFollower does not start the follower. before is the source's follower from before a reload, or nil.
func newFollower(env feature.Env, settings policy.Source, sources *source.Set, markKey string, first target, before *follower) *follower {
	problem := errors.New("starting; on PostgreSQL, a new slot waits for the transactions that are running")
	if before != nil {
		problem = before.status.lastProblem() // a reload must not make a ready proxy unready
	}
	f := &follower{
		settings: settings, feed: sources.Feeds()[settings.Name], sources: sources, mark: markStore{redis: env.Redis, db: first.config.Redis.DB, key: markKey},
		log: env.Log.With("source", settings.Name), group: rand.Text(), explained: map[explanation]time.Time{},
		status: &status{markKey: markKey, problem: problem, heard: time.Now(), caughtUp: time.Now()},
	}
	f.targets.Store(&[]target{first})
	return f
}

func (f *follower) run(ctx context.Context) {
	reopening := false
	for range wake.Every(ctx, retryPause) {
		err := f.follow(ctx, reopening)
		for errors.Is(err, derived.ErrMigrated) && ctx.Err() == nil {
			f.log.Info("the feed starts again", "cause", err)
			err = f.resume(ctx)
		}
		reopening = errors.Is(err, backend.ErrReopen) || errors.Is(err, errMarkLost)
		switch {
		case ctx.Err() != nil:
			return
		case reopening:
			f.log.Info("the feed starts again", "cause", err)
		case errors.Is(err, backend.ErrFollowed):
			f.report(f.status.silence())
		case errors.Is(err, backend.ErrNoRoom):
			f.raise(&f.lacksRoom)
			f.report(err)
		default:
			f.report(err)
		}
	}
}

// resume follows again at once, since a migration's rules are stale until the next stream has cleared them.
func (f *follower) resume(ctx context.Context) error {
	giveUp := time.Now().Add(retryPause)
	err := f.follow(ctx, true)
	for errors.Is(err, backend.ErrFollowed) && time.Now().Before(giveUp) && wake.Sleep(ctx, resumePause) {
		err = f.follow(ctx, true)
	}
	return err
}

// remove has the feed drop what it has created in the database, unless another proxy goes on using it.
func (f *follower) remove(ctx context.Context) {
	remover, creates := f.feed.(backend.Remover)
	if !creates {
		return
	}
	err := remover.Remove(ctx, f.seen.group)
	for giveUp := time.Now().Add(removalLimit); err != nil && time.Now().Before(giveUp) && wake.Sleep(ctx, retryPause); {
		err = remover.Remove(ctx, f.seen.group)
	}
	if err != nil {
		f.log.Warn("a slot and a publication that this proxy no longer follows may be left in the database", "error", err)
	}
}

func (f *follower) report(problem error) {
	if f.status.setProblem(problem) {
		f.log.Warn("invalidate_on is not being followed", "error", problem)
	}
}

// explain logs why whole rules are cleared, for each rule and cause at most once in explainPause.
func (f *follower) explain(changes []backend.Change) {
	for _, change := range changes {
		if what := (explanation{change.Rule, change.Cause}); what.cause != "" && time.Since(f.explained[what]) > explainPause {
			f.explained[what] = time.Now()
			f.log.Info("the feed clears a rule", "rule", change.Rule.Name, "cause", change.Cause)
		}
	}
}

func (f *follower) raise(flag *atomic.Bool) {
	if !flag.Swap(true) {
		f.onProgress()
	}
}

// follow applies the stream for as long as it can, and returns why it cannot go on. reopening says that this proxy has just
// had the stream and ended it itself. The server is then the same, so the first clear need not wait for other proxies.
func (f *follower) follow(ctx context.Context, reopening bool) error {
	if err := f.readMark(); err != nil {
		return err
	}
	stream, err := f.feed.Follow(ctx, f.seen.group, f.seen.position)
	if err != nil {
		return err
	}
	defer stream.Close()
	claimed, err := f.mark.write(f.seen, rand.Text(), f.seen.position)
	if err != nil {
		return err
	}
	// The stream may be from a new server. Lookups must then run there too, and so must the loads that follow the first clear.
	f.sources.Redial(f.settings.Name)
	f.log.Info("this proxy now follows the source's changes")
	warnings, err := f.feed.Verify(ctx)
	if err != nil {
		f.log.Warn("the feed is followed, but could not be created as things are now", "error", err)
	}
	for _, warning := range warnings {
		f.log.Warn("the feed invalidates more than it should", "cause", warning)
	}
	a := &applier{follower: f, stream: stream, backlog: newBacklog(), written: claimed}
	if !reopening && f.seen.position != "" {
		a.settled = time.Now().Add(2 * retryPause)
	}
	f.status.setBacklog(a.backlog)
	defer f.status.setBacklog(nil)
	err = a.run(ctx)
	f.seen = a.written
	return err
}

// readMark reads the mark into seen. A change shows that another proxy is following.
func (f *follower) readMark() error {
	if f.status.silence() != nil {
		f.group = rand.Text() // This Redis may be a copy that shares its group with the original, so a new mark gets a new group.
	}
	latest, err := f.mark.read(f.group)
	if err != nil {
		return err
	}
	if f.seen != (mark{}) && latest != f.seen && latest.follower != "" {
		f.status.setBacklog(nil)
		f.status.setCaughtUp(time.Now())
		if latest.follower != f.seen.follower && f.seen.follower != "" { // a blank mark may have replaced an evicted one
			f.sources.Redial(f.settings.Name) // The new follower may be on a new server.
		}
		if latest.position != "" && latest.follower == f.seen.follower {
			f.raise(&f.worked)
		}
	}
	f.seen, f.group = latest, latest.group
	return nil
}
