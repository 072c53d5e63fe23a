// Package upstream holds the connections to Redis: those that clients share,
// private ones, and the proxy's own.
package upstream

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/internal/wire"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// maxLanes bounds the shared connections of one identity. Redis runs commands
	// on one thread, and fewer connections give it larger batches.
	maxLanes = 4
	// Without redis.timeout, a slow Redis gets defaultPatience, and a host that answers nothing gets defaultTimeout.
	// That is below the 5 s after which go-redis gives up, so that the client reads the proxy's error.
	defaultPatience = time.Minute
	defaultTimeout  = 4 * time.Second
)

// Redis is the server behind the proxy.
type Redis struct {
	options     *redis.Options
	credentials atomic.Pointer[credentials]
	patience    time.Duration // for a reply
	timeout     time.Duration // for what does not wait on Redis's other work, such as a dial
	probesHosts bool          // a dead host is noticed before patience runs out
	limits      policy.Limits
	lanes       int
	watcher     *wire.Watcher
	log         *slog.Logger
	lost        prometheus.Counter

	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	// At most one of these is set.
	cluster   *cluster
	sentinels *sentinels
	readOnly  chan Identity // of a connection that was refused a write

	serverCheck atomic.Pointer[ServerCheck]
	onTryAgain  atomic.Pointer[TryAgainHandler]

	handshakes *Handshakes
	own        sync.Map // database number to redis.UniversalClient
	ownSockets ownSockets
	noDryRun   atomic.Bool
	lastWarn   stats.Throttle

	table       atomic.Pointer[command.Table]
	interrupted atomic.Bool   // a connection has failed, so the next may lead to another server
	stale       chan struct{} // the table should be fetched again
	learned     chan struct{} // closed after the first attempt

	mu     sync.Mutex
	shared map[sharedKey]*sharedConn
	conns  map[*Conn]struct{}
}

// New prepares the connections to Redis, which need not be up yet.
func New(cfg *policy.Config, watcher *wire.Watcher, log *slog.Logger, metrics prometheus.Registerer) (*Redis, error) {
	options, err := parseURL(cfg.Redis.URL)
	if err != nil {
		return nil, err
	}
	r := &Redis{
		options:     options,
		patience:    cmp.Or(cfg.Redis.Timeout, defaultPatience),
		timeout:     cmp.Or(cfg.Redis.Timeout, defaultTimeout),
		probesHosts: cfg.Redis.Timeout == 0,
		limits:      cfg.Limits,
		lanes:       min(max(runtime.GOMAXPROCS(0)/2, 1), maxLanes),
		watcher:     watcher,
		log:         log,
		ownSockets:  ownSockets{nodes: map[string]nodeContext{}},
		stale:       make(chan struct{}, 1),
		learned:     make(chan struct{}),
		shared:      map[sharedKey]*sharedConn{},
		conns:       map[*Conn]struct{}{},
	}
	if err := r.Reload(cfg.Redis); err != nil {
		return nil, err
	}
	r.handshakes = newHandshakes(r)
	r.registerMetrics(promauto.With(metrics))
	r.table.Store(command.Builtin())
	r.ctx, r.cancel = context.WithCancel(context.Background())
	switch {
	case cfg.Redis.Cluster != nil:
		r.cluster = r.newCluster(cfg.Redis.Cluster.Addrs)
		r.running.Go(r.cluster.follow)
		r.running.Go(r.cluster.home.follow)
	case cfg.Redis.Sentinel != nil:
		r.followSentinels(cfg.Redis.Sentinel)
	default:
		r.readOnly = make(chan Identity, 1)
		r.running.Go(r.followName)
	}
	r.running.Go(r.learnCommands)
	return r, nil
}

func (r *Redis) registerMetrics(metrics promauto.Factory) {
	r.lost = metrics.NewCounter(prometheus.CounterOpts{
		Name: "cacheproxy_redis_errors_total",
		Help: "Commands that got no reply because Redis was unreachable, silent or gone.",
	})
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "cacheproxy_redis_connections",
		Help: "Connections to Redis that serve clients, shared and private.",
	}, func() float64 {
		return r.count(func(c *Conn) bool { return !c.quiet })
	})
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "cacheproxy_redis_spare_connections",
		Help: "Those of them that were opened because a shared connection had stalled.",
	}, func() float64 {
		return r.count(func(c *Conn) bool { return c.spare && c.Ready() })
	})
}

func (r *Redis) count(counts func(*Conn) bool) (n float64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for conn := range r.conns {
		if counts(conn) {
			n++
		}
	}
	return n
}

// Close ends every connection and waits for their readers.
func (r *Redis) Close() {
	r.mu.Lock()
	r.cancel()
	for conn := range r.conns {
		conn.Close()
	}
	for _, shared := range r.shared {
		if shared.idle != nil {
			shared.idle.Stop()
		}
	}
	r.mu.Unlock()
	r.ownSockets.closeAll()
	for _, client := range r.own.Range {
		_ = client.(redis.UniversalClient).Close()
	}
	r.running.Wait()
}

// Timeout is how long to wait for something that does not depend on Redis's other work.
func (r *Redis) Timeout() time.Duration { return r.timeout }

// Handshakes returns the connections on which Redis judges new clients.
func (r *Redis) Handshakes() *Handshakes { return r.handshakes }

// Ping checks that Redis answers. With ownWork it must also accept the proxy's own credentials.
func (r *Redis) Ping(ctx context.Context, ownWork bool) error {
	if r.cluster != nil {
		if err := r.cluster.refresh(); err != nil {
			return err
		}
		// One shard's failure leaves the others worth serving.
		return r.cluster.home.search()
	}
	ctx, cancel := context.WithTimeout(ctx, r.timeout)
	defer cancel()
	err := r.Own(r.options.DB).Ping(ctx).Err()
	if !ownWork && redis.HasErrorPrefix(err, "NOAUTH") {
		return nil
	}
	return err
}

// PingPrimary checks that one of Primaries answers, and accepts the proxy's own credentials.
func (r *Redis) PingPrimary(node string) error {
	probe := r.openProbe(node, r.timeout)
	defer probe.Close()
	replies, err := probe.Do(pingCommand)
	if err == nil && resp.IsError(replies[0]) {
		return errors.New(string(resp.Text(replies[0])))
	}
	return err
}

func (r *Redis) open(node string, identity Identity, labels Labels, extra greeting, owner Owner) *Conn {
	conn := r.newConn(node, identity, owner)
	conn.labels, conn.extra = labels, extra
	r.start(conn)
	return conn
}

func (r *Redis) newConn(node string, identity Identity, owner Owner) *Conn {
	c := &Conn{redis: r, node: node, identity: identity, owner: owner, patience: r.patience}
	c.ctx, c.cancel = context.WithCancel(r.ctx)
	c.out.Init(&c.mu, c.wrote)
	c.watchdog.init(c)
	return c
}

func (r *Redis) start(c *Conn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ctx.Err() != nil {
		go c.run() // It fails at its dial.
		return
	}
	r.conns[c] = struct{}{}
	r.running.Go(c.run)
}

// closed is told by each connection's reader why it ended, and how many replies it left unanswered.
func (r *Redis) closed(c *Conn, cause error, unanswered int) {
	r.mu.Lock()
	delete(r.conns, c)
	r.mu.Unlock()
	if c.quiet {
		return
	}
	if !errors.Is(cause, ErrAbandoned) {
		r.interrupted.Store(true)
		if r.cluster != nil {
			wake.Signal(r.cluster.stale)
		}
	}
	if unanswered == 0 || errors.Is(cause, ErrAbandoned) {
		return
	}
	r.lost.Add(float64(unanswered))
	if r.lastWarn.Allow() {
		r.log.Warn("a connection to Redis failed", "error", cause, "unanswered", unanswered)
	}
}
