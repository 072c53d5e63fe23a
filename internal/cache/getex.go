package cache

import (
	"bytes"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// getex is a read that also sets a TTL. It may not prolong a read-through entry, or a fill under late_fill_ttl.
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
	} else if len(cmd.Args) > 2 {
		_, renewal := t.rule.aside.Events(p.clientID, t.key, aside.Renews, 0)
		p.closing.add(renewal, false)
	}

	read := &feature.Command{Raw: resp.AppendCommand(nil, p.args...), Args: p.args, Spec: cmd.Spec}
	switch {
	case c.State()&feature.InMulti != 0:
		step := s.readStep(c, read)
		mend := step.After
		step.After = func(reply []byte, guards [][]byte) []byte {
			if reply = p.conclude(outcome{reply, guards, p.runAfter}); mend != nil {
				return mend(reply, guards)
			}
			return reply
		}
		c.Transaction().Queue(step)
	case p.after == nil && p.closing.own == nil && !p.changed:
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
	case resp.IsNull(reply) || h.plan.after == nil && h.plan.closing.own == nil:
		return h.rule.getHook.Replied(call, reply)
	}
	reply = bytes.Clone(reply)
	h.rule.set.tasks.Go(func() {
		_, _ = h.plan.runAfter(), h.plan.closing.run() // If they fail, the entry keeps the life that it has.
		if reply := h.rule.getHook.Replied(call, reply); reply != nil {
			call.Finish(reply)
		}
	})
	return nil
}
