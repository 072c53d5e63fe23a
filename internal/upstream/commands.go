package upstream

import (
	"context"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// commandSource keeps the table of the server's commands, and fetches it again when the server may have changed.
type commandSource struct {
	table       atomic.Pointer[command.Table]
	interrupted atomic.Bool   // a connection has failed, so the next may lead to another server
	stale       chan struct{} // the table should be fetched again
	learned     chan struct{} // closed after the first attempt
}

func newCommandSource() *commandSource {
	s := &commandSource{stale: make(chan struct{}, 1), learned: make(chan struct{})}
	s.table.Store(command.Builtin())
	return s
}

// connected is called for each connection that Redis has accepted.
func (s *commandSource) connected() {
	if s.interrupted.Swap(false) {
		wake.Signal(s.stale)
	}
}

// follow fetches the table at the start, and again whenever it is stale, until ctx ends.
func (s *commandSource) follow(ctx context.Context, ask func() ([]byte, error)) {
	s.fetch(ask)
	close(s.learned)
	// The pause keeps the loop from spinning against a server that accepts connections only to close them.
	for wake.Sleep(ctx, recheckPause) {
		select {
		case <-s.stale:
			s.fetch(ask)
		case <-ctx.Done():
		}
	}
}

// fetch keeps the current table if Redis refuses COMMAND. After a lost or a BUSY reply it arranges another try.
func (s *commandSource) fetch(ask func() ([]byte, error)) {
	reply, lost := ask()
	switch table, err := command.Parse(reply); {
	case err == nil:
		s.table.Store(table)
	case lost != nil:
		s.interrupted.Store(true)
	case resp.HasCode(reply, "BUSY "):
		wake.Signal(s.stale)
	}
}
