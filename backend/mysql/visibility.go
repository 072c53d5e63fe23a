package mysql

import (
	"context"
	"slices"

	"github.com/cacheproxy/cacheproxy/backend/internal/hold"
)

// commit is what is needed to tell whether a transaction of the log is visible to readers yet.
type commit struct {
	start   boundary
	end     logOffset // zero until it has been read
	session string    // the ID of the connection that commits it, if the log tells
	// waitsFor is the sessions that may still be committing it. It is nil until the server has been asked.
	waitsFor []string
}

type transaction = hold.Transaction[commit]

// visibility asks the server which of the log's transactions readers can see, since the log has a commit before they do.
//
// On MySQL a transaction is visible once the process list shows its session outside a commit, or the session has logged
// another. On MariaDB it is visible once Binlog_snapshot_position has reached its end. The process list settles the cases
// in which a rotation of the log may have moved that position.
type visibility struct {
	conn     *session
	mariaDB  bool
	snapshot logOffset // MariaDB's last answer
}

func (v *visibility) reveal(ctx context.Context, queue *hold.Queue[commit]) error {
	if v.mariaDB {
		if err := v.askSnapshot(ctx, queue); err != nil {
			return err
		}
	}
	if list := queue.Transactions(); slices.ContainsFunc(list, v.dependsOnSessions) {
		return v.askSessions(ctx, list)
	}
	return nil
}

// askSnapshot asks MariaDB where in the log its last visible commit ends.
func (v *visibility) askSnapshot(ctx context.Context, queue *hold.Queue[commit]) error {
	v.applySnapshot(queue.Transactions()) // the last answer may have been ahead of the stream
	if !queue.AnyHidden() {
		return nil
	}
	status, err := v.conn.pairs(ctx, "SHOW STATUS LIKE 'binlog_snapshot_%'")
	v.snapshot = parseOffset(status["Binlog_snapshot_file"], status["Binlog_snapshot_position"])
	v.applySnapshot(queue.Transactions())
	return err
}

// applySnapshot trusts the position only if it is exactly the end of a transaction.
// A rotation of the log moves the position too, even past a commit that is still waiting.
func (v *visibility) applySnapshot(list []*transaction) {
	last := slices.IndexFunc(list, func(t *transaction) bool { return t.Commit.end.file != "" && t.Commit.end == v.snapshot })
	for _, t := range list[:last+1] {
		t.Visible = true
	}
}

func (v *visibility) dependsOnSessions(t *transaction) bool {
	return t.Hidden() && (!v.mariaDB || t.Commit.start.before(v.snapshot))
}

const committingQuery = `SELECT id FROM information_schema.processlist
WHERE command NOT IN ('Sleep', 'Daemon') AND command NOT LIKE 'Binlog Dump%' AND LOWER(state) NOT LIKE '%lock%'
	AND (LOWER(state) LIKE '%commit%' OR LOWER(state) LIKE '%semi-sync ack%' OR UPPER(LEFT(info, 200)) LIKE '%XA COMMIT%' AND id <> CONNECTION_ID())`

// committing returns the sessions that are in the middle of a commit. The list is not nil.
func (v *visibility) committing(ctx context.Context) ([]string, error) {
	rows, err := v.conn.query(ctx, committingQuery)
	ids := []string{}
	for _, row := range rows {
		ids = append(ids, row[0])
	}
	return ids, err
}

// askSessions marks a transaction as visible once its session has been seen outside a commit, or has logged a later one.
// If the log does not name the session, the transaction waits for every session that was committing when it was first asked about.
func (v *visibility) askSessions(ctx context.Context, list []*transaction) error {
	committing, err := v.committing(ctx)
	if err != nil {
		return err
	}
	movedOn := map[string]bool{}
	for _, t := range slices.Backward(list) {
		c := &t.Commit
		if v.dependsOnSessions(t) {
			if c.waitsFor == nil && c.session != "" {
				c.waitsFor = []string{c.session}
			} else if c.waitsFor == nil {
				c.waitsFor = slices.Clone(committing)
			}
			c.waitsFor = slices.DeleteFunc(c.waitsFor, func(id string) bool { return movedOn[id] || !slices.Contains(committing, id) })
			t.Visible = len(c.waitsFor) == 0
		}
		movedOn[c.session] = true
	}
	return nil
}
