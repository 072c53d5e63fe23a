package derived

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// refreshPause is the time after which the queries are derived again with no sign of a migration.
	refreshPause = time.Second
	// pollPause is the time between two questions to a [backend.Poller]. A migration's old values are served until it is
	// noticed and the rule is cleared. The proxy learns of any commit only afterwards, so that time can be short but not zero.
	pollPause = 100 * time.Millisecond
)

// digestsTag stands between the driver's position and the digests of the queries. It is stored in Redis.
const digestsTag = " derived:"

// ErrMigrated ends a stream whose entries are out of date. The next stream begins by clearing their rules.
var ErrMigrated = fmt.Errorf("%w, as a migration has changed what a query reads", backend.ErrReopen)

func splitPosition(p backend.Position) (own backend.Position, digests string) {
	before, digests, _ := strings.Cut(string(p), digestsTag)
	return backend.Position(before), digests
}

// stream notes in each position which entries it was reached with. So a migration leaves nothing stale, whoever follows next:
//
//  1. a view begins to read another table, whose changes the stream lacks, and its positions keep the old digest;
//  2. the next stream, of any proxy, has new entries, finds the old digest, and clears the rule;
//  3. only then is a position with the new digest stored.
type stream struct {
	backend.Stream
	feed      *Feed
	clears    []backend.Change
	redefined chan struct{}   // signalled when the driver's stream tells of a migration
	life      context.Context // ends with the stream, or when its entries are out of date
	stop      context.CancelFunc
	watching  sync.WaitGroup
}

func (f *Feed) newStream(inner backend.Stream, digests string) *stream {
	ctx, stop := context.WithCancel(context.Background())
	s := &stream{Stream: inner, feed: f, redefined: make(chan struct{}, 1), life: ctx, stop: stop}
	for _, q := range f.built.queries {
		// With no position, the driver's stream clears every rule that has an entry. Only the others are cleared here then.
		if !strings.Contains(digests, q.digest()) && (digests != "" || q.Result == nil || q.Result.Entries == nil) {
			s.clears = append(s.clears, backend.Change{Rule: q.Rule, Committed: time.Now(), Cause: "the tables or views of its query are not as they were"})
		}
	}
	s.watching.Go(func() {
		defer f.deriver.Close()
		defer stop()
		for f.latest.Load().digests == f.built.digests && s.awaitRefresh() {
			_ = f.refresh(ctx) // Problem tells of a failure that lasts.
		}
	})
	return s
}

// awaitRefresh waits for a sign of a migration, or for refreshPause. It reports false if the stream is closed first.
func (s *stream) awaitRefresh() bool {
	poller, polls := s.feed.deriver.(backend.Poller)
	for due := time.After(refreshPause); ; {
		var poll <-chan time.Time
		if polls {
			poll = time.After(pollPause)
		}
		select {
		case <-poll:
			if poller.Redefined(s.life) {
				return true
			}
		case <-s.redefined:
			return true
		case <-due:
			return true
		case <-s.life.Done():
			return false
		}
	}
}

func (s *stream) Next(ctx context.Context) (backend.Changes, error) {
	if clears := s.clears; clears != nil {
		s.clears = nil
		return backend.Changes{List: clears}, nil
	}
	if s.life.Err() != nil {
		return backend.Changes{}, ErrMigrated
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.life, cancel)()
	changes, err := s.Stream.Next(ctx)
	if err != nil && s.life.Err() != nil {
		return backend.Changes{}, ErrMigrated
	}
	if changes.Redefined {
		wake.Signal(s.redefined)
	}
	if changes.Reached != "" {
		changes.Reached += backend.Position(digestsTag + s.feed.built.digests)
	}
	return changes, err
}

func (s *stream) Confirm(p backend.Position) {
	own, _ := splitPosition(p)
	s.Stream.Confirm(own)
}

func (s *stream) Close() {
	s.stop()
	s.Stream.Close()
	s.watching.Wait()
}
