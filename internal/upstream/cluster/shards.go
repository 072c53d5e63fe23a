package cluster

import (
	"maps"
	"slices"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// subscribeShards sends SSUBSCRIBE or SUNSUBSCRIBE one channel at a time. r gets all the confirmations as one reply, with their
// counts rewritten to cover all nodes.
func (s *privateRouter) subscribeShards(u unit, r upstream.Receiver) {
	s.drain()
	subscribing := u.spec.Name == "ssubscribe"
	var channels []string
	for _, channel := range u.args[1:] {
		channels = append(channels, string(channel))
	}

	s.state.Lock()
	if len(channels) == 0 {
		channels = slices.Sorted(maps.Keys(s.channels))
	}
	if s.channels == nil && len(channels) > 0 {
		s.channels = map[string]bool{}
	}
	was := make([]bool, len(channels))
	counts := make([]int, len(channels))
	for i, channel := range channels {
		if was[i] = s.channels[channel]; subscribing {
			s.channels[channel] = true
		} else {
			delete(s.channels, channel)
		}
		counts[i] = len(s.channels)
	}
	s.state.Unlock()
	if len(channels) == 0 {
		s.toNode(s.home, s.newRequest(u, r))
		return
	}

	all := newJoin(r, 1, func(parts [][]byte) (confirmations []byte) {
		if failure := resp.FirstError(parts); failure != nil {
			s.restoreChannels(channels, was, parts)
			return failure
		}
		s.state.Lock()
		if len(s.channels) == 0 {
			s.channels = nil
		}
		s.state.Unlock()
		for i, part := range parts {
			count := resp.Elements(part)[2]
			confirmations = redcon.AppendInt(append(confirmations, part[:len(part)-len(count)]...), int64(counts[i]))
		}
		return confirmations
	})
	for _, channel := range channels {
		s.toSlot(s.channelRequest(u.spec.Name, channel, all.part(1)))
	}
	all.start()
}

// restoreChannels undoes a command that Redis refused. If it was refused for some channels only, the privateRouter ends.
func (s *privateRouter) restoreChannels(channels []string, was []bool, replies [][]byte) {
	s.state.Lock()
	for i, channel := range slices.Backward(channels) {
		if s.channels[channel] = true; !was[i] {
			delete(s.channels, channel)
		}
	}
	if len(s.channels) == 0 {
		s.channels = nil
	}
	s.state.Unlock()
	if slices.ContainsFunc(replies, func(reply []byte) bool { return !resp.IsError(reply) }) {
		go s.Close()
	}
}

func (s *privateRouter) channelRequest(verb, channel string, r upstream.Receiver) *request {
	return &request{router: s.router, to: r, raw: resp.Command(verb, channel), replies: 1, slot: command.Slot([]byte(channel))}
}

// shardFrame handles the frames of sharded pub/sub. sharded is false for any other frame. Otherwise f and taken are the results
// for upstream.Owner.Unsolicited.
func (s *privateRouter) shardFrame(frame []byte, awaited bool) (f upstream.Flusher, taken, sharded bool) {
	s.state.Lock()
	// In RESP2 a reply to LRANGE could look the same, but none comes while the client is subscribed.
	possible := frame[0] == '>' || s.identity.Protocol == 2 && s.channels != nil
	var kind, channel string
	if possible {
		if fields := resp.Elements(frame); len(fields) == 3 {
			kind, channel = string(resp.Text(fields[0])), string(resp.Text(fields[1]))
		}
	}
	wanted := s.channels[channel]
	s.state.Unlock()

	switch {
	case kind == "smessage":
		f, taken = s.owner.Unsolicited(frame, false)
		return f, taken, true
	case kind == "sunsubscribe" && wanted:
		// The node has dropped the subscription because the channel's slot has moved. One Redis would have kept it, so it is
		// renewed on the new node.
		req := s.channelRequest("SSUBSCRIBE", channel, resubscribed{s})
		s.enter()
		return req.retryLater(), true, true
	case kind == "ssubscribe" || kind == "sunsubscribe":
		return nil, !awaited, true
	}
	return nil, false, false
}

// resubscribed takes the reply to a renewed SSUBSCRIBE. After an error it closes the route, so that the client reconnects and
// subscribes again.
type resubscribed struct{ *privateRouter }

func (r resubscribed) Receive(reply []byte) upstream.Flusher {
	if resp.IsError(reply) {
		r.Close()
	}
	return nil
}

func (r resubscribed) Fail(err error) upstream.Flusher { return r.Receive(resp.Error(err)) }
