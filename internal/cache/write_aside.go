package cache

import (
	"slices"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// addAside plans a write to a cache-aside key. It reports whether the write may change the key's value.
func (p *plan) addAside(c feature.Client, t target, op command.Op) (changes bool) {
	r := t.rule
	e, timed := p.spec.Expiry(p.args)
	timed = timed && op != command.ExpireFields
	if timed && e.Absolute() {
		r.aside.NoteFixedDeadline()
	}
	conditional := p.spec.IfAbsent(p.args)
	// A lock looks like a fill, and shortening its TTL would let a second owner in.
	mayBeLock := conditional && !r.NXIsFill || p.spec.MayRenew(p.args) && r.aside.MayBeLock(t.key)
	deletes := op == command.Delete || op == command.MayDelete || timed && e.Deletes(p.args)

	if op == command.Expire || op == command.Persist {
		if timed {
			p.jitterRenewal(t, e)
		}
		p.noteLate(t, aside.LateExtend)
		return false
	}

	c.Keys().MarkWritten(feature.KeyOf(t.key), !deletes && r.aside.IsHolder(t.key, p.clientID))
	fills := op == command.Replace || op == command.SetFields
	if fills {
		r.aside.NoteStored(t.key, mayBeLock)
	}
	var life, given time.Duration
	if timed {
		given, _ = e.Life(p.args)
	}
	switch {
	case deletes:
		if r.Hold > 0 && p.mayKeepRecord(t) {
			p.before = append(p.before, aside.DeleteCommand(t.key))
		}
		p.noteLate(t, aside.LateDelete)
	case mayBeLock:
	case !fills:
		p.noteLate(t, aside.LateExtend)
	default:
		switch {
		case timed && p.spec.MayRenew(p.args):
			life = p.jitterRenewal(t, e)
		case timed:
			life = given
			if previous, _ := r.aside.NoteStep(t.key, aside.OtherStep, 0); previous != aside.ReadTTL {
				life = p.jitter(t, e)
			}
		case r.TTL > 0:
			p.supplyTTL(t)
		}
		if conditional && r.RefreshAhead > 0 {
			p.answerEarlyNil(t)
		}
		p.noteLate(t, aside.LateFill)
	}

	step, endsLease := aside.OtherStep, false
	if fills && !deletes {
		if !mayBeLock && !p.spec.MayRenew(p.args) {
			step = aside.Stored
		}
		write := aside.Write{Key: t.key, ClientID: p.clientID, MayBeLock: mayBeLock}
		if life > 0 && life != given && !e.Absolute() {
			write.Given = given
		}
		endsLease = p.addFill(c, t, write)
	}
	r.aside.NoteStep(t.key, step, life)
	switch {
	case r.RefreshAhead > 0 && !deletes && (life < 2*r.RefreshAhead || r.LateFillTTL > 0):
		// Only Redis knows whether the entry is left near its end.
		written := aside.WrittenCommand(r.Rule, t.key)
		p.after = append(p.after, written)
		p.onOwn = p.onOwn || !r.allows(p.identity, mayMarkWritten, p.original, written)
	case (r.RefreshAhead > 0 || r.Hold > 0) && !endsLease:
		p.after = append(p.after, resp.Command("DEL", store.Companion(t.key)))
	}
	return true
}

// mayKeepRecord is the topic of the question whether a user may run the scripts that keep the record of outstanding nils.
const mayKeepRecord = "record "

// mayKeepRecord reports whether the client or the proxy may run those scripts, and moves them to the proxy's connection if need be.
func (p *plan) mayKeepRecord(t target) bool {
	may := func(who *upstream.Identity, own []byte) bool {
		examples := func() (plain, extra [][]byte) { return [][]byte{own}, aside.RecordRights(t.key) }
		return p.set.acl.Recall(who, mayKeepRecord+t.rule.Name, examples) == acl.Allowed
	}
	if may(p.identity, p.original) {
		return true
	}
	own := p.ownIdentity()
	allowed := may(&own, p.original)
	p.onOwn = p.onOwn || allowed
	return allowed
}

// addFill has a write of a value answer one of its key's outstanding nils. It reports whether that also ends the lease.
func (p *plan) addFill(c feature.Client, t target, write aside.Write) bool {
	// Only a write that the script runs itself can be taken back before anybody reads it.
	inScript := c.State() == 0 && p.isPlainSet()
	if t.rule.Hold == 0 && (!inScript || write.Given == 0) || !p.mayKeepRecord(t) {
		return false
	}
	if inScript {
		write.Args = p.args
		p.fill = t.rule.aside.NewFill(write)
		return true
	}
	fill := t.rule.aside.NewFill(write)
	p.keptFills = append(p.keptFills, keptFill{fill, len(p.after)})
	p.after = append(p.after, fill.Command)
	return true
}

// keptFill is a fill whose script follows the write, as plan.after[at].
type keptFill struct {
	*aside.Fill
	at int
}

// readFills takes the replies to plan.after.
func (p *plan) readFills(replies [][]byte) {
	for _, fill := range p.keptFills {
		fill.Replied(replies[fill.at])
	}
}

// fillReply returns the client's reply, given that to the write or to the script that ran it.
func (p *plan) fillReply(reply []byte) []byte {
	if p.fill == nil {
		return reply
	}
	if resp.IsError(reply) {
		p.forgetRights()
	}
	return p.fill.Replied(reply)
}

// isPlainSet reports whether the write stores one string, replaces any other, and answers the same from a script.
func (p *plan) isPlainSet() bool {
	const mostArgs = 8
	switch n := len(p.args); p.spec.Name {
	case "set":
		return n >= 3 && n <= mostArgs && p.spec.Option(p.args, "get") == 0 && !p.spec.MayRenew(p.args)
	case "setex", "psetex":
		return n == 4
	case "setnx":
		return n == 3
	}
	return false
}

// jitterRenewal is jitter for a command that may only be giving a key more time, as to a lock, a session or a counter.
// Its TTL is shortened only if it completes a fill that has just been stored.
func (p *plan) jitterRenewal(t target, e command.Expiry) time.Duration {
	life, _ := e.Life(p.args)
	previous, earlier := t.rule.aside.NoteStep(t.key, aside.OtherStep, 0)
	if previous != aside.Stored || aside.SameDeadline(life, earlier) {
		return life
	}
	return p.jitter(t, e)
}

// noteTTLRead is told of a read of a cache-aside key that fetches no value.
func (r *rule) noteTTLRead(spec *command.Spec, key []byte) {
	switch spec.Name {
	case "ttl", "pttl", "expiretime", "pexpiretime":
		r.aside.NoteStep(key, aside.ReadTTL, 0)
	}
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
