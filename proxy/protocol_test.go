package proxy_test

import (
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestHandshakesKeepAClientOnASharedConnection(t *testing.T) {
	p, server := relay(t, "", "--requirepass", "pw")
	for i := range 50 {
		c := p.Dial()
		c.Pipeline("hello 3 auth default pw", "client maint_notifications on", "client setinfo lib-name x", "CLIENT SETNAME n"+strconv.Itoa(i),
			"SELECT 2", "INFO server", "INCR n", "CLIENT GETNAME")
		c.Expect("[server *proto 3 *", "*", "*", "OK", "OK", "*redis_version*", strconv.Itoa(i+1), "n"+strconv.Itoa(i))
	}
	if n := info(t, server, "connected_clients"); n >= 25 {
		t.Errorf("50 clients hold %d connections to Redis", n)
	}
}

func TestAPrivateConnectionHasTheClientsState(t *testing.T) {
	p, _ := relay(t, "", strings.Fields("--user app on >pw ~* +@all")...)
	c := p.Dial()
	c.Pipeline("AUTH app pw", "HELLO 3 SETNAME worker", "SELECT 5", "CLIENT INFO")
	c.Expect("OK", "*", "OK", "* name=worker * db=5 * user=app *resp=3*")
}

func TestAClientReturnsToSharing(t *testing.T) {
	p, _ := relay(t, "")
	c := p.Dial()
	c.Must("INCR n", "1")
	before := p.Metric("cacheproxy_redis_connections")
	c.Pipeline("MULTI", "INCR n", "EXEC")
	c.Expect("OK", "QUEUED", "[2]")
	for i := range 300 {
		c.Pipeline("INCR n")
		c.Expect(strconv.Itoa(3 + i))
	}
	testenv.Eventually(t, "the private connection is closed", func() bool { return p.Metric("cacheproxy_redis_connections") <= before })
}

func TestAClientThatLeavesWhileBlockedConsumesNothing(t *testing.T) {
	for name, behind := range map[string][]string{
		"alone":                           nil,
		"with a command that has to wait": {"SELECT 1", "SET late 1"},
		"with a long pipeline":            strings.Split(strings.Repeat("PING,", 2000)+"PING", ","),
	} {
		t.Run(name, func(t *testing.T) {
			p, server := relay(t, "")
			c := p.Dial()
			c.Pipeline(append([]string{"BLPOP jobs 0"}, behind...)...)
			awaitInfo(t, server, "blocked_clients", 1)
			_ = c.Close()
			awaitInfo(t, server, "blocked_clients", 0)
			other := p.Dial()
			other.Pipeline("RPUSH jobs a", "LLEN jobs")
			other.Expect("1", "1")
			testenv.Eventually(t, "the client is gone", func() bool { return p.Metric("cacheproxy_clients") == 1 })
		})
	}
}

func TestBlockingOutlastsTheTimeoutAndHoldsUpNobodyElse(t *testing.T) {
	t.Parallel()
	p, _, server := linked(t, shortTimeout)
	blocked, other := p.Dial(), p.Dial()
	blocked.Pipeline("XREAD BLOCK 0 STREAMS s $", "PING")
	awaitInfo(t, server, "blocked_clients", 1)
	other.Must("BLPOP nothing 4.5", "nil")
	other.Must("XADD s 1-1 f v", "1-1")
	blocked.Expect("[[s [[1-1 [f v]]]]]", "PONG")
}

func TestAClientThatClosesItsSendingSideGetsItsReplies(t *testing.T) {
	p, _ := relay(t, "")
	for i := range 100 {
		c := p.Dial()
		c.Pipeline("FLUSHDB", "SET k "+strconv.Itoa(i), "GET k")
		_ = c.Conn.(*net.TCPConn).CloseWrite()
		c.Expect("OK", "OK", strconv.Itoa(i), proxytest.Closed)
	}
}

func TestQuitAndProtocolErrorsCloseAfterEarlierReplies(t *testing.T) {
	p, server := relay(t, "")
	for input, last := range map[string]string{
		"QUIT\r\n":                   "OK",
		"*1\r\n$x\r\n":               "-ERR Protocol error: invalid bulk length",
		"GET 'k\r\n":                 "-ERR Protocol error: unbalanced quotes in request",
		"*9223372036854775807\r\n":   "-ERR Protocol error: invalid multibulk length",
		strings.Repeat("x", 100_000): "-ERR Protocol error: too big inline request",
	} {
		c := p.Dial()
		c.SendRaw("ECHO first\r\n" + input + "SET after 1\r\n")
		c.Expect("first", last, proxytest.Closed)
	}
	browser := p.Dial()
	browser.SendRaw("POST / HTTP/1.1\r\nHost: x\r\n\r\nSET after 1\r\n")
	browser.Expect(proxytest.Closed)
	proxytest.Dial(t, server.Addr).Must("EXISTS after", "0")
}

func TestMonitor(t *testing.T) {
	p, _ := relay(t, "")
	watcher, c := p.Dial(), p.Dial()
	c.Must("PING", "PONG")
	watcher.Must("MONITOR", "OK")
	c.Must("SET seen 1", "OK")
	watcher.Pipeline("MONITOR", "ECHO mine")
	var lines []string
	for line := ""; line != "mine" && !t.Failed(); lines = append(lines, line) {
		line = watcher.Receive()
	}
	if !strings.Contains(strings.Join(lines, "\n"), `"SET" "seen" "1"`) {
		t.Errorf("MONITOR showed %q", lines)
	}
}

func TestTracking(t *testing.T) {
	p, _ := relay(t, "")
	writer := p.Dial()

	pushed := p.Dial()
	pushed.Pipeline("HELLO 3", "CLIENT TRACKING ON OPTIN", "CLIENT CACHING YES", "GET a")
	pushed.Expect("*", "OK", "OK", "nil")
	writer.Must("SET a 1", "OK")
	pushed.Expect(">[invalidate [a]]")

	listener, reader := p.Dial(), p.Dial()
	id := listener.Do("CLIENT ID")
	listener.Must("SUBSCRIBE __redis__:invalidate", "[subscribe * 1]")
	reader.Pipeline("CLIENT TRACKING ON REDIRECT "+id, "GET b")
	reader.Expect("OK", "nil")
	writer.Must("SET b 1", "OK")
	listener.Expect("[message __redis__:invalidate [b]]")
}

func TestClientKillAndUnblockFindAClientByItsID(t *testing.T) {
	p, server := relay(t, "")
	c, admin := p.Dial(), p.Dial()
	id := c.Do("CLIENT ID")
	c.Pipeline("BLPOP q 0")
	awaitInfo(t, server, "blocked_clients", 1)
	admin.Must("CLIENT UNBLOCK "+id, "1")
	c.Expect("nil")
	admin.Must("CLIENT KILL ID "+id, "1")
	c.Expect(proxytest.Closed)
}

func TestFunctions(t *testing.T) {
	p, _ := relay(t, "")
	c := p.Dial()
	c.Send("FUNCTION", "LOAD", "#!lua name=lib\nredis.register_function('bump', function(keys) return redis.call('INCR', keys[1]) end)")
	c.Expect("lib")
	p.Dial().Must("FCALL bump 1 n", "1")
}

func TestWaitCoversWritesOnTheSharedConnection(t *testing.T) {
	t.Parallel()
	for _, login := range []string{"AUTH default any", "AUTH narrow pw"} {
		t.Run(login, func(t *testing.T) {
			p, primary := relay(t, "", strings.Fields("--repl-diskless-sync-delay 0 --user narrow on >pw ~k +@all")...)
			link := testenv.NewLink(t, primary.Addr)
			host, port, _ := net.SplitHostPort(link.Addr)
			testenv.NewRedis(t, "--replicaof", host, port)
			c := p.Dial()
			c.Pipeline(login, "SET k 0", "WAIT 1 0")
			c.Expect("OK", "OK", "1")

			release := link.HoldReplies()
			c = p.Dial()
			c.Pipeline(login, "SET k 1", "WAIT 1 100", "WAIT 1 100")
			c.Expect("OK", "OK", "0", "0")
			release()
			c.Must("WAIT 1 0", "1")
			proxytest.Dial(t, primary.Addr).Must("DBSIZE", "1")
		})
	}
}

func TestAReplicaCanFollowThroughTheProxy(t *testing.T) {
	t.Parallel()
	p, _ := relay(t, "", "--repl-diskless-sync-delay", "0")
	c := p.Dial()
	c.Must("SET before 1", "OK")
	host, port, _ := net.SplitHostPort(p.Addr)
	replica := testenv.NewRedis(t, "--replicaof", host, port)
	// For a write made before the first replica came, WAIT can answer before that has loaded the snapshot.
	testenv.Eventually(t, "the replica is in sync", func() bool {
		return strings.Contains(replica.Client().Info(t.Context(), "replication").Val(), "master_link_status:up")
	})
	c.Pipeline("SET after 2", "WAIT 1 0")
	c.Expect("OK", "1")
	proxytest.Dial(t, replica.Addr).Must("MGET before after", "[1 2]")
}

func TestAServerThatRefusesCommandAndReset(t *testing.T) {
	p, server := relay(t, "", "--rename-command", "COMMAND", "", "--rename-command", "RESET", "")
	c := p.Dial()
	c.Pipeline("HELLO 3", "SET k v", "GET k", "PFADD h a", "PFCOUNT h")
	c.Expect("*", "OK", "v", "1", "1")
	proxytest.Dial(t, server.Addr).Must("CONFIG SET requirepass pw", "OK")
	p.Dial().Must("AUTH pw", "OK")
	p.Dial().Must("GET k", "-NOAUTH*")
}

func TestAPipelineWrittenBeforeAnyRead(t *testing.T) {
	const commands = 100_000
	p, _ := relay(t, "")
	c := p.Dial()
	value := strings.Repeat("v", 200)
	c.Must("SET k "+value, "OK")
	c.SendRaw(strings.Repeat("GET k\r\n", commands) + "QUIT\r\n")
	got, err := io.ReadAll(c.Conn)
	if want := strings.Repeat("$200\r\n"+value+"\r\n", commands) + "+OK\r\n"; err != nil || string(got) != want {
		t.Errorf("got %d bytes and %v, want %d", len(got), err, len(want))
	}
}

func TestLargeValues(t *testing.T) {
	p, _ := relay(t, "")
	c := p.Dial()
	value := strings.Repeat("0123456789", 1_500_000)
	c.Pipeline("SET small 1", "SET k "+value, "GET small")
	c.Expect("OK", "OK", "1")
	if p.Dial().Do("GET k") != value {
		t.Error("the value came back changed")
	}
}

func TestWhatAClientSentBeforeItLeftStillRuns(t *testing.T) {
	p, server := relay(t, "")
	for key, commands := range map[string][]string{
		"long":  slices.Repeat([]string{"INCR long"}, 200),
		"wait":  {"PING", "WAIT 0 0", "INCR wait"},
		"xread": {"XREAD STREAMS s 0", "SELECT 1", "SELECT 0", "INCR xread"},
	} {
		for range 10 {
			c := p.Dial()
			c.Pipeline(commands...)
			_ = c.Close()
		}
		want := strconv.Itoa(10 * strings.Count(strings.Join(commands, " "), "INCR"))
		testenv.Eventually(t, key+" is "+want, func() bool { return server.Client().Get(t.Context(), key).Val() == want })
	}
}

func TestATunnelHoldsLittle(t *testing.T) {
	p, _ := relay(t, "", strings.Fields("--user reader on >pw +ping")...)
	c := p.Dial()
	c.Pipeline("AUTH reader pw", "SYNC")
	c.Expect("OK", "-NOPERM*")
	c.Pipeline("PING " + strings.Repeat("x", 100_000))
	c.Expect(proxytest.Closed)
}
