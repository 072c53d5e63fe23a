// Package proxytest runs proxies for tests, and talks to them in raw RESP.
package proxytest

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
	"github.com/cacheproxy/cacheproxy/proxy"
)

// Proxy is a proxy inside the test's process.
type Proxy struct {
	*proxy.Proxy
	Addr    string
	t       testing.TB
	log     *Log
	metrics lastingRegistry
}

// Loaders are the custom sources of a configuration.
type Loaders = map[string]backend.Loader

// On returns the lines of a configuration that name a Redis.
func On(server *testenv.Redis) string { return fmt.Sprintf("redis: {url: %q}\n", server.URL()) }

// Config parses a configuration that must be sound.
func Config(t testing.TB, yaml string) *policy.Config {
	t.Helper()
	cfg, err := policy.Parse("test.yaml", []byte(yaml))
	if err != nil {
		t.Fatalf("%v\nin:\n%s", err, yaml)
	}
	return cfg
}

// Start runs a proxy on a free port until the test ends. Its log is shown if the test fails.
func Start(t testing.TB, yaml string, loaders ...Loaders) *Proxy {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	return StartOn(t, listener, yaml, loaders...)
}

// StartOn is Start with a listener of the test's own.
func StartOn(t testing.TB, listener net.Listener, yaml string, loaders ...Loaders) *Proxy {
	t.Helper()
	return start(t, listener, "", yaml, loaders...)
}

// StartAs is Start for a proxy that has an instance name and records the history for its status page, as under `cacheproxy serve`.
func StartAs(t testing.TB, instance, yaml string) *Proxy {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	p := start(t, listener, instance, yaml)
	p.Admin()
	return p
}

func start(t testing.TB, listener net.Listener, instance, yaml string, loaders ...Loaders) *Proxy {
	t.Helper()
	p := &Proxy{Addr: listener.Addr().String(), t: t, log: newLog(t), metrics: lastingRegistry{prometheus.NewRegistry()}}
	options := proxy.Options{Instance: instance, Registerer: p.metrics, Logger: slog.New(slog.NewTextHandler(p.log, &slog.HandlerOptions{Level: slog.LevelDebug}))}
	if len(loaders) > 0 {
		options.Loaders = loaders[0]
	}
	var err error
	if p.Proxy, err = proxy.New(Config(t, yaml), options); err != nil {
		t.Fatal(err)
	}
	go func() { _ = p.Serve(listener) }()
	t.Cleanup(p.Stop)
	return p
}

// Stop shuts the proxy down, and gives commands in flight 200 ms to finish.
func (p *Proxy) Stop() {
	ctx, cancel := context.WithTimeout(context.Background(), 200*time.Millisecond)
	defer cancel()
	_ = p.Shutdown(ctx)
}

// Log returns what the proxy has logged.
func (p *Proxy) Log() string { return p.log.String() }

// Dial opens a raw connection to the proxy.
func (p *Proxy) Dial() *Conn { return Dial(p.t, p.Addr) }

// Client returns a go-redis client for the proxy that never retries.
func (p *Proxy) Client() *redis.Client { return Client(p.t, p.Addr) }

// Client returns a go-redis client that never retries, and closes it when the test ends.
func Client(t testing.TB, addr string) *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: addr, MaxRetries: -1, PoolSize: 256, ReadTimeout: patience})
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// Scan returns every key that SCAN shows.
func (p *Proxy) Scan() (keys []string) {
	p.t.Helper()
	client := p.Client()
	for cursor := uint64(0); ; {
		page, next, err := client.Scan(p.t.Context(), cursor, "", 0).Result()
		if err != nil {
			p.t.Error(err)
		}
		if keys, cursor = append(keys, page...), next; cursor == 0 {
			return keys
		}
	}
}

// Get returns the status and body of a page at the admin address.
func (p *Proxy) Get(path string) (status int, body string) {
	response := httptest.NewRecorder()
	p.Admin().ServeHTTP(response, httptest.NewRequest(http.MethodGet, "http://127.0.0.1"+path, nil))
	return response.Code, response.Body.String()
}

// Metric returns the sum of the series whose line starts with prefix, such as
// cacheproxy_loads_total. It fails the test if there is none.
func (p *Proxy) Metric(prefix string) int {
	p.t.Helper()
	// The admin handler would start the status page's checks, which send Redis commands of their own.
	page := httptest.NewRecorder()
	promhttp.HandlerFor(p.metrics, promhttp.HandlerOpts{}).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/", nil))
	sum, found := 0.0, false
	for line := range strings.Lines(page.Body.String()) {
		if strings.HasPrefix(line, prefix) {
			value, _ := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
			sum, found = sum+value, true
		}
	}
	if !found {
		p.t.Errorf("there is no metric %s", prefix)
	}
	return int(sum)
}

// lastingRegistry keeps a proxy's metrics readable after its Shutdown.
type lastingRegistry struct{ *prometheus.Registry }

func (lastingRegistry) Unregister(prometheus.Collector) bool { return false }

// Log collects a proxy's output.
type Log struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func newLog(t testing.TB) *Log {
	log := &Log{}
	t.Cleanup(func() {
		if text := log.String(); t.Failed() && text != "" {
			t.Logf("the proxy's log:\n%.4000s", text)
		}
	})
	return log
}

func (l *Log) Write(b []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(b)
}

func (l *Log) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}
