package proxytest

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// Store is an empty Redis of one topology.
type Store struct {
	// Config is the lines of a configuration that name it.
	Config string
	// Direct reaches it without a proxy.
	Direct redis.UniversalClient
	// Clustered is true for a Cluster, which has only database 0 and keeps a transaction to one slot.
	Clustered bool
	*testenv.Topology
}

// Standalone starts one Redis with further arguments.
func Standalone(t testing.TB, args ...string) *Store {
	server := testenv.NewRedis(t, args...)
	return &Store{Config: On(server), Direct: server.Client(), Topology: &testenv.Topology{Primaries: []*testenv.Redis{server}}}
}

// StoreOf describes a Sentinel setup with no password, or a Cluster.
func StoreOf(t testing.TB, topology *testenv.Topology) *Store {
	s := &Store{Topology: topology, Clustered: topology.Sentinels == nil}
	if s.Clustered {
		addrs := testenv.Addrs(topology.Nodes())
		s.Config = fmt.Sprintf("redis: {cluster: {addrs: ['%s']}}\n", strings.Join(addrs, "', '"))
		s.Direct = redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrs, Protocol: 2})
	} else {
		addrs := testenv.Addrs(topology.Sentinels)
		s.Config = fmt.Sprintf("redis: {sentinel: {master: %s, addrs: ['%s']}}\n", testenv.SentinelMaster, strings.Join(addrs, "', '"))
		s.Direct = redis.NewFailoverClient(&redis.FailoverOptions{MasterName: testenv.SentinelMaster, SentinelAddrs: addrs, Protocol: 2})
	}
	t.Cleanup(func() { _ = s.Direct.Close() })
	return s
}

// EachTopology runs a scenario on every topology. It may change keys, scripts and
// users, but must restore any setting and must not kill a server: the next scenario gets the same ones.
func EachTopology(t *testing.T, scenario func(*testing.T, *Store)) {
	for _, topology := range []struct {
		name  string
		store func(testing.TB) *Store
	}{
		{"standalone", func(t testing.TB) *Store { return Standalone(t) }},
		{"sentinel", sentinels.borrow},
		{"cluster", clusters.borrow},
	} {
		t.Run(topology.name, func(t *testing.T) { scenario(t, topology.store(t)) })
	}
}

// Cluster returns a Cluster that later tests reuse, so the test must restore any setting and must not kill a server.
func Cluster(t testing.TB) *Store { return clusters.borrow(t) }

// spares keeps topologies for the next test, since they take seconds to start.
type spares struct {
	start func() (*testenv.Topology, error)
	mu    sync.Mutex
	idle  []*testenv.Topology
}

var (
	sentinels = spares{start: func() (*testenv.Topology, error) { return testenv.StartSentinel("") }}
	clusters  = spares{start: func() (*testenv.Topology, error) { return testenv.StartCluster(true) }}
)

func (p *spares) borrow(t testing.TB) *Store {
	testenv.Need(t, cmp.Or(os.Getenv("CACHEPROXY_REDIS_SERVER"), "redis-server"))
	var topology *testenv.Topology
	p.mu.Lock()
	if n := len(p.idle); n > 0 {
		topology, p.idle = p.idle[n-1], p.idle[:n-1]
	}
	p.mu.Unlock()
	if topology == nil {
		var err error
		if topology, err = p.start(); err != nil {
			t.Fatal(err)
		}
		topology.NeverFailOver()
	}
	t.Cleanup(func() {
		if t.Failed() {
			_ = topology.Close()
			return
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		p.idle = append(p.idle, topology)
	})

	s := StoreOf(t, topology)
	s.OnPrimaries(t, "FLUSHALL")
	for _, node := range topology.Nodes() {
		client := node.Client()
		client.ScriptFlush(t.Context())
		client.ConfigResetStat(t.Context())
		for _, user := range client.ACLUsers(t.Context()).Val() {
			client.ACLDelUser(t.Context(), user) // Redis keeps the default user.
		}
	}
	return s
}

func (p *spares) close() {
	for _, topology := range p.idle {
		_ = topology.Close()
	}
}

// OnPrimaries runs an administrative command on each primary.
func (s *Store) OnPrimaries(t testing.TB, command string) {
	t.Helper()
	for _, server := range s.Primaries {
		conn := Dial(t, server.Addr)
		if reply := conn.Do(command); Matches(reply, "-*") {
			t.Fatalf("%s: %s", command, reply)
		}
		_ = conn.Close()
	}
}
