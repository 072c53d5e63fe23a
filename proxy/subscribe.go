package proxy

import (
	"bytes"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// subscriptions tells the frames on a private connection that answer a command
// from those that Redis sends unasked. client.mu guards it.
type subscriptions struct {
	channels, patterns, shards int
	monitoring                 bool
	pushed                     bool // in RESP3, where messages have a type of their own

	// A subscribe or unsubscribe command gets one confirmation per channel. The last counts as its reply.
	confirming    string // the command that is under way
	confirmations int    // how many are to come; 0 when it drops all, however many that is
}

func (s *subscriptions) any() bool { return s.channels+s.patterns+s.shards > 0 }

// count follows a confirmation, and returns how many subscriptions of its kind are left.
func (s *subscriptions) count(confirmation []byte) int {
	fields := resp.Elements(confirmation)
	total, _ := resp.Int(fields[len(fields)-1])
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
	if awaited && c.answers(frame) {
		return nil, false
	}
	c.pushLocked(frame)
	return c, true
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
	switch kind := string(resp.Text(first)); {
	case kind == "":
	case kind == s.confirming:
		left := s.count(frame)
		if s.confirmations > 0 {
			s.confirmations--
			left = s.confirmations
		}
		if left == 0 {
			s.confirming = ""
		}
		return left == 0
	case strings.HasSuffix(kind, "message"):
		return false
	}
	return frame[0] != '>'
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
