package proxy_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// stallWrites holds up writes to the key b, until resume.
func stallWrites(t *testing.T, store *proxytest.Store) (resume func()) {
	node := proxytest.Dial(t, store.Primaries[0].Addr)
	node.Must("CLIENT PAUSE 60000 WRITE", "OK")
	resume = func() { node.Must("CLIENT UNPAUSE", "OK") }
	t.Cleanup(resume)
	return resume
}

func TestRepliesThatOvertakeASlowNodeWaitAndAreCounted(t *testing.T) {
	store := proxytest.Cluster(t)
	p := proxytest.Start(t, store.Config+"limits: {request_size: 1MB, client_buffer: 1MB}")
	value := strings.Repeat("v", 200_000)
	store.Direct.Set(t.Context(), "a", value, 0)
	resume := stallWrites(t, store)

	modest := p.Dial()
	modest.Pipeline("INCR c", "INCR b", "GET a", "INCR c", "GET a")
	testenv.Eventually(t, "both values are counted", func() bool { return p.Metric("cacheproxy_buffered_bytes") > 380_000 })

	greedy := p.Dial()
	greedy.Pipeline(append([]string{"INCR {b}2"}, slices.Repeat([]string{"GET a"}, 10)...)...)
	testenv.Eventually(t, "the greedy client is cut off", func() bool {
		return p.Metric(`cacheproxy_limit_exceeded_total{limit="client_buffer"`) == 1
	})

	resume()
	modest.Expect("1", "1", value, "2", value)
	greedy.Expect(proxytest.Closed)
	testenv.Eventually(t, "nothing is buffered", func() bool { return p.Metric("cacheproxy_buffered_bytes") == 0 })
}

func TestALostNodeFailsOnlyItsShareOfAPipeline(t *testing.T) {
	p, store := clustered(t)
	resume := stallWrites(t, store)
	c := p.Dial()
	c.Pipeline("INCR a", "INCR b", "INCR c", "INCR b", "INCR a")
	killBlocked(t, store.Primaries[0], "incr")
	const unknown = "-ERR cacheproxy: *outcome is unknown*"
	c.Expect("1", unknown, "1", unknown, "2")
	resume()
	c.Must("INCR b", "1")
}

func TestEachNodesFailureKeepsItsOwnWords(t *testing.T) {
	t.Parallel()
	store := proxytest.Cluster(t)
	p := proxytest.Start(t, withShortTimeout(store))
	c := p.Dial()
	c.Do("HELLO 3") // So that a new connection must be greeted first.
	c.Must("GET b", "nil")
	stallWrites(t, store)
	store.Primaries[2].Freeze()
	defer store.Primaries[2].Thaw()
	c.Pipeline("INCR b", "INCR a", "MSET {a}1 1 {c}1 1")
	c.Expect("-ERR cacheproxy: *outcome is unknown*", "-ERR cacheproxy: *was not sent*", "-ERR cacheproxy: *outcome is unknown*")
}
