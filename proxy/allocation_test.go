//go:build !race

package proxy_test

import (
	"io"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
)

// The race detector makes sync.Pool drop things at random, so `make test` runs this without it.
func TestARelayedCommandAllocatesNothing(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		c := proxytest.Start(t, store.Config+"rules: [{prefix: 'cached:'}]").Dial()
		c.Must("SET cached:1 v", "OK")
		for _, depth := range []int{1, 16} {
			one := string(resp.Command("SET", "k", "v")) + string(resp.Command("GET", "cached:1"))
			request, reply := []byte(strings.Repeat(one, depth)), make([]byte, depth*len("+OK\r\n$1\r\nv\r\n"))
			allocations := testing.AllocsPerRun(2000, func() {
				_, _ = c.Write(request)
				_, _ = io.ReadFull(c.Conn, reply)
			})
			if allocations != 0 || !strings.HasSuffix(string(reply), "+OK\r\n$1\r\nv\r\n") {
				t.Errorf("%d commands made %v allocations, and got %q", 2*depth, allocations, reply)
			}
		}
	})
}
