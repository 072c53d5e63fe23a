// Package wire moves bytes between sockets and buffers with as few system calls and goroutine switches as the platform allows.
//
// A Conn reads into a buffer that grows with the bytes that arrive, and an Outbox writes without ever blocking its caller. On
// Linux both use bare system calls (direct_linux.go), and a Watcher notices peers that hang up. A message of several megabytes
// is read into a memory mapping of its own, and sent on from there (region.go).
package wire

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"
)

// Conn is a socket with one reader, which runs ReadLoop, and one Outbox.
type Conn struct {
	net.Conn
	direct  *direct // nil where only net.Conn's own methods can be used
	unwatch func()
	hungUp  func() // set only if the Watcher cannot call it

	aborted atomic.Bool
	in      inbox
}

// Consumer handles the bytes read so far, and returns how many it has used. The rest are passed again after the next read. The
// bytes are valid until it returns.
type Consumer func(buf []byte) (n int, err error)

// longAgo is a deadline in the past, which interrupts a read or a write.
var longAgo = time.Unix(1, 0)

// ReadLoop feeds consume until it fails, the peer closes or StopReading is called.
func (c *Conn) ReadLoop(consume Consumer) error {
	defer c.in.release()
	if c.direct != nil {
		if err := c.direct.readLoop(c, consume); !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		// The Watcher or StopReading has set the deadline. After a hang-up no further event will come, so the remaining bytes
		// are read below with ordinary reads.
		_ = c.SetReadDeadline(time.Time{})
	}
	var source io.Reader = c.Conn
	if c.hungUp != nil {
		ahead := startReadAhead(c.Conn, c.hungUp)
		defer ahead.stop()
		source = ahead
	}
	for !c.aborted.Load() {
		n, readErr := source.Read(c.in.space())
		if n > 0 {
			if err := c.in.feed(n, consume); err != nil {
				return err
			}
		}
		if readErr != nil {
			return readErr
		}
	}
	return net.ErrClosed
}

// StopReading ends ReadLoop. Unlike Close it never waits, so any goroutine may call it, the reader included.
func (c *Conn) StopReading() {
	c.aborted.Store(true)
	_ = c.SetReadDeadline(longAgo)
}

// Abort is StopReading, and makes every write fail too.
func (c *Conn) Abort() {
	c.StopReading()
	_ = c.SetWriteDeadline(longAgo)
}

// Close releases the socket. Only the reader calls it, after ReadLoop.
func (c *Conn) Close() error {
	c.unwatch()
	return c.Conn.Close()
}

// CloseWrite tells the peer that nothing more will be sent.
func (c *Conn) CloseWrite() {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite()
	}
}

// transport returns what lies under TLS.
func transport(conn net.Conn) net.Conn {
	if secure, ok := conn.(*tls.Conn); ok {
		return secure.NetConn()
	}
	return conn
}

// plain returns conn if it is one of net's own sockets. A wrapper may embed a socket and so have the same methods, but its Read
// and Write must not be bypassed.
func plain(conn net.Conn) (socket syscall.Conn, ok bool) {
	switch conn := conn.(type) {
	case *net.TCPConn:
		return conn, true
	case *net.UnixConn:
		return conn, true
	}
	return nil, false
}
