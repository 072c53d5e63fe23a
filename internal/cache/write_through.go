package cache

import (
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/policy"
)

// addReadThrough applies on_write to one key. It reports whether the write may change the key's value.
func (p *plan) addReadThrough(c feature.Client, t target, access command.Access) (changes bool) {
	r, name := t.rule, p.spec.Name
	if p.onlyShortens(t) {
		return false
	}
	invalidate := r.OnWrite == policy.Invalidate
	wrongType := p.spec.Type != command.AnyType && p.spec.Type != r.valueType

	if invalidate || wrongType || access == command.Removes || isWhole(name, access) || name == "getdel" || isExpireCommand(name) {
		p.replaces = append(p.replaces, feature.KeyOf(t.key))
	}
	switch read := incrementRead(name, p.args); {
	case read != nil && !wrongType:
		if !p.addIncrement(c, t, read) {
			return true
		}
	case p.spec.Is(command.Script) && !invalidate:
		p.guardScript(c, t)
	case access == command.Removes:
	case !p.spec.Is(command.Grows|command.Script|command.Opaque) && access != command.Overwrites:
		// It can only shrink the key, so it needs no guard and works while Redis is out of memory.
		if invalidate || givesFieldsTTLs(name) {
			p.after = append(p.after, dropKey(t.key))
		}
	case (invalidate || wrongType || givesFieldsTTLs(name)) && !p.spec.Is(command.Opaque):
		p.guard(t, dropKey(t.key))
	case isWhole(name, access):
		p.storeWhole(t)
	default:
		p.guard(t, dropFragment(t.key))
	}
	void := resp.Command("DEL", companion(t.key))
	p.before, p.after = append(p.before, void), append(p.after, void)
	return true
}

func isWhole(name string, access command.Access) bool {
	return access == command.Overwrites || name == "set" || name == "getset" || name == "setex" || name == "psetex" || name == "setnx"
}

// givesFieldsTTLs reports whether a command can make a hash lose fields later, which would leave a fragment.
func givesFieldsTTLs(name string) bool {
	return strings.HasPrefix(name, "hexpire") || strings.HasPrefix(name, "hpexpire") || name == "hsetex" || name == "hgetex"
}

// storeWhole gives a stored value the rule's TTL if it brings none.
func (p *plan) storeWhole(t target) {
	r := t.rule
	e, timed := findExpiry(p.spec.Name, p.args)
	switch {
	case !timed:
		p.supplyTTL(t)
	case r.StaleFor > 0:
		if life, ok := e.life(p.args); ok && life > 0 {
			p.retime(t, e, life+r.StaleFor)
		}
	}
}

func (p *plan) supplyTTL(t target) {
	if p.spec.Name == "set" && len(p.args) >= 3 && option("set", p.args, "keepttl") == 0 {
		p.rewrite(append(slices.Clip(p.args), []byte("PX"), []byte(milliseconds(t.rule.entryTTL()))))
	} else {
		p.after = append(p.after, t.rule.ensureTTL(t.key))
	}
}

// retime changes the TTL that the command gives. For milliseconds it may need another command, if the user is allowed that.
func (p *plan) retime(t target, e expiry, life time.Duration) {
	args := e.with(p.args, life, true)
	if e.word == 0 && e.unit != time.Millisecond && !t.rule.allows(p.identity, e.precise, resp.AppendCommand(nil, args...)) {
		args = e.with(p.args, life, false)
	}
	p.rewrite(args)
}

// onlyShortens rewrites PERSIST and the EXPIRE family so that they cannot make
// an entry outlive its rule. It reports false for any other write, and for one of them that deletes.
func (p *plan) onlyShortens(t target) bool {
	name := p.spec.Name
	if name == "persist" {
		if len(p.args) == 2 {
			// An entry has a TTL, so this too answers that nothing changed.
			args, _ := resp.Args(t.rule.ensureTTL(t.key), nil)
			p.rewrite(args)
		}
		return true
	}
	if e, _ := findExpiry(name, p.args); !isExpireCommand(name) || e.deletes(p.args) {
		return false
	}
	switch {
	case len(p.args) < 3 || option(name, p.args, "nx") != 0:
	case option(name, p.args, "gt") != 0:
		p.rewrite(append(p.args[:3:3], []byte("NX")))
	default:
		p.rewrite(append(slices.Clip(p.args), []byte("LT")))
	}
	return true
}
