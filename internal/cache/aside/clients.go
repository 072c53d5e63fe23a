package aside

import (
	"hash/fnv"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
)

// Memory is what all cache-aside rules know of clients and of recently used keys. It outlives a reload.
type Memory struct {
	tasks  *feature.Tasks
	proxy  ID
	recent func() *recentKeys

	mu      sync.Mutex
	clients map[int]*client
}

// NewMemory returns an empty one.
func NewMemory(tasks *feature.Tasks) *Memory {
	return &Memory{tasks: tasks, proxy: randomID(), recent: sync.OnceValue(func() *recentKeys { return new(recentKeys) }), clients: map[int]*client{}}
}

// nilsPerClient is how many of a connection's latest nils end when it closes.
const nilsPerClient = 32

// client is a connection that has missed a cache-aside key.
type client struct {
	conn, host ID
	shared     atomic.Bool  // it has carried another caller's command while it was held
	reads      atomic.Int64 // that were sampled
	fills      atomic.Int64

	mu     sync.Mutex
	nils   [nilsPerClient]givenNil
	next   int
	shapes uint64 // a bit for each shape that it has missed; several share one
	closed bool
}

type givenNil struct {
	rule  *Rule
	key   []byte
	until time.Time
	reads int64 // of its client by then
}

func (m *Memory) conn(clientID int) ID { return (m.proxy + ID(clientID)) % (1 << idBits) }

// host is the same on all proxies, but for a client on the proxy's own machine.
func (m *Memory) host(address netip.Addr) ID {
	if !address.IsValid() || address == netip.IPv6Loopback() || address == netip.AddrFrom4([4]byte{127, 0, 0, 1}) {
		return m.proxy
	}
	hash := fnv.New64a()
	hash.Write(address.AsSlice())
	return ID(hash.Sum64() % (1 << idBits))
}

func (m *Memory) known(clientID int) *client {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.clients[clientID]
}

func (m *Memory) client(peer feature.Peer) *client {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := m.clients[peer.ID]
	if c == nil {
		c = &client{conn: m.conn(peer.ID), host: m.host(peer.Address)}
		m.clients[peer.ID] = c
		m.tasks.Go(func() { m.awaitClose(peer, c) })
	}
	return c
}

func (m *Memory) awaitClose(peer feature.Peer, c *client) {
	select {
	case <-peer.Closed: // A fill may still be on its way when the client hangs up.
	case <-m.tasks.Context().Done():
		return
	}
	m.mu.Lock()
	delete(m.clients, peer.ID)
	m.mu.Unlock()
	c.mu.Lock()
	nils := c.nils
	c.closed = true
	c.mu.Unlock()
	byRule := map[*Rule][][]byte{}
	for _, given := range nils {
		if given.rule != nil && given.rule.Now().Before(given.until) {
			byRule[given.rule] = append(byRule[given.rule], given.key)
		}
	}
	for rule, keys := range byRule {
		rule.endNils(c.conn, keys)
	}
}

// noteNil reports false if the connection has closed, and nobody else will end this nil.
func (c *client) noteNil(given givenNil, shape shapeID) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	given.reads, c.shapes = c.reads.Load(), c.shapes|shape.bit()
	c.nils[c.next], c.next = given, (c.next+1)%nilsPerClient
	return !c.closed
}

// loading is how a connection that writes a key stands to the key's nils.
type loading struct {
	missesShape bool // it has had a nil for some key of the shape
	ownNil      bool // and one for this key is outstanding
	interleaved bool // and it has read other keys since, as it does for other callers in a pool
	lateNil     bool // it has had one for this key that has expired, or was never recorded
}

// takeNil is for a write, which answers the connection's nil for key if there is one.
func (c *client) takeNil(key []byte, shape shapeID, now time.Time) (l loading) {
	c.mu.Lock()
	defer c.mu.Unlock()
	l.missesShape = c.shapes&shape.bit() != 0
	outstanding := func(at time.Time) int {
		return slices.IndexFunc(c.nils[:], func(given givenNil) bool { return string(given.key) == string(key) && at.Before(given.until) })
	}
	if i := outstanding(now); i >= 0 {
		l.ownNil, l.interleaved = true, c.reads.Load() != c.nils[i].reads
		c.nils[i] = givenNil{}
		c.fills.Add(1)
	} else if i = outstanding(now.Add(-longestWindow)); i >= 0 {
		l.lateNil, c.nils[i] = true, givenNil{}
	}
	return l
}
