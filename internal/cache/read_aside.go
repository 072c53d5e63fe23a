package cache

import (
	"bytes"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// mustStand reports whether a read must be answered as Redis answered it. What is read under WATCH or tracking
// must be what Redis saw being read, and a GETEX with options changes the TTL of whatever it finds.
func mustStand(state feature.State, spec *command.Spec, args [][]byte) bool {
	return state != 0 || spec.Is(command.Write) && len(args) > 2
}

// dueKey returns the index of an argument that may be due for an early nil, or 0. A hash never is: its fill would merge into the live value.
func (s *ruleset) dueKey(c feature.Client, cmd *feature.Command) int {
	if cmd.Spec.Type != command.String || mustStand(c.State(), cmd.Spec, cmd.Args) {
		return 0
	}
	for at := range cmd.Spec.Keys(cmd.Args) {
		if r := s.match(c.Identity().DB, cmd.Args[at]); r != nil && r.aside != nil && r.aside.IsDue(cmd.Args[at]) {
			return at
		}
	}
	return 0
}

// asideRead is the cache-aside keys that one command has missed. It implements aside.Read.
type asideRead struct {
	feature.Call
	lookups []*lookup
	answers [][]byte
	missed  []int // the index in lookups of each key that was missed
	due     int   // the index in lookups of a hit that may become an early nil; -1 for none
	done    func(refusal error)
}

// answerAside puts the answers to the cache-aside lookups in their places, and then calls done. It does not block.
// It runs in the hook, and so in the order in which Redis answered.
func answerAside(call feature.Call, lookups []*lookup, answers [][]byte, done func(refusal error)) {
	var buf [4][]byte
	spec, args := lookups[0].rule.set.parse(lookups[0].request, buf[:0])
	read := &asideRead{Call: call, lookups: lookups, answers: answers, due: -1, done: done}
	var misses []aside.Miss
	for i, l := range lookups {
		switch {
		case l.rule.aside == nil:
			continue
		case l.absent:
			read.missed = append(read.missed, i)
			misses = append(misses, aside.Miss{Rule: l.rule.aside, Key: bytes.Clone(l.key), Op: spec.Op()})
		default:
			read.due = i
		}
		answers[i] = l.reply
	}
	if misses == nil {
		read.Finish(nil)
	} else {
		aside.Follow(read, misses, mustStand(call.State(), spec, args))
	}
}

// Repeat sends the whole command again with the client's own rights, so that an MGET still shows its keys as they were at one moment.
func (a *asideRead) Repeat(places []int, overtaken <-chan struct{}) (absent []int) {
	reply := a.lookups[0].rule.set.redis.Do(*a.Identity(), a.Note())[0]
	if resp.IsError(reply) || wake.Happened(overtaken) {
		return places
	}
	values := [][]byte{reply}
	if before := slices.Clone(a.lookups[0].among); before != nil {
		values = resp.Elements(reply)
		for _, l := range a.lookups {
			if l.absent {
				before[l.at] = values[l.at]
			}
		}
		// If another key has changed, perhaps by a later command of this client's, the first reply stands.
		if !slices.EqualFunc(before, values, bytes.Equal) {
			return places
		}
	}
	for _, i := range a.missed {
		a.answers[i] = values[a.lookups[i].at]
	}
	return slices.DeleteFunc(slices.Clone(places), func(place int) bool {
		return !bytes.Equal(a.answers[a.missed[place]], a.lookups[a.missed[place]].reply)
	})
}

func (a *asideRead) Finish(refusal error) {
	if a.due < 0 || refusal != nil {
		a.done(refusal)
		return
	}
	l := a.lookups[a.due]
	l.rule.Tasks.Go(func() {
		if l.rule.aside.GivesEarlyNil(a.Peer(), bytes.Clone(l.key)) {
			a.answers[a.due] = resp.Null(a.Identity().Protocol)
		}
		a.done(nil)
	})
}

// noteMisses returns a feature.Step's After that records the nils of a read inside MULTI, or nil if the read has no cache-aside key.
func (s *ruleset) noteMisses(c feature.Client, cmd *feature.Command) func([]byte, [][]byte) []byte {
	var misses []aside.Miss
	var places []int
	for at := range cmd.Spec.Keys(cmd.Args) {
		if r := s.match(c.Identity().DB, cmd.Args[at]); r != nil && r.aside != nil && r.covers(cmd.Spec) {
			misses, places = append(misses, aside.Miss{Rule: r.aside, Key: bytes.Clone(cmd.Args[at]), Op: cmd.Spec.Op()}), append(places, at-1)
		}
	}
	if misses == nil {
		return nil
	}
	many, peer := cmd.Spec.Op() == command.GetValues, c.Peer()
	peer.Pipeline = uint64(cmd.Arrived.UnixNano()) //nolint:gosec // Any number will do that is the same for a whole transaction.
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
		if err := aside.RecordNils(peer, misses); err != nil {
			return resp.Error(err)
		}
		return reply
	}
}
