package cache

import (
	"fmt"
	"strconv"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/policy"
)

// incrementRounds bounds how often an increment chases an entry that keeps being deleted.
const incrementRounds = 4

// addIncrement plans an increment, and reports whether it voids a running load.
// Under apply it does not, or a busy leaderboard would never be rebuilt.
func (p *plan) addIncrement(c feature.Client, t target) (voids bool) {
	r, read := t.rule, p.spec.Addition(p.args)
	switch {
	case r.OnWrite == policy.Store:
		if p.refusal = p.set.acl.Check(p.identity, p.original); p.refusal == nil {
			p.refusal = resp.Errorf("%s on a read-through key needs on_write: apply in the rule %s", p.spec.Name, r.Name)
		}
		return false
	case r.OnWrite == policy.Invalidate || !p.shortenAfter(t):
		p.guard(t, dropKey(t.key))
		p.finish = func(reply []byte, _ [][]byte) []byte {
			return p.fromLoad(t, read, reply, r.resolve(t.key, time.Now(), p.seat))
		}
		return true
	}
	raw, arrived, inMulti := resp.AppendCommand(nil, p.args...), c.Arrived(), p.inMulti
	if inMulti && !c.Replaced(feature.KeyOf(t.key)) && r.deadline(t.key) < 0 {
		// It cannot be applied after EXEC, out of its place. So the load comes first.
		if p.refusal = p.set.acl.Check(p.identity, raw); p.refusal != nil {
			return false
		}
		if out := r.resolve(t.key, time.Now(), p.seat); out.err != nil {
			c.Doom(resp.Error(out.err))
		}
	}
	included := r.queriedAfter(t.key, arrived) && !c.Replaced(feature.KeyOf(t.key))
	if included {
		p.rewrite(read.Neutral)
	}
	p.guard(t, dropFragment(t.key))
	p.finish = func(reply []byte, guards [][]byte) []byte {
		if included && read.Amount != nil {
			reply = withAmount(resp.Elements(reply)[0], read.Amount)
		}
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
	if r = r.inForce(key); r.OnWrite != policy.Apply {
		return false
	}
	queried, _ := r.set.queried.GetIfPresent(r.keyID(key))
	return queried.After(moment)
}

// withAmount returns INCREX's reply, in which the amount has the type of the value.
func withAmount(value, amount []byte) []byte {
	return resp.Array([][]byte{value, numberLike(value, amount)})
}

// numberLike encodes a number as a reply of the same type as model.
func numberLike(model, number []byte) []byte {
	if model[0] == '$' {
		return redcon.AppendBulk(nil, number)
	}
	_, isInteger := resp.ParseInt(number)
	if _, err := strconv.ParseFloat(string(number), 64); err != nil || model[0] == ':' && !isInteger {
		return redcon.AppendError(nil, "ERR value is not an integer or out of range")
	}
	return fmt.Appendf(nil, "%c%s\r\n", model[0], number)
}

// foundCached reports whether an increment met a cached key. If not, its guard has removed every trace of it.
func (p *plan) foundCached(t target, reply []byte, guards [][]byte) bool {
	// ZADD XX, and an INCREX that is out of its bounds, create nothing for the guard to find.
	idle := resp.IsNull(reply) || reply[0] == '*' && string(resp.Text(resp.Elements(reply)[1])) == "0"
	return len(guards) == 1 && looksAbsent(guards[0]) && (!idle || t.rule.deadline(t.key) > 0)
}

// apply finishes an increment: if its key was not cached, it waits for the load, and is applied to one that does not include it.
func (p *plan) apply(t target, arrived time.Time, raw []byte, read command.Addition, reply []byte, guards [][]byte) []byte {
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
func (p *plan) fromLoad(t target, read command.Addition, onEmpty []byte, out *outcome) []byte {
	own := p.set.redis.OwnIdentity(p.identity.DB, p.identity.Protocol)
	reply := t.rule.reread(newReader(p.seat, p.identity, 0), own, t.key, read.Result, out)
	switch {
	case reply == nil || resp.IsNull(reply):
		return onEmpty
	case resp.IsError(reply):
		return reply
	case read.Amount != nil:
		if reply = numberLike(resp.Elements(onEmpty)[0], resp.Text(reply)); resp.IsError(reply) {
			return reply
		}
		return withAmount(reply, read.Amount)
	case onEmpty[0] == ':':
		return numberLike(onEmpty, resp.Text(reply))
	}
	return reply
}
