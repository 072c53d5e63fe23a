package aside

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
)

const (
	// defaultPatience is below the shortest read timeout in common use, which is Rails's second.
	defaultPatience = 900 * time.Millisecond
	// A client that leaves sooner than shortestTimeout has not timed out. One that has is believed for timeoutMemory.
	shortestTimeout, timeoutMemory = 50 * time.Millisecond, 10 * time.Minute

	// A connection's latest nilsPerClient nils are remembered, for nilMemory at least.
	nilsPerClient, nilMemory = 32, 30 * time.Second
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

// clientTable is what one rule knows of the connections that have missed its keys. Any goroutine may use it.
type clientTable struct {
	tasks *feature.Tasks
	left  func(clientID int, nils []givenNil) // is told the nils that a closed connection never answered

	mu       sync.Mutex
	clients  map[int]*client
	timeouts [len(libraries)]struct {
		patience time.Duration
		until    time.Time
	}
}

type client struct {
	nils   []givenNil // oldest first
	shared bool       // other replies have had to wait behind a held one
	active bool       // since its watcher last looked
}

type givenNil struct {
	key string
	at  time.Time
}

func (t *clientTable) update(peer feature.Peer, change func(*client)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	c := t.clients[peer.ID]
	if c == nil {
		c = &client{}
		t.clients[peer.ID] = c
		t.tasks.Go(func() { t.watch(peer, c) })
	}
	c.active = true
	change(c)
}

// watch forgets a connection once it is closed, or idle with nothing to remember.
func (t *clientTable) watch(peer feature.Peer, c *client) {
	for over := false; !over; {
		gone := false
		select {
		case <-peer.Gone:
			gone = true
		case <-time.After(nilMemory):
		case <-t.tasks.Context().Done():
			return
		}
		t.mu.Lock()
		over, c.active = gone || !c.active && !c.shared, false
		if over {
			delete(t.clients, peer.ID)
		}
		t.mu.Unlock()
		if gone {
			t.left(peer.ID, c.nils)
		}
	}
}

func (t *clientTable) noteNil(peer feature.Peer, key []byte, now time.Time) {
	t.update(peer, func(c *client) {
		if len(c.nils) == nilsPerClient {
			c.nils = slices.Delete(c.nils, 0, 1)
		}
		c.nils = append(c.nils, givenNil{string(key), now})
	})
}

// takeNil returns when the connection last got a nil for key, which it now answers.
func (t *clientTable) takeNil(clientID int, key []byte) (at time.Time, found bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if c := t.clients[clientID]; c != nil {
		for i, given := range slices.Backward(c.nils) {
			if given.key == string(key) {
				c.nils = slices.Delete(c.nils, i, i+1)
				return given.at, true
			}
		}
	}
	return time.Time{}, false
}

func (t *clientTable) noteShared(peer feature.Peer) {
	t.update(peer, func(c *client) { c.shared = true })
}

func (t *clientTable) isShared(clientID int) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	c := t.clients[clientID]
	return c != nil && c.shared
}

// noteHangUp takes the time after which a held client left for the timeout of its library.
func (t *clientTable) noteHangUp(peer feature.Peer, waited time.Duration, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	timeout := &t.timeouts[libraryOf(peer)]
	timeout.patience, timeout.until = waited*4/5, now.Add(timeoutMemory)
}

// patience returns how long a client may be held: limit, unless its library has been seen to give up sooner.
func (t *clientTable) patience(peer feature.Peer, limit time.Duration, now time.Time) time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	if timeout := t.timeouts[libraryOf(peer)]; now.Before(timeout.until) {
		return min(limit, timeout.patience)
	}
	return limit
}
