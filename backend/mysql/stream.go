package mysql

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
)

const (
	// tickInterval is how often a stream tells the server that it lives, and looks at the catalog and the log's end.
	tickInterval = time.Second
	// readAhead bounds the events between the socket and Next. The rest wait in the server.
	readAhead = 128
	// maxHeld bounds the changes that wait to become visible.
	maxHeld = 16384
	// While changes are held, their visibility is asked for after these pauses.
	firstPoll, lastPoll = time.Millisecond, 20 * time.Millisecond
)

// stream has one goroutine that reads the log, and one that keeps the lock however slow the caller is.
type stream struct {
	feed *feed
	conn *session
	dump *dump

	events  chan logEvent // closed by the reader, after it sets failure
	failure error
	stop    context.CancelFunc
	running sync.WaitGroup

	// These belong to the goroutine that calls Next.
	decoder  *decoder
	queue    *commitQueue
	clears   []backend.Change // which wait for no commit
	tick     *time.Ticker
	samples  []logSample // those that the stream has not passed, oldest first
	caughtUp time.Time
}

// logSample is where the log ended at some time.
type logSample struct {
	taken time.Time
	end   logOffset
}

func (s *stream) start() {
	var ctx context.Context
	ctx, s.stop = context.WithCancel(context.Background())
	s.events, s.tick = make(chan logEvent, readAhead), time.NewTicker(tickInterval)
	s.running.Go(func() { s.conn.keepAlive(ctx) })
	s.running.Go(func() {
		defer close(s.events)
		s.failure = s.dump.read(func(e logEvent) {
			select {
			case s.events <- e:
			case <-ctx.Done():
			}
		})
	})
}

// coverGap clears every rule, for a stream that starts at the log's end.
func (s *stream) coverGap(ctx context.Context) error {
	s.clearAll()
	s.caughtUp = time.Now() // no earlier commit matters once the rules are cleared
	// A commit from before the start may not be visible yet, so do it again when those under way have ended.
	committing, err := s.queue.committing(ctx)
	if len(committing) > 0 {
		t := s.queue.begin(boundary{})
		t.waitsFor = committing
		for _, change := range s.clears {
			s.queue.add(t, change)
		}
	}
	return err
}

func (s *stream) clearAll() {
	for _, t := range s.feed.triggers {
		s.clears = append(s.clears, backend.Change{Rule: t.Rule, Committed: time.Now()})
	}
}

// Confirm does nothing: the server keeps its log for a set time, whoever has read it.
func (*stream) Confirm(backend.Position) {}

func (s *stream) Close() {
	s.stop()
	s.tick.Stop()
	s.dump.close()
	s.running.Wait()
	s.feed.Close() // which releases the lock
}

func (s *stream) Next(ctx context.Context) (backend.Changes, error) {
	for pause := firstPoll; ; pause = min(2*pause, lastPoll) {
		var poll <-chan time.Time
		if s.queue.held > 0 || s.clears != nil {
			poll = time.After(pause)
		}
		events, ticked := s.events, false
		if !s.mayDecode() {
			events = nil
		}
		select {
		case e, open := <-events:
			if !open {
				return backend.Changes{}, s.ended()
			}
			s.decoder.decode(e)
			for n := len(events); n > 0 && s.mayDecode(); n-- {
				s.decoder.decode(<-events)
			}
		case <-poll:
		case <-s.tick.C:
			ticked = true
			if err := s.inspect(ctx); err != nil {
				return backend.Changes{}, err
			}
		case <-ctx.Done():
			return backend.Changes{}, ctx.Err()
		}
		caughtUp := s.passSamples()
		if changes, err := s.release(ctx); err != nil || ticked || caughtUp || len(changes.List) > 0 {
			return changes, err
		}
	}
}

func (s *stream) mayDecode() bool { return !s.queue.full() && !s.decoder.catalogStale }

// ended returns why the reader has stopped. A log that the server cannot read would stop the next stream too.
func (s *stream) ended() error {
	if errorNumber(s.failure) == errCannotReadLog {
		s.feed.skipAhead = true
		return fmt.Errorf("%w, past a part of the binary log that cannot be read: %w", backend.ErrReopen, s.failure)
	}
	return fmt.Errorf("reading the binary log: %w", s.failure)
}

func (s *stream) release(ctx context.Context) (backend.Changes, error) {
	list, oldest, err := s.queue.release(ctx)
	if err == nil && oldest == nil && s.decoder.catalogStale {
		s.decoder.catalogStale = false
		err = s.refreshCatalog(ctx)
	}
	if err != nil {
		return backend.Changes{}, err
	}
	changes := backend.Changes{List: append(list, s.clears...), CaughtUp: s.caughtUp}
	s.clears = nil
	reached := s.decoder.reached
	if oldest != nil {
		reached, changes.HeldSince = oldest.start, oldest.changes[0].Committed
	}
	changes.Reached = position{reached, s.feed.server.identity(), s.decoder.catalog.hash()}.text()
	return changes, nil
}

// inspect looks for what the log does not tell: how far it goes, a lost lock, and DDL that was not logged.
func (s *stream) inspect(ctx context.Context) error {
	taken := time.Now()
	status, err := s.feed.server.readLogStatus(ctx, s.conn)
	if err != nil {
		return err
	}
	s.samples = append(s.samples, logSample{taken, status.end})
	return s.refreshCatalog(ctx)
}

// refreshCatalog clears the rules of the tables whose definitions have changed.
func (s *stream) refreshCatalog(ctx context.Context) error {
	latest, err := readCatalog(ctx, s.conn, s.feed.server, s.feed.triggers)
	if err != nil {
		return err
	}
	for _, t := range latest.order {
		if was := s.decoder.catalog.tables[t.name]; was != nil && was.definition == t.definition {
			continue
		}
		for _, reader := range t.readers {
			s.clears = append(s.clears, backend.Change{Rule: reader.Rule, Committed: time.Now()})
		}
		for _, c := range t.cascades {
			s.clears = append(s.clears, backend.Change{Rule: c.rule, Committed: time.Now()})
		}
	}
	s.decoder.catalog = latest
	return nil
}

// passSamples reports whether the stream has passed another sample.
func (s *stream) passSamples() bool {
	for i, sample := range slices.Backward(s.samples) {
		if !s.decoder.at.before(sample.end) {
			s.caughtUp, s.samples = sample.taken, s.samples[i+1:]
			return true
		}
	}
	return false
}
