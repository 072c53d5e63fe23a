package proxy_test

import (
	"context"
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
	"github.com/cacheproxy/cacheproxy/proxy"
)

// wrappingListener cannot be compared, because of its function.
type wrappingListener struct {
	net.Listener
	wrap func(net.Conn) net.Conn
}

func (l wrappingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return l.wrap(conn), nil
}

func listen(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	return listener
}

// invertingConn inverts every byte, so that none can go round it unnoticed.
type invertingConn struct{ *net.TCPConn }

func invert(to, from []byte) []byte {
	for i, b := range from {
		to[i] = ^b
	}
	return to
}

func (c invertingConn) Read(p []byte) (int, error) {
	n, err := c.TCPConn.Read(p)
	invert(p, p[:n])
	return n, err
}

func (c invertingConn) Write(p []byte) (int, error) {
	return c.TCPConn.Write(invert(make([]byte, len(p)), p))
}

func inverting(conn net.Conn) net.Conn { return invertingConn{conn.(*net.TCPConn)} }

func TestAWrapperThatEmbedsTheSocketSeesEveryByte(t *testing.T) {
	p := proxytest.StartOn(t, wrappingListener{listen(t), inverting}, proxytest.On(testenv.NewRedis(t)))
	c := proxytest.Wrap(t, inverting(p.Dial().Conn))
	value := strings.Repeat("v", 400_000)
	c.Pipeline("SET k "+value, "GET k", "QUIT")
	c.Expect("OK", value, "OK", proxytest.Closed)
}

func TestALockWaiterThatLeftTakesNothingBehindAWrapper(t *testing.T) {
	opaque := func(conn net.Conn) net.Conn { return struct{ net.Conn }{conn} }
	p := proxytest.StartOn(t, wrappingListener{listen(t), opaque}, proxytest.On(testenv.NewRedis(t)))
	owner, waiter := p.Dial(), p.Dial()
	owner.Must("LOCK.ACQUIRE job first PX 60000", "1*")
	waiter.Pipeline("PING", "LOCK.ACQUIRE job second PX 60000 WAIT 60000", "PING")
	waiter.Expect("PONG")
	_ = waiter.Close()
	testenv.Eventually(t, "the waiter is gone", func() bool { return p.Metric("cacheproxy_clients ") == 1 })
	owner.Must("LOCK.RELEASE job first", "1")
	owner.Must("EXISTS job", "0")
}

func TestRulesThatAProgramAddsAreInForce(t *testing.T) {
	cfg := proxytest.Config(t, proxytest.On(testenv.NewRedis(t))+"rules: [{prefix: 'page:'}]")
	cfg.Rules = append(cfg.Rules, proxytest.Config(t, echoRule).Rules[0], &policy.Rule{Prefix: "{b}echo:9", Kind: policy.Bypass})
	p, err := proxy.New(cfg, proxy.Options{Loaders: echoLoaders})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = p.Shutdown(context.Background()) }()
	listener := listen(t)
	go func() { _ = p.Serve(listener) }()
	c := proxytest.Dial(t, listener.Addr().String())
	c.Must("MGET {b}echo:1 {b}echo:9", "[1 nil]")

	for want, rule := range map[string]*policy.Rule{"Rules[3] lacks its Kind": {Prefix: "x:"}, "Rules[3] can never match": cfg.Rules[0]} {
		err := p.Reload(func() (*policy.Config, error) {
			next := *cfg
			next.Rules = append(next.Rules[:3:3], rule)
			return &next, nil
		})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestAProgramSuppliesTheDialerAndTheRegistry(t *testing.T) {
	server, registry := testenv.NewRedis(t), prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector())
	options := proxy.Options{Loaders: echoLoaders, Registerer: registry, Dial: func(ctx context.Context, _, address string) (net.Conn, error) {
		if address != "cache.invalid:6379" {
			t.Errorf("dialled %s", address)
		}
		conn, err := new(net.Dialer).DialContext(ctx, "unix", server.Socket)
		return struct{ net.Conn }{conn}, err
	}}
	// The second proxy can register only if the first has taken its metrics back.
	for _, id := range []string{"1", "2"} {
		p, err := proxy.New(proxytest.Config(t, "redis: {url: 'redis://cache.invalid'}\n"+echoRule), options)
		if err != nil {
			t.Fatal(err)
		}
		listener := listen(t)
		go func() { _ = p.Serve(listener) }()
		proxytest.Dial(t, listener.Addr().String()).Must("GET {b}echo:"+id, id)
		families, err := registry.Gather()
		if all := fmt.Sprint(families); err != nil || !proxytest.Matches(all, "*cacheproxy_commands_total*cacheproxy_source_queries_total*") {
			t.Errorf("the registry has %.300s: %v", all, err)
		}
		_ = p.Shutdown(t.Context())
	}
}
