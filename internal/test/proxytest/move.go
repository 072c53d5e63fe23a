package proxytest

import (
	"fmt"
	"net"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// Move is the migration of a Cluster slot, which goes only as far as the test takes it.
type Move struct {
	t        testing.TB
	store    *Store
	slot     int
	from, to *testenv.Redis
}

// BeginMove leaves a slot MIGRATING, with all its keys still on from.
func (s *Store) BeginMove(t testing.TB, slot int, from, to *testenv.Redis) *Move {
	t.Helper()
	Dial(t, to.Addr).Must(fmt.Sprint("CLUSTER SETSLOT ", slot, " IMPORTING ", from.ClusterID()), "OK")
	Dial(t, from.Addr).Must(fmt.Sprint("CLUSTER SETSLOT ", slot, " MIGRATING ", to.ClusterID()), "OK")
	return &Move{t, s, slot, from, to}
}

// Keys moves keys that must exist.
func (m *Move) Keys(keys ...string) {
	m.t.Helper()
	host, port, _ := net.SplitHostPort(m.to.Addr)
	conn := Dial(m.t, m.from.Addr)
	for _, key := range keys {
		conn.Send("MIGRATE", host, port, key, "0", "30000")
		conn.Expect("OK")
	}
}

// Finish moves the other keys, and gives the slot to its new node. It fails if both nodes have a key.
func (m *Move) Finish() {
	m.t.Helper()
	if err := m.store.MoveSlot(m.slot, m.from, m.to); err != nil {
		m.t.Fatal(err)
	}
}
