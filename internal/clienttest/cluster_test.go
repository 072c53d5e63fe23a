package clienttest

import (
	"net"
	"os"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/proxytest"
)

func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }

func TestIoredisClusterClientNeverDialsANode(t *testing.T) {
	t.Parallel()
	p := proxytest.Start(t, proxytest.Cluster(t).Config)
	_, port, _ := net.SplitHostPort(p.Addr)
	equal(t, "the values, a message and the ports dialled", node("cluster.js").output(t, p.Addr), "a! b! c! hello "+port)
}
