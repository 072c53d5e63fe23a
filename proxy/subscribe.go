package proxy

import (
	"bytes"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// subscriptions tells the frames on a private connection that answer a command
// from those that Redis sends unasked. client.mu guards it.
type subscriptions struct {
	channels, patterns, shards int
	monitoring                 bool
	spilled                    int  // results of an EXEC that are still to come behind its reply
	pushed                     bool // in RESP3, where messages have a type of their own

	backlog  int           // at most so many bytes in the outbox are messages
	caughtUp chan struct{} // closed when the client has read most of them

	// A subscribe or unsubscribe command gets one confirmation per channel. The last counts as its reply.
	confirming    string // the command that is under way
	confirmations int    // how many are to come; 0 when it drops all, however many that is
}

func (s *subscriptions) any() bool { return s.channels+s.patterns+s.shards > 0 }

// count follows a confirmation, and returns how many subscriptions of its kind are left.
func (s *subscriptions) count(confirmation []byte) int {
	fields := resp.Elements(confirmation)
	if len(fields) != 3 {
		return 0
	}
	total, _ := resp.Int(fields[2])
	switch string(resp.Text(fields[0])) {
	case "subscribe", "unsubscribe":
		s.channels = int(total) - s.patterns
		return s.channels
	case "psubscribe", "punsubscribe":
		s.patterns = int(total) - s.channels
		return s.patterns
	}
	s.shards = int(total)
	return s.shards
}

func (p *private) Unsolicited(frame []byte, awaited bool) (upstream.Flusher, bool) {
	c := p.client
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.spilled > 0 && !isMessage(frame, false):
		c.spilled--
	case awaited && c.answers(frame):
		if c.pushed && c.any() {
			c.spilled = messagesIn(frame, false)
		}
		return nil, false
	}
	c.pushLocked(frame)
	return c, true
}

// maxBacklog is how far a client may be behind with its messages before the proxy leaves further ones in Redis.
const maxBacklog = 1 << 20

func (c *client) backloggedLocked() bool {
	c.backlog = min(c.backlog, c.out.Len())
	return c.backlog >= maxBacklog
}

func (p *private) Backlog() <-chan struct{} {
	c := p.client
	c.mu.Lock()
	defer c.mu.Unlock()
	// The dispatcher may need a reply, and the client may read nothing until its pipeline is taken.
	if !c.backloggedLocked() || c.dispatching.Load() || c.stopped.Load() {
		return nil
	}
	if c.caughtUp == nil {
		c.caughtUp = make(chan struct{})
	}
	return c.caughtUp
}

func (c *client) wakeReadersLocked() {
	if c.caughtUp != nil && c.out.Len() < maxBacklog/2 {
		close(c.caughtUp)
		c.caughtUp = nil
	}
}

// messagesIn counts the messages among the results of EXEC. Redis 7.0 puts those
// that a transaction causes for its own client there, and as many results then spill out behind it.
func messagesIn(reply []byte, resp2 bool) (n int) {
	for element, rest := []byte(nil), resp.Contents(reply); reply[0] == '*' && len(rest) > 0; {
		if element, rest = resp.Cut(rest); isMessage(element, resp2) {
			n++
		}
	}
	return n
}

// isMessage tells a message from a reply or a confirmation. In RESP2 it can only go by looks.
func isMessage(frame []byte, resp2 bool) bool {
	if frame[0] != '>' && !resp2 {
		return false
	}
	kind, _ := resp.Cut(resp.Contents(frame))
	return bytes.HasSuffix(resp.Text(kind), []byte("message")) || frame[0] == '>' && string(resp.Text(kind)) == "invalidate"
}

// answers reports whether frame is the reply to the oldest command in flight.
func (s *subscriptions) answers(frame []byte) bool {
	if s.monitoring && len(frame) > 1 && frame[0] == '+' && '0' <= frame[1] && frame[1] <= '9' && bytes.Contains(frame, []byte(" [")) {
		return false
	}
	if s.confirming == "" && (!s.any() || s.pushed) {
		return frame[0] != '>'
	}
	first, _ := resp.Cut(resp.Contents(frame))
	if s.confirming != "" && string(resp.Text(first)) == s.confirming {
		left := s.count(frame)
		if s.confirmations > 0 {
			s.confirmations--
			left = s.confirmations
		}
		if left == 0 {
			s.confirming = ""
		}
		return left == 0
	}
	return frame[0] != '>' && !isMessage(frame, true)
}

func (c *client) subscribe() {
	c.attach()
	// Confirmations must not be mistaken for, or overtake, the replies to earlier commands.
	c.mu.Lock()
	c.awaitLocked(func() bool { return c.head == nil })
	// A Cluster's shard channels lie on several nodes, whose confirmations come gathered into one reply.
	name := c.cmd.Spec.Name
	gathered := c.proxy.redis.Clustered() && (name == "ssubscribe" || name == "sunsubscribe")
	if !gathered {
		c.confirming, c.confirmations = name, len(c.cmd.Args)-1
	}
	c.mu.Unlock()

	reply := c.ask(c.cmd.Raw)
	if confirmations := resp.Split(reply); gathered && !resp.IsError(reply) {
		c.confirmed(confirmations[len(confirmations)-1])
	}
	c.mu.Lock()
	c.confirming, c.subscribed = "", c.any()
	c.mu.Unlock()
	switch {
	case resp.IsOwnError(reply):
		c.answer(reply)
		c.stop()
	case resp.IsError(reply):
		c.answer(reply)
	default:
		c.answerAloud(reply)
	}
}

// confirmed follows a confirmation that came inside a reply.
func (c *client) confirmed(confirmation []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.count(confirmation)
	c.subscribed = c.any()
}

func (c *client) monitor() {
	c.attach()
	c.mu.Lock()
	again := c.monitoring
	c.mu.Unlock()
	if again && len(c.cmd.Args) == 1 {
		return // Redis ignores it, with no reply.
	}
	reply := c.ask(c.cmd.Raw)
	if !resp.IsError(reply) {
		c.mu.Lock()
		c.monitoring, c.stateful = true, true
		c.mu.Unlock()
	}
	c.answer(reply)
}
