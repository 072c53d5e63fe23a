package proxy_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestEveryoneWaitsOutAnotherClientsScript(t *testing.T) {
	t.Parallel()
	server := testenv.NewRedis(t)
	p := proxytest.Start(t, proxytest.On(server)+echoRule, echoLoaders)
	shared, private, uploading, missing := p.Dial(), p.Dial(), p.Dial(), p.Dial()
	for _, c := range []*proxytest.Conn{shared, private, uploading, missing} {
		c.Must("SET k v", "OK")
	}
	private.Must("WATCH k", "OK")

	// To a client, a slow script looks like a stopped process, and a stopped process leaves the cores to other tests.
	server.Freeze()
	defer time.AfterFunc(6500*time.Millisecond, server.Thaw).Stop()
	newcomer := p.Dial()
	newcomer.Pipeline("HELLO 3", "SELECT 1", "INCR n")
	shared.Pipeline("INCR n")
	private.Pipeline("GET k")
	missing.Pipeline("GET {b}echo:7")
	// It is more than the sockets hold, so Redis's window stays shut.
	uploading.Send("SET", "large", strings.Repeat("v", 20<<20))
	newcomer.Expect("[server *", "OK", "1")
	shared.Expect("1")
	private.Expect("v")
	missing.Expect("7")
	uploading.Expect("OK")
}

func TestAPausedWriterDelaysNoReader(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		p := proxytest.Start(t, store.Config)
		p.Dial().Must("SET b v", "OK")
		resume := stallWrites(t, store)

		// A read waits too until the proxy has noticed the stall, so the count of answers starts again after one that is late.
		// Writers who come later must not stall the readers' spares.
		var writers []*proxytest.Conn
		inARow := 0
		testenv.Eventually(t, "ten reads in a row to pass the writers", func() bool {
			// Four in a row reach every shared connection.
			for range 4 {
				writers = append(writers, p.Dial())
				writers[len(writers)-1].Pipeline("INCR {b}n")
			}
			if inARow++; !answersSoon(p.Dial(), "GET b", "$1\r\nv\r\n") {
				inARow = 0
			}
			return inARow == 10
		})
		// Each of up to four shared connections has at most four spares of each kind.
		if spares := p.Metric("cacheproxy_redis_spare_connections"); spares < 2 || spares > 8*min(runtime.GOMAXPROCS(0), 4) {
			t.Errorf("there are %d spare connections", spares)
		}
		resume()
		for _, writer := range writers {
			if _, err := strconv.Atoi(writer.Receive()); err != nil {
				t.Errorf("a writer got no count: %v", err)
			}
		}
		writers[0].Must("GET {b}n", strconv.Itoa(len(writers)))
	})
}

func answersSoon(c *proxytest.Conn, command, want string) bool {
	c.Pipeline(command)
	_ = c.SetReadDeadline(time.Now().Add(250 * time.Millisecond))
	got := make([]byte, len(want))
	_, err := io.ReadFull(c, got)
	return err == nil && string(got) == want
}

func TestOnlyTheClientWithLargeRepliesIsEvicted(t *testing.T) {
	p, server := relay(t, "", "--maxmemory-clients", "20mb")
	direct := proxytest.Dial(t, server.Addr)
	direct.Send("SET", "large", strings.Repeat("v", 1<<20+1))
	direct.Expect("OK")
	bystander := p.Dial()
	bystander.Must("SET k v", "OK")
	shared := idOfConnectionThatRan(t, server, "set")

	wide := p.Dial()
	wide.Must("MGET "+strings.Repeat("large ", 40), unknownOutcome)
	// One that has had a large reply is kept apart, however few keys it names.
	known := p.Dial()
	known.Must("STRLEN large", "1048577")
	known.Must("GET large", "v*")
	known.Must("EVAL return(string.rep(redis.call('get',KEYS[1]),40)) 1 large", unknownOutcome)

	if evicted := info(t, server, "evicted_clients"); evicted != 2 {
		t.Errorf("Redis evicted %d connections", evicted)
	}
	bystander.Must("GET k", "v")
	if !strings.Contains(server.Client().ClientList(t.Context()).Val(), shared) {
		t.Error("a shared connection was evicted")
	}

	// A huge reply to a short command is a surprise, but only once.
	direct.Must("SETRANGE huge 40000000 v", "40000001")
	surprising := p.Dial()
	surprising.Must("GET huge", unknownOutcome)
	for _, c := range []*proxytest.Conn{p.Dial(), p.Dial(), bystander} {
		c.Must("SET k v", "OK")
	}
	sharing := strings.Count(server.Client().ClientList(t.Context()).Val(), " cmd=set ")
	surprising.Must("GET huge", unknownOutcome)
	if left := strings.Count(server.Client().ClientList(t.Context()).Val(), " cmd=set "); left != sharing {
		t.Errorf("%d of %d shared connections are left", left, sharing)
	}
}

// idOfConnectionThatRan returns the id field of the newest connection whose last command was name.
func idOfConnectionThatRan(t *testing.T, server *testenv.Redis, name string) (id string) {
	for line := range strings.Lines(server.Client().ClientList(t.Context()).Val()) {
		if strings.Contains(line, " cmd="+name+" ") {
			id = strings.Fields(line)[0] + " "
		}
	}
	return id
}

func TestBesideABusyScriptAClientInAnotherDatabaseSeesWhatRedisShows_redisVersions(t *testing.T) {
	for _, scenario := range []struct{ during, after string }{
		{"MULTI;SET k v;EXEC", "GET k"},
		{"MULTI;SET k v", "SET j v;EXEC;MGET k j"},
		{"MULTI", "SET k v;EXEC;GET k;SELECT 0;GET k"},
		{"MULTI;DISCARD;GET k;BLPOP k 1;SUBSCRIBE news", "SET k v;SELECT 0;GET k"},
		{"WATCH k;GET k;UNWATCH;CLIENT GETNAME;AUTH default x", "MULTI;SET k v;EXEC"},
		{"MULTI;SELECT 1", "SET k v;EXEC;GET k"},
		{"MULTI;RESET", "SET k v;SELECT 9;GET k"},
		{"SCRIPT KILL", "SET k v;SELECT 0;GET k"},
	} {
		play := func(proxied bool) (replies []string) {
			p, server := relay(t, "")
			c := proxytest.Dial(t, map[bool]string{true: p.Addr, false: server.Addr}[proxied])
			c.Must("SELECT 9", "OK")
			kill := server.Busy(t)
			for _, commands := range []string{scenario.during, scenario.after} {
				for command := range strings.SplitSeq(commands, ";") {
					replies = append(replies, c.Do(command))
				}
				kill()
			}
			return replies
		}
		if got, want := play(true), play(false); !slices.Equal(got, want) {
			t.Errorf("%v gave\n%q\nwant\n%q", scenario, got, want)
		}
	}
}

func TestAFrozenPrimaryStopsOnlyItsOwnKeys(t *testing.T) {
	t.Parallel()
	p, store := clustered(t)
	p.Dial().Must("SET a v", "OK")
	store.Primaries[0].Freeze()
	defer store.Primaries[0].Thaw()
	for _, p := range []*proxytest.Proxy{p, proxytest.Start(t, store.Config)} {
		c := p.Dial()
		c.Pipeline("HELLO 3", "CLIENT MAINT_NOTIFICATIONS ON", "INFO server", "PING", "GET a")
		c.Expect("[server *", "-ERR unknown subcommand*", "*# Server*", "PONG", "v")
		// The check gives up within a second, which a busy machine can miss.
		testenv.Eventually(t, "/readyz/redis to pass", func() bool {
			status, _ := p.Get("/readyz/redis")
			return status == http.StatusOK
		})
	}
}

func TestAFailoverEndsTheWaitForAFrozenPrimary(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(testing.TB) *testenv.Topology{
		"sentinel": func(t testing.TB) *testenv.Topology { return testenv.NewSentinel(t, "") },
		"cluster":  testenv.NewCluster,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			store := proxytest.StoreOf(t, start(t))
			p := proxytest.Start(t, store.Config+echoRule, echoLoaders)
			writer, blocked := p.Dial(), p.Dial()
			writer.Must("GET {b}echo:1", "1")
			blocked.Pipeline("BLPOP {b}jobs 0")
			awaitInfo(t, store.Primaries[0], "blocked_clients", 1)
			store.Primaries[0].Freeze()
			// The test's patience is half of the proxy's.
			writer.Must("INCR b", "-ERR cacheproxy: *no longer the primary")
			blocked.Expect("-ERR cacheproxy: *no longer the primary")
			testenv.Eventually(t, "the successor serves", func() bool { return writer.Do("GET {b}echo:2") == "2" })
		})
	}
}

func TestASubscriberThatStopsReadingIsDroppedAtRedissLimit(t *testing.T) {
	p, server := relay(t, "")
	stuck, reading := p.Dial(), p.Dial()
	stuck.Must("SUBSCRIBE news", "[subscribe news 1]")
	reading.Must("SUBSCRIBE news", "[subscribe news 1]")
	message, most := strings.Repeat("m", 100_000), 0
	for listeners, published := int64(2), 0; listeners == 2; published += len(message) {
		if published > 100<<20 {
			t.Fatal("the subscriber is still connected after 100 MB")
		}
		listeners = server.Client().Publish(t.Context(), "news", message).Val()
		if frame, _ := reading.Frame(); !bytes.Contains(frame, []byte(message)) {
			t.Fatalf("the other subscriber got %.50q", frame)
		}
		if published%(20*len(message)) == 0 {
			most = max(most, p.Metric("cacheproxy_buffered_bytes"))
		}
	}
	if most > 2<<20 {
		t.Errorf("the proxy held %d bytes", most)
	}
	testenv.Eventually(t, "the proxy has dropped it", func() bool { return p.Metric("cacheproxy_clients ") == 1 })
	_, _ = io.Copy(io.Discard, stuck.Conn)
	reading.Must("PING", "[pong ]")
}

func TestASubscriberThatFallsBehindCatchesUp(t *testing.T) {
	const messages = 200
	p, server := relay(t, "")
	c := p.Dial()
	c.Must("SUBSCRIBE news", "[subscribe news 1]")
	padding := strings.Repeat("m", 100_000)
	for i := range messages {
		server.Client().Publish(t.Context(), "news", fmt.Sprint(i, padding))
	}
	c.Pipeline("PING")
	for i := range messages {
		c.Expect(fmt.Sprint("[message news ", i, padding, "]"))
	}
	c.Expect("[pong ]")
}

func TestASubscriberThatIsBehindLosesNothingByLeaving(t *testing.T) {
	const messages = 150
	for _, last := range [][]string{{"QUIT"}, slices.Repeat([]string{"GET k"}, 300)} {
		p, server := relay(t, "")
		c := p.Dial()
		c.Must("SUBSCRIBE news", "[subscribe news 1]")
		for range messages {
			server.Client().Publish(t.Context(), "news", strings.Repeat("m", 100_000))
		}
		private := idOfConnectionThatRan(t, server, "subscribe")
		c.Pipeline(append([]string{"UNSUBSCRIBE"}, last...)...)
		testenv.Eventually(t, "the proxy has given up the private connection", func() bool {
			return !strings.Contains(server.Client().ClientList(t.Context()).Val(), private)
		})
		for i := range messages + 1 + len(last) {
			if c.Receive() == proxytest.Closed {
				t.Fatalf("closed after %d frames", i)
			}
		}
	}
}

func TestASelectThatMeetsABusyScriptAbortsItsTransaction(t *testing.T) {
	p, link, server := linkedByDefault(t, "rules: [{prefix: 'u:', db: 1, ttl: 100s}]")
	c := p.Dial()
	for range 8 {
		c.Must("SELECT 0", "OK") // This opens every connection for handshakes.
	}
	c.Must("MULTI", "OK")
	kill, release := server.Busy(t), link.HoldReplies()
	c.Pipeline("SELECT 1", "SET u:1 v", "EXEC")
	link.AwaitHeld("BUSY")
	kill()
	release()
	c.Expect("QUEUED", "QUEUED", "-EXECABORT*")
}

func TestALoginBehindAPrivateCommandWorksBesideABusyScript(t *testing.T) {
	p, server := relay(t, "", strings.Fields("--user app on >pw ~* +@all")...)
	c := p.Dial()
	c.Must("SELECT 9", "OK")
	kill := server.Busy(t)
	c.Pipeline("BLPOP jobs 1", "AUTH app pw")
	c.Expect("-BUSY*", "OK")
	kill()
	c.Must("ACL WHOAMI", "app")
}

func TestPausedAccessChecksDelayNoNewClient(t *testing.T) {
	p, server := relay(t, "", "--rename-command", "ACL", "")
	proxytest.Dial(t, server.Addr).Must("CLIENT PAUSE 60000 WRITE", "OK")
	for db := range 4 {
		p.Dial().Pipeline(fmt.Sprint("SELECT ", db), "LOCK.ACQUIRE job me PX 1000")
	}
	testenv.Eventually(t, "the checks are paused", func() bool { return info(t, server, "blocked_clients") >= 4 })
	c := p.Dial()
	c.Pipeline("SELECT 5", "GET k")
	c.Expect("OK", "nil")
	proxytest.Dial(t, server.Addr).Must("CLIENT UNPAUSE", "OK")
}

func TestOneWideReadWithASmallReplyShowsThatItsClientCanShare(t *testing.T) {
	p, server := relay(t, "")
	c := p.Dial()
	c.Must("SET k v", "OK")
	shared := idOfConnectionThatRan(t, server, "set")
	for range 2 {
		c.Must("MGET "+strings.Repeat("k ", 100), "[v v*")
	}
	testenv.Eventually(t, "the private connection is closed", func() bool {
		return strings.Count(server.Client().ClientList(t.Context()).Val(), " cmd=mget ") == 1
	})
	if ran := idOfConnectionThatRan(t, server, "mget"); ran != shared {
		t.Errorf("the second read ran on %s, and the shared connection is %s", ran, shared)
	}
}
