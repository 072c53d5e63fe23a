package proxytest

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// FirstAnswer repeats a command while Redis cannot be reached, and returns the first reply that is no error.
func (p *Proxy) FirstAnswer(command string) (reply string) {
	p.t.Helper()
	testenv.Eventually(p.t, "Redis answers", func() bool {
		c := p.Dial()
		defer c.Close()
		reply = c.Do(command)
		return !Matches(reply, "-*") && reply != Closed
	})
	return reply
}

// AwaitCounter waits until a proxy's counter on a primary covers every write that the proxy has acknowledged so far.
// It deletes the counter, as eviction might, and waits for the proxy to store it again. It does that twice, because the
// first value to be stored may have been computed before this call.
func AwaitCounter(t testing.TB, primary *testenv.Redis) {
	t.Helper()
	counters := func() []string { return primary.Client().Keys(t.Context(), "__cp:acked*").Val() }
	for range 2 {
		primary.Client().Del(t.Context(), counters()...)
		testenv.Eventually(t, "the counter is stored", func() bool { return len(counters()) > 0 })
	}
}
