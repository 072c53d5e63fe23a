package cache

import (
	"slices"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// addAside plans a write to a cache-aside key. It reports whether the write may change the key's value.
func (p *plan) addAside(c feature.Client, t target, op command.Op) (changes bool) {
	r := t.rule
	e, timed := p.spec.Expiry(p.args)
	timed = timed && op != command.ExpireFields
	var given, life time.Duration
	if timed {
		given, _ = e.Life(p.args)
		if e.Absolute() {
			r.aside.NoteFixedDeadline()
		}
	}
	deletes := op == command.Delete || op == command.MayDelete || timed && e.Deletes(p.args)
	effect := p.effectOn(t, op, deletes)
	write := r.aside.NoteWrite(p.clientID, p.arrived, t.key, effect, given)
	if timed && write.Jitters() {
		life = p.jitter(t, e)
	}
	if op == command.Expire || op == command.Persist {
		p.noteLate(t, aside.LateExtend)
		return false
	}
	c.Keys().MarkWritten(feature.KeyOf(t.key), write.Fills())

	switch {
	case deletes:
		p.noteLate(t, aside.LateDelete)
	case effect == aside.Locks:
	case op != command.Replace && op != command.SetFields:
		p.noteLate(t, aside.LateExtend)
	default:
		if !timed && r.TTL > 0 {
			p.supplyTTL(t)
		}
		if p.spec.IfAbsent(p.args) {
			p.answerEarlyNil(t)
		}
		p.noteLate(t, aside.LateFill)
	}
	switch effect {
	case aside.Deletes:
		p.addTaint(t, write)
	case aside.Stores, aside.Locks, aside.Runs:
		f := fill{key: t.key, write: write}
		if life > 0 && !e.Absolute() {
			f.given, f.jittered = given, life
		}
		p.addFill(c, t, f, effect)
	default:
	}
	return true
}

func (p *plan) effectOn(t target, op command.Op, deletes bool) aside.Effect {
	stores, renews := op == command.Replace || op == command.SetFields, p.spec.MayRenew(p.args)
	switch {
	case deletes:
		return aside.Deletes
	// A lock looks like a fill, and shortening its TTL would let a second owner in.
	case stores && (p.spec.IfAbsent(p.args) && !t.rule.NXIsFill || renews && t.rule.aside.MayBeLock(t.key)):
		return aside.Locks
	case renews || op == command.Persist:
		return aside.Renews
	case stores:
		return aside.Stores
	case op == command.RunScript:
		return aside.Runs
	case !p.spec.Is(command.Grows):
		return aside.Deletes // It removes a part of the value, as HDEL does.
	}
	return aside.Changes
}

// jitter shortens the TTL that the command gives, and returns it. It returns 0 if that is no life at all.
func (p *plan) jitter(t target, e command.Expiry) time.Duration {
	life, ok := e.Life(p.args)
	if !ok || life <= 0 {
		return 0
	}
	shorter := t.rule.ShortenTTL(life)
	if shorter != life {
		p.retime(t, e, life, shorter)
	}
	return shorter
}

// answerEarlyNil lets the first NX fill after an early nil replace the entry, which its application takes to be gone.
func (p *plan) answerEarlyNil(t target) {
	var plain [][]byte
	var stored []byte // the reply that says so, if it is not the plain write's
	switch at := p.spec.Option(p.args, "nx"); {
	case at != 0 && p.spec.Option(p.args, "xx") == 0 && countKeys(p.spec, p.args) == 1:
		plain = slices.Delete(slices.Clone(p.args), at, at+1)
		if p.spec.Option(p.args, "get") != 0 {
			stored = resp.Null(p.identity.Protocol)
		}
	case at == 0 && p.spec.Op() == command.Replace && len(p.args) == 3:
		plain, stored = [][]byte{[]byte("SET"), p.args[1], p.args[2]}, redcon.AppendInt(nil, 1)
	default:
		return
	}
	if !t.rule.allows(p.identity, "SET", p.original, resp.Command("SET", string(t.key), "")) || !t.rule.aside.ClaimsEarlyNil(t.key) {
		return
	}
	if p.rewrite(plain); stored != nil {
		p.finish = func([]byte, [][]byte) []byte { return stored }
	}
}

// noteLate keeps late_fill_ttl's record. A delete goes into it first, so that no fill can come between the two.
func (p *plan) noteLate(t target, event aside.LateEvent) {
	switch {
	case t.rule.LateFillTTL == 0:
		return
	case event == aside.LateDelete:
		p.before = append(p.before, aside.LateCommand(t.rule.Rule, event, t.key))
	default:
		p.after = append(p.after, aside.LateCommand(t.rule.Rule, event, t.key))
	}
	p.onOwn = true
}
