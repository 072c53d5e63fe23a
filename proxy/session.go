package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// session is the connection state that a client's commands have built up. The dispatcher owns it.
type session struct {
	tx          *transaction
	watching    bool
	doom        []byte // the error for the next EXEC
	multiWorks  bool   // Redis has accepted a MULTI from this user
	tracking    bool
	subscribed  bool
	listening   bool // subscribed in RESP2
	stateful    bool // there is state that only RESET or a close ends
	replicating bool // it has sent SYNC or PSYNC

	// CLIENT REPLY is followed here, and Redis goes on answering: replies are matched to commands by counting.
	repliesOff, skipNext bool
	muted                bool // the current command's reply is dropped
}

// State implements feature.Client.
func (c *client) State() (state feature.State) {
	if c.tx != nil {
		state |= feature.InMulti
	}
	if c.watching {
		state |= feature.Watching
	}
	if c.tracking {
		state |= feature.Tracking
	}
	return state
}

var errGarbled = resp.Errorf("unknown command: its name has a NUL in it")

// follow handles a command that concerns the connection itself.
func (c *client) follow() {
	switch role := c.cmd.Spec.Role; {
	case role == command.HTTP:
		c.proxy.log.Warn("closed a connection that sent an HTTP request", "client", c.socket.RemoteAddr())
		c.kill()
	case role == command.Garbled:
		c.Reply(errGarbled)
	case c.replicating:
		c.replicate()
	case role == command.Quit:
		c.answer(resp.OK)
		c.stop()
	case role == command.Reset:
		c.reset()
	case role == command.LocalOnly:
		c.localOnly()
	case c.tx != nil:
		c.followInMulti()
	default:
		c.followOutsideMulti()
	}
	c.detachIfStateless()
}

func (c *client) detachIfStateless() {
	c.listening = c.subscribed && c.identity.Protocol == 2
	if c.private != nil && c.State() == 0 && !c.subscribed && !c.stateful {
		c.private.attached.Store(false)
	}
}

func (c *client) followOutsideMulti() {
	switch c.cmd.Spec.Role {
	case command.Handshake:
		c.handshake()
	case command.Stateful, command.Tracking:
		c.attach()
		reply := c.ask(c.cmd.Raw)
		c.effect()(reply)
		c.answer(reply)
	case command.Reply:
		c.setReplyMode()
	case command.Multi:
		c.multi()
	case command.Watch:
		c.watch()
	case command.Unwatch:
		reply := c.exchange(c.cmd.Raw)
		if !resp.IsError(reply) {
			c.watching, c.doom = false, nil
		}
		c.answer(reply)
	case command.Subscribe:
		c.subscribe()
	case command.Monitor:
		c.monitor()
	case command.Wait:
		c.wait()
	case command.ReplConf:
		c.replConf()
	case command.Sync:
		c.startReplicating()
	default:
		c.pass()
	}
}

func texts(args [][]byte) []string {
	all := make([]string, len(args))
	for i, arg := range args {
		all[i] = string(arg)
	}
	return all
}

// effect returns a function that takes Redis's reply to the current command and
// follows what the command did to the connection. It outlives the command's bytes.
func (c *client) effect() func(reply []byte) {
	spec, args := c.cmd.Spec, texts(c.cmd.Args)
	return func(reply []byte) {
		switch {
		case resp.IsError(reply):
		case spec.Role == command.Handshake:
			identity, labels := c.next(spec.Name, args)
			c.labels, c.multiWorks = labels, c.multiWorks && identity.Login == c.identity.Login
			c.become(&identity)
		case spec.Role == command.Tracking:
			c.tracking = len(args) > 2 && resp.Is([]byte(args[2]), "on")
		case spec.Role == command.Subscribe:
			c.confirmed(reply)
		default:
			c.stateful = true
		}
	}
}

func (c *client) reset() {
	reply := c.exchange(c.cmd.Raw)
	if resp.IsError(reply) {
		c.answer(reply)
		if resp.IsOwnError(reply) {
			c.stop()
		}
		return
	}
	c.session, c.labels.Name = session{stateful: c.stateful}, ""
	c.mu.Lock()
	c.subscriptions = subscriptions{}
	c.mu.Unlock()
	c.become(anonymous)
	c.setAdmitted(false)
	c.answerAloud(reply)
}

// answerAloud answers a command that has just turned replies back on.
func (c *client) answerAloud(reply []byte) {
	c.mu.Lock()
	c.currentLocked().muted = false
	c.mu.Unlock()
	c.answer(reply)
}

func (c *client) setReplyMode() {
	args := c.cmd.Args
	off, skip := len(args) == 3 && resp.Is(args[2], "off"), len(args) == 3 && resp.Is(args[2], "skip")
	raw := c.cmd.Raw
	if off || skip {
		raw = resp.Command("CLIENT", "REPLY", "ON")
	}
	switch reply := c.exchange(raw); {
	case resp.IsError(reply):
		c.answer(reply)
	case off || skip:
		c.repliesOff, c.skipNext = c.repliesOff || off, skip
		c.answer([]byte{})
	default:
		c.repliesOff = false
		c.answerAloud(reply)
	}
}
