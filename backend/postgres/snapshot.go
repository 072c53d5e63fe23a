package postgres

import (
	"context"
	"slices"
)

// snapshot is which transactions have ended. The zero value knows of none.
type snapshot struct {
	taken      bool
	xmin, xmax int64
	running    []int64
}

const snapshotQuery = `SELECT txid_snapshot_xmin(s), txid_snapshot_xmax(s), array(SELECT txid_snapshot_xip(s)) FROM txid_current_snapshot() s`

func (f *feed) readSnapshot(ctx context.Context) (snapshot, error) {
	s := snapshot{taken: true}
	err := f.queryRow(ctx, snapshotQuery, nil, &s.xmin, &s.xmax, &s.running)
	return s, err
}

func (s snapshot) hides(e event) bool {
	// The stream's ids are the low 32 bits, which wrap around.
	xid := s.xmax + int64(int32(e.xid-uint32(s.xmax)))
	switch {
	case e.xid == 0:
		return false
	case !s.taken:
		return true
	case e.barrier:
		return s.xmin < xid
	}
	return xid >= s.xmax || slices.Contains(s.running, xid)
}
