package cache

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// addAside plans a write to a cache-aside key. It reports whether the write may change the key's value.
func (p *plan) addAside(c feature.Client, t target, op command.Op) (changes bool) {
	r := t.rule
	e, timed := p.spec.Expiry(p.args)
	timed = timed && op != command.ExpireFields
	if timed && e.Absolute() {
		r.fixedDeadlines.Store(true)
	}
	conditional := p.spec.IfAbsent(p.args)
	// A lock looks like a fill, and shortening its TTL would let a second owner in.
	mayBeLock := conditional && !r.NXIsFill || p.spec.MayRenew(p.args) && r.set.locks.has(t.key)
	deletes := op == command.Delete || op == command.MayDelete || timed && e.Deletes(p.args)

	if op == command.Expire || op == command.Persist {
		if timed && !mayBeLock {
			p.jitter(t, e)
		}
		p.noteLate(t, lateExtend)
		return false
	}

	c.Overtake(feature.KeyOf(t.key), !deletes && r.holds.isHolder(t.key, p.seat))
	fills := op == command.Replace || op == command.SetFields
	if fills {
		r.set.locks.set(t.key, mayBeLock)
	}
	var life time.Duration
	switch {
	case deletes:
		p.noteLate(t, lateDelete)
	case mayBeLock:
	case !fills:
		p.noteLate(t, lateExtend)
	default:
		if timed {
			life = p.jitter(t, e)
		} else if r.TTL > 0 {
			p.supplyTTL(t)
		}
		if conditional && r.RefreshAhead > 0 {
			p.answerEarlyNil(t)
		}
		p.noteLate(t, lateFill)
	}
	switch {
	case r.RefreshAhead > 0 && !deletes && (life < 2*r.RefreshAhead || r.LateFillTTL > 0):
		// Only Redis knows whether the entry is left near its end.
		written := resp.Command("EVAL", writtenLua, "1", string(t.key), companion(t.key), milliseconds(r.RefreshAhead))
		p.after = append(p.after, written)
		p.onOwn = p.onOwn || !p.allows(r, mayMarkWritten, written)
	case r.RefreshAhead > 0 || r.Hold > 0:
		p.after = append(p.after, resp.Command("DEL", companion(t.key)))
	}
	return true
}

// probeDeadline reads when a key that is being deleted would expire, which tells this value from any later one.
// That fails where the application gives deadlines itself, since it may give one twice.
func (p *plan) probeDeadline(t target) {
	if t.rule.fixedDeadlines.Load() || p.set.locks.has(t.key) {
		return
	}
	if probe := resp.Command("PEXPIRETIME", string(t.key)); p.onOwn || p.allows(t.rule, mayReadDeadline, probe) {
		p.outdated, p.before = append(p.outdated, outdated{target: t, probe: len(p.before)}), append(p.before, probe)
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
	if !p.allows(t.rule, maySet, resp.Command("SET", string(t.key), "")) {
		return
	}
	if state, _ := t.rule.askForLease(leaseClaim, t.key); state != granted {
		return
	}
	if p.rewrite(plain); stored != nil {
		p.finish = func([]byte, [][]byte) []byte { return stored }
	}
}

// noteLate keeps late_fill_ttl's record. A delete goes into it first, so that no fill can come between the two.
func (p *plan) noteLate(t target, event string) {
	switch {
	case t.rule.LateFillTTL == 0:
		return
	case event == lateDelete:
		p.before = append(p.before, t.rule.lateCommand(event, t.key))
	default:
		p.after = append(p.after, t.rule.lateCommand(event, t.key))
	}
	p.onOwn = true
}

// recentKeys is a set that forgets a key when another takes its place.
type recentKeys [4096]atomic.Uint64

func (k *recentKeys) place(key []byte) (*atomic.Uint64, uint64) {
	hash := uint64(feature.KeyOf(key))
	return &k[hash>>1%uint64(len(k))], hash
}

func (k *recentKeys) has(key []byte) bool {
	place, hash := k.place(key)
	return place.Load() == hash
}

func (k *recentKeys) set(key []byte, member bool) {
	if place, hash := k.place(key); member {
		place.Store(hash)
	} else {
		place.CompareAndSwap(hash, 0)
	}
}
