package upstream

import (
	"cmp"
	"context"
	"net"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"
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
	client.AddHook(deadline(r.timeout))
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
		Username: r.options.Username,
		Password: r.options.Password,
		Protocol: 2,

		PoolSize:              ownPoolSize,
		PoolTimeout:           r.timeout,
		DialTimeout:           r.timeout,
		ReadTimeout:           r.timeout,
		ContextTimeoutEnabled: true,
		MaxRetries:            1,

		DisableIdentity:          true,
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	}
}

func (r *Redis) dialOwn(ctx context.Context, _, node string) (net.Conn, error) {
	r.mu.Lock()
	tenure := r.tenure
	r.mu.Unlock()
	conn, err := r.dial(ctx, node, func(s socket) net.Conn {
		return tenant{s, context.AfterFunc(tenure, func() { _ = s.Close() })}
	})
	if err == nil {
		r.checkServer(ctx, node)
	}
	return neverFailing(conn, err)
}

// tenant is a connection that is closed when its primary is left.
type tenant struct {
	socket
	forget func() bool
}

func (t tenant) Close() error {
	t.forget()
	return t.socket.Close()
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
	login := Login{Given: r.options.Username != "" || r.options.Password != ""}
	if login.Given {
		login.User, login.Password = cmp.Or(r.options.Username, "default"), r.options.Password
	}
	return Identity{Login: login, DB: db, Protocol: protocol}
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
