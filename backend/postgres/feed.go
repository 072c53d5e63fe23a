package postgres

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/feedtext"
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

// recovery is how the next stream gets past a change that could not be decoded. Either way it starts by outdating every rule.
type recovery int

const (
	noRecovery recovery = iota
	skipAhead           // to the end of the WAL
	newSlot             // because skipping did not help
)

// feed follows logical replication. A slot has one reader at a time, and so elects the follower.
type feed struct {
	source         *policy.Source
	triggers       []backend.Trigger
	tables         []string // as written, sorted, each once
	publication    string
	abandonedAfter time.Duration
	recovery       recovery
	senderPID      int32 // of the last stream, or of the try for one

	mu   sync.Mutex // a stream's watcher uses conn too
	conn *pgx.Conn  // for all but the stream; nil until needed
	// These are for Derive, under mu.
	searchPath string
	tree       string
	derived    map[string]derivation // by parameters and query
	polled     string                // the last answer to pollQuery
}

// Feed follows the triggers' tables through a publication and a replication slot.
func (Driver) Feed(source *policy.Source, triggers []backend.Trigger) backend.Feed {
	f := &feed{source: source, triggers: triggers, abandonedAfter: abandonedAfter, derived: map[string]derivation{}}
	for _, t := range triggers {
		f.tables = append(f.tables, t.Table)
	}
	_, f.searchPath, _ = parseURL(source.URL) // config reports the error
	slices.Sort(f.tables)
	f.tables = slices.Compact(f.tables)
	// The name depends on the tables alone, so that their owner can create the publication beforehand.
	f.publication = "cacheproxy_" + feedtext.Hash(f.tables...)
	if len(triggers) > 0 && triggers[0].Lineage != "" {
		// Under another search path, the same queries read other tables.
		f.publication = "cacheproxy_" + feedtext.Hash(f.searchPath, triggers[0].Lineage)
	}
	return f
}

func (f *feed) config() (*pgx.ConnConfig, error) {
	config, searchPath, err := parseURL(f.source.URL)
	if err != nil {
		return nil, err
	}
	config.RuntimeParams["application_name"] = feedApplication
	if len(f.triggers) == 0 { // such a feed only derives, perhaps through a pooler, which would refuse the other settings
		return config, nil
	}
	if searchPath != "" {
		config.RuntimeParams["search_path"] = searchPath
	}
	config.RuntimeParams["extra_float_digits"] = "3" // a rounded float could hide its change
	config.RuntimeParams["jit"] = "off"              // compiling the catalog queries would take far longer than running them
	return config, nil
}

// use runs do on the feed's ordinary connection, within the source's timeout.
func (f *feed) use(ctx context.Context, do func(context.Context, *pgx.Conn) error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, f.source.Timeout)
	defer cancel()
	if f.conn == nil || f.conn.IsClosed() {
		config, err := f.config()
		if err != nil {
			return err
		}
		config.OnNotice = f.hear
		if f.conn, err = pgx.ConnectConfig(ctx, config); hasState(err, protocolViolation) {
			return fmt.Errorf("%w: if a pooler is between, give invalidate_on a second source whose url leads straight to PostgreSQL", connectError(err))
		} else if err != nil {
			return connectError(err)
		}
	}
	return do(ctx, f.conn)
}

func (f *feed) exec(ctx context.Context, sql string, args ...any) error {
	return f.use(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, sql, args...)
		return err
	})
}

func (f *feed) queryRow(ctx context.Context, sql string, args []any, into ...any) error {
	return f.use(ctx, func(ctx context.Context, conn *pgx.Conn) error { return conn.QueryRow(ctx, sql, args...).Scan(into...) })
}

func (f *feed) Close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.conn != nil {
		f.disconnect(f.conn.PgConn())
		f.conn = nil
	}
}

func (f *feed) disconnect(conn *pgconn.PgConn) {
	ctx, cancel := context.WithTimeout(context.Background(), f.source.Timeout)
	defer cancel()
	_ = conn.Close(ctx)
}

func (f *feed) dialReplication(ctx context.Context, c *catalog) (*pgconn.PgConn, error) {
	config, err := f.config()
	if err != nil {
		return nil, err
	}
	config.RuntimeParams["replication"] = "database"
	config.RuntimeParams["wal_sender_timeout"] = strconv.FormatInt(senderTimeout.Milliseconds(), 10)
	// Creating a slot waits for the transactions that are running.
	config.RuntimeParams["lock_timeout"] = "0"
	if c.encoding == "SQL_ASCII" { // such a database holds any bytes, and would refuse to send them as UTF-8
		config.RuntimeParams["client_encoding"] = c.encoding
	}
	ctx, cancel := context.WithTimeout(ctx, f.source.Timeout)
	defer cancel()
	conn, err := pgconn.ConnectConfig(ctx, &config.Config)
	if hasState(err, insufficientPrivilege) {
		return nil, c.replicationAdvice()
	}
	return conn, connectError(err)
}

func (f *feed) Verify(ctx context.Context) (warnings []string, _ error) {
	c, err := f.readCatalog(ctx)
	if err != nil {
		return nil, err
	}
	conn, err := f.dialReplication(ctx, c)
	if err == nil {
		f.disconnect(conn)
	}
	problems := f.problems(c)
	for _, h := range c.hazards {
		if h.Blocks || problems != nil { // the advice for a problem may make the publication block writes
			problems = errors.Join(h.advice(), problems)
		}
	}
	if problems == nil { // else two pieces of advice might name different replica identities
		warnings = f.warnings(c)
	}
	return warnings, errors.Join(problems, err)
}

// Followed implements [backend.Bystander]. The connection that it asks on may be to a server that the URL no longer
// leads to, so Follow opens a new connection before it takes the slot.
func (f *feed) Followed(ctx context.Context, group string) bool {
	if f.conn == nil {
		return false
	}
	slots, err := f.readSlots(ctx)
	return err == nil && readerPID(slots, f.slotPrefix(group)) != 0
}

func (f *feed) Follow(ctx context.Context, group string, after backend.Position) (backend.Stream, error) {
	if f.Followed(ctx, group) {
		return nil, backend.ErrFollowed
	}
	f.Close()
	stream, err := f.follow(ctx, f.slotPrefix(group), after)
	switch sqlState(err) {
	case objectInUse, duplicateObject, uniqueViolation, undefinedObject:
		return nil, backend.ErrFollowed // another proxy has just taken, made or dropped the same thing
	case limitExceeded, tooManyConnections:
		return nil, fmt.Errorf("%w: %w", backend.ErrNoRoom, err)
	}
	return stream, err
}

// follow opens the stream of the slot whose name starts with prefix.
func (f *feed) follow(ctx context.Context, prefix string, after backend.Position) (_ backend.Stream, err error) {
	slots, err := f.readSlots(ctx)
	if err != nil {
		return nil, err
	}
	if readerPID(slots, prefix) != 0 {
		return nil, backend.ErrFollowed
	}
	c, err := f.repairPublications(ctx)
	if err != nil {
		return nil, err
	}
	usable := slices.IndexFunc(slots, func(s feedSlot) bool {
		return strings.HasPrefix(s.Name, prefix) && !s.Lost && (c.slotsOutliveAlter() || c.published() && s.Name == prefix+c.version)
	})
	hasSlot := usable >= 0 && f.recovery != newSlot
	// A feed that has a slot goes on in spite of problems, since stopping would leave keys stale. It stops only if its
	// publication leaves changes out, or if commits would wait for it as for a synchronous replica.
	problems := f.problems(c)
	if problems != nil && (!hasSlot || !c.complete || c.countsAsStandby()) {
		return nil, problems
	}

	conn, err := f.dialReplication(ctx, c)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			f.disconnect(conn)
		}
	}()
	f.senderPID = int32(conn.PID())
	identity, err := f.sharedIdentity(ctx, conn)
	if err != nil {
		return nil, err
	}
	if problems == nil {
		if c, err = f.publish(ctx, c); err != nil {
			return nil, err
		}
	}
	s := &stream{feed: f, conn: conn, catalog: c, slot: prefix + c.version}
	if !c.published() {
		s.lacking = problems
	}
	// The slot is kept when the publication changes. A new slot waits for running transactions, and nothing would be followed meanwhile.
	if hasSlot {
		s.slot = slots[usable].Name
	} else {
		if err := f.createSlot(ctx, conn, c, prefix, slots); err != nil {
			return nil, err
		}
		f.recovery = noRecovery
	}
	if err := s.open(ctx, identity, prefix+c.version, after); err != nil {
		return nil, err
	}
	return s, nil
}
