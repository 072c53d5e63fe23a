package upstream

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// linger keeps an unused line open for clients that connect once per request.
const linger = 3 * time.Second

type lineKey struct {
	node     string
	identity Identity
	lane     int
}

// Line is a connection that clients of one Identity share. When it is lost,
// the next command dials again. Only commands with command.Shared may use it.
type Line struct {
	redis *Redis
	key   lineKey
	users atomic.Int32 // changes under Redis.mu
	idle  *time.Timer  // guarded by Redis.mu

	redial sync.Mutex
	conn   atomic.Pointer[Conn]
}

// Line returns a shared line, to be released after use. Callers with the same
// seat get the same line, which keeps their commands in order.
func (r *Redis) Line(identity Identity, seat int) *Line {
	return r.line(lineKey{identity: identity, lane: seat % r.lanes})
}

func (r *Redis) line(key lineKey) *Line {
	r.mu.Lock()
	defer r.mu.Unlock()
	l := r.lines[key]
	if l == nil {
		l = &Line{redis: r, key: key}
		r.lines[key] = l
	}
	l.users.Add(1)
	return l
}

// Release gives the line up. Its user must await no more replies.
func (l *Line) Release() {
	l.redis.mu.Lock()
	defer l.redis.mu.Unlock()
	switch {
	case l.users.Add(-1) > 0 || l.redis.ctx.Err() != nil:
	case l.idle == nil:
		l.idle = time.AfterFunc(linger, l.expire)
	default:
		l.idle.Reset(linger)
	}
}

func (l *Line) expire() {
	r := l.redis
	r.mu.Lock()
	unused := l.users.Load() == 0 && r.lines[l.key] == l
	if unused {
		delete(r.lines, l.key)
	}
	r.mu.Unlock()
	if conn := l.conn.Load(); unused && conn != nil {
		conn.Close()
	}
}

// Send queues raw, which holds commands with so many replies, for the next
// Flush. No other client's command comes between them.
func (l *Line) Send(raw []byte, replies int, r Receiver) {
	if conn := l.conn.Load(); conn != nil && conn.Send(raw, replies, r) {
		return
	}
	l.redial.Lock()
	defer l.redial.Unlock()
	if conn := l.conn.Load(); conn != nil && conn.Send(raw, replies, r) {
		return
	}
	conn := l.redis.newConn(l.key.node, l.key.identity, nil)
	conn.Send(raw, replies, r)
	l.conn.Store(conn)
	l.redis.start(conn, Labels{})
}

// Flush writes what is queued.
func (l *Line) Flush() {
	switch conn := l.conn.Load(); {
	case conn == nil:
	case l.users.Load() > 1:
		conn.flushTogether()
	default:
		conn.Flush()
	}
}

// Do runs commands that may be shared as identity, and returns their replies.
// One that is lost is an error reply.
func (r *Redis) Do(identity Identity, commands ...[]byte) [][]byte {
	line := r.Line(identity, 0)
	defer line.Release()
	raw, c := collect(commands)
	line.Send(raw, len(commands), c)
	line.Flush()
	<-c.done
	return c.replies
}

// Do runs commands on a connection with no owner, and returns their replies.
// If err is not nil, some of them are error replies that say the same.
func (c *Conn) Do(commands ...[]byte) (replies [][]byte, err error) {
	raw, collector := collect(commands)
	if !c.Send(raw, len(commands), collector) {
		for range commands {
			collector.Fail(c.Err())
		}
	}
	c.Flush()
	<-collector.done
	return collector.replies, collector.err
}

// collector gathers replies for a caller that waits for them.
type collector struct {
	replies [][]byte
	err     error
	done    chan struct{}
}

func collect(commands [][]byte) (raw []byte, c *collector) {
	for _, command := range commands {
		raw = append(raw, command...)
	}
	return raw, &collector{replies: make([][]byte, 0, len(commands)), done: make(chan struct{})}
}

func (c *collector) Receive(reply []byte) Flusher {
	c.replies = append(c.replies, append([]byte(nil), reply...))
	if len(c.replies) == cap(c.replies) {
		close(c.done)
	}
	return nil
}

func (c *collector) Fail(err error) Flusher {
	c.err = err
	return c.Receive(resp.Error(err))
}
