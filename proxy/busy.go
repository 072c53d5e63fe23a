package proxy

import (
	"slices"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// While a script is past the busy threshold, Redis refuses SELECT, so a new private connection
// cannot enter a client's database. Most commands then get Redis's BUSY, as they would anyway.
// This file is for the few that Redis would have run.

var (
	bareHello = resp.Command("HELLO")
	// endScripts are the commands without state that Redis runs beside a busy script.
	endScripts = []string{"script|kill", "function|kill", "function|stats", "shutdown"}
)

// awaitDatabase gives the client a private connection, or returns Redis's BUSY.
func (c *client) awaitDatabase() (busy []byte) {
	c.goPrivate()
	if c.identity.DB == 0 || c.private.Ready() {
		return nil
	}
	if reply := c.ask(bareHello); resp.HasCode(reply, "BUSY ") {
		c.dropPrivate()
		return reply
	}
	return nil
}

// endScript runs a command that ends a busy script in database 0 if need be, and reports whether it did.
func (c *client) endScript() bool {
	if c.identity.DB == 0 || !slices.Contains(endScripts, c.cmd.Spec.Name) || c.awaitDatabase() == nil {
		return false
	}
	c.answer(c.askAsNewClient(c.cmd.Raw))
	return true
}

// beginLate opens a transaction whose MULTI came while Redis was busy. It reports false if it has answered the current command.
func (c *client) beginLate() bool {
	busy := c.awaitDatabase()
	switch role := c.cmd.Spec.Role; {
	case busy == nil:
		c.attach()
		if reply := c.ask(multiCommand); resp.IsError(reply) {
			c.answer(reply)
			c.stop()
			return false
		}
		c.tx.late = false
		return true
	case role == command.Reset || role == command.Quit:
		return true
	case role == command.Exec:
		c.endTransaction()
		c.answer(redcon.AppendError(nil, "EXECABORT Transaction discarded because of: "+string(resp.Text(busy))))
	case role == command.Discard:
		c.endTransaction()
		c.answer(resp.OK)
	default:
		c.Reply(busy)
	}
	return false
}

// watch runs WATCH. If Redis is too busy to watch the keys, they count as changed.
func (c *client) watch() {
	if len(c.cmd.Args) > 1 && c.awaitDatabase() != nil {
		c.doom = resp.NullArray(c.identity.Protocol)
		c.answer(resp.OK)
		return
	}
	c.attach()
	c.watching = c.watching || len(c.cmd.Args) > 1
	c.forward()
}
