package mysql

import (
	"context"
	"slices"

	"github.com/cacheproxy/cacheproxy/backend"
)

// transaction is one that the log has, so its commit has at least begun.
type transaction struct {
	start   boundary
	end     logOffset // zero until it has been read
	session string    // the ID of the connection that commits it, if the log tells
	changes []backend.Change

	visible bool
	// waitsFor is the sessions that may still be committing it. It is nil until the server has been asked.
	waitsFor []string
}

// commitQueue holds changes back until readers can see their transactions. Otherwise:
//
//  1. the commit is in the log, and is sent, but waits for a semi-synchronous replica, or just for its turn;
//  2. the key is deleted;
//  3. a reader loads the old row, and caches it;
//  4. the commit becomes visible, and nothing deletes the key again.
type commitQueue struct {
	conn    *session
	mariaDB bool

	list     []*transaction // in the log's order, from the first that has changes on
	held     int            // changes in list
	snapshot logOffset      // MariaDB's last answer
}

func (q *commitQueue) begin(start boundary) *transaction {
	if q.held == 0 {
		q.list = q.list[:0]
	}
	t := &transaction{start: start}
	q.list = append(q.list, t)
	return t
}

func (q *commitQueue) add(t *transaction, change backend.Change) {
	t.changes = append(t.changes, change)
	q.held++
}

func (q *commitQueue) full() bool { return q.held >= maxHeld || q.held > 0 && len(q.list) >= maxHeld }

// release takes out the changes that are visible. It also returns the first transaction that still has some, or nil.
func (q *commitQueue) release(ctx context.Context) (changes []backend.Change, oldest *transaction, err error) {
	if q.mariaDB {
		err = q.askSnapshot(ctx)
	}
	if err == nil && slices.ContainsFunc(q.list, q.dependsOnSessions) {
		err = q.askSessions(ctx)
	}
	if err != nil {
		return nil, nil, err
	}
	for _, t := range q.list {
		if t.visible {
			changes, t.changes = append(changes, t.changes...), nil
		}
	}
	q.held -= len(changes)
	if i := slices.IndexFunc(q.list, (*transaction).hidden); i >= 0 {
		q.list = q.list[i:]
		return changes, q.list[0], nil
	}
	q.list = q.list[max(len(q.list)-1, 0):] // the last may not have been read to its end
	return changes, nil, nil
}

func (t *transaction) hidden() bool { return !t.visible && len(t.changes) > 0 }

// askSnapshot asks MariaDB where in the log its last visible commit ends.
func (q *commitQueue) askSnapshot(ctx context.Context) error {
	q.applySnapshot() // the last answer may have been ahead of the stream
	if !slices.ContainsFunc(q.list, (*transaction).hidden) {
		return nil
	}
	status, err := q.conn.pairs(ctx, "SHOW STATUS LIKE 'binlog_snapshot_%'")
	q.snapshot = parseOffset(status["Binlog_snapshot_file"], status["Binlog_snapshot_position"])
	q.applySnapshot()
	return err
}

// applySnapshot trusts only the end of a transaction. A rotation of the log moves the answer too, even past a commit that waits.
func (q *commitQueue) applySnapshot() {
	last := slices.IndexFunc(q.list, func(t *transaction) bool { return t.end.file != "" && t.end == q.snapshot })
	for _, t := range q.list[:last+1] {
		t.visible = true
	}
}

func (q *commitQueue) dependsOnSessions(t *transaction) bool {
	return t.hidden() && (!q.mariaDB || t.start.before(q.snapshot))
}

const committingQuery = `SELECT id FROM information_schema.processlist
WHERE command NOT IN ('Sleep', 'Daemon') AND command NOT LIKE 'Binlog Dump%' AND LOWER(state) NOT LIKE '%lock%'
	AND (LOWER(state) LIKE '%commit%' OR LOWER(state) LIKE '%semi-sync ack%' OR UPPER(LEFT(info, 200)) LIKE '%XA COMMIT%' AND id <> CONNECTION_ID())`

// committing returns the sessions that are in the middle of a commit. The list is not nil.
func (q *commitQueue) committing(ctx context.Context) ([]string, error) {
	rows, err := q.conn.query(ctx, committingQuery)
	ids := []string{}
	for _, row := range rows {
		ids = append(ids, row[0])
	}
	return ids, err
}

// askSessions takes a transaction for visible once its session has been seen outside a commit, or has logged another.
// If its session is not known, that goes for each that was committing when first asked.
func (q *commitQueue) askSessions(ctx context.Context) error {
	committing, err := q.committing(ctx)
	if err != nil {
		return err
	}
	movedOn := map[string]bool{}
	for _, t := range slices.Backward(q.list) {
		if q.dependsOnSessions(t) {
			if t.waitsFor == nil && t.session != "" {
				t.waitsFor = []string{t.session}
			} else if t.waitsFor == nil {
				t.waitsFor = slices.Clone(committing)
			}
			t.waitsFor = slices.DeleteFunc(t.waitsFor, func(id string) bool { return movedOn[id] || !slices.Contains(committing, id) })
			t.visible = len(t.waitsFor) == 0
		}
		movedOn[t.session] = true
	}
	return nil
}
