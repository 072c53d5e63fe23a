package upstream

import (
	"cmp"
	"context"
	"net"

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

func (r *Redis) newOwn(db int) redis.UniversalClient {
	return redis.NewClient(&redis.Options{
		Addr:     r.options.Addr,
		Dialer:   r.dialOwn,
		Username: r.options.Username,
		Password: r.options.Password,
		DB:       db,
		Protocol: 2,

		PoolSize:              ownPoolSize,
		PoolTimeout:           r.timeout,
		DialTimeout:           r.timeout,
		ReadTimeout:           r.timeout,
		ContextTimeoutEnabled: true,
		MaxRetries:            1,

		DisableIdentity:          true,
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	})
}

// dialOwn never reports a failure as such. After a run of those, go-redis dials
// only once a second, which would delay recovery by that much.
func (r *Redis) dialOwn(ctx context.Context, _, _ string) (net.Conn, error) {
	conn, err := r.dial(ctx, "")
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
