package upstream

import (
	"context"
	"sync/atomic"
	"time"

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

// connected is told of each connection that Redis has accepted.
func (s *commandSource) connected() {
	if s.interrupted.Swap(false) {
		wake.Signal(s.stale)
	}
}

func (s *commandSource) follow(ctx context.Context, ask func() ([]byte, error)) {
	for first := true; ; first = false {
		reply, lost := ask()
		switch table, err := command.Parse(reply); {
		case err == nil:
			s.table.Store(table)
		case lost != nil:
			s.interrupted.Store(true)
		case resp.HasCode(reply, "BUSY "):
			wake.Signal(s.stale)
		}
		if first {
			close(s.learned)
		}
		// A server that accepts connections only to close them must not be asked without pause.
		pause := time.After(100 * time.Millisecond)
		select {
		case <-s.stale:
			<-pause
		case <-ctx.Done():
			return
		}
	}
}
