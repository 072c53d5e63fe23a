package proxytest

import (
	"strings"
	"testing"
)

// Size counts the keys in database 0, the proxy's own included. It leaves out those that a proxy stores
// whatever the traffic: its counters of acknowledged writes, and the keys that name its rules' queries.
func (s *Store) Size(t testing.TB) (n int) {
	for _, server := range s.Primaries {
		for _, key := range server.Client().Keys(t.Context(), "*").Val() {
			if !strings.HasPrefix(key, "__cp:queries:") && !strings.HasPrefix(key, "__cp:acked") {
				n++
			}
		}
	}
	return n
}
