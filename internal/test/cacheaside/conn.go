package cacheaside

import (
	"bytes"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

var (
	errTimeout = errors.New("no reply within the client's timeout")
	errClosed  = errors.New("the connection is closed")
)

// conn is a connection that any number of callers may use at once. Each gets the reply to its own command.
type conn struct {
	socket net.Conn
	closed chan struct{}

	mu      sync.Mutex
	waiting []chan []byte // in the order of their commands
}

func newConn(socket net.Conn) *conn {
	c := &conn{socket: socket, closed: make(chan struct{})}
	go c.readReplies()
	return c
}

// do closes the connection when it times out, as client libraries do.
func (c *conn) do(timeout time.Duration, args ...string) ([]byte, error) {
	answer := make(chan []byte, 1)
	c.mu.Lock()
	c.waiting = append(c.waiting, answer)
	_, err := c.socket.Write(resp.Command(args...))
	c.mu.Unlock()
	if err != nil {
		return nil, err
	}
	select {
	case reply := <-answer:
		return reply, nil
	case <-c.closed:
		return nil, errClosed
	case <-time.After(timeout):
		_ = c.socket.Close()
		return nil, errTimeout
	}
}

func (c *conn) readReplies() {
	defer close(c.closed)
	var framer resp.ReplyFramer
	var in []byte
	for chunk := make([]byte, 512); ; {
		n, _, err := framer.Next(in)
		if err != nil {
			return
		}
		if n == 0 {
			if n, err = c.socket.Read(chunk); err != nil {
				return
			}
			in = append(in, chunk[:n]...)
			continue
		}
		if !c.deliver(bytes.Clone(in[:n])) {
			return
		}
		in = in[n:]
	}
}

// deliver reports false for a reply that nobody asked for, as when a server refuses the connection.
func (c *conn) deliver(reply []byte) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.waiting) == 0 {
		return false
	}
	c.waiting[0] <- reply
	c.waiting = c.waiting[1:]
	return true
}
