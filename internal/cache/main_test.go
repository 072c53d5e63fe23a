package cache_test

import (
	"flag"
	"os"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for servers, so more run at once than a small machine has cores.
	if err := flag.Set("test.parallel", "4"); err != nil {
		panic(err)
	}
	os.Exit(proxytest.Main(m))
}
