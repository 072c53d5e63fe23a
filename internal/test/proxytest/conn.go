package proxytest

import (
	"errors"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// patience is how long a test waits for something that should happen at once.
const patience = 30 * time.Second

// Conn is one raw connection. A command is a line of words; a word with spaces needs Send.
// Replies are shown as by Show. A failure is reported with Errorf, so any one goroutine may use it.
type Conn struct {
	net.Conn
	t      testing.TB
	framer resp.ReplyFramer
	buf    []byte
}

// Dial connects until the test ends.
func Dial(t testing.TB, addr string) *Conn {
	t.Helper()
	conn, err := net.Dial("tcp", addr)
	if err != nil {
		t.Fatal(err)
	}
	return Wrap(t, conn)
}

// Wrap takes over a connection until the test ends.
func Wrap(t testing.TB, conn net.Conn) *Conn {
	t.Cleanup(func() { _ = conn.Close() })
	return &Conn{Conn: conn, t: t, framer: resp.ReplyFramer{MaxNesting: 1 << 20}}
}

// SendRaw writes bytes.
func (c *Conn) SendRaw(raw string) {
	c.t.Helper()
	if _, err := c.Write([]byte(raw)); err != nil {
		c.t.Errorf("writing %.60q: %v", raw, err)
	}
}

// Send writes one command.
func (c *Conn) Send(args ...string) {
	c.t.Helper()
	c.SendRaw(string(resp.Command(args...)))
}

// Pipeline writes commands together.
func (c *Conn) Pipeline(commands ...string) {
	c.t.Helper()
	var raw []byte
	for _, command := range commands {
		raw = resp.AppendCommand(raw, strings.Fields(command)...)
	}
	c.SendRaw(string(raw))
}

// Frame returns the bytes of the next reply or push.
func (c *Conn) Frame() ([]byte, error) {
	_ = c.SetReadDeadline(time.Now().Add(patience))
	for {
		n, _, err := c.framer.Next(c.buf)
		if n > 0 || err != nil {
			frame := c.buf[:n:n]
			c.buf = c.buf[n:]
			return frame, err
		}
		if len(c.buf) == cap(c.buf) {
			c.buf = append(make([]byte, 0, 2*len(c.buf)+4096), c.buf...)
		}
		n, err = c.Read(c.buf[len(c.buf):cap(c.buf)])
		if c.buf = c.buf[:len(c.buf)+n]; n == 0 && err != nil {
			return nil, err
		}
	}
}

// Closed is what Receive returns once the other side has closed.
const Closed = "(closed)"

// Receive returns the next reply or push.
func (c *Conn) Receive() string {
	c.t.Helper()
	frame, err := c.Frame()
	if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, resp.ErrMalformed) {
		c.t.Errorf("reading a reply: %v", err)
		return "(" + err.Error() + ")"
	} else if err != nil {
		return Closed
	}
	return Show(frame)
}

// Do sends a command and returns its reply.
func (c *Conn) Do(command string) string {
	c.t.Helper()
	c.Pipeline(command)
	return c.Receive()
}

// Expect checks the next replies. A * in what is wanted stands for any text.
func (c *Conn) Expect(wants ...string) {
	c.t.Helper()
	for i, want := range wants {
		if got := c.Receive(); !Matches(got, want) {
			c.t.Errorf("reply %d is %.300q, want %.300q", i+1, got, want)
		}
	}
}

// Must sends a command and checks its reply, as Expect does.
func (c *Conn) Must(command, want string) {
	c.t.Helper()
	if got := c.Do(command); !Matches(got, want) {
		c.t.Errorf("%.100s gave %.300q, want %.300q", command, got, want)
	}
}

// Matches reports whether text fits pattern, in which * stands for any text.
func Matches(text, pattern string) bool {
	prefix, rest, wild := strings.Cut(pattern, "*")
	text, ok := strings.CutPrefix(text, prefix)
	if !ok || !wild {
		return ok && text == ""
	}
	for i := range len(text) + 1 {
		if Matches(text[i:], rest) {
			return true
		}
	}
	return false
}

// Show writes a reply briefly: text and numbers bare, nil, -ERR text, [a b] for an aggregate and >[a b] for a push.
func Show(reply []byte) string {
	switch {
	case resp.IsNull(reply):
		return "nil"
	case resp.IsError(reply):
		return "-" + string(resp.Text(reply))
	case !strings.ContainsRune("*%~>|", rune(reply[0])):
		return string(resp.Text(reply))
	}
	var elements []string
	for _, element := range resp.Elements(reply) {
		elements = append(elements, Show(element))
	}
	shown := "[" + strings.Join(elements, " ") + "]"
	if reply[0] == '>' {
		return ">" + shown
	}
	return shown
}
