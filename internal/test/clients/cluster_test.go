package clients

import (
	"context"
	"crypto/tls"
	"flag"
	"net"
	"os"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestMain(m *testing.M) {
	// The tests mostly sleep, so more run at once than a small machine has cores. A -parallel flag still wins.
	_ = flag.Set("test.parallel", "8")
	os.Exit(proxytest.Main(m))
}

func TestIoredisClusterClientNeverDialsANode(t *testing.T) {
	t.Parallel()
	p := proxytest.Start(t, proxytest.Cluster(t).Config)
	_, port, _ := net.SplitHostPort(p.Addr)
	equal(t, "the values, a message and the ports dialled", node("cluster.js").output(t, p.Addr), "a! b! c! hello "+port)
}

func TestGoClusterClientsNeverDialANode(t *testing.T) {
	t.Parallel()
	p := proxytest.Start(t, proxytest.Cluster(t).Config)
	dial := func(addr string) (net.Conn, error) {
		if addr != p.Addr {
			t.Errorf("a client dialled %s", addr)
			return nil, net.ErrClosed
		}
		return net.Dial("tcp", addr)
	}
	goRedis := redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{p.Addr}, Dialer: func(_ context.Context, _, addr string) (net.Conn, error) { return dial(addr) }})
	defer goRedis.Close()
	cached, err := rueidis.NewClient(rueidis.ClientOption{
		InitAddress: []string{p.Addr},
		DialCtxFn: func(_ context.Context, addr string, _ *net.Dialer, _ *tls.Config) (net.Conn, error) {
			return dial(addr)
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	defer cached.Close()
	if cached.Mode() != rueidis.ClientModeCluster {
		t.Errorf("rueidis is in %s mode", cached.Mode())
	}
	for _, key := range []string{"a", "b", "c"} {
		for _, value := range []string{"first", "second"} {
			if _, err := goRedis.TxPipelined(t.Context(), func(tx redis.Pipeliner) error { return tx.Set(t.Context(), key, value, 0).Err() }); err != nil {
				t.Fatal(err)
			}
			testenv.Eventually(t, "rueidis has the value in its cache", func() bool {
				result := cached.DoCache(t.Context(), cached.B().Get().Key(key).Cache(), time.Hour)
				got, _ := result.ToString()
				return got == value && result.IsCacheHit()
			})
		}
	}
}
