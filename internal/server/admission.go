package server

import (
	"context"
	"crypto/tls"
	"net"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

const tlsHandshakeTimeout = 10 * time.Second

// admission applies the checks that Redis would make of a new client: its login, and its address. Redis sees only the proxy's
// address, so the proxy has to apply protected mode and the limits on remote clients itself.
type admission struct {
	c       *client
	remote  bool // the client is on another host
	exposed bool // protected mode refuses the client, unless Redis asks for a password
}

func (a *admission) limits() *resp.RequestLimits {
	if a.c.state.mode == unadmitted {
		return &a.c.server.limitsBeforeAuth
	}
	return &a.c.server.requestLimits
}

// checkPeer completes the TLS handshake, if any, and notes where the client comes from.
func (a *admission) checkPeer() error {
	c := a.c
	verified := false
	if secure, ok := c.socket.Conn.(*tls.Conn); ok {
		ctx, cancel := context.WithTimeout(context.Background(), tlsHandshakeTimeout)
		defer cancel()
		if err := secure.HandshakeContext(ctx); err != nil {
			c.server.denied("tls").Inc()
			c.server.Log.Debug("a TLS handshake failed", "client", c.socket.RemoteAddr(), "error", err)
			return err
		}
		verified = len(secure.ConnectionState().VerifiedChains) > 0
	}
	switch addr := c.socket.RemoteAddr().(type) {
	case *net.UnixAddr:
	case *net.TCPAddr:
		a.remote = !addr.IP.IsLoopback()
	default:
		a.remote = true
	}
	a.exposed = a.remote && !verified && c.server.ProtectedMode
	return nil
}

// admit asks Redis whether a client that has not logged in may run commands. An open shared connection does not prove that,
// since it stays logged in after a password is set. admit reports whether the current command may go on, and has answered it if
// not.
func (a *admission) admit() bool {
	c := a.c
	role := c.cmd.Spec.Role
	// These commands need no check: they run on a connection that is not logged in, or never reach Redis.
	needsNoCheck := role == command.Handshake || role == command.Reset || role == command.Quit || role == command.HTTP
	if needsNoCheck && !a.exposed {
		return true
	}
	needsPassword, ok := a.needsPassword()
	switch {
	case !ok:
		// A command such as SELECT or MULTI has failed, and those pipelined behind it must not run without its effect.
		if role != command.Ordinary {
			c.replies.Stop()
		}
		return false
	case !needsPassword:
		c.state.mode = normal
	case !needsNoCheck && role != command.Garbled:
		reply, err := c.server.Redis.Handshakes.TryAnonymously(c.cmd.Raw)
		if err != nil {
			reply = resp.Error(err)
		}
		c.replies.Reply(reply)
		return false
	}
	return true
}

// admitLarge is admit for a request that is past the limits before login. It reports true if Redis needs no login.
func (a *admission) admitLarge() bool {
	c := a.c
	needsPassword, ok := a.needsPassword()
	switch {
	case !ok:
		return false
	case needsPassword:
		c.server.limited("request_size_before_auth").Inc()
		c.replies.Reply(resp.Errorf("before it logs in, a client may send %d arguments and limits.request_size_before_auth (%d) bytes",
			a.limits().Arguments, a.limits().Size))
	default:
		c.state.mode = normal
	}
	return c.state.mode != unadmitted
}

// needsPassword asks Redis whether a new client must log in, and applies protected mode. If ok is false, the client has been given an error.
func (a *admission) needsPassword() (needs, ok bool) {
	c := a.c
	needs, err := c.server.Redis.Handshakes.NeedsPassword()
	switch {
	case err != nil:
		c.replies.Reply(resp.Error(err))
		return false, false
	case a.exposed && !needs:
		c.server.denied("protected_mode").Inc()
		c.replyAndStop(resp.Errorf("protected mode: Redis asks for no password, so only clients on this host are let in. " +
			"Give Redis a password, require client certificates with tls.client_ca, or set protected_mode: false"))
		return false, false
	}
	a.exposed = false
	return needs, true
}

// protectedSettings are those that Redis guards with enable-protected-configs.
var protectedSettings = []string{"dir", "dbfilename"}

// localOnly refuses DEBUG, MODULE and changes to protectedSettings to a client on another host, unless Redis allows them to
// all.
func (a *admission) localOnly() {
	c := a.c
	setting := a.guardingSetting()
	if a.remote && setting != "" {
		values, _ := c.server.Redis.Own(0).ConfigGet(context.Background(), setting).Result()
		if values[setting] != "yes" {
			c.server.denied("local_only").Inc()
			c.Reply(resp.Errorf("this command is not allowed from another host unless Redis has %s yes", setting))
			return
		}
	}
	c.pass()
}

// guardingSetting returns the Redis setting that may keep the current command to local clients.
func (a *admission) guardingSetting() string {
	args := a.c.cmd.Args
	switch {
	case resp.Is(args[0], "debug"):
		return "enable-debug-command"
	case resp.Is(args[0], "module"):
		if len(args) > 1 && (resp.Is(args[1], "list") || resp.Is(args[1], "help")) {
			return ""
		}
		return "enable-module-command"
	}
	for i := 2; i < len(args); i += 2 {
		if slices.ContainsFunc(protectedSettings, func(name string) bool { return resp.Is(args[i], name) }) {
			return "enable-protected-configs"
		}
	}
	return ""
}
