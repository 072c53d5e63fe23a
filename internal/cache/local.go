package cache

import (
	"bytes"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/local"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

var pttlWord = []byte("PTTL")

// readLocally answers a read of key from its copy, or relays it so that a copy is made. It reports false if it does neither.
func (r *rule) readLocally(c feature.Client, cmd *feature.Command, key []byte) bool {
	copies := r.set.copies.Load()
	// Under WATCH and tracking, Redis must see the read.
	if copies == nil || c.State() != 0 || !cmd.Spec.Repeatable {
		return false
	}
	if cmd.Spec.Op() == command.GetValues {
		return r.set.mgetLocally(c, cmd, copies)
	}
	// Writing is checked first: once a write of this client's is no longer under way, it has dropped the copy.
	if !c.Keys().Writing(key) {
		if reply, negative := copies.Get(c.Identity(), key, cmd.Raw); reply != nil {
			r.countLocalHit(c.Peer().ID, negative)
			c.Reply(reply)
			return true
		}
	}
	ticket := r.ticket(c, cmd, copies, key, cmd.Raw)
	if ticket == nil {
		return false
	}
	hook := &readHook{rule: r, ticket: ticket, exact: cmd.Spec.Op() == command.GetValue}
	raw := resp.AppendCommand(bytes.Clone(cmd.Raw), pttlWord, key)
	request := feature.Request{Raw: raw, Extra: 1, Hook: hook, Note: cmd.Raw, Key: feature.KeyOf(key)}
	if hook.bracketed = r.brackets(c, cmd, key); hook.bracketed {
		request = bracket(request, key)
	}
	c.Send(request)
	return true
}

func (r *rule) countLocalHit(clientID int, negative bool) {
	r.Stats.LocalHits.Add(clientID, 1)
	if negative {
		r.Stats.NegativeHits.Add(clientID, 1)
	} else {
		r.Stats.Hits.Add(clientID, 1)
	}
}

// ticket returns the right to keep a copy, or nil. A user who may not run PTTL gets none: Redis sends no timely notice of an expiry,
// so a copy must know its key's life.
func (r *rule) ticket(c feature.Client, cmd *feature.Command, copies *local.Copies, key, request []byte) *local.Ticket {
	ticket := copies.Ticket(c.Identity(), key, request)
	if ticket == nil || !r.allows(c.Identity(), "PTTL", cmd.Raw, resp.AppendCommand(nil, pttlWord, key)) {
		return nil
	}
	return ticket
}

// keepCopy makes a copy of a hit, given Redis's reply to PTTL.
func (r *rule) keepCopy(ticket *local.Ticket, absent bool, reply, pttl []byte) {
	ms, ok := resp.Int(pttl)
	if absent || !ok || ms < -1 {
		return
	}
	life := r.Local
	if ms >= 0 {
		left := time.Duration(min(ms, command.LongestTTL.Milliseconds())) * time.Millisecond
		// Reads must reach Redis again when a refresh is due, and now and then until it is done.
		if r.refreshesOnHit() {
			left = min(left, max(left-r.Due.Below, r.Due.Pause()))
		}
		life = min(life, left)
	}
	ticket.Keep(reply, false, life)
}

// mgetLocally answers only if every key has a copy.
func (s *ruleset) mgetLocally(c feature.Client, cmd *feature.Command, copies *local.Copies) bool {
	keys := cmd.Args[1:]
	rules, values, negative := make([]*rule, len(keys)), make([][]byte, len(keys)), make([]bool, len(keys))
	for i, key := range keys {
		if rules[i] = s.match(c.Identity().DB, key); rules[i] == nil || rules[i].Local == 0 || !rules[i].covers(cmd.Spec) {
			return false
		} else if !c.Keys().Writing(key) {
			values[i], negative[i] = copies.Get(c.Identity(), key, nil)
		}
	}
	if !slices.ContainsFunc(values, func(value []byte) bool { return value == nil }) {
		for i, r := range rules {
			r.countLocalHit(c.Peer().ID, negative[i])
		}
		c.Reply(resp.Array(values))
		return true
	}

	hook := &mgetHook{ruleset: s, tickets: make([]*local.Ticket, len(keys))}
	request := feature.Request{Raw: bytes.Clone(cmd.Raw), Hook: hook, Note: cmd.Raw, Key: feature.AnyKey}
	for i, r := range rules {
		if values[i] == nil {
			hook.tickets[i] = r.ticket(c, cmd, copies, keys[i], nil)
		}
		if hook.tickets[i] != nil {
			request.Raw = resp.AppendCommand(request.Raw, pttlWord, keys[i])
			request.Extra++
		}
	}
	c.Send(request)
	return true
}
