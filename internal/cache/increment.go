package cache

import (
	"bytes"
	"slices"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/feature"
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
func (p *plan) addIncrement(c feature.Client, t target, read [][]byte) (voids bool) {
	r, raw := t.rule, resp.AppendCommand(nil, p.args...)
	switch r.OnWrite {
	case policy.Store:
		if p.refusal = p.set.redis.Refusal(p.identity, raw); p.refusal == nil {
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
	arrived, inMulti := c.Arrived(), c.State()&feature.InMulti != 0
	if inMulti && !c.Replaced(feature.KeyOf(t.key)) && r.deadline(t.key) < 0 {
		// It cannot be applied after EXEC, out of its place. So the load comes first.
		if p.refusal = p.set.redis.Refusal(p.identity, raw); p.refusal != nil {
			return false
		}
		if out := r.resolve(t.key, time.Now(), p.seat); out.err != nil {
			c.Doom(resp.Error(out.err))
		}
	}
	if r.queriedAfter(t.key, arrived) && !c.Replaced(feature.KeyOf(t.key)) {
		p.rewrite(byNothing(p.spec.Name, p.args))
	}
	p.guard(t, dropFragment(t.key))
	p.finish = func(reply []byte, guards [][]byte) []byte {
		if inMulti && !p.foundCached(t, reply, guards) {
			return p.fromLoad(t, read, reply, r.query(t.key))
		}
		return p.apply(t, arrived, raw, read, reply, guards)
	}
	return false
}

// The application has committed an increment before it sends it, so a query
// that begins after it arrives includes it. One that began before probably does not.

// queriedAfter reports whether this proxy has cached key from a query that began after a moment.
func (r *rule) queriedAfter(key []byte, moment time.Time) bool {
	queried, _ := r.set.queried.GetIfPresent(r.keyID(key))
	return queried.After(moment)
}

// byNothing turns an increment into one that changes nothing and answers alike.
func byNothing(name string, args [][]byte) [][]byte {
	args = slices.Clone(args)
	zero, last := []byte("0"), len(args)-1
	switch {
	case name == "incr" || name == "decr":
		if last == 1 {
			return [][]byte{[]byte("INCRBY"), args[1], zero}
		}
	case last < 2:
	case name == "append":
		args[last] = nil
	case name == "zincrby" || name == "zadd":
		args[max(last-1, 2)] = zero
	default:
		args[last] = zero
	}
	return args
}

// foundCached reports whether an increment met a cached key. If not, its guard has removed every trace of it.
func (p *plan) foundCached(t target, reply []byte, guards [][]byte) bool {
	// ZADD XX creates nothing for the guard to find.
	return len(guards) == 1 && looksAbsent(guards[0]) && (!resp.IsNull(reply) || t.rule.deadline(t.key) > 0)
}

// apply finishes an increment: if its key was not cached, it waits for the load, and is applied to one that does not include it.
func (p *plan) apply(t target, arrived time.Time, raw []byte, read [][]byte, reply []byte, guards [][]byte) []byte {
	r := t.rule
	for round := 1; !resp.IsError(reply) && !p.foundCached(t, reply, guards); round++ {
		out := r.resolve(t.key, time.Now(), p.seat)
		switch {
		case out.err != nil || out.queried.After(arrived) || out.stored && r.queriedAfter(t.key, arrived):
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
