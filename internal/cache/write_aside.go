package cache

import (
	"slices"
	"sync/atomic"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// addAside plans a write to a cache-aside key. It reports whether the write may change the key's value.
func (p *plan) addAside(c feature.Client, t target, access command.Access) (changes bool) {
	r, name := t.rule, p.spec.Name
	e, timed := findExpiry(name, p.args)
	conditional := name == "setnx" || name == "msetnx" || option(name, p.args, "nx") != 0
	// A lock looks like a fill, and shortening its TTL would let a second owner in.
	mayBeLock := conditional && !r.NXIsFill
	deletes := access == command.Removes || name == "getdel" || timed && e.deletes(p.args) ||
		access == command.Updates && (name == "rename" || name == "renamenx" || name == "move")

	if (isExpireCommand(name) || name == "persist") && !deletes {
		if timed && !mayBeLock && !r.set.locks.has(t.key) {
			p.jitter(t, e)
		}
		p.noteLate(t, lateExtend)
		return false
	}

	c.Overtake(feature.KeyOf(t.key), r.holds.isHolder(t.key, p.seat))
	fills := isWhole(name, access) || name == "hset" || name == "hmset"
	if fills {
		r.set.locks.set(t.key, mayBeLock)
	}
	switch {
	case deletes:
		p.noteLate(t, lateDelete)
	case mayBeLock:
	case !fills:
		p.noteLate(t, lateExtend)
	default:
		if timed {
			p.jitter(t, e)
		} else if r.TTL > 0 {
			p.supplyTTL(t)
		}
		if conditional && r.RefreshAhead > 0 && name != "msetnx" && r.claimEarlyNil(t.key) {
			p.dropNX()
		}
		p.noteLate(t, lateFill)
	}
	if r.Hold > 0 || r.RefreshAhead > 0 {
		p.after = append(p.after, resp.Command("DEL", companion(t.key)))
	}
	return true
}

func (p *plan) jitter(t target, e expiry) {
	if life, ok := e.life(p.args); ok && life > 0 {
		if shorter := t.rule.ShortenTTL(life); shorter != life {
			p.retime(t, e, shorter)
		}
	}
}

// dropNX lets the fill that answers an early nil replace the entry, which its application takes to be gone.
func (p *plan) dropNX() {
	if at := option(p.spec.Name, p.args, "nx"); at != 0 {
		p.rewrite(slices.Delete(slices.Clone(p.args), at, at+1))
	} else if len(p.args) == 3 {
		p.rewrite([][]byte{[]byte("SET"), p.args[1], p.args[2]})
		p.finish = func([]byte, [][]byte) []byte { return redcon.AppendInt(nil, 1) }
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
