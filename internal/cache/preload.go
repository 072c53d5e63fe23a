package cache

import (
	"bytes"
	"errors"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// preloadRounds is how often a key that will not stay cached is loaded for a command that needs it in Redis.
const preloadRounds = 3

var errNotKept = errors.New("the key was loaded, but Redis does not keep it: it is out of memory, or the key is written without pause")

// source is a read-through key that a command needs to find in Redis.
type source struct {
	rule    *rule
	key     []byte
	at      int // among the command's arguments
	missing bool
}

type sources []source

func (s *ruleset) sourcesOf(c feature.Client, cmd *feature.Command) (all sources) {
	for at, access := range cmd.Spec.Keys(cmd.Args) {
		if access != command.Reads && cmd.Spec.Name != "getex" {
			continue
		}
		if r := s.match(c.Identity().DB, cmd.Args[at]); r != nil && r.readsThrough() && r.covers(cmd.Spec) {
			all = append(all, source{rule: r, key: bytes.Clone(cmd.Args[at]), at: at})
		}
	}
	return all
}

// load brings the keys into Redis, and returns an error reply if it cannot.
// Unless mustStay, a key that is voided or refused is no failure.
func (all sources) load(seat int, mustStay bool) []byte {
	failures := make([][]byte, len(all))
	each(len(all), func(i int) {
		r, key := all[i].rule, all[i].key
		for range preloadRounds {
			out := r.resolve(key, time.Now(), seat)
			if all[i].missing = out.missing; out.err != nil {
				failures[i] = resp.Error(out.err)
				return
			}
			if out.stored && r.refreshBelow > 0 && r.set.due.reached(r, key) {
				r.refreshInBackground(key)
			}
			if out.stored || out.missing || !mustStay {
				return
			}
		}
		failures[i] = resp.Error(errNotKept)
	})
	return resp.FirstError(failures)
}

// preloadSources loads what a command reads before it is sent, if the client may send it.
func (s *ruleset) preloadSources(c feature.Client, cmd *feature.Command) []byte {
	all := s.sourcesOf(c, cmd)
	if len(all) == 0 {
		return nil
	}
	c.Settle()
	if refusal := s.redis.Refusal(c.Identity().Login, cmd.Raw); refusal != nil {
		return refusal
	}
	return all.load(c.Seat(), true)
}

// watch loads keys before they are watched, since a fill afterwards would abort the transaction.
func (s *ruleset) watch(c feature.Client, cmd *feature.Command) {
	c.Settle()
	var readable sources
	for _, src := range s.sourcesOf(c, cmd) {
		read := resp.Command(typeReads[src.rule.valueType], string(src.key))
		if s.redis.Refusal(c.Identity().Login, read) == nil {
			readable = append(readable, src)
		}
	}
	if failure := readable.load(c.Seat(), false); failure != nil {
		c.Doom(failure)
	}
	c.Relay(feature.Request{Raw: cmd.Raw})
}

var typeReads = map[command.Type]string{command.String: "GET", command.Hash: "HGETALL", command.SortedSet: "ZCARD"}

// readStep is a read inside MULTI. Its keys are loaded just before EXEC.
func (s *ruleset) readStep(c feature.Client, cmd *feature.Command) feature.Step {
	step := feature.Step{Raw: cmd.Raw}
	all, name, seat := s.sourcesOf(c, cmd), cmd.Spec.Name, c.Seat()
	step.After = s.noteMisses(c, cmd)
	if len(all) == 0 {
		return step
	}
	gets := name == "get" || name == "getex" || name == "mget"
	step.Load = func() []byte { return all.load(seat, !gets) }
	if !gets {
		return step
	}
	who, noteMisses := newReader(seat, c.Identity(), c.State()), step.After
	step.After = func(reply []byte, _ [][]byte) []byte {
		if reply == nil || resp.IsError(reply) {
			return reply
		}
		if noteMisses != nil {
			noteMisses(reply, nil)
		}
		if name != "mget" {
			return append(all[0].mend(who, bytes.Clone(reply)), who.notices...)
		}
		values := resp.Elements(reply)
		each(len(all), func(i int) { values[all[i].at-1] = all[i].mend(who, values[all[i].at-1]) })
		if failure := resp.FirstError(values); failure != nil {
			return failure
		}
		return append(resp.Array(values), who.notices...)
	}
	return step
}

// mend replaces a nil from inside a transaction. If the row exists, its key was
// deleted after the preload. It then comes straight from the source: Redis may
// by now hold what the same transaction wrote later.
func (src source) mend(who *reader, value []byte) []byte {
	if !resp.IsNull(value) {
		return value
	}
	out := &outcome{missing: true}
	if !src.missing {
		out = src.rule.query(src.key)
	}
	return src.rule.value(who, src.key, out)
}

// noteMisses returns what counts a transaction's cache-aside misses for late_fill_ttl, or nil if no rule needs that.
func (s *ruleset) noteMisses(c feature.Client, cmd *feature.Command) func([]byte, [][]byte) []byte {
	watched := map[int]target{}
	for at := range cmd.Spec.Keys(cmd.Args) {
		if r := s.match(c.Identity().DB, cmd.Args[at]); r != nil && r.LateFillTTL > 0 && r.covers(cmd.Spec) {
			watched[at-1] = target{r, bytes.Clone(cmd.Args[at])}
		}
	}
	if len(watched) == 0 {
		return nil
	}
	many := cmd.Spec.Name == "mget"
	return func(reply []byte, _ [][]byte) []byte {
		if reply == nil || resp.IsError(reply) {
			return reply
		}
		values := [][]byte{reply}
		if many {
			values = resp.Elements(reply)
		}
		for i, t := range watched {
			if looksAbsent(values[i]) {
				t.rule.expectFill(t.key)
			}
		}
		return reply
	}
}
