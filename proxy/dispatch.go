package proxy

// The way of a GET:
//
//	client ─▶ consume ─▶ dispatch ─▶ a feature, if one wants it ─▶ joinRun ─▶ sendRun ─▶ shared line ─▶ Redis
//	                                                                            │ (takes a place in the queue) │
//	client ◀─ Flush ◀─ outbox ◀─ queue, in order ◀─ the feature's screen ◀─ run.ReceiveSeveral ◀─ line's reader ◀┘
//
// The upper row runs on the client's goroutine and the lower row on the line's reader.
// What cannot be in a run goes by Relay and call.Receive.

import (
	"errors"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// consume dispatches the whole commands in buf, then flushes them as one batch.
func (c *client) consume(buf []byte) (used int, err error) {
	commands := 0
	c.arrived = time.Since(c.proxy.epoch)
	c.dispatching.Store(true)
	if c.routeFailed.Load() && !c.recoverFromLoss() {
		return 0, errStopped
	}
	if c.bulky.Load() && c.admitted {
		c.bulky.Store(false)
		c.goPrivate()
	}
	for err == nil {
		frame, n, bad := c.framer.Next(buf[used:], c.limits)
		if bad != nil {
			err = c.reject(bad)
			continue
		}
		if n == 0 {
			break
		}
		used += n
		if frame != nil {
			commands++
			c.lookFrom(buf[used:])
			err = c.dispatch(frame)
		}
	}
	c.sendRun()
	c.cmd.Raw, c.cmd.Args = nil, nil
	c.framer.Forget()
	c.stopLooking()
	c.proxy.metrics.commands.Add(c.seat, commands)
	c.flushUpstream()
	c.noteInput(commands, used, len(buf)-used, len(buf) == cap(buf))
	return used, err
}

func (c *client) dispatch(frame []byte) error {
	if !c.admitted {
		c.proxy.redis.AwaitCommands()
	}
	cmd := &c.cmd
	cmd.Raw, cmd.Args = frame, c.framer.Args
	cmd.Draw += 0x9e3779b97f4a7c15 // the golden ratio
	cmd.Spec = c.proxy.redis.Commands().Lookup(cmd.Args)
	if c.private != nil {
		c.checkPrivate()
	}
	if c.stopped.Load() {
		return errStopped
	}

	c.begin()
	switch {
	case c.writeLost.Load():
		c.refuseBehindLoss(cmd.Spec.Role == command.Ordinary)
	case !c.admitted && !c.admit():
	case c.tx != nil && c.tx.late && !c.beginLate():
	case c.proxy.redis.Clustered() && c.asOneNode():
	case cmd.Spec.Role != command.Ordinary || c.replicating:
		c.sendRun()
		c.follow()
	default:
		c.forward()
	}
	return nil
}

// forward offers the command to the features, and relays it if none wants it.
func (c *client) forward() {
	// Redis refuses data commands to a RESP2 subscriber, and should say so itself.
	if !c.listening {
		for _, f := range c.proxy.features {
			if f.Handle(c, &c.cmd) {
				c.unfenced = c.unfenced || c.cmd.Spec.Is(command.Write)
				return
			}
		}
	}
	c.pass()
}

// pass sends the command as it is.
func (c *client) pass() {
	if c.tx != nil {
		c.Queue(feature.Step{Raw: c.cmd.Raw})
	} else if c.joinRun(&c.cmd) == nil && !c.endScript() {
		c.Relay(feature.Request{Raw: c.cmd.Raw})
	}
}

// Relay implements feature.Client.
func (c *client) Relay(request feature.Request) {
	c.connect(len(request.Raw))
	c.send(c.expect(request, false), request.Raw, 1+request.Extra)
}

// reject answers a request that cannot be framed, and returns the error that ends the client.
func (c *client) reject(cause error) error {
	c.begin()
	var limit *resp.LimitError
	switch {
	case !errors.As(cause, &limit):
		c.Reply(redcon.AppendError(nil, "ERR "+cause.Error()))
	case c.admitted:
		c.proxy.metrics.limited.WithLabelValues(limit.Setting).Inc()
		c.Reply(resp.Error(cause))
	case c.admitLarge():
		return nil
	}
	return cause
}
