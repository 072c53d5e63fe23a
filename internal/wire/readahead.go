package wire

import (
	"bytes"
	"errors"
	"net"
	"os"
	"sync"
)

// maxReadAhead bounds the bytes that are read while the consumer is busy. A hang-up behind more than that is seen only later.
const maxReadAhead = 256 << 10

// readAhead reads a connection that the Watcher cannot watch, to learn when the peer hangs up while the consumer is busy.
type readAhead struct {
	conn net.Conn

	mu      sync.Mutex
	changed sync.Cond
	buf     bytes.Buffer
	err     error // why reading has ended
	stopped bool
}

func startReadAhead(conn net.Conn, hungUp func()) *readAhead {
	r := &readAhead{conn: conn}
	r.changed.L = &r.mu
	go func() {
		if err := r.fill(); !errors.Is(err, os.ErrDeadlineExceeded) {
			hungUp()
		}
	}()
	return r
}

func (r *readAhead) fill() (failure error) {
	chunk := make([]byte, 4<<10)
	for failure == nil {
		n, err := r.conn.Read(chunk)
		r.mu.Lock()
		r.buf.Write(chunk[:n])
		r.changed.Broadcast()
		for err == nil && !r.stopped && r.buf.Len() >= maxReadAhead {
			r.changed.Wait()
		}
		if r.err = err; err == nil && r.stopped {
			r.err = os.ErrDeadlineExceeded
		}
		failure = r.err
		r.changed.Broadcast()
		r.mu.Unlock()
	}
	return failure
}

func (r *readAhead) Read(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.buf.Len() == 0 && r.err == nil {
		r.changed.Wait()
	}
	if r.buf.Len() == 0 {
		return 0, r.err
	}
	r.changed.Broadcast()
	return r.buf.Read(p)
}

// stop returns once the connection is free for another reader.
func (r *readAhead) stop() {
	_ = r.conn.SetReadDeadline(longAgo)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stopped = true
	r.changed.Broadcast()
	for r.err == nil {
		r.changed.Wait()
	}
}
