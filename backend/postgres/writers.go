package postgres

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

// A writer is a transaction that had written to a followed table, and was not visible yet, when a stream began by
// clearing its rules. The stream may never send its changes: they may be from before the table was published,
// or its commit may be before the stream's start and wait for a synchronous replica.
//
// So the position names each, as writer:TABLE:XID, and the table's rules are cleared again when one has ended.
const writerTag = "writer:"

// writersOf begins the names of the writers of a table, which is given by its place among the feed's.
func writersOf(table int) string { return fmt.Sprint(writerTag, table, ":") }

// A transaction keeps its locks until it is visible.
const writersQuery = `
WITH locks AS (SELECT * FROM pg_locks WHERE granted)
SELECT array(
	SELECT DISTINCT $1 || x.transactionid::text FROM locks x JOIN locks t USING (virtualtransaction)
	WHERE x.locktype = 'transactionid' AND x.mode = 'ExclusiveLock' AND t.mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
		AND t.relation = ANY ($2) AND t.database = (SELECT oid FROM pg_database WHERE datname = current_database()))`

// readWriters names the transactions that have written to the followed tables, and have not ended.
func (s *stream) readWriters(ctx context.Context) (all []string, _ error) {
	for i, table := range s.feed.tables {
		var oids []uint32
		for _, m := range s.catalog.trees[table] {
			oids = append(oids, m.OID)
		}
		var writers []string
		if err := s.feed.queryRow(ctx, writersQuery, []any{writersOf(i), oids}, &writers); err != nil {
			return nil, err
		}
		all = append(all, writers...)
	}
	return all, nil
}

// checkWriters clears a table's rules when one of its writers has ended.
func (s *stream) checkWriters(ctx context.Context) error {
	if len(s.writers) == 0 {
		return nil
	}
	running, err := s.readWriters(ctx)
	if err != nil {
		return err
	}
	ended := without(s.writers, running)
	s.writers = without(s.writers, ended)
	for _, t := range s.feed.triggers {
		ofTable := writersOf(slices.Index(s.feed.tables, t.Table))
		if slices.ContainsFunc(ended, func(writer string) bool { return strings.HasPrefix(writer, ofTable) }) {
			s.clear(t, "a transaction has ended that wrote to "+t.Table+" before it was followed")
		}
	}
	return nil
}
