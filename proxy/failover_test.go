package proxy_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// echoRule loads the key {b}echo:<id> as its id.
const echoRule = "sources: {code: {custom: true}}\nrules: [{prefix: '{b}echo:', params: '<id:int>', ttl: 1m, load: {source: code}}]\n"

var echoLoaders = proxytest.Loaders{"code": backend.LoaderFunc(func(_ context.Context, request backend.Request) (backend.Value, error) {
	return backend.Value{Bytes: []byte(request.Arg("id").Text)}, nil
})}

func TestAPrimaryIsKilledUnderLoad(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(testing.TB) *testenv.Topology{
		"sentinel": func(t testing.TB) *testenv.Topology { return testenv.NewSentinel(t, "") },
		"cluster":  testenv.NewCluster,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			store := proxytest.StoreOf(t, start(t))
			p := proxytest.Start(t, store.Config+echoRule, echoLoaders)

			// Every write is unique, so one that was applied twice shows in the list.
			var written, loaded atomic.Int64
			ctx, stop := context.WithCancel(t.Context())
			var load sync.WaitGroup
			for client := range 4 {
				c := p.Dial()
				c.Must("PING", "PONG")
				load.Go(func() {
					for i := 0; ctx.Err() == nil && !t.Failed(); i++ {
						id := strconv.Itoa(4*i + client)
						c.Pipeline("RPUSH {b}log "+id, "GET {b}echo:"+id)
						pushed, echoed := c.Receive(), c.Receive()
						if pushed == proxytest.Closed || echoed != id && echoed[0] != '-' {
							t.Errorf("got %s and %s", pushed, echoed)
						}
						if pushed[0] != '-' {
							written.Add(1)
						}
						if echoed == id {
							loaded.Add(1)
						} else {
							time.Sleep(10 * time.Millisecond) // Leave the cores to the election.
						}
					}
				})
			}
			advance := func(what string) {
				w, l := written.Load(), loaded.Load()
				testenv.Eventually(t, what, func() bool { return written.Load() > w+8 && loaded.Load() > l+8 })
			}
			advance("the load runs")
			store.Primaries[0].Kill()
			testenv.Eventually(t, "the replica is promoted", func() bool { return isPromoted(t, store) })
			advance("service is back")
			stop()
			load.Wait()

			seen := map[string]bool{}
			for _, id := range store.Replicas[0].Client().LRange(t.Context(), "{b}log", 0, -1).Val() {
				if seen[id] {
					t.Errorf("write %s was applied twice", id)
				}
				seen[id] = true
			}
			p.Dial().Must("LLEN {b}log", strconv.Itoa(len(seen)))
		})
	}
}

// isPromoted reports whether the first replica has taken over, and a Sentinel, if there are any, has said so.
func isPromoted(t *testing.T, store *proxytest.Store) bool {
	replica := store.Replicas[0]
	_, port, _ := net.SplitHostPort(replica.Addr)
	for _, sentinel := range store.Sentinels {
		if addr, _ := sentinel.Client().Do(t.Context(), "SENTINEL", "GET-MASTER-ADDR-BY-NAME", testenv.SentinelMaster).StringSlice(); slices.Contains(addr, port) {
			return true
		}
	}
	return store.Clustered && strings.Contains(replica.Client().Info(t.Context(), "replication").Val(), "role:master")
}

func TestAPlannedSentinelFailoverWithPasswords(t *testing.T) {
	t.Parallel()
	topology := testenv.NewSentinel(t, "pw")
	config := func(password string) string {
		return fmt.Sprintf("redis: {url: 'redis://:pw@ignored', sentinel: {master: main, password: %s, addrs: ['%s', '%s']}}\n",
			password, testenv.NewPort(t).Addr, strings.Join(testenv.Addrs(topology.Sentinels), "', '"))
	}
	proxytest.Start(t, config("wrong")).Dial().Must("PING", "-ERR cacheproxy: *no Sentinel has named the primary of main*")

	p := proxytest.Start(t, config("sentinel-pw")+echoRule, echoLoaders)
	plain, subscriber := p.Dial(), p.Dial()
	plain.Pipeline("AUTH pw", "GET {b}echo:1")
	plain.Expect("OK", "1")
	subscriber.Pipeline("AUTH pw", "SUBSCRIBE news")
	subscriber.Expect("OK", "[subscribe news 1]")
	testenv.Eventually(t, "Sentinel starts the failover", func() bool {
		return topology.Sentinels[0].Client().Do(t.Context(), "SENTINEL", "FAILOVER", testenv.SentinelMaster).Err() == nil
	})
	subscriber.Expect(proxytest.Closed)
	plain.Pipeline("SET k v", "GET {b}echo:2")
	plain.Expect("OK", "2")
	if n := topology.Replicas[0].Client().Exists(t.Context(), "k", "{b}echo:2").Val(); n != 2 {
		t.Errorf("the new primary has %d of the 2 keys", n)
	}
}

// movingName is an address that leads new connections to whichever server it is told, as a DNS name does.
func movingName(t *testing.T, target *atomic.Pointer[testenv.Redis]) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	pipe := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		_ = to.Close()
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			if server, err := net.Dial("tcp", target.Load().Addr); err == nil {
				go pipe(client, server)
				go pipe(server, client)
			}
		}
	}()
	return listener.Addr().String()
}

func TestADemotedPrimaryIsLeft_ratelimit1191(t *testing.T) {
	t.Parallel()
	old, promoted := testenv.NewRedis(t), testenv.NewRedis(t)
	var target atomic.Pointer[testenv.Redis]
	target.Store(old)
	p := proxytest.Start(t, "redis: {url: 'redis://"+movingName(t, &target)+"'}\n"+echoRule, echoLoaders)
	c, subscriber := p.Dial(), p.Dial()
	c.Pipeline("INCR n", "GET {b}echo:1")
	c.Expect("1", "1")
	subscriber.Must("SUBSCRIBE news", "[subscribe news 1]")

	// While the name still leads to the replica, there is nowhere better to go.
	host, port, _ := net.SplitHostPort(testenv.NewPort(t).Addr)
	proxytest.Dial(t, old.Addr).Must("REPLICAOF "+host+" "+port, "OK")
	c.Must("INCR n", "-READONLY*")
	c.Must("PUBLISH news still", "1")
	subscriber.Expect("[message news still]")

	target.Store(promoted)
	testenv.Eventually(t, "writes recover", func() bool { return c.Do("INCR n") == "1" })
	subscriber.Expect(proxytest.Closed)
	c.Must("GET {b}echo:2", "2")
	proxytest.Dial(t, promoted.Addr).Must("MGET n {b}echo:2", "[1 2]")
}
