// Package proxy puts cacheproxy together, for the program and for others that embed it.
package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/server"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/status"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/upstream/cluster"
	"github.com/cacheproxy/cacheproxy/internal/upstream/sentinel"
	"github.com/cacheproxy/cacheproxy/internal/wire"
	"github.com/cacheproxy/cacheproxy/policy"
)

// ErrClosed is what Serve returns after Shutdown.
var ErrClosed = server.ErrClosed

// Options are what a configuration file cannot say. The zero value is ready to use.
type Options struct {
	// Loaders holds the loader of each source that has custom: true, by the source's name.
	Loaders map[string]backend.Loader
	// Drivers replaces the built-in driver of each kind of database that it holds.
	Drivers map[policy.Driver]backend.Driver
	// Logger is slog.Default() if nil.
	Logger *slog.Logger
	// Registerer, if not nil, gets the proxy's metrics too, until Shutdown. Those of the Go runtime and the process are left out.
	Registerer prometheus.Registerer
	// Dial, if not nil, makes the connections to Redis and Sentinel. The proxy adds TLS where the configuration asks for it.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// Instance, if not empty, is the name under which the proxy lists itself in Redis, to compare its rules with those of the others.
	Instance string
	// Version is shown on the status page, and in cacheproxy_build_info.
	Version string
}

// Proxy is a cacheproxy server.
type Proxy struct {
	log      *slog.Logger
	registry *prometheus.Registry
	metrics  metrics
	watcher  *wire.Watcher
	redis    *upstream.Redis
	parts
	server     *server.Server  // nil in Check
	status     *status.Monitor // nil in Check
	causes     status.Causes
	unregister func()
	sources    *source.Registry

	started   *policy.Config // as at the start: the settings that need a restart keep these values
	current   atomic.Pointer[generation]
	reloading sync.Mutex // held by Reload and by close
	closeOnce sync.Once
	draining  atomic.Bool
}

// New returns a proxy for cfg. Neither Redis nor any source needs to be up.
// The caller must call Shutdown, and must not change cfg.
func New(cfg *policy.Config, options Options) (*Proxy, error) {
	cfg, err := cfg.Indexed()
	if err != nil {
		return nil, err
	}
	p, err := connect(cfg, options)
	if err != nil {
		return nil, err
	}
	checker := acl.New(p.redis)
	env := feature.Env{Redis: p.redis, ACL: checker, Log: p.log, Metrics: p.metrics.Metrics}
	p.parts = newParts(cfg, env, options)
	for _, f := range p.services {
		f.Configure(cfg, p.current.Load().sources)
	}
	p.server = server.New(server.Config{
		Redis: p.redis, ACL: checker, Features: p.features, Observer: p.observer, Limits: cfg.Limits, ProtectedMode: cfg.ProtectedMode,
		TLS: func() *tls.Config { return p.current.Load().tls }, Watcher: p.watcher, Log: p.log, Metrics: p.metrics.Metrics,
	})
	p.status = p.newMonitor()
	if theirs := options.Registerer; theirs != nil {
		if err := theirs.Register(p.registry); err != nil {
			p.close()
			return nil, fmt.Errorf("registering with Options.Registerer: %w", err)
		}
		p.unregister = func() { theirs.Unregister(p.registry) }
	}
	return p, nil
}

// connect returns a proxy that has its Redis and its sources, but no services and no server. That is enough for Check and Maintain.
func connect(cfg *policy.Config, options Options) (_ *Proxy, err error) {
	p := &Proxy{
		registry: prometheus.NewRegistry(),
		started:  cfg,
	}
	p.log = p.causes.Watch(cmp.Or(options.Logger, slog.Default()))
	p.sources = source.NewRegistry(options.Loaders, options.Drivers, p.log)
	defer func() {
		if err != nil {
			p.close()
		}
	}()
	p.registerMetrics()
	first, err := p.newGeneration(cfg)
	if err != nil {
		return nil, err
	}
	p.sources.Activate(first.sources)
	p.current.Store(first)
	if p.watcher, err = wire.NewWatcher(); err != nil {
		return nil, err
	}
	p.redis, err = upstream.New(cfg, upstream.Options{
		Watcher: p.watcher, Log: p.log, Metrics: p.metrics.Metrics, Dial: options.Dial,
		Topology: func(r *upstream.Redis) upstream.Topology { return newTopology(r, cfg) },
	})
	return p, err
}

func newTopology(r *upstream.Redis, cfg *policy.Config) upstream.Topology {
	switch {
	case cfg.Redis.Cluster != nil:
		return cluster.New(r, cfg.Redis.Cluster.Addrs, cfg.Limits.ClientBuffer)
	case cfg.Redis.Sentinel != nil:
		return sentinel.New(r, cfg.Redis.Sentinel)
	}
	return upstream.NewSingle(r)
}

// Serve accepts clients from listener, with TLS if the configuration has it,
// until Shutdown. It closes listener, and always returns an error.
func (p *Proxy) Serve(listener net.Listener) error { return p.server.Serve(listener) }

func (p *Proxy) isClosed() bool { return p.server != nil && p.server.Stopped() }

// Shutdown stops accepting clients and commands, and disconnects each client
// once its commands in flight are answered. If ctx ends first, it disconnects
// the rest at once and returns ctx's error. Either way it releases everything.
// A lock that a watchdog was renewing stays with its owner until max_hold.
func (p *Proxy) Shutdown(ctx context.Context) error {
	p.locks.Stop()
	p.server.Stop()
	cancel := context.AfterFunc(ctx, func() {
		p.server.Kill()
		p.close()
	})
	p.server.Wait()
	inTime := cancel()
	p.close()
	if !inTime {
		return ctx.Err()
	}
	return nil
}

// close releases whatever connect and New have got as far as making.
func (p *Proxy) close() {
	p.closeOnce.Do(func() {
		p.reloading.Lock()
		defer p.reloading.Unlock()
		if p.unregister != nil {
			p.unregister()
		}
		if p.redis != nil {
			// Services send Redis their last commands as they close. If Redis is silent, this cuts them off after one timeout in all.
			defer time.AfterFunc(p.redis.Timeout(), p.redis.Close).Stop()
		}
		if p.status != nil {
			p.status.Close()
		}
		for _, f := range p.services {
			f.Close()
		}
		p.sources.Close()
		if p.redis != nil {
			p.redis.Close()
		}
		if p.watcher != nil {
			p.watcher.Close()
		}
	})
}
