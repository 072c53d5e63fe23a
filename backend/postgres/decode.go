package postgres

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/cacheproxy/cacheproxy/backend"
)

// event is a change on its way through a stream or, with no Rule, only a position.
type event struct {
	backend.Change
	xid uint32
	// reached is a position up to which every change came before this event.
	reached pglogrepl.LSN
	// sent is the server's time at a keepalive, or zero.
	sent time.Time
}

// decoder turns pgoutput's messages into events.
type decoder struct {
	triggers []backend.Trigger
	catalog  *catalog
	emit     func(event)

	relations map[uint32][]rowReader
	reached   pglogrepl.LSN
	xid       uint32 // 0 between transactions
	committed time.Time
	begun     bool // the server has begun to send some transaction
}

// rowReader applies a trigger to the rows of one relation.
type rowReader struct {
	backend.Trigger
	columns map[string]column // those of the trigger's that the relation has
}

type column struct {
	index      int
	padded     bool // char(n), whose trailing spaces SQL ignores
	inIdentity bool // so its old value is known
}

func (d *decoder) receive(data []byte) error {
	switch data[0] {
	case pglogrepl.PrimaryKeepaliveMessageByteID:
		keepalive, err := pglogrepl.ParsePrimaryKeepaliveMessage(data[1:])
		d.advance(keepalive.ServerWALEnd, keepalive.ServerTime)
		return err
	case pglogrepl.XLogDataByteID:
		wal, err := pglogrepl.ParseXLogData(data[1:])
		if err != nil {
			return err
		}
		return d.decode(wal.WALData)
	}
	return nil
}

// advance notes that the server has sent every commit up to lsn.
func (d *decoder) advance(lsn pglogrepl.LSN, sent time.Time) {
	if d.xid == 0 {
		d.reached = max(d.reached, lsn)
		d.emit(event{reached: d.reached, sent: sent})
	}
}

func (d *decoder) decode(data []byte) error {
	message, err := pglogrepl.Parse(data)
	switch m := message.(type) {
	case *pglogrepl.RelationMessage:
		d.relations[m.RelationID] = d.rowReaders(m)
	case *pglogrepl.BeginMessage:
		d.xid, d.committed, d.begun = m.Xid, m.CommitTime, true
	case *pglogrepl.CommitMessage:
		d.xid = 0
		d.advance(m.TransactionEndLSN, time.Time{})
	case *pglogrepl.InsertMessage:
		d.row(m.RelationID, nil, m.Tuple)
	case *pglogrepl.DeleteMessage:
		d.row(m.RelationID, m.OldTuple, nil)
	case *pglogrepl.UpdateMessage:
		// With no old tuple, the replica identity has kept its value.
		d.row(m.RelationID, cmp.Or(m.OldTuple, m.NewTuple), m.NewTuple)
	case *pglogrepl.TruncateMessage:
		for _, relation := range m.RelationIDs {
			for _, reader := range d.relations[relation] {
				d.outdate(backend.Change{Rule: reader.Rule, Cause: reader.Table + " has been truncated"})
			}
		}
	}
	return err
}

func (d *decoder) rowReaders(relation *pglogrepl.RelationMessage) (readers []rowReader) {
	for _, t := range d.triggers {
		if slices.ContainsFunc(d.catalog.trees[t.Table], func(m member) bool { return m.OID == relation.RelationID }) {
			readers = append(readers, newRowReader(t, relation))
		}
	}
	if readers != nil {
		return readers
	}
	// This is a partition that is newer than the catalog, or is gone. Nothing says which table it belongs to.
	for _, t := range d.triggers {
		if tree := d.catalog.trees[t.Table]; len(tree) > 0 && tree[0].HasChildren {
			readers = append(readers, rowReader{Trigger: t})
		}
	}
	return readers
}

func newRowReader(t backend.Trigger, relation *pglogrepl.RelationMessage) rowReader {
	reader, wanted := rowReader{Trigger: t, columns: map[string]column{}}, t.RowColumns()
	for i, c := range relation.Columns {
		if slices.Contains(wanted, c.Name) {
			reader.columns[c.Name] = column{i, c.DataType == pgtype.BPCharOID, c.Flags&1 != 0}
		}
	}
	return reader
}

// row outdates the keys of a changed row. oldTuple is nil for an INSERT, and newTuple for a DELETE.
func (d *decoder) row(relation uint32, oldTuple, newTuple *pglogrepl.TupleData) {
	for _, reader := range d.relations[relation] {
		row := backend.Row{Old: reader.values(oldTuple, true), New: reader.values(newTuple, false)}
		// A large value that has not changed is sent with the old row alone, if at all.
		for name, value := range row.New {
			if value.Kind == backend.UnchangedValue && row.Old[name].Kind == backend.TextValue {
				row.New[name] = row.Old[name]
			}
		}
		for _, change := range reader.Changes(row) {
			d.outdate(change)
		}
	}
}

func (r rowReader) values(tuple *pglogrepl.TupleData, old bool) map[string]backend.RowValue {
	if tuple == nil {
		return nil
	}
	values := make(map[string]backend.RowValue, len(r.columns))
	for name, c := range r.columns {
		switch sent := tuple.Columns[c.index]; {
		case old && !c.inIdentity:
		case sent.DataType == pglogrepl.TupleDataTypeNull:
			values[name] = backend.RowValue{Kind: backend.NullValue}
		case sent.DataType == pglogrepl.TupleDataTypeToast && !old:
			values[name] = backend.RowValue{Kind: backend.UnchangedValue}
		case sent.DataType == pglogrepl.TupleDataTypeText && c.padded:
			values[name] = backend.RowValue{Kind: backend.TextValue, Text: strings.TrimRight(string(sent.Data), " ")}
		case sent.DataType == pglogrepl.TupleDataTypeText:
			values[name] = backend.RowValue{Kind: backend.TextValue, Text: string(sent.Data)}
		}
	}
	return values
}

func (d *decoder) outdate(change backend.Change) {
	change.Committed = d.committed
	d.emit(event{Change: change, xid: d.xid, reached: d.reached})
}
