package changefeed_test

import (
	"flag"
	"os"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for a feed's timers, so more run at once than there are cores. The command line can still say otherwise.
	if err := flag.Set("test.parallel", "16"); err != nil {
		panic(err)
	}
	os.Exit(proxytest.Main(m))
}
