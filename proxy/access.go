package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wire"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	tlsHandshakeTimeout = 10 * time.Second
	// strangerArguments is how many arguments Redis takes from a client that has yet to log in.
	strangerArguments = 10
)

func serverTLS(files *policy.TLS) (*tls.Config, error) {
	certificates, authority, err := wire.ReadTLSFiles(files.Cert, files.Key, files.ClientCA)
	config := &tls.Config{Certificates: certificates, ClientCAs: authority}
	if authority != nil {
		config.ClientAuth = tls.RequireAndVerifyClientCert
	}
	return config, err
}

// checkPeer completes the TLS handshake, if any, and notes where the client comes from.
func (c *client) checkPeer() error {
	verified := false
	if secure, ok := c.socket.Conn.(*tls.Conn); ok {
		ctx, cancel := context.WithTimeout(context.Background(), tlsHandshakeTimeout)
		defer cancel()
		if err := secure.HandshakeContext(ctx); err != nil {
			c.proxy.metrics.denied.WithLabelValues("tls").Inc()
			c.proxy.log.Debug("a TLS handshake failed", "client", c.socket.RemoteAddr(), "error", err)
			return err
		}
		verified = len(secure.ConnectionState().VerifiedChains) > 0
	}
	switch addr := c.socket.RemoteAddr().(type) {
	case *net.UnixAddr:
	case *net.TCPAddr:
		c.remote = !addr.IP.IsLoopback()
	default:
		c.remote = true
	}
	c.exposed = c.remote && !verified && c.proxy.started.ProtectedMode
	return nil
}

// admit has Redis judge a client that has not logged in. An open shared
// connection proves nothing, since it outlives a change of password. admit
// reports whether the current command may go on, and has answered it if not.
func (c *client) admit() bool {
	role := c.cmd.Spec.Role
	// These reach Redis on a connection that has been reset, or not at all.
	judged := role == command.Handshake || role == command.Reset || role == command.Quit || role == command.HTTP
	if judged && !c.exposed {
		return true
	}
	needsPassword, ok := c.needsPassword()
	switch {
	case !ok:
		// What is pipelined behind these must not run without them.
		if role != command.Ordinary {
			c.stop()
		}
		return false
	case !needsPassword:
		c.setAdmitted(true)
	case !judged && role != command.Garbled:
		reply, err := c.proxy.redis.Handshakes().TryAnonymously(c.cmd.Raw)
		if err != nil {
			reply = c.failure(err)
		}
		c.answer(reply)
		return false
	}
	return true
}

// admitLarge is admit for a request that is too large for a client that has yet to log in.
func (c *client) admitLarge() bool {
	needsPassword, ok := c.needsPassword()
	switch {
	case !ok:
	case needsPassword:
		c.proxy.metrics.limited.WithLabelValues("request_size_before_auth").Inc()
		c.answer(resp.Errorf("before it logs in, a client may send %d arguments and limits.request_size_before_auth (%d) bytes",
			c.limits.Arguments, c.limits.Size))
	default:
		c.setAdmitted(true)
	}
	return c.admitted
}

// needsPassword asks Redis, and applies protected mode. Unless ok, it has answered the client.
func (c *client) needsPassword() (needs, ok bool) {
	needs, err := c.proxy.redis.Handshakes().NeedsPassword()
	switch {
	case err != nil:
		c.answer(c.failure(err))
		return false, false
	case c.exposed && !needs:
		c.proxy.metrics.denied.WithLabelValues("protected_mode").Inc()
		c.answer(resp.Errorf("protected mode: Redis asks for no password, so only clients on this host are let in. " +
			"Give Redis a password, require client certificates with tls.client_ca, or set protected_mode: false"))
		c.stop()
		return false, false
	}
	c.exposed = false
	return needs, true
}

func (c *client) setAdmitted(admitted bool) {
	c.admitted, c.limits = admitted, &c.proxy.strangerLimits
	if admitted {
		c.limits = &c.proxy.limits
	}
}

// failure returns the reply for an error met on the client's behalf.
func (c *client) failure(err error) []byte {
	if errors.Is(err, upstream.ErrLogin) {
		c.stop()
	}
	return resp.Error(err)
}

// protectedSettings are those that Redis guards with enable-protected-configs.
var protectedSettings = []string{"dir", "dbfilename"}

// localOnly repeats Redis's check of the client's address, which Redis cannot see through the proxy.
func (c *client) localOnly() {
	setting := c.guardingSetting()
	if c.remote && setting != "" {
		values, _ := c.proxy.redis.Own(0).ConfigGet(context.Background(), setting).Result()
		if values[setting] != "yes" {
			c.proxy.metrics.denied.WithLabelValues("local_only").Inc()
			c.Reply(resp.Errorf("this command is not allowed from another host unless Redis has %s yes", setting))
			return
		}
	}
	c.pass()
}

// guardingSetting returns the Redis setting that may keep the current command to local clients.
func (c *client) guardingSetting() string {
	args := c.cmd.Args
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
