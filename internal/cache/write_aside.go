package cache

import (
	"cmp"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
)

// addAside plans a write to a cache-aside key, which is sent as the client wrote it. It reports whether the write may change the key's value.
func (p *plan) addAside(c feature.Client, t target, op command.Op) (changes bool) {
	r, renews := t.rule, op == command.Expire || op == command.Persist
	var life time.Duration
	e, timed := p.spec.Expiry(p.args)
	if timed = timed && op != command.ExpireFields; timed {
		life, _ = e.Life(p.args)
	}
	effect, matters := p.effect(op, timed && e.Deletes(p.args))
	if !renews {
		c.Keys().MarkWritten(feature.KeyOf(t.key), effect != aside.Deletes && r.aside.Fills(p.clientID, t.key))
	}
	if matters {
		before, after := r.aside.Events(p.clientID, t.key, effect, life)
		p.addEvents(t, before, after)
		if after != nil && effect != aside.Renews && r.aside.MayDrop() {
			p.encloseEvents(c, t)
		}
	}
	return !renews
}

// effect classifies a write. matters is false for one that neither fills nor deletes, such as an increment.
func (p *plan) effect(op command.Op, expired bool) (_ aside.Effect, matters bool) {
	switch {
	case op == command.Delete || op == command.MayDelete || expired:
		return aside.Deletes, true
	case op == command.Expire || op == command.Persist:
		return aside.Renews, true
	case op == command.RunScript:
		return aside.Runs, true
	case op != command.Replace && op != command.SetFields:
		return aside.Deletes, !p.spec.Is(command.Grows) // It removes a part of the value, as HDEL does.
	case p.spec.IfAbsent(p.args):
		return aside.Adds, true
	case op == command.SetFields || p.spec.MayRenew(p.args) || p.spec.Option(p.args, "keepttl") != 0:
		return aside.Updates, true
	}
	return aside.Replaces, true
}

// addEvents puts the events on the client's connection if their order among its commands matters and its user may run them.
// Otherwise they go on the proxy's own connection.
func (p *plan) addEvents(t target, before, after *aside.Event) {
	if before == nil && after == nil {
		return
	}
	inline := t.rule.aside.Alters() && !p.inMulti && t.rule.mayKeepRecord(p.identity, p.original, t.key)
	p.opening.add(before, inline)
	p.closing.add(after, inline)
	p.onOwn = p.onOwn || before != nil && !inline
}

// encloseEvents puts a fill and its event in one transaction where it can, so that nobody reads a value that is then dropped.
func (p *plan) encloseEvents(c feature.Client, t target) {
	if p.enclosed || c.State() != 0 || p.spec.Type != command.String || !p.inOneSlot() {
		return
	}
	if own := p.ownIdentity(); p.closing.inline != nil {
		p.enclosed = true
	} else if t.rule.mayKeepRecord(&own, p.original, t.key) {
		p.enclosed, p.unguarded = true, true
	}
}

func (p *plan) inOneSlot() bool {
	if !p.set.redis.Clustered() {
		return true
	}
	slot := -1
	for at := range p.spec.Keys(p.args) {
		if slot >= 0 && slot != command.Slot(p.args[at]) {
			return false
		}
		slot = command.Slot(p.args[at])
	}
	return true
}

// events are the events of a write's cache-aside keys that go before it, or those that go after it.
type events struct {
	inline []*aside.Event // go with the write
	own    []*aside.Event // have yet to run on the proxy's own connection
}

func (es *events) add(e *aside.Event, inline bool) {
	if e != nil && inline {
		es.inline = append(es.inline, e)
	} else if e != nil {
		es.own = append(es.own, e)
	}
}

// take is given replies that start with those to the inline events, and returns the others.
// What Redis has refused, as when it does not know the script, is left to the proxy's own connection.
func (es *events) take(replies [][]byte) (rest [][]byte) {
	refused, rest := aside.Ran(es.inline, replies)
	es.own = append(es.own, refused...)
	return rest
}

// start runs the events in own, which must not be empty. It does not block, and neither may done.
func (es *events) start(done func(error)) {
	own := es.own
	es.own = nil
	var left atomic.Int32
	var failure atomic.Pointer[error]
	left.Store(int32(len(own))) //nolint:gosec // A command has fewer keys.
	one := func(err error) {
		if err != nil {
			failure.Store(&err)
		}
		if left.Add(-1) == 0 {
			done(*cmp.Or(failure.Load(), &err))
		}
	}
	for _, e := range own {
		e.Start(one)
	}
}

func (es *events) run() error {
	if es.own == nil {
		return nil
	}
	result := make(chan error, 1)
	es.start(func(err error) { result <- err })
	return <-result
}
