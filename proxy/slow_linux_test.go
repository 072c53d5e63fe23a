package proxy_test

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// The test's patience is half of the minute that a silent Redis gets.
func TestADeadHostIsNoticedWithoutWaitingOutTheSilence(t *testing.T) {
	t.Parallel()
	p, link, server := linkedByDefault(t, "")
	sending, waiting := p.Dial(), p.Dial()
	sending.Must("SET k v", "OK")
	waiting.Pipeline("BLPOP jobs 0")
	testenv.Eventually(t, "the client is blocked", func() bool { return info(t, server, "blocked_clients") == 1 })
	link.Vanish()
	sending.Must("GET k", unknownOutcome)
	waiting.Expect(unknownOutcome)
	sending.Must("GET k", "v")
}
