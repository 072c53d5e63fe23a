// Package upstream holds the connections to Redis: those that clients share,
// private ones, and the proxy's own.
package upstream

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/singleflight"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/internal/wire"
	"github.com/cacheproxy/cacheproxy/policy"
)

// maxLanes bounds the shared connections of one identity. Redis runs commands
// on one thread, and fewer connections give it larger batches.
const maxLanes = 4

// Redis is the server behind the proxy.
type Redis struct {
	options *redis.Options
	tls     atomic.Pointer[tls.Config]
	timeout time.Duration
	limits  policy.Limits
	lanes   int
	watcher *wire.Watcher
	log     *slog.Logger
	lost    prometheus.Counter

	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	// At most one of these is set.
	cluster   *cluster
	sentinels *sentinels
	readOnly  chan Identity // of a connection that was refused a write

	serverCheck atomic.Pointer[ServerCheck]
	onTryAgain  atomic.Pointer[TryAgainHandler]

	lobby    chan *Conn
	unasked  singleflight.Group // questions that wait for the lobby
	own      sync.Map           // database number to redis.UniversalClient
	noDryRun atomic.Bool
	lastWarn stats.Throttle

	table       atomic.Pointer[command.Table]
	interrupted atomic.Bool   // a connection has failed, so the next may lead to another server
	stale       chan struct{} // the table should be fetched again
	learned     chan struct{} // closed after the first attempt

	mu    sync.Mutex
	lines map[lineKey]*line
	conns map[*Conn]struct{}
	// tenure ends when the primary is left, and with it the connections of go-redis.
	tenure    context.Context
	endTenure context.CancelFunc
}

// New prepares the connections to Redis, which need not be up yet.
func New(cfg *policy.Config, watcher *wire.Watcher, log *slog.Logger, metrics prometheus.Registerer) (*Redis, error) {
	options, err := redis.ParseURL(cfg.Redis.URL)
	if err != nil {
		// The library's message may quote the URL.
		return nil, fmt.Errorf("redis.url %s is not a Redis URL", policy.Redact(cfg.Redis.URL))
	}
	r := &Redis{
		options: options,
		timeout: cfg.Redis.Timeout,
		limits:  cfg.Limits,
		lanes:   min(max(runtime.GOMAXPROCS(0)/2, 1), maxLanes),
		watcher: watcher,
		log:     log,
		lobby:   make(chan *Conn, lobbySize),
		stale:   make(chan struct{}, 1),
		learned: make(chan struct{}),
		lines:   map[lineKey]*line{},
		conns:   map[*Conn]struct{}{},
	}
	if err := r.Reload(cfg.Redis); err != nil {
		return nil, err
	}
	for range lobbySize {
		r.lobby <- nil
	}
	r.registerMetrics(promauto.With(metrics))
	r.table.Store(command.Builtin())
	r.ctx, r.cancel = context.WithCancel(context.Background())
	r.tenure, r.endTenure = context.WithCancel(r.ctx)
	switch {
	case cfg.Redis.Cluster != nil:
		r.cluster = r.newCluster(cfg.Redis.Cluster.Addrs)
		r.running.Go(r.cluster.follow)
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
		r.mu.Lock()
		defer r.mu.Unlock()
		return float64(len(r.conns))
	})
}

// Close ends every connection and waits for their readers.
func (r *Redis) Close() {
	r.mu.Lock()
	r.cancel()
	for conn := range r.conns {
		conn.Close()
	}
	for _, line := range r.lines {
		if line.idle != nil {
			line.idle.Stop()
		}
	}
	r.mu.Unlock()
	for _, client := range r.own.Range {
		_ = client.(redis.UniversalClient).Close()
	}
	r.running.Wait()
}

// Timeout is how long Redis may stay silent.
func (r *Redis) Timeout() time.Duration { return r.timeout }

// Ping checks that Redis answers. With ownWork it must also accept the proxy's own credentials.
func (r *Redis) Ping(ctx context.Context, ownWork bool) error {
	if r.cluster != nil {
		// One shard's failure leaves the others worth serving.
		return r.cluster.refresh()
	}
	err := r.Own(r.options.DB).Ping(ctx).Err()
	if !ownWork && redis.HasErrorPrefix(err, "NOAUTH") {
		return nil
	}
	return err
}

func (r *Redis) open(node string, identity Identity, greeting [][]byte, owner Owner) *Conn {
	conn := r.newConn(node, identity, owner)
	r.start(conn, greeting)
	return conn
}

func (r *Redis) newConn(node string, identity Identity, owner Owner) *Conn {
	c := &Conn{redis: r, node: node, identity: identity, owner: owner}
	c.ctx, c.cancel = context.WithCancel(r.ctx)
	c.out.Init(&c.mu, c.wrote)
	c.watchdog = time.AfterFunc(time.Hour, c.tick)
	c.watchdog.Stop()
	return c
}

func (r *Redis) start(c *Conn, greeting [][]byte) {
	run := func() { c.run(greeting) }
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ctx.Err() != nil {
		go run() // It fails at its dial.
		return
	}
	r.conns[c] = struct{}{}
	r.running.Go(run)
}

// closed is told by each connection's reader why it ended, and how many replies it left unanswered.
func (r *Redis) closed(c *Conn, cause error, unanswered int) {
	r.mu.Lock()
	delete(r.conns, c)
	r.mu.Unlock()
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
