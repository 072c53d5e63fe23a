package upstream

import (
	"context"
	"net"
	"slices"
	"sync"
	"syscall"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"
)

// ownPoolSize bounds the connections for the proxy's own work in one database.
const ownPoolSize = 32

// ClientOptions returns the options of a go-redis client that connects with dial, under the proxy's own credentials.
func (d *dialer) ClientOptions(address string, dial func(ctx context.Context, address string) (net.Conn, error)) *redis.Options {
	return &redis.Options{
		Addr:     address,
		Protocol: 2,
		Dialer: func(ctx context.Context, _, address string) (net.Conn, error) {
			return neverFailing(dial(ctx, address))
		},
		CredentialsProviderContext: func(context.Context) (user, password string, err error) {
			login := d.credentials.Load().own
			password, err = login.password()
			return login.User, password, err
		},

		PoolSize:              ownPoolSize,
		PoolTimeout:           d.patience,
		DialTimeout:           d.patience,
		ReadTimeout:           d.patience,
		ContextTimeoutEnabled: true,
		MaxRetries:            1,

		DisableIdentity:          true,
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	}
}

// SentinelOptions is ClientOptions for a Sentinel.
func (d *dialer) SentinelOptions(address string, secure bool) *redis.Options {
	options := d.ClientOptions(address, func(ctx context.Context, address string) (net.Conn, error) {
		return d.connect(ctx, "tcp", address, secure, nil)
	})
	options.ReadTimeout, options.DialTimeout = d.timeout, d.timeout
	options.CredentialsProviderContext = func(context.Context) (user, password string, _ error) {
		login := d.credentials.Load().sentinel
		return login.User, login.Password, nil
	}
	return options
}

// ownSockets can close the sockets that go-redis has open to a node, since go-redis cannot be told that a node has been
// replaced.
type ownSockets struct {
	mu    sync.Mutex
	nodes map[string]nodeContext
}

type nodeContext struct {
	context.Context
	cancel context.CancelFunc
}

// context returns a context that ends when close is next called for node.
func (o *ownSockets) context(node string) context.Context {
	o.mu.Lock()
	defer o.mu.Unlock()
	if _, ok := o.nodes[node]; !ok {
		ctx, cancel := context.WithCancel(context.Background()) //nolint:gosec // close calls it
		o.nodes[node] = nodeContext{ctx, cancel}
	}
	return o.nodes[node]
}

// close closes the sockets of the nodes, or of all if none is named.
func (o *ownSockets) close(nodes ...string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for node, current := range o.nodes {
		if nodes == nil || slices.Contains(nodes, node) {
			current.cancel()
			delete(o.nodes, node)
		}
	}
}

// closeWith returns conn, which is closed when ctx ends.
func closeWith(ctx context.Context, conn net.Conn) net.Conn {
	own := ownSocket{conn, context.AfterFunc(ctx, func() { _ = conn.Close() })}
	if system, ok := conn.(syscall.Conn); ok {
		// go-redis looks at the socket to see whether an idle connection has been closed.
		return struct {
			ownSocket
			syscall.Conn
		}{own, system}
	}
	return own
}

type ownSocket struct {
	net.Conn
	forget func() bool
}

func (s ownSocket) Close() error {
	s.forget()
	return s.Conn.Close()
}

// neverFailing turns a failed dial into a connection whose reads and writes fail. After a run of failed dials, go-redis dials
// only once a second, which would delay recovery by up to that long.
func neverFailing(conn net.Conn, err error) (net.Conn, error) {
	if err != nil {
		pipe, _ := net.Pipe()
		return failedConn{pipe, err}, nil
	}
	return conn, nil
}

type failedConn struct {
	net.Conn
	err error
}

func (c failedConn) Read([]byte) (int, error)  { return 0, c.err }
func (c failedConn) Write([]byte) (int, error) { return 0, c.err }

// Args joins a command's words and arguments in the form that go-redis takes.
func Args(words []string, rest [][]byte) []any {
	args := make([]any, 0, len(words)+len(rest))
	for _, word := range words {
		args = append(args, word)
	}
	for _, arg := range rest {
		args = append(args, arg)
	}
	return args
}
