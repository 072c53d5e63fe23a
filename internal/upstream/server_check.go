package upstream

import (
	"context"
	"time"
)

// ServerCheck is called before commands go to a server that may be new to the proxy: for each new connection
// to one of Primaries, and when a Cluster's node becomes a primary. Those commands wait until it returns.
// Calls overlap, and ctx ends when nothing waits any more. It may reach Redis only through OpenUnchecked.
type ServerCheck func(ctx context.Context, node string)

// SetServerCheck replaces the ServerCheck. At first there is none.
func (r *Redis) SetServerCheck(check ServerCheck) { r.serverCheck.Store(&check) }

// OpenUnchecked is Open for a connection that does not wait for the ServerCheck.
func (r *Redis) OpenUnchecked(node string, identity Identity, owner Owner) *Conn {
	conn := r.newConn(node, identity, owner)
	conn.unchecked = true
	r.start(conn)
	return conn
}

// openProbe starts a connection for finding out whether a node answers.
func (r *Redis) openProbe(node string, patience time.Duration) *Conn {
	conn := r.newConn(node, r.OwnIdentity(0, 2), nil)
	conn.unchecked, conn.quiet, conn.patience = true, true, min(patience, r.patience)
	r.start(conn)
	return conn
}

func (r *Redis) checkServer(ctx context.Context, node string) {
	if check := r.serverCheck.Load(); check != nil && (node != "" || r.cluster == nil) {
		(*check)(ctx, node)
	}
}
