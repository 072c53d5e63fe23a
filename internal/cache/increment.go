package cache

import (
	"bytes"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/policy"
)

// incrementRounds bounds how often an increment chases an entry that keeps being deleted.
const incrementRounds = 4

// incrementRead returns, for an increment, the read that gives its result. For any other command it returns nil.
func incrementRead(name string, args [][]byte) [][]byte {
	read := func(verb string, at ...int) [][]byte {
		command := [][]byte{[]byte(verb)}
		for _, i := range at {
			command = append(command, bytes.Clone(args[min(i, len(args)-1)]))
		}
		return command
	}
	switch name {
	case "incr", "decr", "incrby", "decrby", "incrbyfloat":
		return read("GET", 1)
	case "append":
		return read("STRLEN", 1)
	case "hincrby", "hincrbyfloat":
		return read("HGET", 1, 2)
	case "zincrby":
		return read("ZSCORE", 1, 3)
	case "zadd":
		// The options end at the first score, and INCR takes one pair.
		for i := 2; i < len(args)-2 && i < 6; i++ {
			if resp.Is(args[i], "incr") && allLetters(args[2:i]) {
				return read("ZSCORE", 1, len(args)-1)
			}
		}
	}
	return nil
}

func allLetters(options [][]byte) bool {
	for _, word := range options {
		if len(word) != 2 || resp.Lower(word[0]) < 'a' {
			return false
		}
	}
	return true
}

// addIncrement plans an increment, and reports whether it voids a running load.
// Under apply it does not, or a busy leaderboard would never be rebuilt.
func (p *plan) addIncrement(t target, read [][]byte) (voids bool) {
	r, raw := t.rule, resp.AppendCommand(nil, p.args...)
	switch r.OnWrite {
	case policy.Store:
		if p.refusal = p.set.redis.Refusal(p.identity.Login, raw); p.refusal == nil {
			p.refusal = resp.Errorf("%s on a read-through key needs on_write: apply in the rule %s", p.spec.Name, r.Name)
		}
		return false
	case policy.Invalidate:
		p.guard(t, dropKey(t.key))
		p.finish = func(reply []byte, _ [][]byte) []byte {
			return p.fromLoad(t, read, reply, r.resolve(t.key, time.Now(), p.seat))
		}
		return true
	}
	p.guard(t, dropFragment(t.key))
	p.finish = func(reply []byte, guards [][]byte) []byte { return p.apply(t, raw, read, reply, guards) }
	return false
}

// apply finishes an increment. If its guard found the key uncached, it has left
// no trace. The application has committed it, so a query that begins now includes
// it. A load that was already running probably does not, and gets it applied.
func (p *plan) apply(t target, raw []byte, read [][]byte, reply []byte, guards [][]byte) []byte {
	r, arrived := t.rule, time.Now()
	wasCached := func() bool { return len(guards) == 1 && looksAbsent(guards[0]) }
	for round := 1; !wasCached() && !resp.IsError(reply); round++ {
		out := r.resolve(t.key, time.Now(), p.seat)
		switch {
		case out.err != nil || out.queried.After(arrived):
			return p.fromLoad(t, read, reply, out)
		case round == incrementRounds:
			return p.fromLoad(t, read, reply, r.query(t.key))
		case out.missing:
			renewScript.Run(r.context(), p.set.redis.Own(r.DB), []string{companion(t.key)}, negativeMarker, 0)
		case p.unguarded:
			reply, guards, _ = p.unwrap(p.doOnOwn(p.guarded(raw)...))
		default:
			reply, guards, _ = p.unwrap(p.set.redis.Do(*p.identity, p.guarded(raw)...))
		}
	}
	p.written()
	return reply
}

// fromLoad answers an increment with the value that the source has. onEmpty is its reply for a key that is not there.
func (p *plan) fromLoad(t target, read [][]byte, onEmpty []byte, out *outcome) []byte {
	own := p.set.redis.OwnIdentity(p.identity.DB, p.identity.Protocol)
	reply := t.rule.reread(newReader(p.seat, p.identity, 0), own, t.key, read, out)
	switch {
	case reply == nil || resp.IsNull(reply):
		return onEmpty
	case resp.IsError(reply) || onEmpty[0] != ':':
		return reply
	}
	n, ok := resp.Int(reply)
	if !ok {
		return redcon.AppendError(nil, "ERR value is not an integer or out of range")
	}
	return redcon.AppendInt(nil, n)
}
