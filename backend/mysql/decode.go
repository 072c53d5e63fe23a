package mysql

import (
	"slices"
	"strconv"
	"time"

	"github.com/go-mysql-org/go-mysql/replication"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/hold"
	"github.com/cacheproxy/cacheproxy/policy"
)

// maxPrepared bounds the XA transactions that are remembered until they commit, and the changes of each.
// The XA COMMIT of one that is past the bound, or was prepared before the stream began, clears all the source's rules.
const maxPrepared = 256

// decoder turns the log's events into changes, which it adds to a queue.
type decoder struct {
	triggers []backend.Trigger
	server   *server
	catalog  *catalog
	queue    *hold.Queue[commit]
	reach    *reach

	at      boundary // after the last event, which may be inside a transaction
	reached boundary // the last place that is between transactions
	// catalogStale says that a statement may have altered a table or view. No more events may be decoded until it is read again.
	catalogStale bool
	fileEnded    bool // the server has closed the current file in good order

	current  *commit // nil between transactions
	explicit bool    // the current transaction lasts until its COMMIT, and not just for one statement
	cleared  []*policy.Rule
	changes  []backend.Change // of the current transaction, in case it is XA; at most maxPrepared + 1
	xid      string           // the current transaction's XA ID, from its XA END on
	prepared map[string][]backend.Change
}

func (d *decoder) decode(e logEvent) {
	if e.BinlogEvent == nil {
		between := d.current == nil
		d.clearAll("an event of the log cannot be decoded")
		d.catalogStale = true
		if between {
			d.finish()
		}
		return
	}
	end := uint64(e.Header.LogPos) // 0 in events that are not in the file, or are inside another
	finished := false
	switch event := e.Event.(type) {
	case *replication.RotateEvent:
		d.rotate(e.Header, event)
		return
	case *replication.FormatDescriptionEvent:
		d.at.fileCreated, d.fileEnded = max(e.Header.Timestamp, 1), false
	case *replication.HeartbeatEvent:
		if event.Filename != d.at.file || d.fileEnded {
			return
		}
	case *replication.GTIDEvent, *replication.GtidTaggedLogEvent:
		d.finish()
		d.begin()
	case *replication.MariadbGTIDEvent:
		d.finish()
		d.begin()
		d.explicit = !event.IsStandalone()
	case *replication.QueryEvent:
		finished = d.statement(e.Header, event)
	case *replication.RowsEvent:
		d.rows(event, e.decodeRows)
	case *replication.XIDEvent:
		finished = true
	case *replication.ExecuteLoadQueryEvent: // LOAD DATA, logged as a statement
		d.clearAll("LOAD DATA was logged as a statement")
	case *replication.GenericEvent:
		if e.Header.EventType == replication.STOP_EVENT {
			d.fileEnded = true
			return // The position stays before this event, or the next stream would take the file's end for a crash.
		}
		finished = d.other(e.Header, event.Data)
	}
	d.at.offset = max(d.at.offset, end)
	if finished || d.current == nil {
		d.finish()
	}
}

// rotate moves to the next file. A file that ends with no rotate or stop event was cut off by a crash.
// The log and the tables may then disagree, so every rule is cleared.
func (d *decoder) rotate(header *replication.EventHeader, event *replication.RotateEvent) {
	if header.Flags&replication.LOG_EVENT_ARTIFICIAL_F == 0 {
		d.fileEnded = true
	}
	if !d.fileEnded {
		d.clearAll("the server has crashed")
		d.finish()
	}
	d.at = boundary{logOffset: logOffset{string(event.NextLogName), event.Position}}
}

// other takes the events that the library leaves undecoded, and reports whether one ends the transaction.
func (d *decoder) other(header *replication.EventHeader, body []byte) (finished bool) {
	switch header.EventType {
	case replication.XA_PREPARE_LOG_EVENT:
		if onePhase := len(body) > 0 && body[0] != 0; !onePhase && len(d.changes) <= maxPrepared && len(d.prepared) < maxPrepared {
			d.prepared[d.xid] = slices.Clone(d.changes)
		}
		return true
	case replication.RAND_EVENT, replication.USER_VAR_EVENT, replication.APPEND_BLOCK_EVENT, replication.DELETE_FILE_EVENT,
		replication.TRANSACTION_CONTEXT_EVENT, replication.VIEW_CHANGE_EVENT, replication.MARIADB_START_ENCRYPTION_EVENT:
		return false
	}
	if header.Flags&replication.LOG_EVENT_IGNORABLE_F == 0 { // an incident, which stands for lost events, or something newer than this code
		d.clearAll("the log has an incident, or an event of an unknown kind")
	}
	return !d.explicit && header.EventType == replication.INCIDENT_EVENT
}

func (d *decoder) begin() {
	if d.current == nil {
		d.current = &d.queue.Begin(commit{start: d.reached}).Commit
	}
}

func (d *decoder) finish() {
	if d.current != nil {
		d.current.end = d.at.logOffset
	}
	d.current, d.explicit, d.cleared, d.changes, d.xid, d.reached = nil, false, nil, d.changes[:0], "", d.at
}

// statement decodes an event that holds SQL, and reports whether it ends the transaction.
func (d *decoder) statement(header *replication.EventHeader, event *replication.QueryEvent) (finished bool) {
	d.begin()
	if !d.server.mariaDB && strconv.FormatUint(uint64(header.ServerID), 10) == d.server.variables["server_id"] {
		d.current.session = strconv.FormatUint(uint64(event.SlaveProxyID), 10)
	}
	sql := string(event.Query)
	switch kind, xid := classify(sql); kind {
	case begin:
		d.explicit = true
	case end:
		return true
	case xaEnd:
		d.xid = xid
	case xaCommit:
		// Its rows were logged when it was prepared, and readers could not see them until now.
		changes, known := d.prepared[xid]
		if !known {
			d.clearAll("an XA transaction is committed whose rows are not remembered")
		}
		for _, change := range changes {
			d.outdate(change)
		}
		fallthrough
	case xaRollback:
		delete(d.prepared, xid)
		return true
	case definition:
		d.define(sql, string(event.Schema))
	case unknownWrite:
		if !d.explicit { // it may be CREATE TABLE ... SELECT, or a definition of a kind that is not known here
			d.define(sql, string(event.Schema))
		}
		reaches, cause := d.reach.of(event)
		for _, t := range d.catalog.order {
			if reaches(t.name) {
				d.clearTable(t, cause)
			}
		}
	case harmless:
		if !d.explicit { // it may be a GRANT
			d.reach.forget()
		}
	}
	return !d.explicit
}

// define takes DDL or TRUNCATE. It clears the rules of each table and view that the statement may name.
func (d *decoder) define(sql, database string) {
	if d.reach.outdatedBy(sql, d.at.logOffset) {
		d.clearAll("a write was logged as a statement, and a trigger, view or function that it went through may have been removed since")
	}
	for _, t := range d.catalog.order {
		if mayDefine(sql, database, t.name) {
			d.clearReaders(t, "a definition, TRUNCATE or the like names "+t.name.String())
			t.outdated, d.catalogStale = true, true
		}
	}
	for view, rules := range d.catalog.views {
		if mayDefine(sql, database, view) {
			for _, rule := range rules {
				d.clear(rule, "a definition names the view "+view.String())
			}
			d.catalogStale = true
		}
	}
}

// rows outdates the keys of each row's old and new versions. Rows that are written with sql_log_bin = 0 never get here.
func (d *decoder) rows(event *replication.RowsEvent, decodeRows func() error) {
	t := d.catalog.tables[tableName{d.server.fold(string(event.Table.Schema)), d.server.fold(string(event.Table.Table))}]
	if t == nil {
		return
	}
	if !t.fits(event.Table) || decodeRows() != nil {
		d.clearTable(t, "the log has rows of "+t.name.String()+" that cannot be read by its definition")
		return
	}
	t.expandKeyColumns(event.Rows)
	image := func(i int) *rowImage { return &rowImage{event.Rows[i], event.SkippedColumns[i]} }
	// From 9.6 on, MySQL by default carries out foreign keys itself, and logs the children's rows. InnoDB does not.
	cascadesLogged := !d.server.mariaDB && event.Flags&replication.USE_SQL_FOREIGN_KEY_F != 0
	row := func(before, after *rowImage) {
		for _, reader := range t.readers {
			for _, change := range reader.Changes(t.row(reader.indexes, before, after)) {
				d.outdate(change)
			}
		}
		if before != nil && !cascadesLogged {
			d.cascade(t, before, after)
		}
	}
	for i := 0; i < len(event.Rows); i++ {
		switch event.Type() {
		case replication.EnumRowsEventTypeInsert:
			row(nil, image(i))
		case replication.EnumRowsEventTypeDelete:
			row(image(i), nil)
		default: // an UPDATE, of which the library does not name the kind with partial JSON
			row(image(i), image(i+1))
			if t.versioned {
				row(image(i), nil)
			}
			i++
		}
	}
}

// cascade outdates what foreign keys may have made of a row's UPDATE or DELETE.
func (d *decoder) cascade(t *table, before, after *rowImage) {
	var effects []effect
	for _, l := range t.children {
		effects = l.spread(t.row(l.parentIndexes, before, after), effects)
	}
	for _, e := range effects {
		for i, reader := range e.child.readers {
			changes, known := e.changes(i)
			if !known {
				d.clear(reader.Rule, "a foreign key may have carried a change of "+t.name.String()+" to rows of "+e.child.name.String()+" whose keys the log does not tell")
			}
			for _, change := range changes {
				d.outdate(change)
			}
		}
	}
}

func (d *decoder) clearAll(cause string) {
	for _, t := range d.triggers {
		d.clear(t.Rule, cause)
	}
}

func (d *decoder) clearReaders(t *table, cause string) {
	for _, reader := range t.readers {
		d.clear(reader.Rule, cause)
	}
}

// clearTable stands for any change to the table's rows.
func (d *decoder) clearTable(t *table, cause string) {
	for _, rule := range t.rules() {
		d.clear(rule, cause)
	}
}

func (d *decoder) clear(rule *policy.Rule, cause string) {
	if !slices.Contains(d.cleared, rule) {
		d.outdate(backend.Change{Rule: rule, Cause: cause})
		d.cleared = append(d.cleared, rule)
	}
}

func (d *decoder) outdate(change backend.Change) {
	d.begin()
	change.Committed = time.Now() // the log has only the second in which the statement began, by another clock
	d.queue.Add(change)
	if len(d.changes) <= maxPrepared {
		d.changes = append(d.changes, change)
	}
}
