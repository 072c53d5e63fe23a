package upstream

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"

	"github.com/cacheproxy/cacheproxy/internal/wire"
)

// ownPoolSize bounds the connections for the proxy's own work in one database.
const ownPoolSize = 32

// Own returns the client for the proxy's own work in a database, under the
// credentials of redis.url. It may send a command again after a lost reply,
// so it is for idempotent commands only, and never for a client's.
func (r *Redis) Own(db int) redis.UniversalClient {
	if client, ok := r.own.Load(db); ok {
		return client.(redis.UniversalClient)
	}
	fresh := r.newOwn(db)
	client, raced := r.own.LoadOrStore(db, fresh)
	if raced {
		_ = fresh.Close()
	}
	return client.(redis.UniversalClient)
}

// EachPrimary gives visit the part of Own that leads to each primary. It may call it from several goroutines at once.
func (r *Redis) EachPrimary(ctx context.Context, db int, visit func(context.Context, *redis.Client) error) error {
	client := r.Own(db)
	if shards, ok := client.(*redis.ClusterClient); ok {
		return shards.ForEachMaster(ctx, visit)
	}
	return visit(ctx, client.(*redis.Client))
}

func (r *Redis) newOwn(db int) redis.UniversalClient {
	if r.cluster == nil {
		options := r.clientOptions(r.options.Addr, func(ctx context.Context, network, _ string) (net.Conn, error) {
			return r.dialOwn(ctx, network, "")
		})
		options.DB = db
		return redis.NewClient(options)
	}
	client := redis.NewClusterClient(&redis.ClusterOptions{
		Addrs: r.cluster.seeds,
		ClusterSlots: func(context.Context) ([]redis.ClusterSlot, error) {
			r.AwaitCommands()
			return r.cluster.slots.Load().ranges, nil
		},
		NewClient: func(node *redis.Options) *redis.Client {
			options := r.clientOptions(node.Addr, r.dialOwn)
			options.MaxRetries = -1
			return redis.NewClient(options)
		},
		// A script on a key and its companion is told to try again for as long as their slot is being moved.
		MaxRedirects:    int(r.timeout / (2 * retryPause)),
		MinRetryBackoff: retryPause,
		MaxRetryBackoff: 2 * retryPause,

		DisableRoutingPolicies:   true,
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	})
	client.AddHook(deadline(r.patience))
	return client
}

// deadline is a go-redis hook that bounds a command with all its retries.
type deadline time.Duration

func (deadline) DialHook(next redis.DialHook) redis.DialHook { return next }

func (d deadline) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return within(d, next) }

func (d deadline) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return within(d, next)
}

func within[T any](d deadline, next func(context.Context, T) error) func(context.Context, T) error {
	return func(ctx context.Context, work T) error {
		ctx, cancel := context.WithTimeout(ctx, time.Duration(d))
		defer cancel()
		return next(ctx, work)
	}
}

func (r *Redis) clientOptions(addr string, dial func(ctx context.Context, network, addr string) (net.Conn, error)) *redis.Options {
	return &redis.Options{
		Addr:     addr,
		Dialer:   dial,
		Protocol: 2,
		CredentialsProviderContext: func(context.Context) (user, password string, err error) {
			login := r.credentials.Load().own
			password, err = login.password()
			return login.User, password, err
		},

		PoolSize:              ownPoolSize,
		PoolTimeout:           r.patience,
		DialTimeout:           r.patience,
		ReadTimeout:           r.patience,
		ContextTimeoutEnabled: true,
		MaxRetries:            1,

		DisableIdentity:          true,
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	}
}

func (r *Redis) dialOwn(ctx context.Context, _, node string) (net.Conn, error) {
	current := r.ownSockets.context(node)
	conn, err := r.dial(ctx, node, func(s socket) net.Conn {
		if r.probesHosts {
			wire.GiveUpAfter(s, r.timeout)
		}
		return ownSocket{s, context.AfterFunc(current, func() { _ = s.Close() })}
	})
	if err == nil {
		r.checkServer(ctx, node)
	}
	return neverFailing(conn, err)
}

// ownSockets closes the sockets of go-redis, which has no way to be told that a node has been replaced.
type ownSockets struct {
	mu    sync.Mutex
	nodes map[string]nodeContext
}

type nodeContext struct {
	context.Context
	cancel context.CancelFunc
}

// context ends at the next close of node.
func (o *ownSockets) context(node string) context.Context {
	o.mu.Lock()
	defer o.mu.Unlock()
	if _, ok := o.nodes[node]; !ok {
		ctx, cancel := context.WithCancel(context.Background()) //nolint:gosec // close calls it
		o.nodes[node] = nodeContext{ctx, cancel}
	}
	return o.nodes[node]
}

func (o *ownSockets) close(node string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if current, ok := o.nodes[node]; ok {
		current.cancel()
		delete(o.nodes, node)
	}
}

func (o *ownSockets) closeAll() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, current := range o.nodes {
		current.cancel()
	}
	clear(o.nodes)
}

type ownSocket struct {
	socket
	forget func() bool
}

func (s ownSocket) Close() error {
	s.forget()
	return s.socket.Close()
}

// neverFailing turns a failed dial into a connection that fails. After a run
// of failed dials go-redis tries only once a second, which would delay recovery by that much.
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

// OwnIdentity is the identity of Own, for commands that go-redis must not send
// twice or whose replies must stay as bytes.
func (r *Redis) OwnIdentity(db, protocol int) Identity {
	return Identity{Login: r.credentials.Load().own, DB: db, Protocol: protocol}
}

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
