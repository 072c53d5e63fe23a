package cache

import (
	"bytes"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/cache/local"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

var existsWord = []byte("EXISTS")

// mgetHook looks at the reply to an MGET, which is followed by a PTTL for each key that has a ticket. tickets is nil or has an element for each key.
type mgetHook struct {
	*ruleset
	tickets []*local.Ticket
	due     int // indexes the argument whose cache-aside hit may become an early nil; 0 for none
}

func (h *mgetHook) Replied(call feature.Call, replies []byte) []byte {
	reply, pttls := resp.Cut(replies)
	var buf [16][]byte
	args, _ := resp.Args(call.Note(), buf[:0])
	var lookups []*lookup
	for i, value, rest := 0, []byte(nil), resp.Contents(reply); len(rest) > 0; i++ {
		value, rest = resp.Cut(rest)
		key := args[i+1]
		r := h.match(call.Identity().DB, key)
		absent := resp.IsNull(value) || r != nil && r.distrusted()
		var ticket *local.Ticket
		if pttl := []byte(nil); h.tickets != nil && h.tickets[i] != nil {
			ticket = h.tickets[i]
			pttl, pttls = resp.Cut(pttls)
			r.keepCopy(ticket, absent, value, pttl)
		}
		if r == nil || r.through != nil && r.valueType != command.String {
			continue
		}
		if !absent {
			r.hit(call, key)
			if h.due != i+1 {
				continue
			}
		}
		// The request stays an MGET, since the user may not be allowed GET.
		request := resp.AppendCommand(nil, args[0], key)
		l := &lookup{rule: r, key: key, request: request, reply: bytes.Clone(value), absent: absent, ticket: ticket, at: i}
		lookups = append(lookups, l)
	}
	if lookups == nil {
		return reply
	}
	values := resp.Elements(bytes.Clone(reply))
	for _, l := range lookups {
		l.among = values
	}
	h.finishLater(call, lookups, func(answers [][]byte) []byte {
		for i, answer := range answers {
			values[lookups[i].at] = answer
		}
		return resp.Array(values)
	})
	return nil
}

// exists asks about each read-through key on its own, since a sum does not show which one is missing.
func (s *ruleset) exists(c feature.Client, cmd *feature.Command) {
	hook := &existsHook{set: s}
	others := [][]byte{existsWord}
	var raw []byte
	for _, key := range cmd.Args[1:] {
		if r := s.match(c.Identity().DB, key); r != nil && r.through != nil {
			l := &lookup{rule: r, key: bytes.Clone(key), request: resp.AppendCommand(nil, existsWord, key), absent: true}
			hook.lookups, raw = append(hook.lookups, l), append(raw, l.request...)
		} else {
			others = append(others, key)
		}
	}
	request := feature.Request{Extra: len(hook.lookups) - 1, Hook: hook, Key: feature.AnyKey}
	if len(others) > 1 {
		raw = resp.AppendCommand(raw, others...)
		request.Extra++
	}
	request.Raw = raw
	c.Send(request)
}

type existsHook struct {
	set     *ruleset
	lookups []*lookup
}

func (h *existsHook) Replied(call feature.Call, replies []byte) []byte {
	counts := resp.Split(replies)
	if failure := resp.FirstError(counts); failure != nil {
		return failure
	}
	var missed []*lookup
	for i, l := range h.lookups {
		if looksAbsent(counts[i]) || l.rule.distrusted() {
			counts[i] = redcon.AppendInt(nil, 0)
			l.reply, missed = counts[i], append(missed, l)
		} else {
			l.rule.hit(call, l.key)
		}
	}
	found := resp.Sum(counts)
	if missed == nil {
		return redcon.AppendInt(nil, found)
	}
	h.set.finishLater(call, missed, func(answers [][]byte) []byte { return redcon.AppendInt(nil, found+resp.Sum(answers)) })
	return nil
}
