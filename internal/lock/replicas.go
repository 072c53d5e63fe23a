package lock

import (
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/script"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// replicate waits until the rule's replicas have the lock. WAIT covers only the writes of its own connection, so rewrite is sent on that
// connection first. rewrite must write the lock again, or answer 0 if the owner does not hold it.
func (op *operation) replicate(rewrite script.Request) (err error) {
	defer func() {
		if err != nil {
			op.stats.unreplicated.Inc()
		}
	}()
	at := slotRange{op.db, command.Slot([]byte(op.key)) / slotsPerRange}
	conn := op.waitPool.take(at)
	if conn == nil || confirmWrite(conn, do(conn, rewrite.Raw)[0]) != nil { // An idle connection may lead to a node that no longer has the key.
		if conn, err = op.writeOnNew(rewrite); err != nil {
			return err
		}
	}
	defer op.waitPool.put(at, conn)

	// The wait leaves half of the lease to the holder, and ends well before the connection would time out.
	timeout := max(min(op.lease, op.redis.Timeout())/2, time.Millisecond)
	replies := do(conn, resp.Command("WAIT", strconv.Itoa(op.Replicas), resp.Millis(timeout)))
	switch have, ok := resp.Int(replies[0]); {
	case !ok:
		return errors.New(string(resp.Text(replies[0])))
	case have < int64(op.Replicas):
		return fmt.Errorf("%d of %d replicas had it within %v", have, op.Replicas, timeout)
	}
	return nil
}

// writeOnNew sends rewrite on a new connection to the node that has the lock, and returns that connection.
func (op *operation) writeOnNew(rewrite script.Request) (*upstream.Conn, error) {
	own, node := op.redis.OwnIdentity(op.db, 2), op.redis.PrimaryOf([]byte(op.key))
	conn := op.redis.Open(node, own, nil)
	reply := do(conn, rewrite.Raw)[0]
	if _, redirected := op.redis.Redirection(node, reply); redirected {
		reply = op.runner.InMovingSlot(rewrite.Raw, func(to string, commands ...[]byte) [][]byte {
			if to != node {
				conn.Close()
				node, conn = to, op.redis.Open(to, own, nil)
			}
			return do(conn, commands...)
		})
	}
	return conn, confirmWrite(conn, reply)
}

// do returns the replies to commands. One that is lost is an error reply.
func do(conn *upstream.Conn, commands ...[]byte) [][]byte {
	replies, _ := conn.Do(commands...)
	return replies
}

// confirmWrite closes conn, unless reply says that the lock was written on it.
func confirmWrite(conn *upstream.Conn, reply []byte) error {
	held, ok := resp.Int(reply)
	if held != notHeld {
		return nil
	}
	conn.Close()
	if ok {
		return errors.New("it was lost before any replica had it")
	}
	return errors.New(string(resp.Text(reply)))
}

const (
	// In a Cluster, slots this close together mostly share a node.
	slotsPerRange = 1024
	idlePerRange  = 4
)

// slotRange groups idle connections by the node that they are likely to lead to.
type slotRange struct{ db, slots int }

// waitPool keeps the connections for WAIT, which cannot be shared, so that not every lock costs a new one.
type waitPool struct {
	mu   sync.Mutex
	idle map[slotRange][]*upstream.Conn // nil once closed
}

func (p *waitPool) take(at slotRange) (conn *upstream.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if idle := p.idle[at]; len(idle) > 0 {
		conn, p.idle[at] = idle[len(idle)-1], idle[:len(idle)-1]
	}
	return conn
}

func (p *waitPool) put(at slotRange, conn *upstream.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.idle == nil || len(p.idle[at]) == idlePerRange {
		conn.Close()
		return
	}
	p.idle[at] = append(p.idle[at], conn)
}

func (p *waitPool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, idle := range p.idle {
		for _, conn := range idle {
			conn.Close()
		}
	}
	p.idle = nil
}
