package upstream

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"runtime"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/wire"
	"github.com/cacheproxy/cacheproxy/policy"
)

// maxShared bounds the shared connections of one identity to one node. Below it, there is one for every two of Go's scheduler
// threads. Redis runs commands on one thread, and fewer connections give it larger batches.
const maxShared = 4

var errDemoted = errors.New("that server is no longer the primary")

// ServerCheck is called before commands go to a server that may be new to the proxy: for each new connection to one of
// Primaries, and when a Cluster's node becomes a primary. The commands wait until it returns. Calls may overlap, and ctx ends
// when the commands no longer wait. A ServerCheck may reach Redis only through OpenUnchecked, since any other connection would
// wait for the check itself.
type ServerCheck func(ctx context.Context, node string)

// Pool opens connections to nodes, and keeps track of those that are open.
type Pool struct {
	*dialer
	topology    Topology
	limits      policy.Limits
	sharedCount int // connections for each identity and node
	watcher     *wire.Watcher
	log         *slog.Logger
	warnings    stats.Throttle
	lost        prometheus.Counter
	commands    *commandSource
	ownSockets  ownSockets

	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	// mu guards the fields below. It is taken before any Conn.mu.
	mu     sync.Mutex
	shared map[sharedKey]*sharedConn
	conns  map[*Conn]struct{}
	checks []ServerCheck
}

func newPool(d *dialer, limits policy.Limits, options Options) *Pool {
	p := &Pool{
		dialer: d, limits: limits, watcher: options.Watcher, log: options.Log, commands: newCommandSource(),
		sharedCount: min(max(runtime.GOMAXPROCS(0)/2, 1), maxShared),
		ownSockets:  ownSockets{nodes: map[string]nodeContext{}},
		shared:      map[sharedKey]*sharedConn{},
		conns:       map[*Conn]struct{}{},
	}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	m := options.Metrics
	p.lost = m.Counter("cacheproxy_redis_errors_total", "Commands that got no reply because Redis was unreachable, silent or gone.")()
	m.Func("cacheproxy_redis_connections", "Connections to Redis that serve clients, shared and private.",
		func(emit stats.Emit) { emit(p.count(func(c *Conn) bool { return c.purpose != forProbing })) })
	m.Func("cacheproxy_redis_spare_connections", "Connections to Redis that were opened because a shared connection had stalled. They count in cacheproxy_redis_connections too.",
		func(emit stats.Emit) { emit(p.count(func(c *Conn) bool { return c.purpose == asSpare && c.Ready() })) })
	return p
}

func (p *Pool) count(counts func(*Conn) bool) (n float64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for conn := range p.conns {
		n += stats.OneIf(counts(conn))
	}
	return n
}

// Open starts a connection to one of Primaries. owner is nil if every frame will be a reply.
func (p *Pool) Open(node string, identity Identity, owner Owner) *Conn {
	return p.OpenPrivate(node, identity, Labels{}, nil, owner)
}

// OpenPrivate is Open for a client. Each of modes is a command that Redis must accept before the client's are sent.
func (p *Pool) OpenPrivate(node string, identity Identity, labels Labels, modes [][]byte, owner Owner) *Conn {
	c := p.newConn(node, identity, owner, forCommands)
	c.labels = labels
	for _, mode := range modes {
		c.extra = append(c.extra, greetingStep{command: mode})
	}
	return p.start(c)
}

// OpenUnchecked is Open for a connection that does not wait for the ServerCheck.
func (p *Pool) OpenUnchecked(node string, identity Identity, owner Owner) *Conn {
	return p.start(p.newConn(node, identity, owner, unchecked))
}

// OpenProbe starts a connection for finding out whether a node answers within patience. Its failure is not reported.
func (p *Pool) OpenProbe(node string, identity Identity, patience time.Duration) *Conn {
	c := p.newConn(node, identity, nil, forProbing)
	c.patience = min(patience, c.patience)
	return p.start(c)
}

// Probe runs one command on a connection from OpenProbe, and closes the connection. If err is not nil, reply is an error reply
// with the same text.
func (p *Pool) Probe(node string, identity Identity, patience time.Duration, command []byte) (reply []byte, err error) {
	conn := p.OpenProbe(node, identity, patience)
	defer conn.Close()
	replies, err := conn.Do(command)
	return replies[0], err
}

func (p *Pool) newConn(node string, identity Identity, owner Owner, purpose purpose) *Conn {
	c := &Conn{pool: p, node: node, identity: identity, owner: owner, purpose: purpose, patience: p.patience}
	c.ctx, c.cancel = context.WithCancel(p.ctx)
	c.out.Init(&c.mu, c.wrote)
	c.watchdog.init(c)
	return c
}

func (p *Pool) start(c *Conn) *Conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		go c.run() // The pool is closed, so the dial fails at once and the commands get errors.
		return c
	}
	p.conns[c] = struct{}{}
	p.running.Go(c.run)
	return c
}

// Dial connects to a node, with no greeting and no ServerCheck.
func (p *Pool) Dial(ctx context.Context, node string) (net.Conn, error) {
	return p.dial(ctx, node, nil)
}

func (p *Pool) dial(ctx context.Context, node string, wrap func(net.Conn) net.Conn) (net.Conn, error) {
	network, address, err := p.topology.Address(ctx, node)
	if err != nil {
		return nil, err
	}
	return p.connect(ctx, network, address, p.url.TLSConfig != nil, wrap)
}

// DialOwn connects to a node for go-redis. Leave closes the connection.
func (p *Pool) DialOwn(ctx context.Context, node string) (net.Conn, error) {
	current := p.ownSockets.context(node)
	conn, err := p.dial(ctx, node, func(conn net.Conn) net.Conn {
		if p.probesHosts {
			wire.GiveUpAfter(conn, p.timeout)
		}
		return closeWith(current, conn)
	})
	if err != nil {
		return nil, err
	}
	p.CheckServer(ctx, node)
	if ctx.Err() != nil {
		_ = conn.Close() // The check may not have finished, and go-redis would keep the connection.
		return nil, ctx.Err()
	}
	return conn, nil
}

// AddServerCheck adds a ServerCheck. At first there is none.
func (p *Pool) AddServerCheck(check ServerCheck) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.checks = append(p.checks, check)
}

// CheckServer calls each ServerCheck.
func (p *Pool) CheckServer(ctx context.Context, node string) {
	p.mu.Lock()
	checks := p.checks
	p.mu.Unlock()
	for _, check := range checks {
		check(ctx, node)
	}
}

// Leave closes every connection to a node that has been replaced, so that the next ones find its successor.
func (p *Pool) Leave(node string) {
	p.log.Info("leaving a Redis that has been replaced", "node", node)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ownSockets.close(node)
	for conn := range p.conns {
		if conn.node == node {
			conn.abort(errDemoted)
		}
	}
}

// closed is called by a connection's reader when it ends, with the cause and the number of replies that never came.
func (p *Pool) closed(c *Conn, cause error, unanswered int) {
	p.mu.Lock()
	delete(p.conns, c)
	p.mu.Unlock()
	if c.purpose == forProbing || errors.Is(cause, ErrAbandoned) {
		return
	}
	p.commands.interrupted.Store(true)
	p.topology.Suspect(c.identity, false)
	if unanswered > 0 {
		p.lost.Add(float64(unanswered))
		p.warnings.Warn(p.log, "a connection to Redis failed", "error", cause, "unanswered", unanswered)
	}
}

func (p *Pool) closeAll() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cancel()
	for conn := range p.conns {
		conn.Close()
	}
	for _, shared := range p.shared {
		if shared.idle != nil {
			shared.idle.Stop()
		}
	}
	p.ownSockets.close()
}
