package cache_test

import (
	"os"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
)

func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }
