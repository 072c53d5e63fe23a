package upstream

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// Commands returns what is known of the server's commands.
func (r *Redis) Commands() *command.Table { return r.table.Load() }

// AwaitCommands waits until Redis has been asked for its commands once.
func (r *Redis) AwaitCommands() { <-r.learned }

// opened is told of each connection that Redis has accepted.
func (r *Redis) opened() {
	if r.interrupted.Swap(false) {
		wake.Signal(r.stale)
	}
}

func (r *Redis) learnCommands() {
	if r.cluster != nil {
		_ = r.cluster.refresh()
		r.cluster.home.find()
	}
	for first := true; ; first = false {
		conn := r.openProbe(r.home().node, r.timeout)
		replies, _ := conn.Do(resp.Command("COMMAND"))
		conn.Close()
		if table, err := command.Parse(replies[0]); err == nil {
			r.table.Store(table)
		} else if resp.HasCode(replies[0], "BUSY ") {
			wake.Signal(r.stale)
		} else if IsLoss(replies[0]) {
			r.interrupted.Store(true)
		}
		if first {
			close(r.learned)
		}
		// A server that accepts connections only to close them must not be asked without pause.
		pause := time.After(100 * time.Millisecond)
		select {
		case <-r.stale:
			<-pause
		case <-r.ctx.Done():
			return
		}
	}
}
