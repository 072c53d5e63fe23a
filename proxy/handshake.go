package proxy

import (
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// exchange returns Redis's reply to a command that needs no connection of the client's own.
func (c *client) exchange(raw []byte) []byte {
	if c.private != nil {
		return c.ask(raw)
	}
	return c.askAsNewClient(raw)
}

func (c *client) askAsNewClient(raw []byte) []byte {
	identity, labels := c.identity, c.labels
	if upstream.LogsIn(c.cmd.Spec, c.cmd.Args) || c.cmd.Spec.Role == command.Reset {
		// Its earlier password may have been withdrawn, and no longer matters.
		identity, labels = anonymous, upstream.Labels{}
	}
	c.flushUpstream()
	reply, err := c.proxy.redis.Handshakes().Try(*identity, labels, raw)
	if err != nil {
		return c.failure(err)
	}
	return reply
}

func (c *client) handshake() {
	var reply []byte
	if upstream.LogsIn(c.cmd.Spec, c.cmd.Args) && !c.listening {
		reply = c.logIn()
	} else {
		reply = c.exchange(c.cmd.Raw)
		if !c.listening {
			c.effect()(reply)
		}
	}
	switch {
	case !resp.IsError(reply):
		c.setAdmitted(true)
	case resp.IsOwnError(reply) && c.cmd.Spec.Name != "client|getname":
		// What the client has pipelined behind this must not run as another user or in another database.
		defer c.stop()
	}
	c.answer(reply)
}

// logIn always has the credentials judged on a connection that was reset. On its own connection, a client may find a way to shift the replies.
func (c *client) logIn() []byte {
	reply := c.askAsNewClient(c.cmd.Raw)
	if resp.IsError(reply) {
		return reply
	}
	if c.private == nil && c.identity.DB != 0 {
		// A user who may not SELECT stays in the database only on a connection that is there already.
		next, _ := c.next(c.cmd.Spec.Name, texts(c.cmd.Args))
		if !c.proxy.redis.Handshakes().MaySelect(next) {
			c.attach()
			c.stateful = true
		}
	}
	if c.private != nil {
		reply = c.ask(c.cmd.Raw)
	}
	c.effect()(reply)
	return reply
}

// next returns the client's state after a handshake command that Redis has accepted, and whose arguments are therefore sound.
func (c *client) next(name string, args []string) (upstream.Identity, upstream.Labels) {
	identity, labels := *c.identity, c.labels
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
	if identity.User != c.identity.User {
		labels.Library, labels.Version = "", "" // The new user may not be allowed to repeat them.
	}
	return identity, labels
}
