package testenv

import (
	"bytes"
	"fmt"
	"net"
	"sync"
	"testing"
)

type direction int

const (
	requests direction = iota // from the client to the server
	replies
)

// Link is a TCP relay in front of a server, which fails when told to.
type Link struct {
	Addr string // dial this instead of the server

	t       testing.TB
	workers sync.WaitGroup

	mu         sync.Mutex
	changed    *sync.Cond   // signals a change to any field below, or to a linkConn
	target     string       // where new connections lead
	listener   net.Listener // nil while refusing
	conns      map[*linkConn]struct{}
	accepted   int
	holds      [2]int // by direction
	cutOnReply bool
}

// linkConn is one relayed connection. Its arrays are indexed by direction.
type linkConn struct {
	from    [2]*net.TCPConn
	pending [2][]byte // read, and not yet passed on
	ended   [2]bool   // nothing more will be read
	holds   [2]int    // of this connection alone
	opening []byte    // the client's first bytes
	closing bool      // one side's close has been passed on
	cut     bool
}

// NewLink relays connections to targetAddr until the test ends.
func NewLink(t testing.TB, targetAddr string) *Link {
	t.Helper()
	l := &Link{Addr: NewPort(t).Addr, t: t, target: targetAddr, conns: map[*linkConn]struct{}{}}
	l.changed = sync.NewCond(&l.mu)
	l.Refuse(false)
	t.Cleanup(func() {
		l.Refuse(true)
		l.Cut()
		l.workers.Wait()
	})
	return l
}

// Cut closes every connection now, and drops what was held. New ones are still accepted.
func (l *Link) Cut() {
	l.update(func() {
		for c := range l.conns {
			l.cutLocked(c)
		}
	})
}

// MoveTo leads new connections to another server, as a host name does that has moved. Open ones stay where they are.
func (l *Link) MoveTo(targetAddr string) { l.update(func() { l.target = targetAddr }) }

// CutOnReply closes the one connection on which the server next sends something, and drops that reply.
func (l *Link) CutOnReply() { l.update(func() { l.cutOnReply = true }) }

// Refuse makes new connections fail as at a closed port, or succeed again. Open ones carry on.
func (l *Link) Refuse(refuse bool) {
	l.t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case refuse && l.listener != nil:
		must(l.t, withoutForks(l.listener.Close))
		l.listener = nil
	case !refuse && l.listener == nil:
		listener, err := net.Listen("tcp", l.Addr)
		must(l.t, err)
		l.listener = listener
		l.workers.Go(func() { l.accept(listener) })
	}
}

// HoldRequests keeps back what clients send, on open and new connections, until release.
func (l *Link) HoldRequests() (release func()) { return l.hold(requests) }

// HoldReplies keeps back what the server sends, on open and new connections, until release.
func (l *Link) HoldReplies() (release func()) { return l.hold(replies) }

// HoldRepliesAfter is HoldReplies for those open connections whose client sent text among its first commands.
func (l *Link) HoldRepliesAfter(text string) (release func()) {
	l.t.Helper()
	var held []*linkConn
	l.update(func() {
		for c := range l.conns {
			if bytes.Contains(c.opening, []byte(text)) {
				c.holds[replies]++
				held = append(held, c)
			}
		}
	})
	if held == nil {
		l.t.Fatalf("no connection has sent %q", text)
	}
	return sync.OnceFunc(func() {
		l.update(func() {
			for _, c := range held {
				c.holds[replies]--
			}
		})
	})
}

// AwaitHeld waits until the bytes held on some connection contain text. Any bytes contain "".
func (l *Link) AwaitHeld(text string) {
	l.t.Helper()
	Eventually(l.t, fmt.Sprintf("the link to hold %q", text), func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		for c := range l.conns {
			for dir, held := range c.pending {
				if l.holds[dir]+c.holds[dir] > 0 && len(held) > 0 && bytes.Contains(held, []byte(text)) {
					return true
				}
			}
		}
		return false
	})
}

// Connections is the number of connections that are open now.
func (l *Link) Connections() (open int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for c := range l.conns {
		if !c.closing {
			open++
		}
	}
	return open
}

// Accepted is the number of connections relayed so far, open or not.
func (l *Link) Accepted() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.accepted
}

func (l *Link) update(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
	l.changed.Broadcast()
}

func (l *Link) hold(dir direction) (release func()) {
	l.update(func() { l.holds[dir]++ })
	return sync.OnceFunc(func() { l.update(func() { l.holds[dir]-- }) })
}

func (l *Link) cutLocked(c *linkConn) {
	c.cut = true
	delete(l.conns, c)
	for _, conn := range c.from {
		_ = conn.Close()
	}
}

func (l *Link) accept(listener net.Listener) {
	for {
		client, err := listener.Accept()
		if err != nil {
			return
		}
		l.mu.Lock()
		target := l.target
		l.mu.Unlock()
		server, err := net.Dial("tcp", target)
		if err != nil {
			_ = client.Close()
			continue
		}
		c := &linkConn{from: [2]*net.TCPConn{requests: client.(*net.TCPConn), replies: server.(*net.TCPConn)}}
		l.update(func() {
			if l.listener != listener { // refused during the dial
				l.cutLocked(c)
				return
			}
			l.conns[c] = struct{}{}
			l.accepted++
			l.workers.Go(func() { l.relay(c) })
		})
	}
}

func (l *Link) relay(c *linkConn) {
	var forwarding sync.WaitGroup
	for _, dir := range []direction{requests, replies} {
		l.workers.Go(func() { l.receive(c, dir) })
		forwarding.Go(func() { l.forward(c, dir) })
	}
	forwarding.Wait()
	l.update(func() { l.cutLocked(c) })
}

// receive reads without bound during a hold. Otherwise it waits for forward, so that a peer
// that does not read still pushes back on the other.
func (l *Link) receive(c *linkConn, dir direction) {
	buf := make([]byte, 32<<10)
	for {
		n, err := c.from[dir].Read(buf)
		l.mu.Lock()
		if n > 0 && dir == replies && l.cutOnReply {
			l.cutOnReply = false
			l.cutLocked(c)
		}
		if dir == requests && len(c.opening) < 1024 {
			c.opening = append(c.opening, buf[:n]...)
		}
		c.pending[dir] = append(c.pending[dir], buf[:n]...)
		c.ended[dir] = err != nil
		l.changed.Broadcast()
		for !c.cut && l.holds[dir]+c.holds[dir] == 0 && len(c.pending[dir]) > 0 {
			l.changed.Wait()
		}
		l.mu.Unlock()
		if err != nil {
			return
		}
	}
}

func (l *Link) forward(c *linkConn, dir direction) {
	to := c.from[1-dir]
	for {
		data := l.take(c, dir)
		if len(data) == 0 {
			l.update(func() { c.closing = true })
			_ = to.CloseWrite()
			return
		}
		if _, err := to.Write(data); err != nil {
			l.update(func() { l.cutLocked(c) })
			return
		}
	}
}

// take waits for bytes that may be passed on. It returns none when there will be no more.
func (l *Link) take(c *linkConn, dir direction) []byte {
	l.mu.Lock()
	defer l.mu.Unlock()
	for !c.cut {
		data := c.pending[dir]
		if len(data) > 0 && l.holds[dir]+c.holds[dir] == 0 || len(data) == 0 && c.ended[dir] {
			c.pending[dir] = nil
			l.changed.Broadcast()
			return data
		}
		l.changed.Wait()
	}
	return nil
}
