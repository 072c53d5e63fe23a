package server

// This file has the commands that change who a client is, or how Redis treats its connection.

import (
	"errors"
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// exchange returns Redis's reply to a command that needs no private connection. It uses the client's private connection if
// there is one, so that the command takes effect there.
func exchange(c *client, raw []byte) []byte {
	if c.route.private != nil && enterDatabase(&c.route) == nil {
		return c.route.ask(raw)
	}
	return askAsNewClient(c, raw)
}

// askAsNewClient runs a command on a connection that has just been reset and given the client's credentials.
func askAsNewClient(c *client, raw []byte) []byte {
	identity, labels := c.route.identity, c.route.labels
	if upstream.LogsIn(c.cmd.Spec, c.cmd.Args) || c.cmd.Spec.Role == command.Reset {
		// The command replaces the client's login, so it must work even if the earlier password has been withdrawn.
		identity, labels = anonymous, upstream.Labels{}
	}
	c.route.Flush()
	reply, err := c.server.Redis.Handshakes.Try(*identity, labels, raw)
	if errors.Is(err, upstream.ErrLogin) {
		c.replies.Stop()
	}
	if err != nil {
		return resp.Error(err)
	}
	return reply
}

// handshake handles AUTH, HELLO, SELECT and the other commands with the role command.Handshake.
func handshake(c *client) {
	var reply []byte
	switch {
	case c.state.mode == subscriber:
		reply = exchange(c, c.cmd.Raw) // Redis refuses it.
	case upstream.LogsIn(c.cmd.Spec, c.cmd.Args):
		reply = logIn(c)
	default:
		reply = exchange(c, c.cmd.Raw)
		effectOf(c)(reply)
	}
	c.replies.Reply(reply)
	if c.state.mode == unadmitted && !resp.IsError(reply) {
		c.state.mode = normal
	}
	if resp.IsOwnError(reply) && c.cmd.Spec.Name != "client|getname" {
		// What the client has pipelined behind this must not run as another user or in another database.
		c.replies.Stop()
	}
}

// logIn always tries the credentials on a connection that was just reset. On the client's private connection, an earlier
// command may have had more or fewer replies than expected, and its OK could then be mistaken for the answer to AUTH.
func logIn(c *client) []byte {
	reply := askAsNewClient(c, c.cmd.Raw)
	if resp.IsError(reply) {
		return reply
	}
	r := &c.route
	if r.private == nil && r.identity.DB != 0 {
		// If the new user may not SELECT, no later connection could enter the client's database. So the client opens a private
		// connection now, as the old user, and keeps it.
		if next, _ := afterHandshake(*r.identity, r.labels, c.cmd.Spec.Name, texts(c.cmd.Args)); !c.server.Redis.Handshakes.MaySelect(*next) {
			r.attach()
			c.state.set(settings, true)
		}
	}
	if r.private != nil && (r.private.attached.Load() || enterDatabase(r) == nil) {
		reply = r.ask(c.cmd.Raw)
	}
	effectOf(c)(reply)
	return reply
}

// afterHandshake returns a client's state after a handshake. Redis has accepted the command, so its arguments need no checks.
func afterHandshake(identity upstream.Identity, labels upstream.Labels, name string, args []string) (*upstream.Identity, upstream.Labels) {
	user := identity.User
	switch name {
	case "auth":
		identity.Login = upstream.Login{Given: true, User: "default", Password: args[len(args)-1]}
		if len(args) == 3 {
			identity.User = args[1]
		}
	case "hello":
		if len(args) > 1 {
			identity.Protocol, _ = strconv.Atoi(args[1])
		}
		for i := 2; i+1 < len(args); i += 2 {
			if resp.Is([]byte(args[i]), "auth") {
				identity.Login = upstream.Login{Given: true, User: args[i+1], Password: args[i+2]}
				i++
			} else {
				labels.Name = args[i+1]
			}
		}
	case "select":
		identity.DB, _ = strconv.Atoi(args[1])
	case "client|setname":
		labels.Name = args[2]
	case "client|setinfo":
		if resp.Is([]byte(args[2]), "lib-name") {
			labels.Library = args[3]
		} else {
			labels.Version = args[3]
		}
	}
	if identity.User != user {
		labels.Library, labels.Version = "", "" // The proxy sends these on each new connection, which the new user may not be allowed to do.
	}
	return &identity, labels
}

func texts(args [][]byte) []string {
	all := make([]string, len(args))
	for i, arg := range args {
		all[i] = string(arg)
	}
	return all
}

// effectOf returns a function that, given Redis's reply to the current command, updates the proxy's record of the connection.
// It has its own copy of the arguments, since inside MULTI it is called only at EXEC.
func effectOf(c *client) func(reply []byte) {
	spec, args := c.cmd.Spec, texts(c.cmd.Args)
	return func(reply []byte) {
		if resp.IsError(reply) {
			return
		}
		switch spec.Role {
		case command.Handshake:
			c.route.become(afterHandshake(*c.route.identity, c.route.labels, spec.Name, args))
		case command.Tracking:
			c.state.set(tracking, len(args) > 2 && resp.Is([]byte(args[2]), "on"))
		case command.Subscribe:
			c.pubsub.confirmed(reply)
		default:
			c.state.set(settings, true)
		}
	}
}

func changeSetting(c *client) {
	c.route.attach()
	reply := c.route.ask(c.cmd.Raw)
	effectOf(c)(reply)
	c.replies.Reply(reply)
}

func reset(c *client) {
	reply := exchange(c, c.cmd.Raw)
	if !resp.IsError(reply) {
		c.tx.end()
		c.pubsub.reset()
		c.state = state{onRedis: c.state.onRedis & settings}
		labels := c.route.labels
		labels.Name = ""
		c.route.become(anonymous, labels)
		c.replies.Unmute()
	}
	c.replyToChange(reply)
}

func setReplyMode(c *client) {
	args, raw, next := c.cmd.Args, c.cmd.Raw, repliesOn
	if len(args) == 3 && resp.Is(args[2], "off") {
		next = repliesOff
	} else if len(args) == 3 && resp.Is(args[2], "skip") {
		next = max(skipNext, c.state.replies)
	}
	if next != repliesOn {
		raw = resp.Command("CLIENT", "REPLY", "ON") // Redis must go on replying, so this only checks the client's access.
	}
	reply := exchange(c, raw)
	if !resp.IsError(reply) {
		c.state.replies = next
		c.replies.Unmute()
		if next != repliesOn {
			reply = []byte{}
		}
	}
	c.replies.Reply(reply)
}
