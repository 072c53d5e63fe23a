package proxytest

import (
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/testenv"
)

// Store is an empty Redis of one topology.
type Store struct {
	// Config is the lines of a configuration that name it.
	Config string
	// Direct reaches it without a proxy.
	Direct redis.UniversalClient
	// Primaries are its servers that take writes.
	Primaries []*testenv.Redis
}

// Standalone starts one Redis with further arguments.
func Standalone(t testing.TB, args ...string) *Store {
	server := testenv.NewRedis(t, args...)
	return &Store{Config: On(server), Direct: server.Client(), Primaries: []*testenv.Redis{server}}
}

// EachTopology runs a scenario on every topology.
func EachTopology(t *testing.T, scenario func(*testing.T, *Store)) {
	t.Run("standalone", func(t *testing.T) { scenario(t, Standalone(t)) })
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
