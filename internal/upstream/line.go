package upstream

import (
	"sync"
	"sync/atomic"
	"time"
)

// linger keeps an unused line open for clients that connect once per request.
const linger = 3 * time.Second

type lineKey struct {
	node     string
	identity Identity
	lane     int
}

// line is a connection that clients of one Identity share. When it is lost,
// the next command dials again.
type line struct {
	redis *Redis
	key   lineKey
	users atomic.Int32 // changes under Redis.mu
	idle  *time.Timer  // guarded by Redis.mu

	redial sync.Mutex
	conn   atomic.Pointer[Conn]
}

func (r *Redis) line(key lineKey) *line {
	r.mu.Lock()
	defer r.mu.Unlock()
	l := r.lines[key]
	if l == nil {
		l = &line{redis: r, key: key}
		r.lines[key] = l
	}
	l.users.Add(1)
	return l
}

// Release implements Shared.
func (l *line) Release() {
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

func (l *line) expire() {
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

// Send implements Shared.
func (l *line) Send(raw []byte, replies int, r Receiver) {
	if conn := l.conn.Load(); conn != nil && conn.trySend(raw, replies, r) {
		return
	}
	l.redial.Lock()
	defer l.redial.Unlock()
	if conn := l.conn.Load(); conn != nil && conn.trySend(raw, replies, r) {
		return
	}
	conn := l.redis.newConn(l.key.node, l.key.identity, nil)
	conn.trySend(raw, replies, r)
	l.conn.Store(conn)
	l.redis.start(conn, l.key.identity.greeting(Labels{}))
}

// SendRun implements Shared.
func (l *line) SendRun(run Run, r RunReceiver) { l.Send(run.Raw, len(run.Commands), r) }

// Flush implements Shared.
func (l *line) Flush() {
	switch conn := l.conn.Load(); {
	case conn == nil:
	case l.users.Load() > 1:
		conn.flushTogether()
	default:
		conn.Flush()
	}
}
