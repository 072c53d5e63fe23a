package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/failover"
	"github.com/cacheproxy/cacheproxy/backend/internal/feedtext"
	"github.com/cacheproxy/cacheproxy/backend/internal/hold"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// readAhead bounds the events between the socket and Next. The rest wait in the server.
const readAhead = 1024

// stream has one goroutine that reads the socket, one that writes it, and one that watches the server.
// The writer never waits for the caller, so a slow caller keeps the slot.
type stream struct {
	feed    *feed
	conn    *pgconn.PgConn
	slot    string
	pid     int32
	catalog *catalog
	lacking error  // why the publication cannot be made to name all the tables
	history string // a hash of the cluster, timeline, group and publication's version; a position under another is of no use

	events    chan event // closed by the reader, after it sets failure
	failure   error
	decoder   *decoder // the reader's, until events is closed
	skipped   bool     // it began by skipping a change that could not be decoded
	confirmed atomic.Uint64
	life      context.Context // its cause is why the server was left
	stop      context.CancelCauseFunc
	running   sync.WaitGroup

	// These belong to the goroutine that calls Next.
	queue       hold.Queue[commit]
	clears      []backend.Change // which wait for no commit
	writers     []string         // see writerTag
	current     commit           // of the queue's last transaction
	reached     pglogrepl.LSN
	snapshot    snapshot
	progress    progress
	tick        *time.Ticker
	unusedSince map[string]time.Time // by slot
}

// open starts the stream. currentName is what the slot would be called if it were made now.
func (s *stream) open(ctx context.Context, identity, currentName string, after backend.Position) error {
	f, conn, c := s.feed, s.conn, s.catalog
	limited, cancel := context.WithTimeout(ctx, f.source.Timeout)
	defer cancel()
	system, err := pglogrepl.IdentifySystem(limited, conn)
	if err != nil {
		return err
	}
	s.history = feedtext.Hash(system.SystemID, fmt.Sprint(system.Timeline), currentName)
	republished := s.slot != currentName
	var start pglogrepl.LSN // 0 is wherever the slot stands
	// A slot decodes each change with the publication as it was then, and fails if there was none.
	if f.recovery == skipAhead || republished && !strings.Contains(string(after), s.history) {
		start = system.XLogPos
	}
	err = pglogrepl.StartReplication(limited, conn, s.slot, start, pglogrepl.StartReplicationOptions{
		Mode: pglogrepl.LogicalReplication, PluginArgs: []string{"proto_version '1'", "publication_names '" + f.publication + "'"},
	})
	if err != nil {
		return err
	}
	// The slot is read again, since others could move it until replication began.
	slots, err := f.readSlots(ctx)
	if err != nil {
		return err
	}
	own := slices.IndexFunc(slots, func(slot feedSlot) bool { return slot.Name == s.slot && slot.PID != 0 })
	if own < 0 {
		return errSlotTaken
	}
	s.pid, s.reached, s.events = slots[own].PID, max(start, slots[own].Confirmed), make(chan event, readAhead)
	if err := s.coverGap(ctx, after, system.XLogPos, republished); err != nil {
		return err
	}
	s.confirmed.Store(uint64(slots[own].Confirmed))
	s.tick = time.NewTicker(hold.TickInterval)
	s.skipped, f.recovery = f.recovery == skipAhead, noRecovery
	s.decoder = &decoder{triggers: f.triggers, catalog: c, emit: s.emit, relations: map[uint32][]rowReader{}, reached: s.reached}
	s.life, s.stop = context.WithCancelCause(context.Background())
	s.running.Go(func() {
		s.stop(failover.Watch(s.life, identity, f.identifyOwn, f.identifyAnother))
		// A server that shuts down waits until its streams are confirmed or closed, and the caller may be waiting for Redis.
		_ = conn.Conn().Close()
	})
	s.running.Go(func() {
		defer close(s.events)
		s.failure = s.read()
	})
	s.running.Go(s.sendStatus)
	return nil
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
			// Any error but a lost or canceled session is blamed on the change that the server was decoding.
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

// Ended returns why the reader has stopped. The slot would send an undecodable change again, so the next stream must not ask for it.
func (s *stream) Ended() error {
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
	case <-s.life.Done():
	}
}

// sendStatus confirms positions and keeps the stream alive. It also moves the slot past WAL that holds nothing for it, because
// the server answers with its own position.
func (s *stream) sendStatus() {
	for range wake.Every(s.life, hold.TickInterval/2) {
		status := pglogrepl.StandbyStatusUpdate{WALWritePosition: pglogrepl.LSN(s.confirmed.Load()), ReplyRequested: true}
		if pglogrepl.SendStandbyStatusUpdate(context.Background(), s.conn, status) != nil {
			return // the reader fails too
		}
	}
}

func (s *stream) Confirm(p backend.Position) { s.confirmed.Store(uint64(lsnOf(p))) }

func (s *stream) Close() {
	s.stop(nil)
	s.tick.Stop()
	s.running.Wait()
}

func (s *stream) Next(ctx context.Context) (backend.Changes, error) {
	if s.clears != nil { // those that the stream begins with go first, even if the stream has ended already
		return s.Release(ctx)
	}
	changes, err := hold.Next(ctx, s, &s.queue, s.events, s.tick.C)
	return changes, cmp.Or(context.Cause(s.life), err)
}

func (s *stream) Take(e event) {
	s.reached = e.reached
	if !e.sent.IsZero() {
		s.progress.lastKeepalive = e.sent
	}
	if e.Rule == nil {
		return
	}
	if c := (commit{xid: e.xid, after: e.reached}); c != s.current {
		s.current = c
		s.queue.Begin(c)
	}
	s.queue.Add(e.Change)
}

func (*stream) Paused() bool { return false }

func (s *stream) CaughtUp() bool { return s.progress.update(s.reached) }

func (s *stream) Release(ctx context.Context) (_ backend.Changes, err error) {
	s.snapshot.reveal(s.queue.Transactions())
	if s.queue.AnyHidden() {
		if s.snapshot, err = s.feed.readSnapshot(ctx); err != nil {
			return backend.Changes{}, err
		}
		s.snapshot.reveal(s.queue.Transactions())
	}
	changes, oldest := s.queue.Release()
	changes.List, changes.CaughtUp, s.clears = append(changes.List, s.clears...), s.progress.caughtUp, nil
	changes.Lacking = s.lacking
	reached := s.reached
	if oldest != nil {
		reached = oldest.Commit.after
	}
	if reached != 0 {
		changes.Reached = s.position(reached)
	}
	return changes, nil
}

// Inspect looks for what the stream does not tell: how far the WAL goes, a dead link, DDL, and slots that nobody reads any more.
func (s *stream) Inspect(ctx context.Context) error {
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
	if s.lacking != nil && fmt.Sprint(f.problems(c)) != s.lacking.Error() {
		return errAltered
	}
	if c.countsAsStandby() {
		return f.problems(c)
	}
	if err := s.checkWriters(ctx); err != nil {
		return err
	}
	s.unusedSince = f.dropAbandoned(ctx, slots, s.unusedSince)
	return nil
}
