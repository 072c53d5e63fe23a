package proxy_test

import (
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }

const ownError = "-ERR cacheproxy: *"

// relay starts a Redis with further arguments, and a proxy for it with further settings.
func relay(t *testing.T, settings string, args ...string) (*proxytest.Proxy, *testenv.Redis) {
	server := testenv.NewRedis(t, args...)
	return proxytest.Start(t, proxytest.On(server)+settings), server
}

// shortTimeout is for a test that waits for a timeout. Its other commands must not meet it, however busy the machine is.
const shortTimeout = "2s"

// linked starts a Redis with further arguments, and a proxy that reaches it through a faulty link.
func linked(t *testing.T, timeout string, args ...string) (*proxytest.Proxy, *testenv.Link, *testenv.Redis) {
	server := testenv.NewRedis(t, args...)
	link := testenv.NewLink(t, server.Addr)
	return proxytest.Start(t, "redis: {url: 'redis://"+link.Addr+"', timeout: "+timeout+"}"), link, server
}

// withShortTimeout returns the lines of a configuration that name a store.
func withShortTimeout(store *proxytest.Store) string {
	return strings.Replace(store.Config, "redis: {", "redis: {timeout: "+shortTimeout+", ", 1)
}

// info returns a number from Redis's INFO.
func info(t *testing.T, server *testenv.Redis, field string) int {
	t.Helper()
	_, rest, _ := strings.Cut(server.Client().Info(t.Context(), "everything").Val(), "\n"+field+":")
	value, _, _ := strings.Cut(rest, "\r")
	n, err := strconv.Atoi(value)
	if err != nil {
		t.Fatalf("INFO has no number for %s", field)
	}
	return n
}

func awaitInfo(t *testing.T, server *testenv.Redis, field string, want int) {
	t.Helper()
	testenv.Eventually(t, field+" is "+strconv.Itoa(want), func() bool { return info(t, server, field) == want })
}
