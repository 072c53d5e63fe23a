package cache

import (
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/policy"
)

// addReadThrough applies on_write to one key. It reports whether the write may change the key's value.
func (p *plan) addReadThrough(c feature.Client, t target, op command.Op) (changes bool) {
	r := t.rule
	if op == command.Expire || op == command.Persist {
		p.onlyShorten(t, op)
		return false
	}
	wrongType := p.spec.Type != command.AnyType && p.spec.Type != r.valueType
	// A TTL on a hash's fields would later leave a fragment of the value, so it deletes the key.
	drops := r.OnWrite == policy.Invalidate || wrongType || op == command.ExpireFields || op == command.Unlisted
	if drops || op == command.Replace || op == command.Delete || op == command.MayDelete {
		p.replaces = append(p.replaces, feature.KeyOf(t.key))
	}
	switch {
	case op == command.Increment && !wrongType:
		if !p.addIncrement(c, t) {
			return true
		}
	case op == command.RunScript && !drops:
		p.guardScript(c, t)
	case op == command.Delete:
	case !p.spec.Is(command.Grows|command.Script|command.Opaque) && op != command.Replace && op != command.Unlisted:
		// It can only shrink the key, so it needs no guard and works while Redis is out of memory.
		if drops {
			p.after = append(p.after, dropKey(t.key))
		}
	case drops:
		p.guard(t, dropKey(t.key))
	case op == command.Replace:
		p.storeWhole(t)
	default:
		p.guard(t, dropFragment(t.key))
	}
	void := resp.Command("DEL", store.Companion(t.key))
	p.before, p.after = append(p.before, void), append(p.after, void)
	return true
}

// storeWhole gives a stored value the rule's TTL if it brings none.
func (p *plan) storeWhole(t target) {
	r := t.rule
	e, timed := p.spec.Expiry(p.args)
	switch {
	case !timed:
		p.supplyTTL(t)
	case r.StaleFor > 0:
		if life, ok := e.Life(p.args); ok && life > 0 {
			p.prolong(t, e, life+r.StaleFor)
		}
	}
}

func (p *plan) supplyTTL(t target) {
	if p.spec.TakesTTL(p.args) {
		p.rewrite(append(slices.Clip(p.args), []byte("PX"), []byte(resp.Millis(t.rule.EntryLife()))))
	} else {
		p.after = append(p.after, expire(t.key, t.rule.EntryLife(), "NX"))
	}
}

// prolong lengthens the life that the command gives one key. To keep milliseconds it may rename the command, as SETEX to PSETEX, if the user may run that.
func (p *plan) prolong(t target, e command.Expiry, life time.Duration) {
	if p.spec.SharesTTL() {
		// The other keys may fall under other rules, or under none.
		if !p.spec.IfAbsent(p.args) && !p.spec.MayRenew(p.args) {
			p.after = append(p.after, expire(t.key, life, "GT"))
		}
		return
	}
	args := e.With(p.args, life, true)
	if e.Renames() && !t.rule.allows(p.identity, string(args[0]), p.original, resp.AppendCommand(nil, args...)) {
		args = e.With(p.args, life, false)
	}
	p.rewrite(args)
}

// onlyShorten rewrites PERSIST and the EXPIRE family so that they cannot make an entry outlive its rule.
func (p *plan) onlyShorten(t target, op command.Op) {
	switch {
	case op == command.Persist:
		if len(p.args) == 2 {
			// Every entry has a TTL, so PEXPIRE NX changes nothing and answers 0.
			args, _ := resp.Args(expire(t.key, t.rule.EntryLife(), "NX"), nil)
			p.rewrite(args)
		}
	case len(p.args) < 3 || p.spec.Option(p.args, "nx") != 0:
	case p.spec.Option(p.args, "gt") != 0:
		p.rewrite(append(p.args[:3:3], []byte("NX")))
	default:
		p.rewrite(append(slices.Clip(p.args), []byte("LT")))
	}
}

// shortenAfter takes the TTL out of a GETEX or an INCREX, and has it applied afterwards only if it is shorter than the entry's.
// It reports false, and does nothing, if Redis may refuse the TTL.
func (p *plan) shortenAfter(t target) bool {
	rest, ok := p.spec.WithoutExpiry(p.args)
	if !ok || len(rest) == len(p.args) {
		return ok
	}
	// With ENX the TTL is only for a key that has none, and every entry has one.
	e, _ := p.spec.Expiry(p.args)
	if life, ok := e.Life(p.args); ok && p.spec.Option(p.args, "enx") == 0 {
		p.after = append(p.after, expire(t.key, life, "LT"))
	}
	p.rewrite(rest)
	return true
}
