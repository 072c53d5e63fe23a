package proxy

import (
	"bytes"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// parallelSteps bounds how many steps of one transaction load or invalidate at once.
const parallelSteps = 128

var (
	multiCommand   = resp.Command("MULTI")
	execCommand    = resp.Command("EXEC")
	discardCommand = resp.Command("DISCARD")
	execAborted    = []byte("-EXECABORT Transaction discarded because of previous errors.\r\n")
)

// transaction follows a MULTI that is open on the private connection. Redis
// does the queueing; this keeps only the steps that need more than relaying.
type transaction struct {
	identity   *upstream.Identity // as it will be at this point of EXEC
	queued     int                // commands that Redis has been sent, guards included
	steps      []queuedStep
	subscribes bool
	late       bool // Redis was busy, and has yet to be sent MULTI
	began      time.Time
	replaced   map[feature.Key]bool
	refused    bool        // the proxy has turned a command down
	failed     atomic.Bool // Redis has
}

type queuedStep struct {
	at, guards   int // its place in EXEC's reply, and how many elements behind it are hidden
	load, before func() []byte
	after        func(reply []byte, guards [][]byte) []byte
	effect       func(reply []byte) // on the connection's state; runs on the dispatcher
}

func (c *client) multi() {
	if len(c.cmd.Args) == 1 && c.awaitDatabase() != nil {
		c.answer(resp.OK)
		c.tx = &transaction{identity: c.identity, began: c.Arrived(), late: true}
		return
	}
	c.attach()
	if c.multiWorks && !c.listening && len(c.cmd.Args) == 1 {
		c.Relay(feature.Request{Raw: c.cmd.Raw, Hook: mustSucceed{c}})
	} else {
		reply := c.ask(c.cmd.Raw)
		c.answer(reply)
		if resp.IsOwnError(reply) {
			// What the client has pipelined behind MULTI must not run on its own.
			c.stop()
		}
		if resp.IsError(reply) {
			return
		}
	}
	c.multiWorks, c.tx = true, &transaction{identity: c.identity, began: c.Arrived()}
}

// mustSucceed is the hook for a MULTI whose reply the dispatcher did not wait
// for. If Redis refuses it after all, our picture of the connection is wrong.
type mustSucceed struct{ client *client }

func (m mustSucceed) Replied(_ feature.Call, reply []byte) []byte {
	if resp.IsError(reply) && !resp.IsOwnError(reply) {
		m.client.stop()
	}
	return reply
}

func (c *client) followInMulti() {
	switch args := c.cmd.Args; c.cmd.Spec.Role {
	case command.Exec:
		c.exec()
	case command.Discard:
		reply := c.ask(c.cmd.Raw)
		if resp.IsError(reply) {
			c.tx.failed.Store(true)
		} else {
			c.endTransaction()
		}
		c.answer(reply)
	case command.Multi, command.Watch:
		c.Relay(feature.Request{Raw: c.cmd.Raw}) // Redis answers an error, and queues nothing.
	case command.Subscribe:
		if len(args) > 2 || len(args) == 1 && strings.Contains(c.cmd.Spec.Name, "unsub") {
			c.Reply(resp.Errorf("inside MULTI, %s takes exactly one channel", c.cmd.Spec.Name))
			return
		}
		c.tx.subscribes = true
		c.queueWithEffect()
	case command.Handshake, command.Stateful, command.Tracking:
		if c.cmd.Spec.Name == "select" {
			c.foreseeSelect()
		}
		if upstream.LogsIn(c.cmd.Spec, args) {
			reply := c.askAsNewClient(c.cmd.Raw)
			if resp.IsOwnError(reply) {
				c.doom = reply
			}
			if resp.HasCode(reply, "WRONGPASS") {
				// Redis 8 would leave its result out of EXEC's reply.
				c.replace(resp.Command("HELLO"), func([]byte) []byte { return reply })
				return
			}
			if resp.IsError(reply) {
				c.pass()
				return
			}
		}
		c.queueWithEffect()
	case command.Reply, command.ReplConf, command.Sync:
		c.Reply(resp.Errorf("%s inside MULTI would leave EXEC's reply incomplete", c.cmd.Spec.Name))
	default:
		c.pass()
	}
}

// foreseeSelect finds the database that the commands queued next will run in, so that its rules apply to them.
func (c *client) foreseeSelect() {
	if reply, err := c.proxy.redis.Handshakes().Try(*c.identity, upstream.Labels{}, c.cmd.Raw); err != nil {
		c.doom = resp.Error(err)
	} else if !resp.IsError(reply) {
		next := *c.tx.identity
		next.DB, _ = strconv.Atoi(string(c.cmd.Args[1]))
		c.tx.identity = &next
	}
}

func (c *client) queueWithEffect() {
	c.tx.steps = append(c.tx.steps, queuedStep{at: c.tx.queued, effect: c.effect()})
	c.pass()
}

// Queue implements feature.Client.
func (c *client) Queue(step feature.Step) {
	tx, raw := c.tx, step.Raw
	if len(step.Guards) > 0 {
		raw = bytes.Join(append([][]byte{raw}, step.Guards...), nil)
	}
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
	c.Relay(feature.Request{Raw: raw, Extra: len(step.Guards), Hook: tx})
}

// Replied is the hook for queued commands.
func (tx *transaction) Replied(_ feature.Call, replies []byte) []byte {
	first, _ := resp.Cut(replies)
	for reply := []byte(nil); len(replies) > 0; {
		if reply, replies = resp.Cut(replies); resp.IsError(reply) {
			tx.failed.Store(true)
			return reply
		}
	}
	return first
}

// Replaced implements feature.Client.
func (c *client) Replaced(key feature.Key) bool { return c.tx != nil && c.tx.replaced[key] }

// Doom implements feature.Client.
func (c *client) Doom(reply []byte) { c.doom = reply }

func (c *client) endTransaction() {
	c.tx, c.watching, c.doom = nil, false, nil
}

func (c *client) exec() {
	tx, failure := c.tx, c.doom
	c.endTransaction()
	if tx.refused {
		failure = execAborted
	}
	if failure == nil && len(tx.steps) == 0 {
		c.pass()
		return
	}

	// Only commands that Redis has accepted from this client may load or invalidate anything.
	c.drain()
	if failure == nil && !tx.failed.Load() {
		failure = tx.prepare()
	}
	if failure != nil {
		if resp.IsError(c.ask(discardCommand)) {
			defer c.stop()
		}
		c.answer(failure)
		return
	}

	if !slices.ContainsFunc(tx.steps, func(s queuedStep) bool { return s.effect != nil }) {
		// If EXEC's reply is lost, the client must get an error and not a close, which would make it send all again.
		c.detachIfStateless()
	}
	reply := c.ask(c.cmd.Raw)
	switch {
	case tx.failed.Load():
	case (c.subscribed || tx.subscribes) && messagesIn(reply, tx.subscribes) > 0:
		// The results are out of place, so nobody can say what became of each step.
		tx.conclude(nil)
		defer c.stop()
	default:
		reply = tx.conclude(reply)
	}
	c.answer(reply)
}

func (tx *transaction) prepare() []byte {
	failures := make([][]byte, len(tx.steps))
	tx.each(func(i int, s *queuedStep) {
		if s.load != nil {
			failures[i] = s.load()
		}
	})
	if failure := resp.FirstError(failures); failure != nil {
		return failure
	}
	tx.each(func(i int, s *queuedStep) {
		if s.before != nil {
			failures[i] = s.before()
		}
	})
	return resp.FirstError(failures)
}

// conclude turns Redis's reply to EXEC into the client's.
func (tx *transaction) conclude(reply []byte) []byte {
	results := resp.Elements(reply)
	ran := reply != nil && len(results) == tx.queued
	tx.each(func(_ int, s *queuedStep) {
		switch {
		case s.after == nil:
		case ran:
			results[s.at] = s.after(results[s.at], results[s.at+1:][:s.guards])
		default:
			s.after(nil, nil)
		}
	})
	if !ran {
		return reply
	}
	var pushes []byte
	for _, s := range tx.steps {
		result, rest := resp.Cut(results[s.at])
		results[s.at], pushes = result, append(pushes, rest...)
		if s.effect != nil {
			s.effect(results[s.at])
		}
		clear(results[s.at+1:][:s.guards])
	}
	return append(resp.Array(slices.DeleteFunc(results, func(result []byte) bool { return result == nil })), pushes...)
}

func (tx *transaction) each(do func(int, *queuedStep)) {
	var group errgroup.Group
	group.SetLimit(parallelSteps)
	for i := range tx.steps {
		group.Go(func() error {
			do(i, &tx.steps[i])
			return nil
		})
	}
	_ = group.Wait()
}
