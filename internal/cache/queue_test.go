package cache_test

import (
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// leaseOf names the key that holds the lease of a read-through key.
func leaseOf(key string) string { return store.Companion([]byte(key)) }

// narrowShop runs one query at a time.
func narrowShop(t *testing.T) *shop {
	s := newShop(t, proxytest.Standalone(t))
	s.yaml = strings.Replace(s.yaml, "max_concurrent: 32", "max_concurrent: 1", 1)
	return s
}

func awaitQueued(t *testing.T, p *proxytest.Proxy, loads int) {
	t.Helper()
	testenv.Eventually(t, "the queue to have its length", func() bool { return p.Metric("cacheproxy_source_queued") == loads })
}

func TestAQueuedLoadIsDroppedOnceAllItsReadersHaveLeft(t *testing.T) {
	s := narrowShop(t)
	p := s.proxy()
	running, leaving, staying := p.Dial(), p.Dial(), p.Dial()
	resume := s.pausedRead(running, "GET row:1")
	leaving.Pipeline("GET row:2", "MGET row:3 row:4", "HGETALL hash:5")
	awaitQueued(t, p, 4)
	staying.Pipeline("GET row:3")
	testenv.Eventually(t, "a second reader of row:3", func() bool { return waitingReaders() == 1 })

	_ = leaving.Close()
	awaitQueued(t, p, 1)
	resume()
	running.Expect("old")
	staying.Expect("old")
	s.expectQueries(2)
	if n := p.Metric("cacheproxy_load_errors_total"); n > 0 {
		t.Errorf("%d loads count as failed", n)
	}
	staying.Must("GET row:2", "old")
}

func TestAReaderOnAnotherProxyTakesOverALoadThatIsDropped(t *testing.T) {
	t.Parallel()
	s := narrowShop(t)
	p, other := s.proxy(), s.proxy().Dial()
	leaving := p.Dial()
	s.pausedRead(p.Dial(), "GET row:1")
	leaving.Pipeline("GET row:2")
	awaitQueued(t, p, 1)

	attempts := callsOf(t, s.store, "pttl") // Each attempt at a lease runs one.
	other.Pipeline("GET row:2")
	testenv.Eventually(t, "the other proxy to meet the lease", func() bool { return callsOf(t, s.store, "pttl") > attempts })
	_ = leaving.Close()
	other.Expect("old")
	s.expectQueries(2)
	s.Resume()
}

func TestAQueuedLoadRenewsItsLeaseAndSeesWhatIsCommittedMeanwhile(t *testing.T) {
	s := narrowShop(t)
	p := s.proxy()
	early, late := p.Dial(), p.Dial()
	resume := s.pausedRead(p.Dial(), "GET row:1")
	early.Pipeline("GET row:2")
	awaitQueued(t, p, 1)
	deadline := func() int64 {
		return int64(s.store.Direct.PExpireTime(t.Context(), leaseOf("row:2")).Val())
	}
	first := deadline()
	testenv.Eventually(t, "a renewal", func() bool { return deadline() > first })

	s.renew(2)
	late.Pipeline("DEL row:2", "GET row:2")
	late.Expect("0")
	testenv.Eventually(t, "a second reader of row:2", func() bool { return waitingReaders() == 1 })
	resume()
	early.Expect("new")
	late.Expect("new")
	s.expectQueries(2)
}
