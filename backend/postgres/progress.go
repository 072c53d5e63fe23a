package postgres

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pglogrepl"
)

// progress tells how far a stream is behind the database. The stream alone cannot: while the server decodes a
// large transaction in some other table, it sends nothing. So the end of the WAL is sampled on another connection.
type progress struct {
	pending       []walSample // those that the stream has not passed, oldest first
	lastKeepalive time.Time   // by the server's clock
	caughtUp      time.Time   // when the latest sample that the stream has passed was taken
}

type walSample struct {
	taken      time.Time
	serverTime time.Time
	end        pglogrepl.LSN
	senderIdle bool // it had read all the WAL that it could
}

const walSampleQuery = `SELECT clock_timestamp(), pg_current_wal_flush_lsn()::text,
	EXISTS (SELECT FROM pg_stat_activity WHERE pid = $1 AND wait_event ILIKE 'WalSenderWaitForWAL')`

func (p *progress) sample(ctx context.Context, f *feed, senderPID int32) error {
	s := walSample{taken: time.Now()}
	err := f.queryRow(ctx, walSampleQuery, []any{senderPID}, &s.serverTime, &s.end, &s.senderIdle)
	if err == nil {
		p.pending = append(p.pending, s)
	}
	return err
}

// update reports whether the stream has passed another sample. The flushed WAL may end inside a record, which no
// stream can reach. So a sample of an idle sender is also passed by any keepalive that the server sent after it.
func (p *progress) update(reached pglogrepl.LSN) bool {
	for i, s := range slices.Backward(p.pending) {
		if reached >= s.end || s.senderIdle && p.lastKeepalive.After(s.serverTime) {
			p.caughtUp, p.pending = s.taken, p.pending[i+1:]
			return true
		}
	}
	return false
}
