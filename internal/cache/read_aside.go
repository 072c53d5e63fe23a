package cache

import (
	"bytes"
	"slices"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// noteRead shows a read to its cache-aside rules. It returns the index of an argument that may be due for an early nil, or 0.
func (s *ruleset) noteRead(c feature.Client, cmd *feature.Command) (due int) {
	for at := range cmd.Spec.Keys(cmd.Args) {
		if r := s.match(c.Identity().DB, cmd.Args[at]); r != nil && r.aside != nil && r.covers(cmd.Spec) && r.aside.NoteRead(c.Peer().ID, cmd.Args[at]) {
			due = at
		}
	}
	// What is read under WATCH or tracking must be what Redis saw being read, and a GETEX with a TTL renews the entry.
	if c.State() != 0 || cmd.Spec.Is(command.Write) && len(cmd.Args) > 2 {
		return 0
	}
	return due
}

// asideRead is the cache-aside keys that one command has missed. It implements aside.Read.
type asideRead struct {
	feature.Call
	lookups []*lookup
	answers [][]byte
	missed  []int // the index in lookups of each key that was missed
	due     int   // that of a hit which may become an early nil; -1 for none
	done    func()
}

// answerAside puts the answers to the cache-aside lookups in their places, and then calls done. It does not block.
// It runs in the hook, and so in the order in which Redis answered.
func answerAside(call feature.Call, lookups []*lookup, answers [][]byte, done func()) {
	read := &asideRead{Call: call, lookups: lookups, answers: answers, due: -1, done: done}
	var misses []aside.Miss
	for i, l := range lookups {
		switch {
		case l.rule.aside == nil:
			continue
		case l.absent:
			read.missed = append(read.missed, i)
			misses = append(misses, aside.Miss{Rule: l.rule.aside, Key: bytes.Clone(l.key)})
		default:
			read.due = i
		}
		answers[i] = l.reply
	}
	if misses == nil {
		read.Finish()
	} else {
		aside.Follow(read, misses, call.State() != 0)
	}
}

func (a *asideRead) Signals() feature.HoldSignals { return a.Hold() }

// Repeat reads with the client's own rights.
func (a *asideRead) Repeat(places []int, overtaken <-chan struct{}) (absent []int, final bool) {
	redis := a.lookups[0].rule.set.redis
	requests := make([][]byte, len(places))
	for i, place := range places {
		requests[i] = a.lookups[a.missed[place]].request
	}
	spec, _ := redis.Commands().Find(requests[0])
	replies := redis.Do(*a.Identity(), requests...)
	if wake.Happened(overtaken) {
		return places, true
	}
	final = spec.Op() == command.GetField || spec.Op() == command.GetFields
	for i, reply := range replies {
		at, failed := a.missed[places[i]], resp.IsError(reply)
		l := a.lookups[at]
		if spec.Op() == command.GetValues {
			reply = resp.Contents(reply)
		} else if spec.Is(command.Write) && !failed {
			l.rule.aside.NoteLate(aside.LateExtend, l.key)
		}
		if failed || bytes.Equal(reply, l.reply) {
			absent, final = append(absent, places[i]), final || failed
		} else {
			a.answers[at] = reply
		}
	}
	return absent, final
}

func (a *asideRead) Finish() {
	if a.due < 0 {
		a.done()
		return
	}
	l := a.lookups[a.due]
	l.rule.Tasks.Go(func() {
		if l.rule.aside.GivesEarlyNil(a.Peer(), bytes.Clone(l.key)) {
			a.answers[a.due] = l.absence(a.Identity().Protocol)
		}
		a.done()
	})
}

// absence returns what Redis would have answered if the key were not there.
func (l *lookup) absence(protocol int) []byte {
	spec, args := l.rule.set.redis.Commands().Find(l.request)
	switch null := resp.Null(protocol); spec.Op() {
	case command.GetHash:
		return append(l.reply[:1], "0\r\n"...)
	case command.GetFields:
		return append(redcon.AppendArray(nil, len(args)-2), bytes.Repeat(null, len(args)-2)...)
	default:
		return null
	}
}

// noteMisses returns what records the nils of a read inside MULTI, or nil if it has no cache-aside key.
func (s *ruleset) noteMisses(c feature.Client, cmd *feature.Command) func([]byte, [][]byte) []byte {
	var misses []aside.Miss
	var places []int
	for at := range cmd.Spec.Keys(cmd.Args) {
		if r := s.match(c.Identity().DB, cmd.Args[at]); r != nil && r.aside != nil && r.covers(cmd.Spec) {
			misses, places = append(misses, aside.Miss{Rule: r.aside, Key: bytes.Clone(cmd.Args[at])}), append(places, at-1)
		}
	}
	if misses == nil {
		return nil
	}
	many, peer := cmd.Spec.Op() == command.GetValues, c.Peer()
	return func(reply []byte, _ [][]byte) []byte {
		if reply == nil || resp.IsError(reply) {
			return reply
		}
		values := [][]byte{reply}
		if many {
			values = resp.Elements(reply)
		}
		for i, place := range slices.Backward(places) {
			if !looksAbsent(values[place]) || bytes.Contains(values[place], emptyString) {
				misses = slices.Delete(misses, i, i+1)
			}
		}
		aside.Record(peer, misses)
		return reply
	}
}
