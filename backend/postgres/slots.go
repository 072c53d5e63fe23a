package postgres

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/cacheproxy/cacheproxy/backend/internal/feedtext"
)

// createSlot replaces the group's slots. If no slot is free, it drops one that another proxy has left unused.
// PostgreSQL makes it wait for the write transactions that are running.
func (f *feed) createSlot(ctx context.Context, conn *pgconn.PgConn, c *catalog, prefix string, slots []feedSlot) error {
	free := c.freeSlots
	for _, s := range slots {
		if strings.HasPrefix(s.Name, prefix) {
			if err := f.dropSlot(ctx, s.Name); err != nil {
				return err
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
	return err
}

// feedSlot is a slot that some proxy has made in this database, named PUBLICATION_GROUP_VERSION after the publication as it was then.
type feedSlot struct {
	Name      string
	PID       int32 // of its reader, or 0
	Lost      bool
	Confirmed pglogrepl.LSN
}

// slotPrefix begins the name of the group's slot.
func (f *feed) slotPrefix(group string) string {
	return f.publication + "_" + feedtext.Hash(group) + "_"
}

// readerPID returns the process that reads a slot whose name starts with prefix, or 0.
func readerPID(slots []feedSlot, prefix string) int32 {
	for _, s := range slots {
		if s.PID != 0 && strings.HasPrefix(s.Name, prefix) {
			return s.PID
		}
	}
	return 0
}

const slotsQuery = `
SELECT slot_name::text, coalesce(active_pid, 0), coalesce(wal_status = 'lost', false), coalesce(confirmed_flush_lsn, '0/0')::text
FROM pg_replication_slots WHERE database = current_database() AND slot_name ~ '^cacheproxy(_[0-9a-f]{12}){3}$'`

func (f *feed) readSlots(ctx context.Context) (slots []feedSlot, err error) {
	err = f.use(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		rows, _ := conn.Query(ctx, slotsQuery) // rows has the error too
		slots, err = pgx.CollectRows(rows, pgx.RowToStructByPos[feedSlot])
		return err
	})
	return slots, err
}

// dropSlot also drops the slot's publication, if nothing else needs it. Dropping another group's slot is safe:
// a follower that finds its slot gone makes another, and clears its rules.
func (f *feed) dropSlot(ctx context.Context, name string) error {
	if err := f.exec(ctx, "SELECT pg_drop_replication_slot($1)", name); err != nil {
		return err
	}
	if publication := name[:len(f.publication)]; publication != f.publication {
		_ = f.dropUnusedPublication(ctx, publication) // it may be another role's
	}
	return nil
}

// dropAbandoned drops the slots that have been unused for abandonedAfter, since they keep WAL and hold back vacuuming.
// It takes and returns the time since when each slot has been unused.
func (f *feed) dropAbandoned(ctx context.Context, slots []feedSlot, before map[string]time.Time) map[string]time.Time {
	unusedSince := map[string]time.Time{}
	for _, slot := range slots {
		if slot.PID != 0 {
			continue
		}
		since := cmp.Or(before[slot.Name], time.Now())
		if time.Since(since) < f.abandonedAfter {
			unusedSince[slot.Name] = since
		} else {
			_ = f.dropSlot(ctx, slot.Name) // its follower may have just come back
		}
	}
	return unusedSince
}
