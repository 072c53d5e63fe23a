// Package server accepts Redis clients and relays their commands, after offering each command to the features.
//
// Each client has one goroutine, its dispatcher, which reads and sends its commands. dispatch.go follows a GET from end to end,
// and is the place to start. route.go explains shared and private connections, and state.go the modes that a client can be in.
package server

import (
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/replyq"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wire"
	"github.com/cacheproxy/cacheproxy/policy"
)

// ErrClosed is what Serve returns after Stop.
var ErrClosed = errors.New("the proxy is shut down")

// argumentsBeforeAuth is how many arguments Redis allows in a command from a client that has not logged in.
const argumentsBeforeAuth = 10

// Config is what a Server is built from.
type Config struct {
	Redis         *upstream.Redis
	ACL           *acl.Checker
	Features      []feature.Feature // in the order in which they are offered each command
	Observer      feature.Observer  // may be nil
	Limits        policy.Limits
	ProtectedMode bool
	TLS           func() *tls.Config // is called for each new client, and returns nil for a plain connection
	Watcher       *wire.Watcher
	Log           *slog.Logger
	Metrics       stats.Metrics
}

// Server accepts clients and keeps track of those that are connected.
type Server struct {
	Config
	clustered        bool
	budget           replyq.Budget
	requestLimits    resp.RequestLimits
	limitsBeforeAuth resp.RequestLimits // for a client that has yet to log in

	commands        stats.Counter
	accepted        prometheus.Counter
	limited, denied func(...string) prometheus.Counter

	serving sync.WaitGroup // the clients' dispatchers

	// mu guards the fields below. The lock order is Server.mu, replyq.Budget.mu, replyq.Queue.Mutex, and then the locks of
	// package upstream.
	mu        sync.Mutex
	stopped   bool
	listeners []net.Listener
	clients   map[*client]struct{}
	lastID    int
}

// New returns a Server with no listener yet.
func New(config Config) *Server {
	limits := config.Limits
	s := &Server{
		Config:        config,
		clustered:     config.Redis.Clustered(),
		budget:        replyq.Budget{PerClient: limits.ClientBuffer, Total: limits.TotalBuffer},
		requestLimits: resp.RequestLimits{Size: limits.RequestSize, Arguments: limits.Arguments, Inline: limits.InlineLength},
		limitsBeforeAuth: resp.RequestLimits{
			Size:      min(limits.RequestSize, limits.RequestSizeBeforeAuth),
			Arguments: min(limits.Arguments, argumentsBeforeAuth),
			Inline:    limits.InlineLength,
		},
		clients: map[*client]struct{}{},
	}
	s.registerMetrics(config.Metrics)
	return s
}

func (s *Server) registerMetrics(m stats.Metrics) {
	m.Func("cacheproxy_commands_total", "Commands that clients have sent.", func(emit stats.Emit) { emit(s.commands.Value()) })
	m.Func("cacheproxy_clients", "Clients that are connected.", func(emit stats.Emit) {
		s.mu.Lock()
		clients := len(s.clients)
		s.mu.Unlock()
		emit(float64(clients))
	})
	m.Func("cacheproxy_buffered_bytes", "Unfinished requests and unread replies, as counted against limits.total_buffer.",
		func(emit stats.Emit) { emit(float64(s.budget.Used())) })
	s.accepted = m.Counter("cacheproxy_connections_total", "Client connections accepted.")()
	s.limited = m.Counter("cacheproxy_limit_exceeded_total", "Clients disconnected for passing a limit. limit is request_size, request_size_before_auth, arguments, clients, client_buffer or total_buffer.", "limit")
	s.denied = m.Counter("cacheproxy_denied_total", "Connections and commands that the proxy's own access checks refused. reason is tls, protected_mode or local_only.", "reason")
	for _, limit := range []string{"request_size", "request_size_before_auth", "arguments", "clients", "client_buffer", "total_buffer"} {
		s.limited(limit)
	}
	for _, reason := range []string{"tls", "protected_mode", "local_only"} {
		s.denied(reason)
	}
}

// Serve accepts clients from listener until Stop. It closes listener, and always returns an error.
func (s *Server) Serve(listener net.Listener) error {
	defer listener.Close()
	s.mu.Lock()
	s.listeners = append(s.listeners, listener)
	s.mu.Unlock()
	for !s.Stopped() {
		switch conn, err := listener.Accept(); {
		case err == nil:
			s.accept(conn)
		case s.Stopped():
		case errors.Is(err, net.ErrClosed):
			return err
		default:
			// The usual cause is a lack of file descriptors, which ends as clients leave.
			s.Log.Warn("cannot accept a client", "error", err)
			time.Sleep(100 * time.Millisecond)
		}
	}
	return ErrClosed
}

func (s *Server) accept(conn net.Conn) {
	if config := s.TLS(); config != nil {
		conn = tls.Server(conn, config)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.stopped:
		_ = conn.Close()
	case len(s.clients) >= s.Limits.Clients:
		s.limited("clients").Inc()
		s.serving.Go(func() { s.turnAway(conn) })
	default:
		s.accepted.Inc()
		s.lastID++
		c := newClient(s, conn, s.lastID)
		s.clients[c] = struct{}{}
		s.serving.Go(func() {
			c.serve()
			s.mu.Lock()
			defer s.mu.Unlock()
			delete(s.clients, c)
		})
	}
}

// turnAway refuses a client that would exceed limits.clients.
func (s *Server) turnAway(conn net.Conn) {
	socket := s.Watcher.Wrap(conn, nil)
	defer socket.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Second))
	_, _ = conn.Write(resp.Errorf("max number of clients reached: limits.clients is %d", s.Limits.Clients))
	linger(socket)
}

// Stop takes no more clients or commands. Each client is disconnected once its commands in flight are answered.
func (s *Server) Stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = true
	for _, listener := range s.listeners {
		_ = listener.Close()
	}
	for c := range s.clients {
		c.replies.Stop()
	}
}

// Stopped reports whether Stop has been called.
func (s *Server) Stopped() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.stopped
}

// Kill disconnects every client now.
func (s *Server) Kill() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.clients {
		c.replies.Kill()
	}
}

// Wait returns once every client is gone, after Stop.
func (s *Server) Wait() { s.serving.Wait() }
