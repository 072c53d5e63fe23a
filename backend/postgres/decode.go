package postgres

import (
	"bytes"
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
	// barrier makes it wait for every transaction before xid, and not for xid itself.
	barrier bool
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

	relations map[uint32][]keyMaker
	reached   pglogrepl.LSN
	xid       uint32 // 0 between transactions
	committed time.Time
	begun     bool // the server has begun to send some transaction
}

// keyMaker applies a trigger to the rows of one relation.
type keyMaker struct {
	backend.Trigger
	wholeRule bool // the rows give no key
	knowsOld  bool // the key's columns are all in the replica identity
	columns   map[string]keyColumn
}

type keyColumn struct {
	index  int
	padded bool // char(n), whose trailing spaces SQL ignores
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
		d.relations[m.RelationID] = d.keyMakers(m)
	case *pglogrepl.BeginMessage:
		d.xid, d.committed, d.begun = m.Xid, m.CommitTime, true
	case *pglogrepl.CommitMessage:
		d.xid = 0
		d.advance(m.TransactionEndLSN, time.Time{})
	case *pglogrepl.InsertMessage:
		d.row(m.RelationID, false, m.Tuple)
	case *pglogrepl.DeleteMessage:
		d.row(m.RelationID, true, m.OldTuple)
	case *pglogrepl.UpdateMessage:
		if m.OldTuple == nil { // the replica identity has kept its value
			d.row(m.RelationID, true, m.NewTuple)
			break
		}
		// A large value that has not changed is sent with the old row alone.
		for i, column := range m.NewTuple.Columns {
			if column.DataType == pglogrepl.TupleDataTypeToast {
				m.NewTuple.Columns[i] = m.OldTuple.Columns[i]
			}
		}
		d.row(m.RelationID, true, m.OldTuple, m.NewTuple)
	case *pglogrepl.TruncateMessage:
		for _, relation := range m.RelationIDs {
			for _, maker := range d.relations[relation] {
				d.outdate(maker, nil)
			}
		}
	}
	return err
}

func (d *decoder) keyMakers(relation *pglogrepl.RelationMessage) (makers []keyMaker) {
	for _, t := range d.triggers {
		if slices.ContainsFunc(d.catalog.trees[t.Table], func(m member) bool { return m.OID == relation.RelationID }) {
			makers = append(makers, newKeyMaker(t, relation))
		}
	}
	if makers != nil {
		return makers
	}
	// This is a partition that is newer than the catalog, or is gone. Nothing says which table it belongs to.
	for _, t := range d.triggers {
		if tree := d.catalog.trees[t.Table]; len(tree) > 0 && tree[0].HasChildren {
			makers = append(makers, keyMaker{Trigger: t, wholeRule: true})
		}
	}
	return makers
}

func newKeyMaker(t backend.Trigger, relation *pglogrepl.RelationMessage) keyMaker {
	maker := keyMaker{Trigger: t, wholeRule: t.Key == nil, knowsOld: true, columns: map[string]keyColumn{}}
	for _, name := range keyColumns(t) {
		i := slices.IndexFunc(relation.Columns, func(c *pglogrepl.RelationMessageColumn) bool { return c.Name == name })
		if i < 0 {
			return keyMaker{Trigger: t, wholeRule: true}
		}
		maker.columns[name] = keyColumn{i, relation.Columns[i].DataType == pgtype.BPCharOID}
		maker.knowsOld = maker.knowsOld && relation.Columns[i].Flags&1 != 0
	}
	return maker
}

// row outdates the keys of a row's versions. existed is false for an INSERT.
func (d *decoder) row(relation uint32, existed bool, versions ...*pglogrepl.TupleData) {
	for _, maker := range d.relations[relation] {
		if maker.wholeRule || existed && !maker.knowsOld {
			d.outdate(maker, nil)
			continue
		}
		var last []byte
		for _, version := range versions {
			switch key, sent := maker.key(version); {
			case !sent:
				d.outdate(maker, nil)
			case key != nil && !bytes.Equal(key, last):
				d.outdate(maker, key)
				last = key
			}
		}
	}
}

// key returns nil if one of its columns is NULL. sent is false if the row lacks one.
func (m keyMaker) key(row *pglogrepl.TupleData) (key []byte, sent bool) {
	for _, column := range m.columns {
		if kind := row.Columns[column.index].DataType; kind != pglogrepl.TupleDataTypeText {
			return nil, kind == pglogrepl.TupleDataTypeNull
		}
	}
	return m.Key.Expand(func(name string) string {
		column := m.columns[name]
		text := string(row.Columns[column.index].Data)
		if column.padded {
			return strings.TrimRight(text, " ")
		}
		return text
	}), true
}

func (d *decoder) outdate(maker keyMaker, key []byte) {
	d.emit(event{Change: backend.Change{Rule: maker.Rule, Key: key, Committed: d.committed}, xid: d.xid, reached: d.reached})
}
