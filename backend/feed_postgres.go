package backend

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// feedApplication is the application_name of a feed's sessions.
	feedApplication = "cacheproxy_feed"
	// PostgreSQL takes the slot from a follower that has been silent for senderTimeout.
	senderTimeout = 5 * time.Second
	// abandonedAfter is how long a slot may go unused before another slot's follower drops it.
	abandonedAfter = 10 * time.Minute
)

// SQLSTATE codes.
const (
	pgUniqueViolation       = "23505"
	pgInsufficientPrivilege = "42501"
	pgUndefinedObject       = "42704"
	pgDuplicateObject       = "42710"
	pgObjectInUse           = "55006"
)

// postgresFeed follows logical replication. A slot has one reader at a time, and so elects the follower.
type postgresFeed struct {
	source         *policy.Source
	triggers       []trigger
	tables         []string // as written, sorted, each once
	publication    string
	abandonedAfter time.Duration
	conn           *pgx.Conn // for all but the stream; nil until needed
}

func newPostgresFeed(source *policy.Source, triggers []trigger) *postgresFeed {
	f := &postgresFeed{source: source, triggers: triggers, abandonedAfter: abandonedAfter}
	for _, t := range triggers {
		f.tables = append(f.tables, t.Table)
	}
	slices.Sort(f.tables)
	f.tables = slices.Compact(f.tables)
	// The name depends on the tables alone, so that their owner can create the publication beforehand.
	f.publication = "cacheproxy_" + shortHash(f.tables...)
	return f
}

func shortHash(parts ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\x00")))
	return hex.EncodeToString(sum[:6])
}

func (f *postgresFeed) config() (*pgx.ConnConfig, error) {
	config, err := pgx.ParseConfig(f.source.URL)
	if err != nil {
		// The library's message may quote the URL.
		return nil, fmt.Errorf("%s is not a PostgreSQL URL", policy.Redact(f.source.URL))
	}
	config.RuntimeParams["application_name"] = feedApplication
	config.RuntimeParams["client_encoding"] = "UTF8"
	config.RuntimeParams["datestyle"] = "ISO"
	config.RuntimeParams["jit"] = "off" // compiling the catalog queries would take far longer than running them
	return config, nil
}

// use runs do on the feed's ordinary connection, within the source's timeout.
func (f *postgresFeed) use(ctx context.Context, do func(context.Context, *pgx.Conn) error) error {
	ctx, cancel := context.WithTimeout(ctx, f.source.Timeout)
	defer cancel()
	if f.conn == nil || f.conn.IsClosed() {
		config, err := f.config()
		if err != nil {
			return err
		}
		if f.conn, err = pgx.ConnectConfig(ctx, config); err != nil {
			return err
		}
	}
	return do(ctx, f.conn)
}

func (f *postgresFeed) exec(ctx context.Context, sql string, args ...any) error {
	return f.use(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, sql, args...)
		return err
	})
}

func (f *postgresFeed) Close() {
	if f.conn != nil {
		f.hangUp(f.conn.PgConn())
	}
}

func (f *postgresFeed) hangUp(conn *pgconn.PgConn) {
	ctx, cancel := context.WithTimeout(context.Background(), f.source.Timeout)
	defer cancel()
	_ = conn.Close(ctx)
}

func (f *postgresFeed) dialReplication(ctx context.Context, c *catalog) (*pgconn.PgConn, error) {
	config, err := f.config()
	if err != nil {
		return nil, err
	}
	config.RuntimeParams["replication"] = "database"
	config.RuntimeParams["wal_sender_timeout"] = strconv.FormatInt(senderTimeout.Milliseconds(), 10)
	// Creating a slot waits for the transactions that are running.
	config.RuntimeParams["lock_timeout"] = "0"
	ctx, cancel := context.WithTimeout(ctx, f.source.Timeout)
	defer cancel()
	conn, err := pgconn.ConnectConfig(ctx, &config.Config)
	if sqlState(err) == pgInsufficientPrivilege {
		return nil, mend("the role may not replicate", "ALTER ROLE "+c.role+" REPLICATION")
	}
	return conn, err
}

func (f *postgresFeed) Verify(ctx context.Context) error {
	c, err := f.readCatalog(ctx)
	if err != nil {
		return err
	}
	conn, err := f.dialReplication(ctx, c)
	if err == nil {
		f.hangUp(conn)
	}
	return errors.Join(f.problems(c), err)
}

func (f *postgresFeed) Follow(ctx context.Context, group string, after Position) (Stream, error) {
	stream, err := f.follow(ctx, f.publication+"_"+shortHash(group)+"_", after)
	switch sqlState(err) {
	case pgObjectInUse, pgDuplicateObject, pgUniqueViolation, pgUndefinedObject:
		return nil, ErrFollowed // another proxy has just taken, made or dropped the same thing
	}
	return stream, err
}

// follow opens the stream of the slot whose name starts with prefix.
func (f *postgresFeed) follow(ctx context.Context, prefix string, after Position) (_ Stream, err error) {
	slots, err := f.readSlots(ctx)
	if err != nil {
		return nil, err
	}
	if slices.ContainsFunc(slots, func(s feedSlot) bool { return s.PID != 0 && strings.HasPrefix(s.Name, prefix) }) {
		return nil, ErrFollowed
	}
	c, err := f.readCatalog(ctx)
	if err != nil {
		return nil, err
	}
	if c.blocksWrites() {
		return nil, errors.Join(f.problems(c), f.exec(ctx, "DROP PUBLICATION IF EXISTS "+f.publication))
	}
	// A slot decodes with the publication as it was at each change, so a new version needs a new slot.
	exists := c.published() && slices.ContainsFunc(slots, func(s feedSlot) bool { return s.Name == prefix+c.version && !s.Lost })
	// A feed that exists is better followed than not, unless that would do harm.
	if problems := f.problems(c); problems != nil && (!exists || c.countsAsStandby()) {
		return nil, problems
	}

	conn, err := f.dialReplication(ctx, c)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			f.hangUp(conn)
		}
	}()
	if !exists {
		if c, err = f.create(ctx, conn, c, prefix, slots); err != nil {
			return nil, err
		}
	}
	return f.openStream(ctx, conn, c, prefix+c.version, after)
}

// create makes the publication, if need be, and the slot. It returns the catalog as that leaves it.
func (f *postgresFeed) create(ctx context.Context, conn *pgconn.PgConn, c *catalog, prefix string, slots []feedSlot) (*catalog, error) {
	if !c.published() {
		err := f.exec(ctx, f.publishSQL(c))
		if err == nil {
			c, err = f.readCatalog(ctx)
		}
		if err != nil {
			return nil, err
		}
	}
	free := c.freeSlots
	for _, s := range slots {
		if strings.HasPrefix(s.Name, prefix) {
			if err := f.dropSlot(ctx, s.Name); err != nil {
				return nil, err
			}
			free++
		}
	}
	for _, s := range slots {
		if free == 0 && s.PID == 0 && f.dropSlot(ctx, s.Name) == nil {
			free++
		}
	}
	_, err := pglogrepl.CreateReplicationSlot(ctx, conn, prefix+c.version, "pgoutput",
		pglogrepl.CreateReplicationSlotOptions{Mode: pglogrepl.LogicalReplication, SnapshotAction: "NOEXPORT_SNAPSHOT"})
	return c, err
}

// feedSlot is a slot that some proxy has made in this database, named PUBLICATION_GROUP_VERSION.
type feedSlot struct {
	Name      string
	PID       int32 // of its reader, or 0
	Lost      bool
	Confirmed pglogrepl.LSN
}

const slotsQuery = `
SELECT slot_name::text, coalesce(active_pid, 0), coalesce(wal_status = 'lost', false), coalesce(confirmed_flush_lsn, '0/0')::text
FROM pg_replication_slots WHERE database = current_database() AND slot_name ~ '^cacheproxy(_[0-9a-f]{12}){3}$'`

func (f *postgresFeed) readSlots(ctx context.Context) (slots []feedSlot, err error) {
	err = f.use(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		rows, _ := conn.Query(ctx, slotsQuery) // rows has the error too
		slots, err = pgx.CollectRows(rows, pgx.RowToStructByPos[feedSlot])
		return err
	})
	return slots, err
}

// dropSlot also drops the slot's publication, if nothing else needs it. Whose slot it is does
// not matter: a follower that misses its slot makes another, and outdates its rules.
func (f *postgresFeed) dropSlot(ctx context.Context, name string) error {
	if err := f.exec(ctx, "SELECT pg_drop_replication_slot($1)", name); err != nil {
		return err
	}
	publication := name[:len(f.publication)]
	slots, err := f.readSlots(ctx)
	needs := func(s feedSlot) bool { return strings.HasPrefix(s.Name, publication) }
	if err == nil && publication != f.publication && !slices.ContainsFunc(slots, needs) {
		_ = f.exec(ctx, "DROP PUBLICATION IF EXISTS "+publication) // it may be another role's
	}
	return err
}
