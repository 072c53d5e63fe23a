package server

// While a script is past Redis's busy threshold, Redis refuses SELECT, so a new private connection cannot enter the client's
// database. Most commands then get the BUSY error, as they would from Redis. A busy Redis does run a few commands, such as
// MULTI and SCRIPT KILL. For those the proxy calls enterDatabase first, and if that fails it postpones the command or runs it
// in database 0.

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

var (
	bareHello = resp.Command("HELLO")
	// endScripts are the commands without state that Redis runs beside a busy script.
	endScripts = []string{"script|kill", "function|kill", "function|stats", "shutdown"}
)

// enterDatabase gives the client a private connection in its database. If a busy script prevents that, it returns Redis's BUSY
// reply.
func enterDatabase(r *route) (busy []byte) {
	r.goPrivate()
	if r.identity.DB == 0 || r.private.Ready() {
		return nil
	}
	if reply := r.ask(bareHello); resp.HasCode(reply, "BUSY ") {
		r.dropPrivate()
		return reply
	}
	return nil
}

// endBusyScript runs one of endScripts in database 0 if a busy script keeps the client out of its own database. It reports
// whether it did.
func endBusyScript(c *client) bool {
	if c.route.identity.DB == 0 || !slices.Contains(endScripts, c.cmd.Spec.Name) || enterDatabase(&c.route) == nil {
		return false
	}
	c.replies.Reply(askAsNewClient(c, c.cmd.Raw))
	return true
}
