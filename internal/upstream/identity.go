package upstream

import (
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Login is the credentials that a client gave. The zero value is a client that gave none.
type Login struct {
	Given          bool
	User, Password string
}

// Identity is the connection state that changes what Redis answers. Clients
// with equal identities can share a connection.
type Identity struct {
	Login
	DB       int
	Protocol int // 2 or 3
}

// Labels are what a client has called itself. They change no data command's reply.
type Labels struct {
	Name, Library, Version string
}

// greeting returns the commands that bring a new connection to this state.
func (id Identity) greeting(labels Labels) (commands [][]byte) {
	if id.Given {
		commands = append(commands, resp.Command("AUTH", id.User, id.Password))
	}
	// Unlike CLIENT SETNAME, HELLO is allowed to every user.
	if labels.Name != "" {
		commands = append(commands, resp.Command("HELLO", strconv.Itoa(id.Protocol), "SETNAME", labels.Name))
	} else if id.Protocol == 3 {
		commands = append(commands, resp.Command("HELLO", "3"))
	}
	if id.DB != 0 {
		commands = append(commands, resp.Command("SELECT", strconv.Itoa(id.DB)))
	}
	if labels.Library != "" {
		commands = append(commands, resp.Command("CLIENT", "SETINFO", "LIB-NAME", labels.Library))
	}
	if labels.Version != "" {
		commands = append(commands, resp.Command("CLIENT", "SETINFO", "LIB-VER", labels.Version))
	}
	return commands
}
