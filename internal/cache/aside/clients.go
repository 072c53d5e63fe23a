package aside

import (
	"hash/fnv"
	"net/netip"
	"slices"
	"strings"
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
	shared     atomic.Bool // it has carried another caller's command while it was held
	fills      atomic.Int64

	mu     sync.Mutex
	nils   [nilsPerClient]givenNil
	next   int
	closed bool
}

type givenNil struct {
	rule  *Rule
	key   []byte
	until time.Time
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
	case <-peer.Gone:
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
func (c *client) noteNil(given givenNil) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.nils[c.next], c.next = given, (c.next+1)%nilsPerClient
	return !c.closed
}

// takeNil reports whether the connection has had a nil for key, which it now answers.
func (c *client) takeNil(key []byte) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	at := slices.IndexFunc(c.nils[:], func(given givenNil) bool { return given.rule != nil && string(given.key) == string(key) })
	if at >= 0 {
		c.nils[at] = givenNil{}
		c.fills.Add(1)
	}
	return at >= 0
}

const (
	// defaultPatience is below the shortest read timeout in common use, which is Rails's second.
	defaultPatience = 900 * time.Millisecond
	// A client that leaves sooner than shortestTimeout has not timed out. One that has is believed for timeoutMemory.
	shortestTimeout, timeoutMemory = 50 * time.Millisecond, time.Hour
)

// library is a client library that names itself, with a wait that is safely below its default read timeout.
type library struct {
	name     string
	patience time.Duration
}

// The last entry matches every name.
var libraries = [...]library{
	{"redis-py", 4 * time.Second}, {"ioredis", 4 * time.Second}, {"node-redis", 4 * time.Second},
	{"lettuce", 4 * time.Second}, {"rueidis", 4 * time.Second}, {"se.redis", 4 * time.Second},
	{"go-redis", 2500 * time.Millisecond}, {"jedis", 1800 * time.Millisecond}, {"", defaultPatience},
}

func libraryOf(peer feature.Peer) int {
	name := strings.ToLower(peer.Library)
	return slices.IndexFunc(libraries[:], func(l library) bool { return strings.HasPrefix(name, l.name) })
}

// timeouts has, for each library, the wait that its clients have shown by hanging up while they were held.
type timeouts [len(libraries)]atomic.Pointer[timeout]

type timeout struct {
	patience time.Duration
	until    time.Time
}

func (t *timeouts) noteHangUp(peer feature.Peer, waited time.Duration, now time.Time) {
	t[libraryOf(peer)].Store(&timeout{max(waited*4/5-releaseGrace, 0), now.Add(timeoutMemory)})
}

// patience returns limit, unless the client's library has been seen to give up sooner.
func (t *timeouts) patience(peer feature.Peer, limit time.Duration, now time.Time) time.Duration {
	if seen := t[libraryOf(peer)].Load(); seen != nil && now.Before(seen.until) {
		return min(limit, seen.patience)
	}
	return limit
}
