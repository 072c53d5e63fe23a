package backend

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
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
)

const (
	// feedTick is how often a stream tells the server that it lives, and looks at the catalog.
	feedTick = time.Second
	// readAhead bounds the events between the socket and Next. The rest wait in the server.
	readAhead = 1024
	// maxHeld bounds the changes that wait to become visible while later ones overtake them.
	maxHeld = 16384
	// While changes are held, their visibility is asked for after these pauses.
	firstLook, lastLook = time.Millisecond, 20 * time.Millisecond
)

// postgresStream has one goroutine that reads the socket and one that writes it.
// The writer never waits for the caller, so a slow caller keeps the slot.
type postgresStream struct {
	feed    *postgresFeed
	conn    *pgconn.PgConn
	slot    string
	pid     int32
	catalog *catalog
	history string // the cluster, its timeline and the slot: LSNs compare only within one

	events    chan event // closed by the reader, after it sets failure
	failure   error
	confirmed atomic.Uint64
	closing   chan struct{}
	running   sync.WaitGroup

	// For Next.
	held        []event // in order of commit
	reached     pglogrepl.LSN
	snapshot    snapshot
	tick        *time.Ticker
	unusedSince map[string]time.Time // by slot
}

func (f *postgresFeed) openStream(ctx context.Context, conn *pgconn.PgConn, c *catalog, slot string, after Position) (Stream, error) {
	limited, cancel := context.WithTimeout(ctx, f.source.Timeout)
	defer cancel()
	system, err := pglogrepl.IdentifySystem(limited, conn)
	if err != nil {
		return nil, err
	}
	err = pglogrepl.StartReplication(limited, conn, slot, 0, pglogrepl.StartReplicationOptions{
		Mode: pglogrepl.LogicalReplication, PluginArgs: []string{"proto_version '1'", "publication_names '" + f.publication + "'"},
	})
	if err != nil {
		return nil, err
	}
	// Only now can nobody else move the slot.
	slots, err := f.readSlots(ctx)
	if err != nil {
		return nil, err
	}
	own := slices.IndexFunc(slots, func(s feedSlot) bool { return s.Name == slot && s.PID != 0 })
	if own < 0 {
		return nil, errSlotTaken
	}
	s := &postgresStream{
		feed: f, conn: conn, slot: slot, pid: slots[own].PID, catalog: c, reached: slots[own].Confirmed,
		history: shortHash(system.SystemID, fmt.Sprint(system.Timeline), slot),
		events:  make(chan event, readAhead), closing: make(chan struct{}),
	}
	if err := s.coverGap(ctx, after, system.XLogPos); err != nil {
		return nil, err
	}
	s.confirmed.Store(uint64(s.reached))
	s.tick = time.NewTicker(feedTick)
	d := &decoder{triggers: f.triggers, catalog: c, emit: s.emit, relations: map[uint32][]keyMaker{}, reached: s.reached}
	s.running.Go(func() {
		defer close(s.events)
		s.failure = s.read(d)
	})
	s.running.Go(s.report)
	return s, nil
}

var errSlotTaken = errors.New("PostgreSQL has taken the slot away")

// position is the LSN, the history, and the shape of each table.
func (s *postgresStream) position(lsn pglogrepl.LSN) Position {
	return Position(lsn.String() + " " + s.history + " " + strings.Join(s.catalog.shapes, " "))
}

func (p Position) lsn() pglogrepl.LSN {
	text, _, _ := strings.Cut(string(p), " ")
	lsn, _ := pglogrepl.ParseLSN(text) // 0 if there is none, which is before every slot
	return lsn
}

// coverGap outdates the rules of the tables whose changes since after the slot will not send.
func (s *postgresStream) coverGap(ctx context.Context, after Position, end pglogrepl.LSN) error {
	parts := strings.Fields(string(after))
	continues := slices.Contains(parts, s.history) && s.reached <= after.lsn() && after.lsn() <= end
	for _, t := range s.feed.triggers {
		if !continues || !slices.Contains(parts, s.catalog.shapes[slices.Index(s.feed.tables, t.Table)]) {
			s.held = append(s.held, event{Change: Change{Rule: t.rule, Committed: time.Now()}})
		}
	}
	if continues || s.catalog.standbys == "" {
		return nil
	}
	// A commit from before the slot's start may still be waiting for a synchronous replica.
	// Nothing tells it from a running transaction, so do it again when all of those have ended.
	return s.feed.use(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		var next int64
		err := conn.QueryRow(ctx, "SELECT txid_current()").Scan(&next)
		for _, e := range s.held {
			s.held = append(s.held, event{Change: e.Change, xid: uint32(next), barrier: true})
		}
		return err
	})
}

func (s *postgresStream) read(d *decoder) error {
	for {
		// Unlike the connection, its frontend can be read and written at once.
		message, err := s.conn.Frontend().Receive()
		switch m := message.(type) {
		case *pgproto3.ErrorResponse:
			err = pgconn.ErrorResponseToPgError(m)
		case *pgproto3.CopyDone, *pgproto3.CommandComplete:
			err = errors.New("PostgreSQL has ended the stream")
		case *pgproto3.CopyData:
			err = d.receive(m.Data)
		}
		if err != nil {
			return err
		}
	}
}

func (s *postgresStream) emit(e event) {
	select {
	case s.events <- e:
	case <-s.closing:
	}
}

// report also moves the slot past WAL that holds nothing for it, since the server answers with its own position.
func (s *postgresStream) report() {
	tick := time.NewTicker(feedTick / 2)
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

func (s *postgresStream) Confirm(p Position) { s.confirmed.Store(uint64(p.lsn())) }

func (s *postgresStream) Close() {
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
func (s *postgresStream) Next(ctx context.Context) (Changes, error) {
	for pause := firstLook; ; pause = min(2*pause, lastLook) {
		var look <-chan time.Time
		if len(s.held) > 0 {
			look = time.After(pause)
		}
		events, ticked := s.events, false
		if len(s.held) >= maxHeld {
			events = nil
		}
		select {
		case e, open := <-events:
			if !open {
				return Changes{}, s.failure
			}
			s.take(e)
			for range len(events) {
				s.take(<-events)
			}
		case <-look:
		case <-s.tick.C:
			ticked = true
			if err := s.watch(ctx); err != nil {
				return Changes{}, err
			}
		case <-ctx.Done():
			return Changes{}, ctx.Err()
		}
		if changes, err := s.release(ctx); err != nil || ticked || len(changes.List) > 0 {
			return changes, err
		}
	}
}

func (s *postgresStream) take(e event) {
	if s.reached = e.reached; e.Rule != nil {
		s.held = append(s.held, e)
	}
}

// release takes the changes that are visible out of held.
func (s *postgresStream) release(ctx context.Context) (changes Changes, err error) {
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
	if len(s.held) > 0 {
		reached, changes.HeldSince = s.held[0].reached, s.held[0].Committed
	}
	if reached != 0 {
		changes.Reached = s.position(reached)
	}
	return changes, nil
}

// snapshot is which transactions have ended. The zero value knows of none.
type snapshot struct {
	taken      bool
	xmin, xmax int64
	running    []int64
}

const snapshotQuery = `SELECT txid_snapshot_xmin(s), txid_snapshot_xmax(s), array(SELECT txid_snapshot_xip(s)) FROM txid_current_snapshot() s`

func (f *postgresFeed) readSnapshot(ctx context.Context) (snapshot, error) {
	s := snapshot{taken: true}
	err := f.use(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, snapshotQuery).Scan(&s.xmin, &s.xmax, &s.running)
	})
	return s, err
}

func (s snapshot) hides(e event) bool {
	// The stream's ids are the low 32 bits, which wrap around.
	xid := s.xmax + int64(int32(e.xid-uint32(s.xmax)))
	switch {
	case e.xid == 0:
		return false
	case !s.taken:
		return true
	case e.barrier:
		return s.xmin < xid
	}
	return xid >= s.xmax || slices.Contains(s.running, xid)
}

// watch looks for what the stream does not tell: a dead link, DDL, and slots that nobody reads any more.
func (s *postgresStream) watch(ctx context.Context) error {
	f := s.feed
	slots, err := f.readSlots(ctx)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(slots, func(slot feedSlot) bool { return slot.Name == s.slot && slot.PID == s.pid }) {
		return errSlotTaken
	}
	c, err := f.readCatalog(ctx)
	if err != nil {
		return err
	}
	if c.version != s.catalog.version || !slices.Equal(c.shapes, s.catalog.shapes) || c.blocksWrites() {
		return ErrFeedChanged
	}
	if c.countsAsStandby() {
		return f.problems(c)
	}
	unusedSince := map[string]time.Time{}
	for _, slot := range slots {
		if slot.PID != 0 {
			continue
		}
		since := cmp.Or(s.unusedSince[slot.Name], time.Now())
		if time.Since(since) < f.abandonedAfter {
			unusedSince[slot.Name] = since
		} else {
			_ = f.dropSlot(ctx, slot.Name) // its follower may have just come back
		}
	}
	s.unusedSince = unusedSince
	return nil
}
