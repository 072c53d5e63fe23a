package cache

import (
	"bytes"
	"slices"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/local"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

var pttlWord = []byte("PTTL")

// startCopies replaces the local copies with an empty set for these rules, or with none if no rule wants any.
func (s *ruleset) startCopies() {
	var prefixes []string
	for _, r := range s.rules {
		if r != nil && r.Local > 0 {
			if prefixes = append(prefixes, r.Prefix); r.NegativeTTL > 0 {
				prefixes = append(prefixes, command.CompanionPrefixes("")...)
			}
		}
	}
	var copies *local.Copies
	if prefixes != nil {
		copies = local.New(s.redis, s.log, s.config.Redis.DB, s.config.LocalMemory, prefixes, func(name []byte) []byte {
			if _, key, ok := command.CompanionOwner(string(name)); ok {
				return key
			}
			return name
		})
	}
	s.setCopies(copies)
}

// Check tries what the cache rules need of Redis beyond its commands.
func Check(redis *upstream.Redis, cfg *policy.Config) []feature.Check {
	if !slices.ContainsFunc(cfg.Rules, func(r *policy.Rule) bool { return r.Local > 0 }) {
		return nil
	}
	return []feature.Check{{Name: "local copies", Err: local.Check(redis, cfg.Redis.DB)}}
}

func (c *Cache) setCopies(copies *local.Copies) {
	if old := c.copies.Swap(copies); old != nil {
		old.Close()
	}
}

// readLocally answers a read of key from its copy, or relays it so that a copy is made. It reports false if it does neither.
func (r *rule) readLocally(c feature.Client, cmd *feature.Command, key []byte) bool {
	copies := r.set.copies.Load()
	// Under WATCH and tracking, Redis must see the read.
	if copies == nil || c.State() != 0 || !cmd.Spec.Repeatable() {
		return false
	}
	if cmd.Spec.Op() == command.GetValues {
		return r.set.mgetLocally(c, cmd, copies)
	}
	copies.Warm(c.Upcoming())
	// In this order: a write of the client's that is no longer under way has dropped the copy.
	if !c.Writing(key) {
		if reply, negative := copies.Get(c.Identity(), key, cmd.Raw); reply != nil {
			r.countLocalHit(c.Seat(), negative)
			c.Reply(reply)
			return true
		}
	}
	ticket := r.ticket(c, copies, key, cmd.Raw)
	if ticket == nil {
		return false
	}
	hook := &copyHook{rule: r, ticket: ticket, exact: cmd.Spec.Op() == command.GetValue}
	raw := resp.AppendCommand(bytes.Clone(cmd.Raw), pttlWord, key)
	c.Relay(feature.Request{Raw: raw, Extra: 1, Hook: hook, Note: cmd.Raw, Key: feature.KeyOf(key)})
	return true
}

func (r *rule) countLocalHit(seat int, negative bool) {
	if r.stats.localHits.Add(seat, 1); negative {
		r.stats.negativeHits.Add(seat, 1)
	} else {
		r.stats.hits.Add(seat, 1)
	}
}

// ticket is nil also for a user who may not ask how long the key lives. Expiry sends no timely notice, so a copy must know.
func (r *rule) ticket(c feature.Client, copies *local.Copies, key, request []byte) *local.Ticket {
	ticket := copies.Ticket(c.Identity(), key, request)
	if ticket == nil || !r.allows(c.Identity(), mayReadLife, request, func() [][]byte { return [][]byte{resp.AppendCommand(nil, pttlWord, key)} }) {
		return nil
	}
	return ticket
}

// keepCopy makes a copy of a reply, given Redis's reply to PTTL.
func (r *rule) keepCopy(ticket *local.Ticket, reply, pttl []byte) {
	ms, ok := resp.Int(pttl)
	if !ok || ms < -1 || resp.IsError(reply) || r.distrusted() {
		return
	}
	life := r.Local
	if ms >= 0 {
		left := time.Duration(min(ms, command.LongestTTL.Milliseconds())) * time.Millisecond
		// Reads must reach Redis again when a refresh is due, and now and then until it is done.
		if r.refreshBelow > 0 {
			left = min(left, max(left-r.refreshBelow, r.refreshPause()))
		}
		life = min(life, left)
	}
	ticket.Keep(reply, false, ticket.Issued.Add(life))
}

// keepNegative makes a copy of the answer for a missing row.
func (r *rule) keepNegative(ticket *local.Ticket, answer []byte, out *outcome) {
	if ticket != nil && out.missing && out.life > 0 {
		ticket.Keep(answer, true, ticket.Issued.Add(min(r.Local, out.life)))
	}
}

// copyHook is for a read with a PTTL behind it.
type copyHook struct {
	rule   *rule
	ticket *local.Ticket
	exact  bool // only nil means that the key is not there
}

func (h *copyHook) Replied(call feature.Call, replies []byte) []byte {
	reply, pttl := resp.Cut(replies)
	absent := resp.IsNull(reply) || !h.exact && looksAbsent(reply)
	if !absent {
		h.rule.keepCopy(h.ticket, reply, pttl)
	}
	return h.rule.replied(call, reply, absent, h.ticket)
}

// mgetLocally answers only if every key has a copy.
func (s *ruleset) mgetLocally(c feature.Client, cmd *feature.Command, copies *local.Copies) bool {
	type part struct {
		rule     *rule
		value    []byte
		negative bool
	}
	keys, whole := cmd.Args[1:], true
	parts := make([]part, len(keys))
	copies.Warm(keys)
	for i, key := range keys {
		p := &parts[i]
		if r := s.match(c.Identity().DB, key); r != nil && r.Local > 0 && r.covers(cmd.Spec) {
			if p.rule = r; !c.Writing(key) {
				p.value, p.negative = copies.Get(c.Identity(), key, nil)
			}
		}
		whole = whole && p.value != nil
	}
	if whole {
		reply := redcon.AppendArray(nil, len(parts))
		for _, p := range parts {
			p.rule.countLocalHit(c.Seat(), p.negative)
			reply = append(reply, p.value...)
		}
		c.Reply(reply)
		return true
	}
	if slices.ContainsFunc(parts, func(p part) bool { return p.rule == nil }) {
		return false
	}

	request := feature.Request{Raw: bytes.Clone(cmd.Raw), Note: cmd.Raw, Key: feature.AnyKey}
	hook := mgetCopyHook{s, make([]*local.Ticket, len(keys))}
	for i, p := range parts {
		if p.value == nil {
			hook.tickets[i] = p.rule.ticket(c, copies, keys[i], nil)
		}
		if hook.tickets[i] != nil {
			request.Raw = resp.AppendCommand(request.Raw, pttlWord, keys[i])
			request.Extra++
		}
	}
	request.Hook = hook
	c.Relay(request)
	return true
}

// mgetCopyHook is for an MGET with a PTTL behind it for each key that has a ticket.
type mgetCopyHook struct {
	set     *ruleset
	tickets []*local.Ticket
}

func (h mgetCopyHook) Replied(call feature.Call, replies []byte) []byte {
	reply, pttls := resp.Cut(replies)
	args, _ := resp.Args(call.Note(), nil)
	for i, value := range resp.Elements(reply) {
		if ticket, pttl := h.tickets[i], []byte(nil); ticket != nil {
			if pttl, pttls = resp.Cut(pttls); !resp.IsNull(value) {
				h.set.match(call.Identity().DB, args[i+1]).keepCopy(ticket, value, pttl)
			}
		}
	}
	return h.set.mgetReplied(call, reply, h.tickets)
}

// outdatesAll handles a command after which no copy can be trusted, and drops them before it is acknowledged.
func (s *ruleset) outdatesAll(client feature.Client, cmd *feature.Command) bool {
	copies := s.copies.Load()
	flushed := s.flushedBy(cmd, client.Identity().DB)
	if copies == nil && flushed == nil {
		return false
	}
	flush := func(reply []byte, _ [][]byte) []byte {
		if resp.IsRefusal(reply) {
			return reply
		}
		for _, r := range flushed {
			s.journal.NoteFlush(r)
		}
		if copies != nil {
			copies.Flush()
		}
		return reply
	}
	if client.State()&feature.InMulti != 0 {
		client.Queue(feature.Step{Raw: cmd.Raw, After: flush})
	} else {
		client.Reply(flush(client.Do(cmd.Raw)[0], nil))
	}
	return true
}

// flushedBy returns the read-through rules whose keys a command may remove wholesale.
func (s *ruleset) flushedBy(cmd *feature.Command, db int) (rules []*policy.Rule) {
	for _, r := range s.config.Rules {
		if cmd.Spec.Op() == command.Flush && r.Kind == policy.ReadThrough || cmd.Spec.Op() == command.FlushDatabase && r.Kind == policy.ReadThrough && r.DB == db {
			rules = append(rules, r)
		}
	}
	return rules
}
