package cache

import (
	"bytes"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// getex is a read that also sets a TTL. A cache-aside rule jitters it only as a part of a fill; a read-through rule only lets it shorten the entry's life.
func (s *ruleset) getex(c feature.Client, cmd *feature.Command) bool {
	if len(cmd.Args) < 2 {
		return false
	}
	t := target{rule: s.match(c.Identity().DB, cmd.Args[1]), key: bytes.Clone(cmd.Args[1])}
	if t.rule == nil {
		return false
	}
	p := s.newPlan(c, cmd)
	if t.rule.through != nil {
		p.shortenAfter(t)
	} else if rest, ok := cmd.Spec.WithoutExpiry(cmd.Args); ok && len(rest) < len(cmd.Args) {
		if e, timed := cmd.Spec.Expiry(cmd.Args); timed {
			life, _ := e.Life(cmd.Args)
			if t.rule.aside.NoteWrite(p.clientID, p.arrived, t.key, aside.Renews, life).Jitters() {
				p.jitter(t, e)
			}
		}
		p.noteLate(t, aside.LateExtend)
	}

	read := &feature.Command{Raw: resp.AppendCommand(nil, p.args...), Args: p.args, Spec: cmd.Spec}
	switch {
	case c.State()&feature.InMulti != 0:
		step := s.readStep(c, read)
		mend := step.After
		step.After = func(reply []byte, guards [][]byte) []byte {
			if reply = p.conclude(reply, guards, p.runAfter); mend != nil {
				return mend(reply, guards)
			}
			return reply
		}
		c.Transaction().Queue(step)
	case p.after == nil && !p.changed:
		return s.read(c, cmd)
	default:
		c.Send(feature.Request{Raw: read.Raw, Hook: getexHook{p, t.rule}, Note: read.Raw, Key: feature.KeyOf(t.key)})
	}
	return true
}

// getexHook limits the TTL after a hit, and treats a miss as GET's.
type getexHook struct {
	plan *plan
	rule *rule
}

func (h getexHook) Replied(call feature.Call, reply []byte) []byte {
	switch {
	case resp.IsError(reply) || !h.rule.covers(h.plan.spec):
		return reply
	case resp.IsNull(reply) || h.plan.after == nil:
		return h.rule.getHook.Replied(call, reply)
	}
	reply = bytes.Clone(reply)
	h.rule.set.tasks.Go(func() {
		_ = h.plan.runAfter() // The entry then keeps the life that its rule gave it.
		if reply := h.rule.getHook.Replied(call, reply); reply != nil {
			call.Finish(reply)
		}
	})
	return nil
}
