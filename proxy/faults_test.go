package proxy_test

import (
	"context"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestNestedReplies_twemproxy537(t *testing.T) {
	p, _, _ := linked(t, "1m")
	c := p.Dial()
	c.Pipeline("EVAL return{7,{8,{}},9} 0", "PING")
	c.Expect("[7 [8 []] 9]", "PONG")
}

func TestArityErrors_twemproxy500(t *testing.T) {
	p, _, _ := linked(t, "1m")
	c := p.Dial()
	c.Pipeline("MGET", "MSET a 1 b", "PING")
	c.Expect("-ERR wrong number of arguments for 'mget' command", "-ERR wrong number of arguments for 'mset' command", "PONG")
	c.Must("PING", "PONG")
}

func TestLoginAndDatabaseSurviveALostLink_twemproxy491(t *testing.T) {
	p, link, _ := linked(t, "1m", "--requirepass", "pw")
	c := p.Dial()
	c.Pipeline("AUTH pw", "SELECT 3", "SET k v")
	c.Expect("OK", "OK", "OK")
	cut(t, p, link)
	c.Must("GET k", "v")
}

// cut closes the link's connections, and waits until the proxy has noticed.
func cut(t *testing.T, p *proxytest.Proxy, link *testenv.Link) {
	link.Cut()
	testenv.Eventually(t, "the proxy has seen the cut", func() bool { return p.Metric("cacheproxy_redis_connections") == 0 })
}

func TestUnknownCommandAndProtocol_goredis2616(t *testing.T) {
	p, _, _ := linked(t, "1m")
	c := p.Dial()
	c.Pipeline("NOSUCH x", "HELLO 4", "PING")
	c.Expect("-ERR unknown command*", "-NOPROTO*", "PONG")
}

func TestHelloWithAuthComesFirst_envoy17571(t *testing.T) {
	p, _, _ := linked(t, "1m", "--requirepass", "pw")
	c := p.Dial()
	c.Pipeline("HELLO 3 AUTH default pw", "GET nothing")
	hello, _ := c.Frame()
	null, _ := c.Frame()
	if !strings.HasPrefix(string(hello), "%") || string(null) != "_\r\n" {
		t.Errorf("got %q and %q", hello, null)
	}
}

func TestSubscribersLeaveNoConnectionBehind_predixy205(t *testing.T) {
	p, link, _ := linked(t, "1m")
	p.Dial().Must("SELECT 0", "OK")
	for round := range 100 {
		c := p.Dial()
		c.Pipeline("SUBSCRIBE news", "UNSUBSCRIBE")
		c.Expect("[subscribe news 1]", "[unsubscribe news 0]")
		if round%2 == 0 {
			cut(t, p, link)
		}
		_ = c.Close()
	}
	// What stays open is the connections for handshakes.
	testenv.Eventually(t, "the private connections are closed", func() bool { return link.Connections() <= 4 })
}

func TestASilentRedisGivesAnError_predixy21(t *testing.T) {
	t.Parallel()
	p, link, _ := linked(t, shortTimeout)
	shared, private := p.Dial(), p.Dial()
	shared.Must("SET k v", "OK")
	private.Must("BLPOP nothing 0.001", "nil")
	release := link.HoldReplies()
	for _, c := range []*proxytest.Conn{shared, private} {
		c.Must("GET k", "-ERR cacheproxy: *outcome is unknown: no answer within "+shortTimeout)
	}
	p.Dial().Must("GET k", "-ERR cacheproxy: *no answer within "+shortTimeout)
	release()
	shared.Must("GET k", "v")
	private.Must("GET k", "v")
}

func TestALateReplyGoesToNobody_redisrs1252(t *testing.T) {
	t.Parallel()
	p, link, _ := linked(t, shortTimeout)
	c := p.Dial()
	c.Must("MSET a 1 b 2", "OK")
	release := link.HoldReplies()
	c.Must("GET a", ownError)
	release()
	c.Must("GET b", "2")
}

func TestALostReplyIsNotRetried_goredis2985(t *testing.T) {
	for _, commands := range [][]string{{"DECR stock"}, {"MULTI", "DECR stock", "EXEC"}} {
		p, link, _ := linked(t, "1m")
		c := p.Dial()
		c.Must("SET stock 10", "OK")
		last := len(commands) - 1
		for _, command := range commands[:last] {
			c.Do(command)
		}
		link.CutOnReply()
		c.Must(commands[last], "-ERR cacheproxy: *outcome is unknown*")
		c.Must("GET stock", "9")
	}
}

func TestLostStateClosesTheClient(t *testing.T) {
	for _, state := range []string{"MULTI", "WATCH k", "SUBSCRIBE news", "CLIENT TRACKING ON", "MONITOR"} {
		p, link, _ := linked(t, "1m")
		c := p.Dial()
		c.Do(state)
		link.Cut()
		for reply := c.Receive(); reply != proxytest.Closed && !t.Failed(); reply = c.Receive() {
			if state != "MONITOR" {
				t.Errorf("after %s: got %s, want a close", state, reply)
			}
		}
	}
}

// Whatever is pipelined behind a command that could not reach Redis must not run without it.
func TestALostPreambleStopsThePipeline(t *testing.T) {
	for _, preamble := range []string{"MULTI", "WATCH k", "SELECT 1", "AUTH default x", "RESET"} {
		p, link, server := linked(t, "1m")
		c := p.Dial()
		c.Must("BLPOP nothing 0.001", "nil")
		link.CutOnReply()
		c.Pipeline(preamble)
		c.Expect(ownError)
		_, _ = c.Write([]byte("SET k v\r\n"))
		c.Expect(proxytest.Closed)
		proxytest.Dial(t, server.Addr).Must("EXISTS k", "0")
	}
}

func TestTheProxyStartsWhileRedisAndSQLAreDown(t *testing.T) {
	server, db := testenv.NewRedis(t), testenv.NewPostgres(t)
	link := testenv.NewLink(t, db.Addr)
	server.Kill()
	link.Refuse(true)
	p := proxytest.Start(t, proxytest.On(server)+"sources: {shop: {url: '"+strings.Replace(db.URL, db.Addr, link.Addr, 1)+"'}}\n"+
		"rules: [{prefix: 'n:', params: '<id:int>', ttl: 1m, load: {source: shop, query: 'SELECT :id::int', as: raw}}]")
	if status, _ := p.Get("/healthz"); status != http.StatusOK {
		t.Errorf("/healthz is %d", status)
	}
	testenv.Eventually(t, "/readyz to name both refusals", func() bool {
		status, body := p.Get("/readyz")
		if status != http.StatusServiceUnavailable {
			t.Fatalf("/readyz is %d: %s", status, body)
		}
		return proxytest.Matches(body, "redis: *refused\nsource shop: *refused*")
	})
	c := p.Dial()
	c.Must("GET n:1", "-ERR cacheproxy: cannot reach Redis, so the command was not sent*")

	server.Start()
	link.Refuse(false)
	c.Must("GET n:1", "1")
	testenv.Eventually(t, "/readyz to pass", func() bool {
		status, _ := p.Get("/readyz")
		return status == http.StatusOK
	})
}

func TestRedisIsKilledAndRestartedUnderLoad(t *testing.T) {
	const clients = 16
	server := testenv.NewRedis(t, "--appendonly", "yes", "--appendfsync", "no")
	before := goleak.IgnoreCurrent()
	p := proxytest.Start(t, proxytest.On(server))
	var successes, failures [clients]atomic.Int64
	ctx, stop := context.WithCancel(t.Context())
	var load sync.WaitGroup
	for i := range clients {
		c, key := p.Dial(), "n"+strconv.Itoa(i)
		c.Must("PING", "PONG")
		load.Go(func() {
			defer c.Close()
			last, unknown := 0, 0
			for ctx.Err() == nil && !t.Failed() {
				c.Pipeline("INCR "+key, "ECHO "+key)
				count, echo := c.Receive(), c.Receive()
				if echo != key && !proxytest.Matches(echo, ownError) && !proxytest.Matches(echo, "-LOADING*") {
					t.Errorf("%s got another's reply: %s", key, echo)
				}
				n, err := strconv.Atoi(count)
				switch {
				case err == nil && (n <= last || n > last+unknown+1):
					t.Errorf("%s went from %d to %d, with %d outcomes unknown", key, last, n, unknown)
				case err == nil:
					last, unknown = n, 0
					successes[i].Add(1)
				case strings.Contains(count, "unknown"):
					unknown++
					fallthrough
				default:
					failures[i].Add(1)
				}
			}
		})
	}
	allAdvance := func(what string, counts *[clients]atomic.Int64) {
		for i := range counts {
			from := counts[i].Load()
			testenv.Eventually(t, what, func() bool { return counts[i].Load() > from })
		}
	}
	allAdvance("the load runs", &successes)
	for range 2 {
		server.Kill()
		allAdvance("errors while Redis is down", &failures)
		server.Start()
		allAdvance("recovery", &successes)
	}
	stop()
	load.Wait()
	p.Stop()
	awaitInfo(t, server, "connected_clients", 1)
	server.Kill()
	goleak.VerifyNone(t, before)
}
