package upstream

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

const handshakePoolSize = 4

var resetCommand = resp.Command("RESET")

// Handshakes is a few connections on which Redis answers clients' handshakes, such as AUTH and SELECT, and questions about
// their rights. Each question has a connection to itself and starts with RESET, so Redis treats it as coming from a client that
// has just connected.
//
// Only RESET can log a connection out. On a server that lacks RESET, questions that log in therefore use a second set of
// connections.
type Handshakes struct {
	redis           *Redis
	idle, idleLogin chan *handshakeConn // nil stands for a connection that is not yet open
	splitsLogins    atomic.Bool         // the server has no RESET, so questions that log in use idleLogin
	waiting         singleflight.Group
}

func newHandshakes(r *Redis) *Handshakes {
	h := &Handshakes{redis: r, idle: make(chan *handshakeConn, handshakePoolSize), idleLogin: make(chan *handshakeConn, handshakePoolSize)}
	for range handshakePoolSize {
		h.idle <- nil
		h.idleLogin <- nil
	}
	return h
}

// Try returns Redis's reply to a handshake command from a client in the given state. The caller must not change the reply.
//
// Clients that connect at the same time mostly ask the same question. All that ask before the question is sent share its
// answer, so no client gets an answer that is older than its own request.
func (h *Handshakes) Try(identity Identity, labels Labels, command []byte) ([]byte, error) {
	// No handshake's reply depends on the database, and SELECT would fail while a script is busy.
	identity.DB = 0
	g, err := identity.greeting(labels)
	if err != nil {
		return nil, err
	}
	question := string(bytes.Join(g.commands(), nil)) + string(command)
	answer, err, _ := h.waiting.Do(question, func() (any, error) {
		var reply []byte
		err := h.use(identity.Given || h.logsIn(command), func(c *handshakeConn) (err error) {
			h.waiting.Forget(question)
			reply, err = c.try(g, command)
			return err
		})
		return reply, err
	})
	return answer.([]byte), err
}

// MaySelect reports false if Redis's access rules keep identity's user from selecting identity's database.
func (h *Handshakes) MaySelect(identity Identity) bool {
	reply, err := h.Try(identity, Labels{}, resp.Command("SELECT", strconv.Itoa(identity.DB)))
	return err != nil || !resp.IsRefusal(reply)
}

// TryAnonymously returns Redis's reply to any command from a client that has not logged in. It is for use after NeedsPassword
// has said that Redis will refuse the command, so that the client gets Redis's own error.
func (h *Handshakes) TryAnonymously(command []byte) (reply []byte, err error) {
	err = h.use(false, func(c *handshakeConn) error {
		reply, err = c.try(nil, command)
		c.unusable = c.unusable || !resp.IsError(reply)
		return err
	})
	return reply, err
}

// NeedsPassword reports whether Redis would, right now, make a new client log in.
func (h *Handshakes) NeedsPassword() (bool, error) {
	reply, err := h.Try(Identity{Protocol: 2}, Labels{}, resp.Ping)
	return resp.HasCode(reply, "NOAUTH"), err
}

func (h *Handshakes) logsIn(raw []byte) bool { return LogsIn(h.redis.Commands().Find(raw)) }

// LogsIn reports whether a command carries credentials.
func LogsIn(spec *command.Spec, args [][]byte) bool {
	for i := 2; spec.Name == "hello" && i < len(args); i += 2 {
		if resp.Is(args[i], "auth") {
			return true
		}
	}
	return spec.Name == "auth"
}

// use calls ask with a connection from the pool. On a Cluster it calls ask again if the home node turns out to be down.
func (h *Handshakes) use(logsIn bool, ask func(*handshakeConn) error) error {
	idle := h.idle
	if logsIn && h.splitsLogins.Load() {
		idle = h.idleLogin
	}
	var c *handshakeConn
	select {
	case c = <-idle:
	case <-time.After(h.redis.patience):
		return notSent(fmt.Errorf("no answer within %v", h.redis.patience))
	}
	defer func() { idle <- c }()
	for {
		home := h.redis.Home(false)
		if c != nil && !c.fits(home, logsIn) {
			c.Close()
			c = nil
		}
		if c == nil {
			c = &handshakeConn{set: h, Conn: h.redis.OpenUnchecked(home.Node, Identity{Protocol: 2}, nil)}
		}
		stop := context.AfterFunc(home.Left, c.Close)
		err := ask(c)
		stop()
		failed := c.Dead()
		// Without RESET a login is permanent, so this connection must not go back among the anonymous ones.
		if c.unusable || (c.noReset && logsIn && idle == h.idle) {
			c.Close()
		}
		if err == nil || !failed || h.redis.Home(true).Node == home.Node {
			return err
		}
	}
}

// handshakeConn is a connection of Handshakes.
type handshakeConn struct {
	*Conn
	set      *Handshakes
	used     bool
	noReset  bool // the server has no RESET
	unusable bool // the connection must not be used again
}

// fits reports whether a used connection can serve the next question.
func (c *handshakeConn) fits(home *Home, logsIn bool) bool {
	if c.Dead() || c.node != home.Node {
		return false
	}
	defer context.AfterFunc(home.Left, c.Close)()
	return !c.noReset || logsIn || c.isAnonymous()
}

// isAnonymous reports whether a connection that has never logged in still has only the rights of a new connection. It may have
// more: a connection that was opened while no password was needed stays logged in after one is set.
func (c *handshakeConn) isAnonymous() bool {
	if replies, _ := c.Do(resp.Ping); resp.HasCode(replies[0], "NOAUTH") {
		return true
	}
	// A random password is accepted only while the default user needs none.
	replies, _ := c.Do(resp.Command("AUTH", "default", rand.Text()))
	return !resp.IsError(replies[0])
}

// try runs command as a new client would after sending the greeting g, and then undoes its effects.
func (c *handshakeConn) try(g greeting, command []byte) ([]byte, error) {
	return c.begin(g, command, c.undo)
}

// begin resets the connection, sends g, command and whatever follow returns, and returns the reply to command. follow is a
// function because it may depend on whether the server has RESET, which the first use of a connection finds out.
func (c *handshakeConn) begin(g greeting, command []byte, follow func(commands [][]byte) [][]byte) ([]byte, error) {
	commands := append(g.commands(), command)
	// RESET is normally pipelined with the rest. It goes alone before a login, because Redis 8 sends no reply to a wrong
	// password while an earlier reply is waiting to be written.
	together := c.used && !c.noReset && !c.set.logsIn(commands[0])
	if !together && !c.noReset {
		replies, err := c.Do(resetCommand)
		if err == nil {
			err = c.wasReset(replies[0])
		}
		if err != nil {
			return nil, err
		}
	}
	c.used = true

	var before [][]byte
	if together {
		before = [][]byte{resetCommand}
	}
	replies, err := c.Do(slices.Concat(before, commands, follow(commands))...)
	if err == nil && together {
		err, replies = c.wasReset(replies[0]), replies[1:]
	}
	for i := 0; err == nil && i < len(g); i++ {
		err = g[i].check(replies[i])
	}
	reply, undone := replies[len(g)], resp.FirstError(replies[len(commands):])
	// If the undoing got NOAUTH, so did the commands before it, and there was nothing to undo.
	stateUnknown := (err != nil && c.noReset) || (undone != nil && !resp.HasCode(undone, "NOAUTH"))
	c.unusable = c.unusable || stateUnknown || resp.HasCode(reply, "ERR Protocol error")
	return reply, err
}

// wasReset checks the reply to RESET. An error on a new connection means that the server has no RESET.
func (c *handshakeConn) wasReset(reply []byte) error {
	switch {
	case !resp.IsError(reply):
	case c.used:
		c.unusable = true
		return errors.New("cannot check the client: " + string(resp.Text(reply)))
	default:
		c.noReset = true
		c.set.splitsLogins.Store(true)
	}
	return nil
}

// undo returns the commands that remove the state which commands leave behind. A client's name must be removed at once, since
// CLIENT LIST would show it. If the server has RESET, the next question's RESET removes the rest.
func (c *handshakeConn) undo(commands [][]byte) (undo [][]byte) {
	var named, selected bool
	for _, raw := range commands {
		spec, args := c.set.redis.Commands().Find(raw)
		named = named || spec.Name == "client|setname" || spec.Name == "hello" && (c.noReset || len(args) > 2)
		selected = selected || spec.Name == "select"
	}
	if named && !c.noReset {
		return [][]byte{resetCommand}
	}
	if named {
		undo = append(undo, resp.Command("HELLO", "2", "SETNAME", ""))
	}
	if selected && c.noReset {
		undo = append(undo, resp.Command("SELECT", "0"))
	}
	return undo
}
