package upstream

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Login is the credentials that a client gave. The zero value is a client that gave none.
type Login struct {
	Given          bool
	User, Password string

	passwordFile string // replaces Password, and is read for each new connection
}

func (l Login) password() (string, error) {
	if l.passwordFile == "" {
		return l.Password, nil
	}
	text, err := os.ReadFile(l.passwordFile)
	if err != nil {
		return "", fmt.Errorf("redis.password_file: %w", err)
	}
	password := strings.TrimRight(strings.TrimPrefix(string(text), "\ufeff"), "\r\n")
	if password == "" {
		return "", fmt.Errorf("redis.password_file: %s is empty", l.passwordFile)
	}
	return password, nil
}

// Identity is the connection state that changes what Redis answers. Clients
// with equal identities can share a connection.
type Identity struct {
	Login
	DB       int
	Protocol int // 2 or 3
	// Apart gives the proxy's own writes connections of their own. On a client's connection, a write that Redis has paused
	// would hold up the reads behind it.
	Apart bool
	// Bulk gives large uploads connections of their own, so that small commands do not wait behind them.
	Bulk bool
}

// Labels are what a client has set with CLIENT SETNAME and SETINFO. They change no data command's reply, so they are sent only
// on private connections.
type Labels struct {
	Name, Library, Version string
}

// greeting is the commands that bring a new connection into a given state.
type greeting []greetingStep

type greetingStep struct {
	command  []byte
	selects  bool // it is SELECT, which Redis refuses while a script is busy
	optional bool // the connection is usable whatever the reply
}

func (id Identity) greeting(labels Labels) (g greeting, err error) {
	if id.Given {
		password, err := id.password()
		if err != nil {
			return nil, err
		}
		g = append(g, greetingStep{command: resp.Command("AUTH", id.User, password)})
	}
	// Unlike CLIENT SETNAME, HELLO is allowed to every user.
	if labels.Name != "" {
		g = append(g, greetingStep{command: resp.Command("HELLO", strconv.Itoa(id.Protocol), "SETNAME", labels.Name)})
	} else if id.Protocol == 3 {
		g = append(g, greetingStep{command: resp.Command("HELLO", "3")})
	}
	if id.DB != 0 {
		g = append(g, greetingStep{command: resp.Command("SELECT", strconv.Itoa(id.DB)), selects: true})
	}
	if labels.Library != "" {
		g = append(g, greetingStep{command: resp.Command("CLIENT", "SETINFO", "LIB-NAME", labels.Library), optional: true})
	}
	if labels.Version != "" {
		g = append(g, greetingStep{command: resp.Command("CLIENT", "SETINFO", "LIB-VER", labels.Version), optional: true})
	}
	return g, nil
}

func (g greeting) commands() (commands [][]byte) {
	for _, step := range g {
		commands = append(commands, step.command)
	}
	return commands
}

// busyError means that a connection could not enter its database, because a script is past Redis's busy threshold.
type busyError struct{ reply []byte }

func (e *busyError) Error() string { return string(resp.Text(e.reply)) }

// check returns an error if reply leaves the connection in the wrong state.
func (s greetingStep) check(reply []byte) error {
	switch {
	case s.optional || !resp.IsError(reply):
		return nil
	case resp.HasCode(reply, "WRONGPASS") || resp.IsRefusal(reply):
		return fmt.Errorf("%w: %s", ErrLogin, resp.Text(reply))
	case s.selects && resp.HasCode(reply, "BUSY "):
		return &busyError{bytes.Clone(reply)}
	}
	return errors.New(string(resp.Text(reply)))
}
