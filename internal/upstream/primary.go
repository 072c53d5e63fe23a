package upstream

import (
	"bytes"
	"errors"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Outside a Cluster, the one primary is the node "": whichever server redis.url or Sentinel leads to at the time.

var (
	errDemoted   = errors.New("that server is no longer the primary")
	helloCommand = resp.Command("HELLO", "2")
)

// recheckPause spaces out the questions that a run of failures causes.
const recheckPause = 50 * time.Millisecond

// Clustered reports whether Redis is a Cluster.
func (r *Redis) Clustered() bool { return r.cluster != nil }

// Primaries names the nodes that hold keys. The caller must not change the result.
func (r *Redis) Primaries() []string {
	if r.cluster == nil {
		return onlyPrimary
	}
	return r.cluster.slots.Load().primaries
}

var onlyPrimary = []string{""}

// PrimaryOf names the node that holds key.
func (r *Redis) PrimaryOf(key []byte) string {
	if r.cluster == nil {
		return ""
	}
	slots := r.cluster.slots.Load()
	return slots.primaries[slots.owner[command.Slot(key)]]
}

// SlotTags returns, for each primary, what a key's name must contain to lie there.
func (r *Redis) SlotTags() []string {
	if r.cluster == nil {
		return []string{""}
	}
	var tags []string
	for _, slot := range r.cluster.slots.Load().firstSlots {
		tags = append(tags, command.SlotTag(slot))
	}
	return tags
}

// sawReadOnly is told by a reader that its server has refused a write as a replica would.
func (r *Redis) sawReadOnly(c *Conn) {
	switch {
	case r.cluster != nil:
	case r.sentinels != nil:
		r.sentinels.askNow()
	default:
		select {
		case r.readOnly <- c.identity:
		default:
		}
	}
}

// followName leaves a demoted primary once redis.url leads to another server.
// A proxy that was put in front of a replica on purpose keeps its connections.
func (r *Redis) followName() {
	for {
		select {
		case identity := <-r.readOnly:
			if r.isPrimary("", identity) {
				r.leave("")
			}
			time.Sleep(recheckPause)
			// What came meanwhile is about the connections that have just been closed, or will come again.
			select {
			case <-r.readOnly:
			default:
			}
		case <-r.ctx.Done():
			return
		}
	}
}

// isPrimary asks on a new connection, by HELLO, which every user may send.
func (r *Redis) isPrimary(node string, identity Identity) bool {
	conn := r.newConn(node, identity, nil)
	conn.unchecked, conn.patience = true, r.timeout
	r.start(conn)
	defer conn.Close()
	replies, _ := conn.Do(helloCommand)
	return bytes.Contains(replies[0], []byte("$4\r\nrole\r\n$6\r\nmaster\r\n"))
}

// leave closes every connection to a node that has been replaced, so that the next ones find its successor.
func (r *Redis) leave(node string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if node == "" {
		r.log.Info("leaving a Redis that is no longer the primary")
	}
	r.ownSockets.close(node)
	for conn := range r.conns {
		if conn.node == node {
			conn.abort(errDemoted)
		}
	}
}
