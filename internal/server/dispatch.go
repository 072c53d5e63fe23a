package server

// The way of a GET:
//
//	client ─▶ consume ─▶ dispatch ─▶ a feature, if one wants it ─▶ replyq.Batcher ─▶ shared connection ─▶ Redis
//	                                                                    │ (takes a place in the queue)      │
//	client ◀─ wire.Outbox ◀─ replyq.Queue, in order ◀─ the feature's filter ◀─ the connection's reader ◀────┘
//
// The upper row runs on the client's dispatcher, and the lower row on the reader of the connection to Redis
// (upstream/reader.go, then replyq/batch.go). A command that cannot join a batch goes through route.relay, and gets a
// replyq.Call of its own. Under a rule, the feature is package cache: it may answer from a local copy at once, and its filter
// takes a miss out of the batch.
//
// Five things keep this path fast:
//
//  1. Requests and replies are framed in the read buffer and not decoded, so a relayed command allocates nothing.
//  2. Up to upstream.MaxBatch consecutive commands form a batch, which takes one place in the queue and is sent and answered in
//     one piece.
//  3. Clients share connections, so Redis reads and writes many commands in one system call.
//  4. The connection's reader writes replies straight to the client's socket. Only TLS, and bytes that the socket does not take
//     at once, need another goroutine, so the reader never waits for a client.
//  5. Apart from the shared connections, no lock or counter on this path is common to all clients.

import (
	"errors"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/replyq"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// argumentCost is the memory that splitting a request takes for each argument.
const argumentCost = 24

var (
	// errStopped ends the read loop of a client that is being disconnected.
	errStopped = errors.New("stopped")
	errGarbled = resp.Errorf("unknown command: its name has a NUL in it")
)

// consume dispatches every complete command in buf, and then writes them to Redis together.
func (c *client) consume(buf []byte) (used int, err error) {
	if c.state.mode == unadmitted {
		c.server.Redis.AwaitCommands()
	}
	commands, table := 0, c.server.Redis.Commands()
	c.readAt = time.Now()
	if !c.state.inMulti() {
		c.cmd.Arrived = c.readAt
	}
	c.route.review(c.replies.Losses.BeginInput())
	for err == nil {
		frame, n, bad := c.framer.Next(buf[used:], c.admission.limits())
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
			err = c.dispatch(frame, table)
		}
	}
	c.replies.Batcher.Send()
	c.cmd.Raw, c.cmd.Args = nil, nil
	c.framer.Forget()
	c.server.commands.Add(c.id, commands)
	c.route.Flush()
	c.replies.EndInput(replyq.Input{
		Commands: commands, Bytes: used, More: used < len(buf) || len(buf) == cap(buf),
		Unfinished: len(buf) - used + argumentCost*c.framer.Arguments(),
	})
	return used, err
}

func (c *client) dispatch(frame []byte, table *command.Table) error {
	cmd := &c.cmd
	cmd.Raw, cmd.Args = frame, c.framer.Args
	// Steps of 2^64 divided by the golden ratio spread the draws evenly, even over every nth command of a client.
	cmd.Draw += 0x9e3779b97f4a7c15
	cmd.Spec = table.Lookup(cmd.Args)
	if c.route.private != nil {
		c.route.checkPrivate()
	}
	if c.replies.Stopped() {
		return errStopped
	}
	c.replies.Begin(c.state.nextIsMuted())
	if c.answeredEarly() {
		return nil
	}
	if cmd.Spec.Role == command.Ordinary && c.state.mode != replicating {
		c.forward()
	} else {
		c.replies.Batcher.Send()
		c.connectionCommand()
	}
	return nil
}

// answeredEarly makes the checks that come before the features, and reports whether one of them has answered the current
// command.
func (c *client) answeredEarly() bool {
	if err := c.replies.Losses.Err(); err != nil {
		c.Reply(resp.Error(err))
		if c.cmd.Spec.Role != command.Ordinary {
			c.replies.Stop() // A command such as SELECT or MULTI has not run, and the commands behind it rely on its effect.
		}
		return true
	}
	if c.state.mode == unadmitted && !c.admission.admit() || c.state.mode == multiPending && !c.tx.beginLate() {
		return true
	}
	return c.server.clustered && answerAsOneNode(c)
}

// forward offers the command to the features, and relays it if none wants it.
func (c *client) forward() {
	// Redis refuses data commands from a RESP2 subscriber, so no feature may answer one.
	if c.state.mode != subscriber {
		if observer := c.server.Observer; observer != nil {
			observer.Observe(c, &c.cmd)
		}
		for _, f := range c.server.Features {
			if f.Handle(c, &c.cmd) {
				c.route.needsFence = c.route.needsFence || c.cmd.Spec.Is(command.Write)
				return
			}
		}
	}
	c.pass()
}

// pass sends the current command to Redis unchanged.
func (c *client) pass() {
	if c.state.inMulti() {
		c.tx.Queue(feature.Step{Raw: c.cmd.Raw})
	} else if !c.route.batch(nil, 0) && !endBusyScript(c) {
		c.route.relay(feature.Request{Raw: c.cmd.Raw})
	}
}

// connectionCommand handles a command that concerns the connection itself.
func (c *client) connectionCommand() {
	switch role := c.cmd.Spec.Role; {
	case role == command.HTTP:
		c.server.Log.Warn("closed a connection that sent an HTTP request", "client", c.socket.RemoteAddr())
		c.replies.Kill()
	case role == command.Garbled:
		c.Reply(errGarbled)
	case c.state.mode == replicating:
		replicate(c)
	case role == command.Quit:
		c.replyAndStop(resp.OK)
	case role == command.Reset:
		reset(c)
	case role == command.LocalOnly:
		c.admission.localOnly()
	case c.state.inMulti():
		c.tx.connectionCommand()
	default:
		c.connectionCommandOutsideMulti()
	}
	c.state.followSubscriptions(c.route.identity.Protocol)
	c.route.detachIfStateless()
}

func (c *client) connectionCommandOutsideMulti() {
	switch c.cmd.Spec.Role {
	case command.Handshake:
		handshake(c)
	case command.Stateful, command.Tracking:
		changeSetting(c)
	case command.Reply:
		setReplyMode(c)
	case command.Multi:
		c.tx.multi()
	case command.Watch:
		c.tx.watch()
	case command.Unwatch:
		c.tx.unwatch()
	case command.Subscribe:
		c.pubsub.subscribe()
	case command.Monitor:
		c.pubsub.monitor()
	case command.Wait:
		wait(c)
	case command.ReplConf:
		replConf(c)
	case command.Sync:
		startReplicating(c)
	default:
		c.pass()
	}
}

// reject answers a request that is malformed or past a limit, and returns the error that ends the client. It returns nil if the
// limit was the one before login and Redis needs no login. The request is then framed again.
func (c *client) reject(cause error) error {
	if c.replies.Stopped() {
		return errStopped
	}
	c.replies.Begin(c.state.nextIsMuted())
	limit, pastLimit := errors.AsType[*resp.LimitError](cause)
	switch {
	case !pastLimit:
		c.Reply(redcon.AppendError(nil, "ERR "+cause.Error()))
	case c.state.mode != unadmitted:
		c.server.limited(limit.Setting).Inc()
		c.Reply(resp.Error(cause))
	default:
		if c.admission.admitLarge() {
			return nil
		}
	}
	return cause
}
