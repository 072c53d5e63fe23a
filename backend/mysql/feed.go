package mysql

import (
	"context"
	"errors"
	"hash/crc32"
	"math"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/feedtext"
	"github.com/cacheproxy/cacheproxy/backend/internal/hold"
	"github.com/cacheproxy/cacheproxy/policy"
)

// feed follows the binary log. A named lock, which ends with its session, elects the follower.
type feed struct {
	source   *policy.Source
	triggers []backend.Trigger
	conn     *session // nil until needed
	server   *server  // the one that conn leads to
	// skipAhead makes the next stream start at the log's end, past something that cannot be read or was not logged.
	skipAhead bool

	definitions definitions
}

// Feed follows the triggers' tables through the binary log. It creates nothing in the database.
func (Driver) Feed(source *policy.Source, triggers []backend.Trigger) backend.Feed {
	return &feed{source: source, triggers: triggers, definitions: definitions{tables: map[tableName]*table{}}}
}

func (f *feed) connect(ctx context.Context) (err error) {
	if f.conn == nil {
		f.conn, err = openSession(ctx, f.source.URL, f.source.Timeout)
	}
	return err
}

func (f *feed) Close() {
	f.definitions.close()
	if f.conn != nil {
		f.conn.close()
		f.conn = nil
	}
}

func (f *feed) Verify(ctx context.Context) (warnings []string, _ error) {
	if f.conn == nil {
		defer f.Close() // the server would soon end an idle session
	}
	if err := f.connect(ctx); err != nil {
		return nil, err
	}
	r, err := f.examine(ctx)
	if err != nil {
		return nil, err
	}
	return r.warnings, errors.Join(r.fatal, r.unfit)
}

func lockOf(group string) string { return "cacheproxy_" + feedtext.Hash(group) }

// Followed implements [backend.Bystander]. The session that it asks on may be to a server that the URL no longer
// leads to, so Follow opens a new session before it takes the lock.
func (f *feed) Followed(ctx context.Context, group string) bool {
	followed := f.conn != nil && errors.Is(f.askLock(ctx, "IS_FREE_LOCK('"+lockOf(group)+"')"), backend.ErrFollowed)
	f.skipAhead = f.skipAhead && !followed // the position is another follower's now
	return followed
}

func (f *feed) Follow(ctx context.Context, group string, after backend.Position) (backend.Stream, error) {
	if f.Followed(ctx, group) {
		return nil, backend.ErrFollowed
	}
	s, err := f.follow(ctx, lockOf(group), parsePosition(after))
	if err == nil {
		return s, nil
	}
	if errors.Is(err, backend.ErrFollowed) {
		f.skipAhead = false // the position is another follower's now
	} else {
		f.Close() // a session keeps its lock, and the privileges that it began with
	}
	return nil, err
}

func (f *feed) follow(ctx context.Context, lock string, after position) (*stream, error) {
	f.Close()
	if err := f.connect(ctx); err != nil {
		return nil, err
	}
	if err := f.askLock(ctx, "IS_FREE_LOCK('"+lock+"')"); err != nil && errorNumber(err) == 0 { // examine has advice for a refusal
		return nil, err
	}
	r, err := f.examine(ctx)
	if err != nil {
		return nil, err
	}
	f.skipAhead = f.skipAhead || r.replicatesUnlogged
	// A feed that has a position goes on in spite of unfit entries: clearing whole rules is better than leaving keys stale.
	if r.fatal != nil || r.unfit != nil && after.file == "" {
		return nil, errors.Join(r.fatal, r.unfit)
	}
	if err := f.askLock(ctx, "GET_LOCK('"+lock+"', 0)"); err != nil {
		return nil, err
	}
	f.server = r.server
	// The replica ID is the same for each follower, so that the server ends the dump of a follower that has vanished.
	// It is at least 2^31, to stay clear of the IDs of real replicas.
	return f.openStream(ctx, r, after, crc32.ChecksumIEEE([]byte(lock))|1<<31)
}

func (f *feed) askLock(ctx context.Context, call string) error {
	answer, err := f.conn.value(ctx, "SELECT "+call)
	if err == nil && answer != "1" {
		return backend.ErrFollowed
	}
	return err
}

func (f *feed) openStream(ctx context.Context, r *report, after position, replicaID uint32) (*stream, error) {
	s := &stream{feed: f, conn: f.conn, queue: new(hold.Queue[commit]), visibility: visibility{conn: f.conn, mariaDB: f.server.mariaDB}}
	var err error
	if s.dump, err = f.resume(ctx, after, r.status.end, replicaID); err != nil {
		return nil, err
	}
	from := after.logOffset
	if s.dump == nil {
		from = r.status.end
		if err := s.coverGap(ctx); err != nil {
			return nil, err
		}
		if s.dump, err = openDump(ctx, f.conn, f.server, from, replicaID); err != nil {
			return nil, err
		}
	} else if after.catalog != r.catalog.hash() {
		s.clearAll("the tables have changed in a way that the log may not tell")
	}
	start := boundary{from, s.dump.fileCreated}
	s.decoder = &decoder{
		triggers: f.triggers, server: f.server, catalog: r.catalog, queue: s.queue,
		at: start, reached: start, prepared: map[string][]backend.Change{},
	}
	f.skipAhead = false
	s.start()
	return s, nil
}

// resume returns no dump if the server's log does not go on from the position.
func (f *feed) resume(ctx context.Context, after position, end logOffset, replicaID uint32) (*dump, error) {
	if f.skipAhead || after.server != f.server.identity() || after.offset > math.MaxUint32 || end.before(after.logOffset) {
		return nil, nil
	}
	d, err := openDump(ctx, f.conn, f.server, after.logOffset, replicaID)
	switch {
	case errorNumber(err) == errCannotReadLog: // purged
		return nil, nil
	case err == nil && d.fileCreated != after.fileCreated:
		d.close()
		return nil, nil
	}
	return d, err
}
