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

// replicate waits until the rule's replicas have the lock. WAIT covers only
// its own connection's writes, so the lock is first written again there, by a
// request that answers 0 if the owner does not hold it on that server.
func (k *claim) replicate(rewrite script.Request) (err error) {
	defer func() {
		if err != nil {
			k.stats.unreplicated.Inc()
		}
	}()
	at := stripe{k.db, command.Slot([]byte(k.key)) / slotsPerStripe}
	conn := k.spares.take(at)
	if conn == nil || confirmWrite(conn, do(conn, rewrite.Raw)[0]) != nil { // A spare may lead to a node that no longer has the key.
		if conn, err = k.writeOnNew(rewrite); err != nil {
			return err
		}
	}
	defer k.spares.put(at, conn)

	// Half the lease is left for the holder, and the connection times out at redis.timeout.
	patience := max(min(k.lease, k.redis.Timeout())/2, time.Millisecond)
	replies := do(conn, resp.Command("WAIT", strconv.Itoa(k.Replicas), script.Millis(patience)))
	switch have, ok := resp.Int(replies[0]); {
	case !ok:
		return errors.New(string(resp.Text(replies[0])))
	case have < int64(k.Replicas):
		return fmt.Errorf("%d of %d replicas had it within %v", have, k.Replicas, patience)
	}
	return nil
}

// writeOnNew sends rewrite on a new connection to the node that has the lock, and returns that connection.
func (k *claim) writeOnNew(rewrite script.Request) (*upstream.Conn, error) {
	own, node := k.redis.OwnIdentity(k.db, 2), k.redis.PrimaryOf([]byte(k.key))
	conn := k.redis.Open(node, own, nil)
	reply := do(conn, rewrite.Raw)[0]
	if _, redirected := k.redis.Redirection(node, reply); redirected {
		reply = k.runner.InMovingSlot(rewrite.Raw, func(to string, commands ...[]byte) [][]byte {
			if to != node {
				conn.Close()
				node, conn = to, k.redis.Open(to, own, nil)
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
	slotsPerStripe  = 1024
	sparesPerStripe = 4
)

type stripe struct{ db, slots int }

// spares keeps connections on which WAIT has run, so that not every lock costs a new one.
type spares struct {
	mu   sync.Mutex
	idle map[stripe][]*upstream.Conn // nil once closed
}

func (s *spares) take(at stripe) (conn *upstream.Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if idle := s.idle[at]; len(idle) > 0 {
		conn, s.idle[at] = idle[len(idle)-1], idle[:len(idle)-1]
	}
	return conn
}

func (s *spares) put(at stripe, conn *upstream.Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.idle == nil || len(s.idle[at]) == sparesPerStripe {
		conn.Close()
		return
	}
	s.idle[at] = append(s.idle[at], conn)
}

func (s *spares) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, idle := range s.idle {
		for _, conn := range idle {
			conn.Close()
		}
	}
	s.idle = nil
}
