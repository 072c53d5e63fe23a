// Package upstream holds the connections to Redis. There are four kinds:
//
//   - Shared connections (shared.go) carry the commands of all clients that have the same Identity.
//   - A private connection belongs to one client, for commands that block or leave state behind.
//   - Handshakes (handshake.go) are a few connections on which Redis checks logins and answers questions about access.
//   - Redis.Own is a go-redis client for the proxy's own work.
//
// The first three are Conns (conn.go), which carry raw bytes and never send a command twice. go-redis may send a command again
// after a lost reply. A Topology says which server a connection leads to.
//
// The lock order is SharedRoute.mu, sharedConn.mu, Pool.mu, Conn.mu. The reader of a shared connection never blocks, since many
// clients depend on it.
package upstream

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/wire"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Options are what Redis is built from, beside the configuration.
type Options struct {
	Watcher  *wire.Watcher
	Log      *slog.Logger
	Metrics  stats.Metrics
	Dial     func(ctx context.Context, network, address string) (net.Conn, error) // nil for net's own
	Topology func(*Redis) Topology
}

// Redis is the proxy's access to the server or servers behind it.
type Redis struct {
	Topology
	*Pool
	Handshakes *Handshakes

	access     accessChecks
	own        sync.Map // database number to redis.UniversalClient
	onTryAgain atomic.Pointer[TryAgainHandler]
}

// New prepares the connections to Redis, which need not be up yet.
func New(cfg *policy.Config, options Options) (*Redis, error) {
	dialer, err := newDialer(cfg.Redis, options.Dial)
	if err != nil {
		return nil, err
	}
	r := &Redis{Pool: newPool(dialer, cfg.Limits, options)}
	r.Handshakes, r.access.Handshakes = newHandshakes(r), newHandshakes(r)
	r.Topology = options.Topology(r)
	r.topology = r.Topology
	r.running.Go(func() {
		r.Follow(r.ctx, func() { r.running.Go(func() { r.commands.follow(r.ctx, r.askForCommands) }) })
	})
	return r, nil
}

// Close ends every connection and waits for their readers.
func (r *Redis) Close() {
	r.closeAll()
	for _, client := range r.own.Range {
		_ = client.(redis.UniversalClient).Close()
	}
	r.running.Wait()
}

// Reload applies the credentials and TLS files of settings to new connections. After an error nothing has changed.
func (r *Redis) Reload(settings policy.Redis) error {
	user := r.OwnIdentity(0, 2).User
	err := r.reload(settings)
	if r.OwnIdentity(0, 2).User != user {
		r.ownSockets.close() // go-redis's open connections are logged in as the former user.
		r.access.noDryRun.Store(false)
	}
	return err
}

// Commands returns what is known of the server's commands.
func (r *Redis) Commands() *command.Table { return r.commands.table.Load() }

// AwaitCommands waits until the first attempt to fetch the server's commands has ended, whether or not it succeeded.
func (r *Redis) AwaitCommands() { <-r.commands.learned }

func (r *Redis) askForCommands() (reply []byte, err error) {
	return r.Probe(r.Home(false).Node, r.OwnIdentity(0, 2), r.Timeout(), resp.Command("COMMAND"))
}

// PingPrimary checks that one of Primaries answers, and accepts the proxy's own credentials.
func (r *Redis) PingPrimary(node string) error {
	if reply, err := r.Probe(node, r.OwnIdentity(0, 2), r.Timeout(), resp.Ping); resp.IsError(reply) {
		return cmp.Or(err, errors.New(string(resp.Text(reply))))
	}
	return nil
}

// Do runs commands on a shared connection of identity, and returns their replies. The commands must have the flag
// command.Shared. A lost reply becomes an error reply. Unlike go-redis, Do never sends a command twice.
func (r *Redis) Do(identity Identity, commands ...[]byte) [][]byte {
	return doShared(r.Shared(identity, 0), commands)
}

// DoEach is Do for commands that are already joined in raw. It copies no reply: take gets each in turn on the connection's
// reader, and must neither block nor keep the bytes.
func (r *Redis) DoEach(identity Identity, raw []byte, commands int, take func(reply []byte)) {
	doEach(r.Shared(identity, 0), raw, commands, take)
}

// DoEachOn is DoEach on one node of a Cluster. It follows no redirection.
func (r *Redis) DoEachOn(node string, identity Identity, raw []byte, commands int, take func(reply []byte)) {
	doEach(r.SharedTo(node, identity, 0), raw, commands, take)
}

func doEach(route Shared, raw []byte, commands int, take func(reply []byte)) {
	defer route.Release()
	_ = exchange(route, raw, commands, take) // take has already received any error as a reply.
}

// DoOn is Do on one node of a Cluster. It follows no redirection.
func (r *Redis) DoOn(node string, identity Identity, commands ...[]byte) [][]byte {
	return doShared(r.SharedTo(node, identity, 0), commands)
}

func doShared(route Shared, commands [][]byte) [][]byte {
	defer route.Release()
	replies, _ := roundTrip(route, commands)
	return replies
}

// Own returns the client for the proxy's own work in a database, under the
// credentials of redis.url. It may send a command again after a lost reply,
// so it is for idempotent commands only, and never for a client's.
func (r *Redis) Own(db int) redis.UniversalClient {
	if client, ok := r.own.Load(db); ok {
		return client.(redis.UniversalClient)
	}
	fresh := r.NewClient(db)
	client, raced := r.own.LoadOrStore(db, fresh)
	if raced {
		_ = fresh.Close()
	}
	return client.(redis.UniversalClient)
}

// EachPrimary calls visit with Own's client for each primary. It may do so from several goroutines at once.
func (r *Redis) EachPrimary(ctx context.Context, db int, visit func(context.Context, *redis.Client) error) error {
	client := r.Own(db)
	if shards, ok := client.(*redis.ClusterClient); ok {
		return shards.ForEachMaster(ctx, visit)
	}
	return visit(ctx, client.(*redis.Client))
}

// TryAgainHandler is offered each command that a Cluster has answered with TRYAGAIN, because its slot is being moved and no
// node has all its keys. The handler must not block. It returns nil to have the command retried as usual, or else a function
// that runs the command another way. The sender's later commands in that slot wait for that function.
type TryAgainHandler func(command []byte) (run func(who Identity) (reply []byte))

// SetTryAgainHandler replaces the TryAgainHandler. At first there is none.
func (r *Redis) SetTryAgainHandler(handler TryAgainHandler) { r.onTryAgain.Store(&handler) }

// TryAgain calls the TryAgainHandler, if there is one.
func (r *Redis) TryAgain(command []byte) (run func(who Identity) (reply []byte)) {
	if handler := r.onTryAgain.Load(); handler != nil {
		return (*handler)(command)
	}
	return nil
}
