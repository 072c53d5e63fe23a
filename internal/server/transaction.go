package server

import (
	"slices"
	"strings"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

var execAborted = []byte("-EXECABORT Transaction discarded because of previous errors.\r\n")

// transactions handles a client's WATCH, MULTI and EXEC.
type transactions struct {
	c           *client
	open        *transaction    // in the modes inMulti and multiPending
	execReply   []byte          // if not nil, the next EXEC answers this and runs nothing
	mayUseMulti *upstream.Login // the last login from which Redis accepted a MULTI; its next MULTI need not wait for the reply
}

func (t *transactions) watch() {
	c := t.c
	if len(c.cmd.Args) > 1 && enterDatabase(&c.route) != nil {
		// Redis is too busy to watch the keys, so they count as changed.
		t.execReply = resp.NullArray(c.route.identity.Protocol)
		c.replies.Reply(resp.OK)
		return
	}
	c.route.attach()
	if len(c.cmd.Args) > 1 {
		c.state.set(watch, true)
	}
	c.forward()
}

func (t *transactions) unwatch() {
	reply := exchange(t.c, t.c.cmd.Raw)
	if !resp.IsError(reply) {
		t.end()
	}
	t.c.replies.Reply(reply)
}

func (t *transactions) multi() {
	c, valid := t.c, len(t.c.cmd.Args) == 1 && t.c.state.mode != subscriber
	if valid && enterDatabase(&c.route) != nil {
		c.replies.Reply(resp.OK)
		t.begin(multiPending)
		return
	}
	c.route.attach()
	if valid && t.mayUseMulti != nil && *t.mayUseMulti == c.route.identity.Login {
		c.route.relay(feature.Request{Raw: c.cmd.Raw, Hook: feature.Rewrite(func(reply []byte) []byte {
			if resp.IsError(reply) && !resp.IsOwnError(reply) {
				c.replies.Stop() // The right to MULTI was withdrawn, and the proxy wrongly takes the client to be in a transaction.
			}
			return reply
		})})
		t.begin(inMulti)
		return
	}
	reply := c.route.ask(c.cmd.Raw)
	c.replyToChange(reply)
	if !resp.IsError(reply) {
		t.mayUseMulti = &c.route.identity.Login
		t.begin(inMulti)
	}
}

func (t *transactions) begin(m mode) {
	t.open = &transaction{identity: t.c.route.identity}
	t.c.state.mode = m
}

// end forgets the transaction, if there is one, and the WATCH.
func (t *transactions) end() {
	t.open, t.execReply = nil, nil
	t.c.state.mode, t.c.cmd.Arrived = normal, t.c.readAt
	t.c.state.set(watch, false)
}

// beginLate tries again to send a MULTI that a busy script held up. It reports false if it has answered the current command.
func (t *transactions) beginLate() bool {
	c := t.c
	busy := enterDatabase(&c.route)
	if busy == nil {
		c.route.attach()
		c.state.mode = inMulti
		reply := c.route.ask(resp.Multi)
		if resp.IsError(reply) {
			c.replyAndStop(reply)
		}
		return !resp.IsError(reply)
	}
	switch c.cmd.Spec.Role {
	case command.Reset, command.Quit:
		return true
	case command.Exec:
		t.end()
		c.replies.Reply(redcon.AppendError(nil, "EXECABORT Transaction discarded because of: "+string(resp.Text(busy))))
	case command.Discard:
		t.end()
		c.replies.Reply(resp.OK)
	default:
		c.Reply(busy)
	}
	return false
}

// connectionCommand handles a command inside MULTI that concerns the connection itself.
func (t *transactions) connectionCommand() {
	c := t.c
	switch spec, args := c.cmd.Spec, c.cmd.Args; spec.Role {
	case command.Exec:
		t.exec()
	case command.Discard:
		reply := c.route.ask(c.cmd.Raw)
		if resp.IsError(reply) {
			t.open.failed.Store(true)
		} else {
			t.end()
		}
		c.replies.Reply(reply)
	case command.Multi, command.Watch:
		c.route.relay(feature.Request{Raw: c.cmd.Raw}) // Redis answers an error, and queues nothing.
	case command.Subscribe:
		if len(args) > 2 || len(args) == 1 && strings.Contains(spec.Name, "unsub") {
			c.Reply(resp.Errorf("inside MULTI, %s takes exactly one channel", spec.Name))
			return
		}
		t.open.subscribes = true
		t.queueWithEffect()
	case command.Handshake, command.Stateful, command.Tracking:
		if spec.Name == "select" {
			t.foreseeSelect()
		}
		if upstream.LogsIn(spec, args) {
			t.queueLogin()
		} else {
			t.queueWithEffect()
		}
	case command.Reply, command.ReplConf, command.Sync:
		c.Reply(resp.Errorf("%s inside MULTI would leave EXEC's reply incomplete", spec.Name))
	default:
		c.pass()
	}
}

// foreseeSelect handles a SELECT inside MULTI. It tries the SELECT on another connection, to learn the database in which the
// commands queued next will run, and so the rules that apply to them.
func (t *transactions) foreseeSelect() {
	c := t.c
	if reply, err := c.server.Redis.Handshakes.Try(*c.route.identity, upstream.Labels{}, c.cmd.Raw); err != nil {
		t.FailExec(err)
	} else if resp.HasCode(reply, "BUSY ") {
		t.open.refused = true // The database is unknown, since the script may end before EXEC runs the SELECT.
	} else if !resp.IsError(reply) {
		t.open.identity, _ = afterHandshake(*t.open.identity, upstream.Labels{}, "select", texts(c.cmd.Args))
	}
}

// queueLogin handles AUTH, or HELLO with AUTH, inside MULTI. It first tries the credentials on another connection.
func (t *transactions) queueLogin() {
	c := t.c
	reply := askAsNewClient(c, c.cmd.Raw)
	if resp.IsOwnError(reply) {
		t.execReply = reply
	}
	switch {
	case resp.HasCode(reply, "WRONGPASS"):
		// Redis 8 would leave WRONGPASS out of EXEC's reply, so a harmless HELLO is queued and its result is replaced.
		replaceReply(c, bareHello, func([]byte) []byte { return reply })
	case resp.IsError(reply):
		c.pass()
	default:
		t.queueWithEffect()
	}
}

// queueWithEffect queues a command that changes the connection's state. The change is recorded when EXEC has run it.
func (t *transactions) queueWithEffect() {
	t.open.steps = append(t.open.steps, queuedStep{at: t.open.queued, effect: effectOf(t.c)})
	t.c.pass()
}

// FailExec implements feature.Transaction.
func (t *transactions) FailExec(err error) { t.execReply = resp.Error(err) }

// Replaced implements feature.Transaction.
func (t *transactions) Replaced(key feature.Key) bool { return t.open != nil && t.open.replaced[key] }

func (t *transactions) send(raw []byte, hook feature.Hook) {
	step := feature.Step{Raw: raw}
	if hook != nil {
		step.After = func(reply []byte, _ [][]byte) []byte {
			if reply == nil {
				return nil
			}
			return hook.Replied(nil, reply)
		}
	}
	t.Queue(step)
}

// Queue implements feature.Transaction.
func (t *transactions) Queue(step feature.Step) {
	tx := t.open
	if step.Guards != nil || step.Load != nil || step.Before != nil || step.After != nil {
		tx.steps = append(tx.steps, queuedStep{tx.queued, len(step.Guards), step.Load, step.Before, step.After, nil})
	}
	for _, key := range step.Replaces {
		if tx.replaced == nil {
			tx.replaced = map[feature.Key]bool{}
		}
		tx.replaced[key] = true
	}
	tx.queued += 1 + len(step.Guards)
	t.c.route.relay(feature.Request{Commands: append([][]byte{step.Raw}, step.Guards...), Hook: tx})
}

func (t *transactions) exec() {
	c, tx, failure := t.c, t.open, t.execReply
	t.end()
	if tx.refused {
		failure = execAborted
	}
	if failure == nil && len(tx.steps) == 0 {
		c.pass()
		return
	}

	// Only commands that Redis has accepted from this client may load or invalidate anything.
	c.replies.Drain()
	if failure == nil && !tx.failed.Load() {
		if err := tx.prepare(); err != nil {
			failure = resp.Error(err)
		}
	}
	if failure != nil {
		if resp.IsError(c.route.ask(resp.Discard)) {
			defer c.replies.Stop()
		}
		c.replies.Reply(failure)
		return
	}

	if !slices.ContainsFunc(tx.steps, func(s queuedStep) bool { return s.effect != nil }) {
		// If EXEC's reply is lost, the client must get an error and stay connected. Many libraries answer a close by sending
		// the transaction again.
		c.route.detachIfStateless()
	}
	reply := c.route.ask(c.cmd.Raw)
	switch {
	case tx.failed.Load():
		// Redis has aborted the transaction, and prepare was not called, so no step needs to be concluded.
	case (c.state.has(subscriptions) || tx.subscribes) && messagesIn(reply, tx.subscribes) > 0:
		// Messages among the results have shifted them (see messagesIn), so they cannot be matched to the steps.
		tx.conclude(nil)
		defer c.replies.Stop()
	default:
		reply = tx.conclude(reply)
	}
	c.replies.Reply(reply)
}
