package cache

import (
	"fmt"
	"strconv"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/cache/readthrough"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/policy"
)

// increment is a planned increment of one read-through key.
type increment struct {
	command.Addition
	target
	plan *plan
}

// addIncrement plans an increment, and reports whether it voids a running load.
// Under apply it does not, or a busy leaderboard would never be rebuilt.
func (p *plan) addIncrement(c feature.Client, t target) (voids bool) {
	r, inc := t.rule, increment{p.spec.Addition(p.args), t, p}
	switch {
	case r.OnWrite == policy.Store:
		if p.refusal = p.set.acl.Check(p.identity, p.original); p.refusal == nil {
			p.refusal = fmt.Errorf("%s on a read-through key needs on_write: apply in the rule %s", p.spec.Name, r.Name)
		}
		return false
	case r.OnWrite == policy.Invalidate || !p.shortenAfter(t):
		p.guard(t, dropKey(t.key))
		p.finish = func(reply []byte, _ [][]byte) []byte {
			loader, _ := r.loader(t.key)
			return inc.fromLoad(reply, loader.Resolve(t.key, r.Now(), p.clientID))
		}
		return true
	}
	raw, arrived, replaced := resp.AppendCommand(nil, p.args...), p.arrived, c.Transaction().Replaced(feature.KeyOf(t.key))
	if p.inMulti && !replaced && r.deadline(t.key) < 0 {
		// An increment cannot be sent again after EXEC, out of its order. So the key is loaded first.
		if p.refusal = p.set.acl.Check(p.identity, raw); p.refusal != nil {
			return false
		}
		if out := r.through.Resolve(t.key, r.Now(), p.clientID); out.Err != nil {
			c.Transaction().FailExec(out.Err)
		}
	}
	included := !replaced && r.through.Includes(t.key, arrived)
	if included {
		p.rewrite(inc.Neutral)
	}
	p.guard(t, dropFragment(t.key))
	p.finish = func(reply []byte, guards [][]byte) []byte {
		if included && inc.Amount != nil {
			reply = withAmount(resp.Elements(reply)[0], inc.Amount)
		}
		if inc.metCachedKey(reply, guards) {
			return reply
		} else if p.inMulti {
			return inc.fromLoad(reply, r.through.Query(t.key))
		}
		return inc.afterLoad(arrived, raw, reply)
	}
	return false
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

// metCachedKey reports whether the key was there. If not, the guard has removed every trace of the increment.
func (inc increment) metCachedKey(reply []byte, guards [][]byte) bool {
	// ZADD XX, and an INCREX that is out of its bounds, create nothing for the guard to find.
	idle := resp.IsNull(reply) || reply[0] == '*' && string(resp.Text(resp.Elements(reply)[1])) == "0"
	return len(guards) == 1 && looksAbsent(guards[0]) && (!idle || inc.rule.deadline(inc.key) > 0)
}

// afterLoad waits for the key's load, and applies the increment to the loaded entry unless the load includes it.
func (inc increment) afterLoad(arrived time.Time, raw, reply []byte) []byte {
	p, as := inc.plan, *inc.plan.identity
	if p.unguarded {
		as = p.ownIdentity()
	}
	loader, _ := inc.rule.loader(inc.key)
	out := loader.Increment(inc.key, arrived, p.clientID, func() bool {
		var guards [][]byte
		reply, guards, _ = p.unwrap(p.set.redis.Do(as, p.guarded(raw)...))
		return resp.IsError(reply) || inc.metCachedKey(reply, guards)
	})
	if out != nil {
		return inc.fromLoad(reply, out)
	}
	p.record()
	p.forget()
	return reply
}

// fromLoad answers with the value that the source has. onEmpty is the increment's reply for a key that is not there.
func (inc increment) fromLoad(onEmpty []byte, out *readthrough.Outcome) []byte {
	p := inc.plan
	reply := inc.rule.reread(newRequester(p.clientID, p.identity, 0), p.ownIdentity(), inc.key, inc.Result, out)
	switch {
	case reply == nil || resp.IsNull(reply):
		return onEmpty
	case resp.IsError(reply):
		return reply
	case inc.Amount != nil:
		if reply = numberLike(resp.Elements(onEmpty)[0], resp.Text(reply)); resp.IsError(reply) {
			return reply
		}
		return withAmount(reply, inc.Amount)
	case onEmpty[0] == ':':
		return numberLike(onEmpty, resp.Text(reply))
	}
	return reply
}
