package postgres

import (
	"context"
	"slices"

	"github.com/jackc/pglogrepl"

	"github.com/cacheproxy/cacheproxy/backend/internal/hold"
)

// commit is what is needed to tell whether a transaction of the stream is visible to readers yet.
type commit struct {
	xid uint32
	// after is a position up to which every change came before this transaction.
	after pglogrepl.LSN
}

// snapshot is which transactions have ended. The zero value knows of none.
type snapshot struct {
	taken   bool
	xmax    int64
	running []int64
}

const snapshotQuery = `SELECT txid_snapshot_xmax(s), array(SELECT txid_snapshot_xip(s)) FROM txid_current_snapshot() s`

func (f *feed) readSnapshot(ctx context.Context) (snapshot, error) {
	s := snapshot{taken: true}
	err := f.queryRow(ctx, snapshotQuery, nil, &s.xmax, &s.running)
	return s, err
}

func (s snapshot) reveal(transactions []*hold.Transaction[commit]) {
	for _, t := range transactions {
		t.Visible = t.Visible || !s.hides(t.Commit)
	}
}

func (s snapshot) hides(c commit) bool {
	// The stream's ids are the low 32 bits, which wrap around.
	xid := s.xmax + int64(int32(c.xid-uint32(s.xmax)))
	return !s.taken || xid >= s.xmax || slices.Contains(s.running, xid)
}
