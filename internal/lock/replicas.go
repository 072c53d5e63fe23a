package lock

import (
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/recipe"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// replicate waits until the rule's replicas have the lock. WAIT covers only
// its own connection's writes, so the lock is first written again there, by a
// request that answers 0 if the owner does not hold it on that server.
func (k *claim) replicate(rewrite recipe.Request) (err error) {
	defer func() {
		if err != nil {
			k.stats.unreplicated.Inc()
		}
	}()
	at := stripe{k.db, command.Slot([]byte(k.key)) / slotsPerStripe}
	conn := k.spares.take(at)
	if conn == nil || writeOn(conn, rewrite) != nil { // A spare may lead to a node that no longer has the key.
		conn = k.redis.OpenFor([]byte(k.key), k.redis.OwnIdentity(k.db, 2))
		if err := writeOn(conn, rewrite); err != nil {
			return err
		}
	}
	defer k.spares.put(at, conn)

	// Half the lease is left for the holder, and the connection times out at redis.timeout.
	patience := max(min(k.lease, k.redis.Timeout())/2, time.Millisecond)
	replies, _ := conn.Do(resp.Command("WAIT", strconv.Itoa(k.Replicas), recipe.Millis(patience)))
	switch have, ok := resp.Int(replies[0]); {
	case !ok:
		return errors.New(string(resp.Text(replies[0])))
	case have < int64(k.Replicas):
		return fmt.Errorf("%d of %d replicas had it within %v", have, k.Replicas, patience)
	}
	return nil
}

// writeOn closes conn if it fails.
func writeOn(conn *upstream.Conn, rewrite recipe.Request) error {
	replies, _ := conn.Do(rewrite.Raw)
	held, ok := resp.Int(replies[0])
	if held != notHeld {
		return nil
	}
	conn.Close()
	if ok {
		return errors.New("it was lost before any replica had it")
	}
	return errors.New(string(resp.Text(replies[0])))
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
