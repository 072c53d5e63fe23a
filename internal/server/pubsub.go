package server

import (
	"bytes"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// pubsub handles a client's subscriptions and MONITOR. It sorts the frames on the private connection into replies to commands
// and messages that Redis sends unasked.
type pubsub struct {
	c *client

	mu    sync.Mutex // guards the rest, which the dispatcher and the connection's reader both use
	resp3 bool       // messages have the push type, and so cannot be mistaken for replies
	subscribed
}

// subscribed is the part of pubsub that RESET ends.
type subscribed struct {
	channels, patterns, shards int
	monitoring                 bool
	spilled                    int // results of an EXEC that will come as frames of their own, as messagesIn explains

	// A subscribe or unsubscribe command gets one confirmation per channel. The last counts as its reply.
	confirming    string // the name of the command whose confirmations are awaited
	confirmations int    // how many are to come; 0 for an unsubscribe from all, which ends when no subscription is left
}

func (s *pubsub) hasSubscriptions() bool { return s.channels+s.patterns+s.shards > 0 }

func (s *pubsub) setProtocol(protocol int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.resp3 = protocol == 3
}

func (s *pubsub) reset() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.subscribed = subscribed{}
}

// count updates the numbers of subscriptions from a confirmation, and returns how many subscriptions of its kind are left.
func (s *pubsub) count(confirmation []byte) int {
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

// isReply reports whether a frame answers the oldest command in flight. awaited says whether there is one.
func (s *pubsub) isReply(frame []byte, awaited bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.spilled > 0 && !isMessage(frame, false) {
		s.spilled--
		return false
	}
	if !awaited || !s.answers(frame) {
		return false
	}
	if s.resp3 && s.hasSubscriptions() {
		s.spilled = messagesIn(frame, false)
	}
	return true
}

// messagesIn counts the messages among the results of EXEC. If a transaction publishes to its own client, Redis 7.0 writes the
// messages inside EXEC's array without lengthening it, so that as many results come after the array.
func messagesIn(reply []byte, resp2 bool) (n int) {
	// Before a subscription is confirmed, what looks like a message is a result.
	confirmed := false
	for element, rest := []byte(nil), resp.Contents(reply); reply[0] == '*' && len(rest) > 0; {
		if element, rest = resp.Cut(rest); isMessage(element, confirmed) {
			n++
		}
		if resp2 && !confirmed {
			kind, _ := resp.Cut(resp.Contents(element))
			confirmed = slices.Contains([]string{"subscribe", "psubscribe", "ssubscribe"}, string(resp.Text(kind)))
		}
	}
	return n
}

// isMessage tells a message from a reply or a confirmation. In RESP2 any array whose first word ends in "message" counts as one.
func isMessage(frame []byte, resp2 bool) bool {
	if frame[0] != '>' && !resp2 {
		return false
	}
	kind, _ := resp.Cut(resp.Contents(frame))
	return bytes.HasSuffix(resp.Text(kind), []byte("message")) || frame[0] == '>' && string(resp.Text(kind)) == "invalidate"
}

// answers reports whether a frame completes the reply to the command in flight. It counts the confirmations that it sees.
func (s *pubsub) answers(frame []byte) bool {
	if s.monitoring && len(frame) > 1 && frame[0] == '+' && '0' <= frame[1] && frame[1] <= '9' && bytes.Contains(frame, []byte(" [")) {
		return false
	}
	if s.confirming == "" && (!s.hasSubscriptions() || s.resp3) {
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

func (s *pubsub) subscribe() {
	c := s.c
	c.route.attach()
	// Confirmations must not be mistaken for, or overtake, the replies to earlier commands.
	c.replies.AwaitReplies()
	// A Cluster's shard channels lie on several nodes, whose confirmations come gathered into one reply.
	name := c.cmd.Spec.Name
	gathered := c.server.clustered && (name == "ssubscribe" || name == "sunsubscribe")
	if !gathered {
		s.mu.Lock()
		s.confirming, s.confirmations = name, len(c.cmd.Args)-1
		s.mu.Unlock()
	}

	reply := c.route.ask(c.cmd.Raw)
	var last []byte
	if confirmations := resp.Split(reply); gathered && !resp.IsError(reply) {
		last = confirmations[len(confirmations)-1]
	}
	s.confirmed(last)
	if !resp.IsError(reply) {
		c.replies.Unmute()
	}
	c.replyToChange(reply)
}

// confirmed ends a subscribe or unsubscribe command. confirmation is nil if isReply has counted it already. isReply does not
// see one that comes inside EXEC's reply, or among those that a Cluster's router has gathered.
func (s *pubsub) confirmed(confirmation []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if confirmation != nil {
		s.count(confirmation)
	}
	s.confirming = ""
	s.c.state.set(subscriptions, s.hasSubscriptions())
}

func (s *pubsub) monitor() {
	c := s.c
	c.route.attach()
	// Only the dispatcher changes monitoring, so it may read it without the lock.
	if s.monitoring && len(c.cmd.Args) == 1 {
		return // Redis ignores it, with no reply.
	}
	reply := c.route.ask(c.cmd.Raw)
	if !resp.IsError(reply) {
		s.mu.Lock()
		s.monitoring = true
		s.mu.Unlock()
		c.state.set(settings, true)
	}
	c.replies.Reply(reply)
}
