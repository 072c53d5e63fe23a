// Package proxy is the server: it accepts Redis clients, relays their commands,
// keeps their replies in order, and lets the features step in where a rule applies.
package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wire"
	"github.com/cacheproxy/cacheproxy/policy"
)

// ErrClosed is what Serve returns after Shutdown.
var ErrClosed = errors.New("the proxy is shut down")

// Options are what a configuration file cannot say. The zero value is ready to use.
type Options struct {
	// Loaders holds the loader of each source that has custom: true, by the source's name.
	Loaders map[string]backend.Loader
	// Logger is slog.Default() if nil.
	Logger *slog.Logger
}

// Proxy is a cacheproxy server.
type Proxy struct {
	log      *slog.Logger
	epoch    time.Time
	registry *prometheus.Registry
	metrics  metrics
	watcher  *wire.Watcher
	redis    *upstream.Redis
	features []feature.Feature
	sources  *source.Registry

	started   *policy.Config // has the settings that need a restart
	current   atomic.Pointer[generation]
	reloading sync.Mutex // also keeps close apart from Reload

	limits         resp.RequestLimits
	strangerLimits resp.RequestLimits // for a client that has yet to log in
	buffered       atomic.Int64

	serving   sync.WaitGroup // the clients' dispatchers
	closeOnce sync.Once

	// mu is taken before any client's.
	mu        sync.Mutex
	closed    bool
	listeners []net.Listener
	clients   map[*client]struct{}
	lastSeat  int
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
	p.features = newFeatures(cfg, feature.Env{Redis: p.redis, ACL: acl.New(p.redis), Log: p.log, Metrics: p.registry})
	for _, f := range p.features {
		f.Configure(cfg, p.current.Load().sources)
	}
	return p, nil
}

// connect returns a proxy that has everything but its features.
func connect(cfg *policy.Config, options Options) (_ *Proxy, err error) {
	limits := cfg.Limits
	p := &Proxy{
		log:      cmp.Or(options.Logger, slog.Default()),
		epoch:    time.Now(),
		registry: prometheus.NewRegistry(),
		started:  cfg,
		limits:   resp.RequestLimits{Size: limits.RequestSize, Arguments: limits.Arguments, Inline: limits.InlineLength},
		strangerLimits: resp.RequestLimits{
			Size:      min(limits.RequestSize, limits.RequestSizeBeforeAuth),
			Arguments: min(limits.Arguments, strangerArguments),
			Inline:    limits.InlineLength,
		},
		clients: map[*client]struct{}{},
	}
	p.sources = source.NewRegistry(options.Loaders, p.log)
	defer func() {
		if err != nil {
			p.close()
		}
	}()
	p.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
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
	if p.redis, err = upstream.New(cfg, p.watcher, p.log, p.registry); err != nil {
		return nil, err
	}
	return p, nil
}

// Serve accepts clients from listener, with TLS if the configuration has it,
// until Shutdown. It closes listener, and always returns an error.
func (p *Proxy) Serve(listener net.Listener) error {
	defer listener.Close()
	p.mu.Lock()
	closed := p.closed
	p.listeners = append(p.listeners, listener)
	p.mu.Unlock()
	if closed {
		return ErrClosed
	}
	for {
		conn, err := listener.Accept()
		switch {
		case err == nil:
			p.accept(conn)
		case p.isClosed():
			return ErrClosed
		case errors.Is(err, net.ErrClosed):
			return err
		default:
			// Mostly a lack of file descriptors, which passes as clients leave.
			p.log.Warn("cannot accept a client", "error", err)
			time.Sleep(100 * time.Millisecond)
		}
	}
}

func (p *Proxy) isClosed() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.closed
}

func (p *Proxy) accept(conn net.Conn) {
	if config := p.current.Load().tls; config != nil {
		conn = tls.Server(conn, config)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closed:
		_ = conn.Close()
	case len(p.clients) >= p.started.Limits.Clients:
		p.metrics.limited.WithLabelValues("clients").Inc()
		p.serving.Go(func() { p.turnAway(conn) })
	default:
		p.metrics.accepted.Inc()
		p.lastSeat++
		c := newClient(p, conn, p.lastSeat)
		p.clients[c] = struct{}{}
		p.serving.Go(func() {
			c.serve()
			p.mu.Lock()
			defer p.mu.Unlock()
			delete(p.clients, c)
		})
	}
}

func (p *Proxy) turnAway(conn net.Conn) {
	socket := p.watcher.Wrap(conn, nil)
	defer socket.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Second))
	_, _ = conn.Write(resp.Errorf("max number of clients reached: limits.clients is %d", p.started.Limits.Clients))
	linger(socket)
}

// Shutdown stops accepting clients and commands, and disconnects each client
// once its commands in flight are answered. If ctx ends first, it disconnects
// the rest at once and returns ctx's error. Either way it releases everything.
func (p *Proxy) Shutdown(ctx context.Context) error {
	p.mu.Lock()
	p.closed = true
	for _, listener := range p.listeners {
		_ = listener.Close()
	}
	p.mu.Unlock()
	p.eachClient((*client).stop)

	cancel := context.AfterFunc(ctx, func() {
		p.eachClient((*client).kill)
		p.close()
	})
	p.serving.Wait()
	inTime := cancel()
	p.close()
	if !inTime {
		return ctx.Err()
	}
	return nil
}

func (p *Proxy) eachClient(do func(*client)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for c := range p.clients {
		do(c)
	}
}

// close releases whatever connect and New have got as far as making.
func (p *Proxy) close() {
	p.closeOnce.Do(func() {
		p.reloading.Lock()
		defer p.reloading.Unlock()
		if p.redis != nil {
			// The features' last commands must not wait out a silent Redis.
			defer time.AfterFunc(p.redis.Timeout(), p.redis.Close).Stop()
		}
		for _, f := range p.features {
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
