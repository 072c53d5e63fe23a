package postgres

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/cacheproxy/cacheproxy/backend"
)

const (
	// tickInterval is how often a stream tells the server that it lives, and looks at the catalog.
	tickInterval = time.Second
	// readAhead bounds the events between the socket and Next. The rest wait in the server.
	readAhead = 1024
	// maxHeld bounds the changes that wait to become visible while later ones overtake them.
	maxHeld = 16384
	// While changes are held, their visibility is asked for after these pauses.
	firstPoll, lastPoll = time.Millisecond, 20 * time.Millisecond
)

// stream has one goroutine that reads the socket and one that writes it.
// The writer never waits for the caller, so a slow caller keeps the slot.
type stream struct {
	feed    *feed
	conn    *pgconn.PgConn
	slot    string
	pid     int32
	catalog *catalog
	history string // the cluster, its timeline and the slot: LSNs compare only within one

	events    chan event // closed by the reader, after it sets failure
	failure   error
	decoder   *decoder // the reader's, until events is closed
	skipped   bool     // it began by skipping a change that could not be decoded
	confirmed atomic.Uint64
	closing   chan struct{}
	running   sync.WaitGroup

	// These belong to the goroutine that calls Next.
	held        []event // in order of commit
	reached     pglogrepl.LSN
	snapshot    snapshot
	progress    progress
	tick        *time.Ticker
	unusedSince map[string]time.Time // by slot
}

func (f *feed) openStream(ctx context.Context, conn *pgconn.PgConn, c *catalog, slot string, after backend.Position) (backend.Stream, error) {
	limited, cancel := context.WithTimeout(ctx, f.source.Timeout)
	defer cancel()
	system, err := pglogrepl.IdentifySystem(limited, conn)
	if err != nil {
		return nil, err
	}
	var start pglogrepl.LSN // 0 is wherever the slot stands
	if f.recovery == skipAhead {
		start, after = system.XLogPos, ""
	}
	err = pglogrepl.StartReplication(limited, conn, slot, start, pglogrepl.StartReplicationOptions{
		Mode: pglogrepl.LogicalReplication, PluginArgs: []string{"proto_version '1'", "publication_names '" + f.publication + "'"},
	})
	if err != nil {
		return nil, err
	}
	// The slot is read again, since others could move it until replication began.
	slots, err := f.readSlots(ctx)
	if err != nil {
		return nil, err
	}
	own := slices.IndexFunc(slots, func(s feedSlot) bool { return s.Name == slot && s.PID != 0 })
	if own < 0 {
		return nil, errSlotTaken
	}
	s := &stream{
		feed: f, conn: conn, slot: slot, pid: slots[own].PID, catalog: c, reached: max(start, slots[own].Confirmed),
		history: shortHash(system.SystemID, fmt.Sprint(system.Timeline), slot),
		events:  make(chan event, readAhead), closing: make(chan struct{}),
	}
	if err := s.coverGap(ctx, after, system.XLogPos); err != nil {
		return nil, err
	}
	s.confirmed.Store(uint64(slots[own].Confirmed))
	s.tick = time.NewTicker(tickInterval)
	s.skipped, f.recovery = f.recovery == skipAhead, noRecovery
	s.decoder = &decoder{triggers: f.triggers, catalog: c, emit: s.emit, relations: map[uint32][]rowReader{}, reached: s.reached}
	s.running.Go(func() {
		defer close(s.events)
		s.failure = s.read()
	})
	s.running.Go(s.sendStatus)
	return s, nil
}

var (
	errSlotTaken   = errors.New("PostgreSQL has taken the slot away")
	errAltered     = fmt.Errorf("%w, as the followed tables or their publication have been altered", backend.ErrReopen)
	errUndecodable = fmt.Errorf("%w, past a change that cannot be decoded", backend.ErrReopen)
)

func (s *stream) read() error {
	for {
		// Unlike the connection, its frontend can be read and written at once.
		message, err := s.conn.Frontend().Receive()
		switch m := message.(type) {
		case *pgproto3.ErrorResponse:
			err = pgconn.ErrorResponseToPgError(m)
			// Only a session that is ended or cancelled has no fault in what it was decoding.
			if m.SeverityUnlocalized == "ERROR" && !hasState(err, "08", "57") {
				err = fmt.Errorf("%w: %w", errUndecodable, err)
			}
		case *pgproto3.CopyDone, *pgproto3.CommandComplete:
			err = errors.New("PostgreSQL has ended the stream")
		case *pgproto3.CopyData:
			if err = s.decoder.receive(m.Data); err != nil {
				err = fmt.Errorf("%w: %w", errUndecodable, err)
			}
		}
		if err != nil {
			return err
		}
	}
}

// ended returns why the reader has stopped. The slot would send an undecodable change again, so the next stream must not ask for it.
func (s *stream) ended() error {
	if errors.Is(s.failure, errUndecodable) {
		s.feed.recovery = skipAhead
		if s.skipped && !s.decoder.begun {
			s.feed.recovery = newSlot
		}
	}
	return s.failure
}

func (s *stream) emit(e event) {
	select {
	case s.events <- e:
	case <-s.closing:
	}
}

// sendStatus confirms positions and keeps the stream alive. It also moves the slot past WAL that holds nothing for it, because
// the server answers with its own position.
func (s *stream) sendStatus() {
	tick := time.NewTicker(tickInterval / 2)
	defer tick.Stop()
	for {
		status := pglogrepl.StandbyStatusUpdate{WALWritePosition: pglogrepl.LSN(s.confirmed.Load()), ReplyRequested: true}
		if pglogrepl.SendStandbyStatusUpdate(context.Background(), s.conn, status) != nil {
			return // the reader fails too
		}
		select {
		case <-tick.C:
		case <-s.closing:
			return
		}
	}
}

func (s *stream) Confirm(p backend.Position) { s.confirmed.Store(uint64(lsnOf(p))) }

func (s *stream) Close() {
	close(s.closing)
	s.tick.Stop()
	_ = s.conn.Conn().Close()
	s.running.Wait()
}

// Next holds back a change until its transaction is visible. Otherwise:
//
//  1. the commit is in the WAL, and is streamed, but waits for a synchronous replica;
//  2. the key is deleted;
//  3. a reader loads the old row, and caches it;
//  4. the commit becomes visible, and nothing deletes the key again.
func (s *stream) Next(ctx context.Context) (backend.Changes, error) {
	if len(s.held) > 0 && s.held[0].xid == 0 { // what coverGap has added goes first, even if the stream has ended already
		return s.release(ctx)
	}
	for pause := firstPoll; ; pause = min(2*pause, lastPoll) {
		var poll <-chan time.Time
		if len(s.held) > 0 {
			poll = time.After(pause)
		}
		events, ticked := s.events, false
		if len(s.held) >= maxHeld {
			events = nil
		}
		select {
		case e, open := <-events:
			if !open {
				return backend.Changes{}, s.ended()
			}
			s.take(e)
			for range len(events) {
				s.take(<-events)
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
		caughtUp := s.progress.update(s.reached)
		if changes, err := s.release(ctx); err != nil || ticked || caughtUp || len(changes.List) > 0 {
			return changes, err
		}
	}
}

func (s *stream) take(e event) {
	s.reached = e.reached
	if !e.sent.IsZero() {
		s.progress.lastKeepalive = e.sent
	}
	if e.Rule != nil {
		s.held = append(s.held, e)
	}
}

// release takes the changes that are visible out of held.
func (s *stream) release(ctx context.Context) (changes backend.Changes, err error) {
	if slices.ContainsFunc(s.held, s.snapshot.hides) {
		if s.snapshot, err = s.feed.readSnapshot(ctx); err != nil {
			return changes, err
		}
	}
	s.held = slices.DeleteFunc(s.held, func(e event) bool {
		visible := !s.snapshot.hides(e)
		if visible {
			changes.List = append(changes.List, e.Change)
		}
		return visible
	})
	reached := s.reached
	changes.CaughtUp = s.progress.caughtUp
	if len(s.held) > 0 {
		reached, changes.HeldSince = s.held[0].reached, s.held[0].Committed
	}
	if reached != 0 {
		changes.Reached = s.position(reached)
	}
	return changes, nil
}

// inspect looks for what the stream does not tell: how far the WAL goes, a dead link, DDL, and slots that nobody reads any more.
func (s *stream) inspect(ctx context.Context) error {
	f := s.feed
	if err := s.progress.sample(ctx, f, s.pid); err != nil {
		return err
	}
	slots, err := f.readSlots(ctx)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(slots, func(slot feedSlot) bool { return slot.Name == s.slot && slot.PID == s.pid }) {
		return errSlotTaken
	}
	c, err := f.repairPublications(ctx)
	if err != nil {
		return err
	}
	if c.version != s.catalog.version || !slices.Equal(c.shapes, s.catalog.shapes) {
		return errAltered
	}
	if c.countsAsStandby() {
		return f.problems(c)
	}
	s.unusedSince = f.dropAbandoned(ctx, slots, s.unusedSince)
	return nil
}
