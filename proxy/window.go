package proxy

import (
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// What one client may have outstanding. Past these the dispatcher waits for
// Redis, never for the client to read: many write a whole pipeline first.
const (
	maxQueued = 1024
	// The window is how many commands may await Redis's reply. It shrinks when
	// replies are large, so that one client cannot fill a shared connection.
	firstWindow = 32
	windowBytes = 4 << 20
)

// load is what a client has in flight. client.mu guards it.
type load struct {
	inflight      int // commands that await Redis
	inflightBytes int
	window        int
	longestRun    atomic.Int32 // follows the window; may be read without the lock
	bulky         atomic.Bool  // its replies are too large for a shared connection; may be used without the lock
	blocked, slow int          // of those in flight
	blockedAt     time.Time    // when the last that may block was sent
}

func (c *client) awaitPlaceLocked() {
	if c.queued >= maxQueued {
		c.awaitLocked(func() bool { return c.queued <= maxQueued/2 })
	}
}

func (c *client) awaitWindowLocked() {
	if c.inflight >= c.window || c.inflightBytes > windowBytes {
		c.awaitLocked(func() bool { return c.inflight <= c.window/2 && c.inflightBytes <= windowBytes/2 })
	}
}

func (c *client) resizeWindowLocked(replies, largest int) {
	if c.window = min(c.window+replies, maxQueued); largest*c.window > windowBytes {
		c.window = max(2, windowBytes/largest)
	}
	if largest > maxSharedReply {
		c.bulky.Store(true)
	}
	if longest := int32(min(c.window/2, upstream.MaxRun)); longest != c.longestRun.Load() {
		c.longestRun.Store(longest)
	}
}

func (c *client) countLocked(k *call, sign int) {
	c.inflight += sign
	c.inflightBytes += sign * k.size
	if k.flags&command.Blocking != 0 {
		c.blocked += sign
	}
	if k.flags&command.Slow != 0 {
		c.slow += sign
	}
}
