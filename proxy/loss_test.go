package proxy_test

import (
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

const (
	unknownOutcome = "-ERR cacheproxy: *outcome is unknown*"
	notSent        = "-ERR cacheproxy: *was not sent*"
)

// linkedByDefault is linked with no setting but the address.
func linkedByDefault(t *testing.T, settings string) (*proxytest.Proxy, *testenv.Link, *testenv.Redis) {
	server := testenv.NewRedis(t)
	link := testenv.NewLink(t, server.Addr)
	return proxytest.Start(t, "redis: {url: 'redis://"+link.Addr+"'}\n"+settings), link, server
}

// isCounting reports whether list is 0, 1, 2 and so on.
func isCounting(list []string) bool {
	for i, element := range list {
		if element != strconv.Itoa(i) {
			return false
		}
	}
	return true
}

func TestAKilledPipelinePublishesNoListWithAHole(t *testing.T) {
	const pushes = 30_000
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		p := proxytest.Start(t, store.Config)
		c := p.Dial()
		c.Must("PING", "PONG")
		var raw []byte
		for i := range pushes {
			raw = resp.AppendCommand(raw, "RPUSH", "{b}draft", strconv.Itoa(i))
		}
		raw = resp.AppendCommand(raw, "RENAME", "{b}draft", "{b}published")

		// The pause makes sure that some of the pipeline is in flight at the kill.
		half := len(raw) / 2
		c.SendRaw(string(raw[:half]))
		c.Expect("1")
		resume := stallWrites(t, store)
		var writing sync.WaitGroup
		writing.Go(func() { _, _ = c.Write(raw[half:]) })
		killBlocked(t, store.Primaries[0], "rpush")
		resume()
		for reply := ""; reply != proxytest.Closed && reply != "OK" && !t.Failed(); {
			reply = c.Receive()
		}
		writing.Wait()

		if draft := store.Direct.LRange(t.Context(), "{b}draft", 0, -1).Val(); len(draft) == 0 || !isCounting(draft) {
			t.Errorf("the %d elements of the draft are no prefix of what was sent", len(draft))
		}
		p.Dial().Must("EXISTS {b}published", "0")
	})
}

// killBlocked closes the server's connection that is blocked in the command.
func killBlocked(t *testing.T, server *testenv.Redis, command string) {
	server.Client().ClientKillByFilter(t.Context(), "ID", server.AwaitBlocked(t, command))
}

func TestNothingRunsBehindALostWriteOnAnotherConnection(t *testing.T) {
	for _, behind := range []string{"BLPOP jobs 0.001;SET k v", "MULTI;SET k v;EXEC", "SELECT 1;SELECT 0;SET k v"} {
		p, server := relay(t, "")
		c, direct := p.Dial(), proxytest.Dial(t, server.Addr)
		c.Must("RPUSH jobs 1", "1")
		direct.Must("CLIENT PAUSE 60000 WRITE", "OK")
		c.Pipeline(append([]string{"INCR n"}, strings.Split(behind, ";")...)...)
		killBlocked(t, server, "incr")
		direct.Must("CLIENT UNPAUSE", "OK")
		c.Expect(unknownOutcome)
		_ = c.Conn.(interface{ CloseWrite() error }).CloseWrite()
		_, _ = io.Copy(io.Discard, c.Conn)
		direct.Pipeline("LLEN jobs", "EXISTS k")
		direct.Expect("1", "0")
	}
}

func TestAClientThatWritesOnWithoutReadingIsClosed(t *testing.T) {
	p, link, server := linkedByDefault(t, "")
	c := p.Dial()
	c.Must("PING", "PONG")
	release := link.HoldRequests()
	c.Pipeline("RPUSH list 0")
	link.AwaitHeld("RPUSH")
	c.Pipeline("RPUSH list 1")
	link.AwaitHeld("list\r\n$1\r\n1")
	link.Cut()
	release()
	c.Expect(unknownOutcome, unknownOutcome, proxytest.Closed)
	proxytest.Dial(t, server.Addr).Must("LLEN list", "0")
}

func TestLostReadsLeaveTheClientConnected(t *testing.T) {
	p, link, _ := linkedByDefault(t, "")
	c := p.Dial()
	c.Must("SET k v", "OK")
	release := link.HoldReplies()
	c.Pipeline("GET k")
	link.AwaitHeld("v")
	c.Pipeline("STRLEN k")
	link.AwaitHeld(":1")
	link.Cut()
	release()
	c.Expect(unknownOutcome, unknownOutcome)
	c.Must("GET k", "v")
}

func TestAFailedAdmissionStopsThePipeline(t *testing.T) {
	p, link, server := linkedByDefault(t, "")
	p.Dial().Must("PING", "PONG")
	c := p.Dial()
	link.CutOnReply()
	c.Pipeline("RPUSH list 0", "RPUSH list 1")
	c.Expect(ownError, notSent)
	c.Must("LLEN list", "0")
	proxytest.Dial(t, server.Addr).Must("LLEN list", "0")
}

// Each client sends numbered pushes in every way that the proxy routes differently, while faults come at random.
// A control on plain Redis meets the same faults. Whatever is lost, each list must be 0, 1, 2 and so on, and
// hold at least what was acknowledged.
func TestWhatRanIsAPrefixUnderRandomFaults(t *testing.T) {
	t.Parallel()
	for seed := range uint64(4) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			p, link, server := linkedByDefault(t, []string{"", "rules: [{prefix: 'list:'}]"}[seed%2])
			random := rand.New(rand.NewPCG(seed, 1))
			interrupted := 0
			for round := range 24 {
				var clients sync.WaitGroup
				acknowledged := make([]int, 4)
				for i := range acknowledged {
					addr := p.Addr
					if i == 0 {
						addr = link.Addr
					}
					c, raw := proxytest.Dial(t, addr), numberedPushes(random, fmt.Sprintf("list:%d:%d", round, i))
					pieces := rand.New(rand.NewPCG(random.Uint64(), 0))
					clients.Go(func() {
						for len(raw) > 0 {
							n := min(len(raw), 1+pieces.IntN(4000))
							_, _ = c.Write(raw[:n])
							raw = raw[n:]
						}
					})
					clients.Go(func() {
						for reply := c.Receive(); reply != proxytest.Closed && !t.Failed(); reply = c.Receive() {
							n, _ := strconv.Atoi(strings.Trim(reply, "[]"))
							acknowledged[i] = max(acknowledged[i], n)
						}
					})
				}
				time.Sleep(time.Duration(random.IntN(8000)) * time.Microsecond) // Only varies where the fault falls.
				switch random.IntN(5) {
				case 0:
					link.Cut()
				case 1:
					server.Client().ClientKillByFilter(t.Context(), "TYPE", "normal")
				case 2:
					server.Client().Do(t.Context(), "CLIENT", "PAUSE", 60, "WRITE")
				case 3:
					server.Block(t, 40*time.Millisecond)()
					link.Cut()
				default:
					release := link.HoldReplies()
					server.Block(t, 20*time.Millisecond)()
					link.Cut()
					release()
				}
				clients.Wait()
				for i, least := range acknowledged {
					list := server.Client().LRange(t.Context(), fmt.Sprintf("list:%d:%d", round, i), 0, -1).Val()
					if !isCounting(list) || len(list) < least {
						t.Fatalf("round %d, client %d: %d pushes were acknowledged, and the list is %v", round, i, least, list)
					}
					if i > 0 && len(list) < pushesPerClient {
						interrupted++
					}
				}
			}
			if interrupted == 0 {
				t.Error("no fault hit a pipeline")
			}
		})
	}
}

const pushesPerClient = 300

func numberedPushes(random *rand.Rand, key string) (raw []byte) {
	for i := range pushesPerClient {
		push := "RPUSH " + key + " " + strconv.Itoa(i)
		lines := []string{push}
		switch random.IntN(40) {
		case 0:
			lines = []string{"MULTI", push, "EXEC"}
		case 1:
			lines = []string{"CLIENT NO-EVICT OFF", push}
		case 2:
			lines = []string{"SELECT 1", "GET k", "SELECT 0", push}
		case 3:
			lines = []string{"EVAL return(redis.call('rpush',KEYS[1],ARGV[1])) 1 " + key + " " + strconv.Itoa(i)}
		case 4, 5, 6, 7:
			lines = []string{"TYPE " + key, push}
		case 8:
			lines = []string{"MGET " + strings.Join(slices.Repeat([]string{"k"}, 20), " "), push}
		}
		for _, line := range lines {
			raw = resp.AppendCommand(raw, strings.Fields(line)...)
		}
	}
	return resp.AppendCommand(raw, "QUIT")
}

func TestAClientWithRepliesOffIsClosedByALostWrite(t *testing.T) {
	p, link, server := linkedByDefault(t, "")
	c := p.Dial()
	c.Pipeline("CLIENT REPLY OFF", "RPUSH list 0")
	testenv.Eventually(t, "the first push has run", func() bool { return server.Client().LLen(t.Context(), "list").Val() == 1 })
	link.HoldRequests()
	c.Pipeline("RPUSH list 1")
	link.AwaitHeld("RPUSH")
	link.Cut()
	c.Expect(proxytest.Closed)
}

func TestAClientRecoversFromLosingAPartOfASplitRead(t *testing.T) {
	p, store := clustered(t)
	c, node := p.Dial(), store.Primaries[0]
	c.Must("MSET a 1 b 2", "OK")
	testenv.Eventually(t, "a part of an MGET is lost", func() bool {
		proxytest.Dial(t, node.Addr).Pipeline("DEBUG SLEEP 0.05", "CLIENT KILL TYPE normal")
		return c.Do("MGET a b") != "[1 2]"
	})
	testenv.Eventually(t, "the client is served again", func() bool { return c.Do("MGET a b") == "[1 2]" })
}

func TestALostConnectionMovesOnlyItsFirstReadersToPrivateOnes(t *testing.T) {
	p, link, _ := linkedByDefault(t, "")
	var clients []*proxytest.Conn
	for range 100 {
		c := p.Dial()
		c.Must("GET k", "nil")
		clients = append(clients, c)
	}
	release := link.HoldRequests()
	for i, c := range clients {
		c.Pipeline(fmt.Sprintf("GET k%d.", i))
		link.AwaitHeld(fmt.Sprintf("k%d.", i))
	}
	link.Cut()
	release()
	for _, c := range clients {
		c.Expect(unknownOutcome)
		c.Must("GET k", "nil")
	}
	if n := link.Connections(); n > 40 {
		t.Errorf("100 clients now have %d connections", n)
	}
}

func TestAScriptsErrorIsNoLossWhateverItSays(t *testing.T) {
	p, _ := relay(t, `rules: [{prefix: "page:", also_invalidate: [sitemap]}]`)
	words := string(resp.Text(resp.Error(upstream.ErrOutcomeUnknown)))
	for _, before := range []string{"PING", "WATCH other"} {
		for _, key := range []string{"plain", "page:1"} {
			c := p.Dial()
			c.Must("SET behind 0", "OK")
			c.Do(before)
			// After that write, WAIT keeps the last command back until the script has its reply.
			raw := resp.Command("EVAL", "return redis.error_reply(ARGV[1])", "1", key, words)
			c.SendRaw(string(slices.Concat(raw, resp.Command("WAIT", "0", "0"), resp.Command("SET", "behind", "1"))))
			c.Expect(unknownOutcome, "0", "OK")
		}
	}
}
