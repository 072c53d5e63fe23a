package cache

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Every write under a rule takes the same steps:
//
//	before, opening events ─▶ the write, with its guards and closing events ─▶ after ─▶ conclude ─▶ the client's reply
//
// before and after are commands such as the DEL of a read-through key's lease. Events update cache-aside records, and guard.go explains guards.
// Normally all go in one pipeline on the client's connection. All but the write and its guards go on the proxy's own connection instead
// if the client's user may not run them, or if the client is inside MULTI, where they could abort its transaction.

// outcome is how a write has ended in Redis.
type outcome struct {
	reply  []byte // nil if a transaction did not run, or its reply was lost
	guards [][]byte
	rest   func() error // what has yet to run on the proxy's own connection; may be nil
}

// execute sends the planned write, and sees to it that the client is answered. reads are the keys to load first, inside MULTI.
func (p *plan) execute(c feature.Client, raw []byte, reads inputs) {
	if p.onOwn = p.onOwn || p.unguarded || p.inMulti; p.onOwn {
		p.opening = events{own: append(p.opening.own, p.opening.inline...)}
	}
	if p.unguarded && !p.inMulti {
		p.closing = events{inline: append(p.closing.inline, p.closing.own...)}
	}
	switch {
	case p.inMulti:
		p.queue(c, raw, reads)
	case p.onOwn || p.guards != nil || p.elsewhere != nil || p.finish != nil:
		// This blocks the dispatcher, so the client's later commands wait.
		c.Reply(p.conclude(p.run(c, raw)))
	default:
		request := feature.Request{Commands: p.commands(raw), Hook: p, Writes: feature.AnyKey}
		if len(p.targets) == 1 {
			request.Writes = feature.KeyOf(p.targets[0].key)
		}
		p.related.order(&request)
		c.Send(request)
	}
}

// commands returns all that goes with the write on its connection, outside a client's transaction.
func (p *plan) commands(raw []byte) [][]byte {
	if p.onOwn {
		return p.guarded(raw)
	}
	return slices.Concat(p.before, aside.Commands(p.opening.inline), p.guarded(raw), p.after)
}

// outcomeOf takes the replies to commands.
func (p *plan) outcomeOf(replies [][]byte) (out outcome) {
	sound := true
	if p.onOwn {
		out.rest = p.runAfter
	} else {
		closed := len(replies) - len(p.after)
		sound = resp.FirstError(p.related.essential(replies[:len(p.before)])) == nil && resp.FirstError(replies[closed:]) == nil
		replies = p.opening.take(replies[len(p.before):closed])
	}
	var whole bool
	if out.reply, out.guards, whole = p.unwrap(replies); !sound || !whole && p.guards != nil {
		out.rest = p.repair
	}
	return out
}

// Replied is the hook for a write that was pipelined.
func (p *plan) Replied(call feature.Call, replies []byte) []byte {
	out := p.outcomeOf(resp.Split(replies))
	blocks := out.rest != nil || p.related.pending() || p.opening.own != nil
	if !blocks && (p.closing.own == nil || p.refused(out.reply)) {
		return p.conclude(out)
	}
	out.reply = bytes.Clone(out.reply)
	if blocks {
		p.set.tasks.Go(func() { call.Finish(p.conclude(out)) })
	} else {
		p.closing.start(func(error) { call.Finish(p.conclude(out)) })
	}
	return nil
}

// run sends the write and waits for its outcome.
func (p *plan) run(c feature.Client, raw []byte) outcome {
	do := c.Do
	if p.onOwn {
		if err := p.prepare(c, raw); err != nil {
			p.refusal = err
			return outcome{reply: resp.Error(err)}
		}
	}
	if p.unguarded {
		do = func(commands ...[]byte) [][]byte { return p.set.redis.Do(p.ownIdentity(), commands...) }
	}
	out := p.outcomeOf(do(p.commands(raw)...))
	if p.guards != nil && out.guards == nil && resp.HasCode(out.reply, "OOM") && p.spec.Is(command.Script) {
		// Out of memory, Redis 7.0 queues no command in a transaction, so nothing has run. The script may be one that only deletes, so it is sent alone.
		out.reply = c.Do(raw)[0]
	}
	return out
}

// prepare runs what comes before a write on the proxy's own connection, once Redis has allowed the client the write itself.
func (p *plan) prepare(c feature.Client, raw []byte) error {
	if err := c.Drain(); err != nil {
		return err
	}
	if err := p.set.acl.Check(p.identity, raw); err != nil {
		return err
	}
	// The write would run under the proxy's own user. Redis checks the further keys of a script or SORT only as they run, so the client's rights would not hold.
	if p.unguarded && p.spec.HidesKeys {
		return errUnguarded
	}
	return p.runBefore()
}

// queue adds the write to the client's open transaction.
func (p *plan) queue(c feature.Client, raw []byte, reads inputs) {
	if p.unguarded {
		c.Reply(resp.Error(cmp.Or(p.set.acl.Check(p.identity, raw), errUnguarded)))
		return
	}
	if err := reads.replacedIn(c); err != nil {
		c.Reply(resp.Error(err))
		return
	}
	step := feature.Step{
		Raw:      raw,
		Guards:   p.guards,
		Replaces: p.replaces,
		Before:   p.runBefore,
		After:    func(reply []byte, guards [][]byte) []byte { return p.conclude(outcome{reply, guards, p.runAfter}) },
	}
	if len(reads) > 0 {
		step.Load = func() error { return reads.load(p.clientID, true) }
	}
	c.Transaction().Queue(step)
}

func (p *plan) runBefore() error {
	if replies, err := p.set.db(p.identity.DB).Do(p.before...); resp.FirstError(p.related.essential(replies)) != nil {
		return err
	}
	return p.opening.run()
}

func (p *plan) runAfter() error {
	_, err := p.set.db(p.identity.DB).Do(p.after...)
	return err
}

// repair deletes the read-through keys of a write whose guards or companion commands failed, as when the
// client's rights have just changed. Deleting a cached value is always safe.
func (p *plan) repair() error {
	p.forgetRights()
	var commands [][]byte
	for _, t := range p.targets {
		if t.rule.through != nil {
			commands = append(commands, store.Unlink(t.key)...)
		}
	}
	_, err := p.set.db(p.identity.DB).Do(append(commands, p.after...)...)
	return err
}

// refused reports whether a write was turned down. It must then cause nothing on the proxy's own credentials.
func (p *plan) refused(reply []byte) bool {
	return p.refusal != nil ||
		resp.IsError(reply) && !resp.IsOwnError(reply) && !resp.HasCode(reply, "OOM") && (!p.spec.Is(command.Script) || resp.IsRefusal(reply))
}

// conclude does what must be done between a write's reply and its acknowledgement.
func (p *plan) conclude(out outcome) []byte {
	if p.refused(out.reply) {
		return out.reply
	}
	p.record()
	err := p.opening.run()
	if out.reply != nil {
		_ = p.closing.run() // If this fails, the write stands as it would on plain Redis.
	}
	if out.rest != nil {
		err = cmp.Or(out.rest(), err)
	}
	// Other spellings are invalidated before dependents, which could otherwise be rebuilt from a stale spelling.
	relatedErr := p.concludeRelated(out.reply)
	for _, work := range p.elsewhere {
		if err == nil {
			err = work()
		}
	}
	err = cmp.Or(err, relatedErr)
	p.forget()
	switch {
	case out.reply == nil || resp.IsError(out.reply):
	case err != nil:
		return resp.Errorf("the write was applied, but what it outdates may still be cached: %w", err)
	case p.finish != nil:
		return p.finish(out.reply, out.guards)
	}
	return out.reply
}

// record enters the write in the journal, so that its keys are deleted again if Redis loses it.
func (p *plan) record() {
	for _, t := range p.targets {
		if t.outdated {
			p.set.recovery.Journal.Note(t.rule.DB, t.rule.Rule, t.key)
		}
	}
}

// forget updates what this proxy remembers of the keys.
func (p *plan) forget() {
	for _, t := range p.targets {
		t.rule.forget(t.key)
	}
}
