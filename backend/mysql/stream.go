package mysql

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/failover"
	"github.com/cacheproxy/cacheproxy/backend/internal/hold"
)

// These bound the events between the socket and Next, though one event may be larger. The rest wait in the server.
const readAhead, readAheadBytes = 128, 4 << 20

// stream has one goroutine that reads the log, and one that watches the server. The watcher's queries keep the
// session and its lock alive, however slow the caller is.
type stream struct {
	feed *feed
	conn *session
	dump *dump

	events  chan logEvent       // closed by the reader, after it sets failure
	room    *semaphore.Weighted // for the bytes in events
	failure error
	life    context.Context // its cause is why the server was left
	stop    context.CancelCauseFunc
	running sync.WaitGroup

	// These belong to the goroutine that calls Next.
	decoder    *decoder
	queue      *hold.Queue[commit]
	visibility visibility
	clears     []backend.Change // which wait for no commit
	tick       *time.Ticker
	samples    []logSample // those that the stream has not passed, oldest first
	caughtUp   time.Time
}

// logSample is where the log ended at some time.
type logSample struct {
	taken time.Time
	end   logOffset
}

func (s *stream) start() {
	ctx, stop := context.WithCancelCause(context.Background())
	s.life, s.stop = ctx, stop
	s.decoder.reach = &reach{server: s.feed.server, list: func() (*detours, error) { return readDetours(ctx, s.conn, s.feed.server) }}
	s.events, s.tick = make(chan logEvent, readAhead), time.NewTicker(hold.TickInterval)
	s.room = semaphore.NewWeighted(readAheadBytes)
	identity := s.feed.server.identity()
	s.running.Go(func() {
		stop(failover.Watch(ctx, identity, s.conn.identify, s.conn.identifyAnother))
		s.dump.close()
	})
	s.running.Go(func() {
		defer close(s.events)
		s.failure = s.dump.read(func(e logEvent) {
			if s.room.Acquire(ctx, e.weight()) != nil {
				return
			}
			select {
			case s.events <- e:
			case <-ctx.Done():
			}
		})
	})
}

func (e logEvent) weight() int64 {
	if e.BinlogEvent == nil {
		return 0
	}
	return int64(min(len(e.RawData), readAheadBytes))
}

// coverGap clears every rule, for a stream that starts at the log's end.
func (s *stream) coverGap(ctx context.Context) error {
	s.clearAll("the position in Redis is missing, or the server's log does not go on from it")
	s.caughtUp = time.Now() // no earlier commit matters once the rules are cleared
	// A commit from before the start may not be visible yet, so the rules are cleared again when the running commits have ended.
	committing, err := s.visibility.committing(ctx)
	if len(committing) > 0 {
		s.queue.Begin(commit{waitsFor: committing})
		s.queue.Add(s.clears...)
	}
	return err
}

func (s *stream) clearAll(cause string) {
	for _, t := range s.feed.triggers {
		s.clears = append(s.clears, backend.Change{Rule: t.Rule, Committed: time.Now(), Cause: cause})
	}
}

// Confirm does nothing: the server keeps its log for a set time, whoever has read it.
func (*stream) Confirm(backend.Position) {}

func (s *stream) Close() {
	s.stop(nil)
	s.tick.Stop()
	s.dump.close()
	s.running.Wait()
	s.feed.Close() // which releases the lock
}

func (s *stream) Next(ctx context.Context) (backend.Changes, error) {
	if s.clears != nil { // those that the stream begins with
		return s.Release(ctx)
	}
	changes, err := hold.Next(ctx, s, s.queue, s.events, s.tick.C)
	return changes, cmp.Or(context.Cause(s.life), err)
}

func (s *stream) Take(e logEvent) {
	s.decoder.decode(e)
	s.room.Release(e.weight())
}

func (s *stream) Paused() bool { return s.decoder.catalogStale }

// Ended returns why the reader has stopped. If the server cannot read its log, the next stream must skip to the log's end.
func (s *stream) Ended() error {
	if errorNumber(s.failure) == errCannotReadLog {
		s.feed.skipAhead = true
		return fmt.Errorf("%w, past a part of the binary log that cannot be read: %w", backend.ErrReopen, s.failure)
	}
	return fmt.Errorf("reading the binary log: %w", s.failure)
}

func (s *stream) Release(ctx context.Context) (backend.Changes, error) {
	if err := s.visibility.reveal(ctx, s.queue); err != nil {
		return backend.Changes{}, err
	}
	changes, oldest := s.queue.Release()
	reached := s.decoder.reached
	if oldest != nil {
		reached = oldest.Commit.start
	} else if s.decoder.catalogStale {
		s.decoder.catalogStale, changes.Redefined = false, true
		if err := s.refreshCatalog(ctx); err != nil {
			return backend.Changes{}, err
		}
	}
	changes.List, changes.CaughtUp, s.clears = append(changes.List, s.clears...), s.caughtUp, nil
	changes.Reached = position{reached, s.feed.server.identity(), s.decoder.catalog.hash()}.text()
	return changes, nil
}

// Inspect looks for what the log does not tell: how far it goes, a lost lock, and replication or DDL that was not logged.
func (s *stream) Inspect(ctx context.Context) error {
	taken := time.Now()
	status, err := s.feed.server.readLogStatus(ctx, s.conn)
	if err != nil {
		return err
	}
	s.samples = append(s.samples, logSample{taken, status.end})
	if err := s.checkReplication(ctx); err != nil {
		return err
	}
	return s.refreshCatalog(ctx)
}

// refreshCatalog clears the rules of the tables whose definitions have changed.
func (s *stream) refreshCatalog(ctx context.Context) error {
	latest, err := readCatalog(ctx, s.conn, s.feed.server, s.feed.triggers, s.decoder.catalog.tables)
	if err != nil {
		return err
	}
	for _, t := range latest.order {
		if was := s.decoder.catalog.tables[t.name]; was != nil && was.definition == t.definition {
			continue
		}
		for _, rule := range t.rules() {
			s.clears = append(s.clears, backend.Change{Rule: rule, Committed: time.Now(), Cause: t.name.String() + " has been altered"})
		}
	}
	s.decoder.catalog = latest
	return nil
}

func (s *stream) CaughtUp() bool {
	for i, sample := range slices.Backward(s.samples) {
		if !s.decoder.at.before(sample.end) {
			s.caughtUp, s.samples = sample.taken, s.samples[i+1:]
			return true
		}
	}
	return false
}
