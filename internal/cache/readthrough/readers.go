package readthrough

import (
	"sync"
	"sync/atomic"
	"time"
)

// Reader is a client's read that waits for a key.
type Reader struct {
	Arrived  time.Time
	ClientID int
	Left     *atomic.Bool // set once its client has closed the connection; nil if the load must run even then
}

// halfCloseGrace is how long after its arrival a reader counts as waiting although its client has left. The client may have closed only its sending side.
const halfCloseGrace = 250 * time.Millisecond

func (r *Reader) waits(now time.Time) bool {
	return r.Left == nil || !r.Left.Load() || now.Sub(r.Arrived) < halfCloseGrace
}

// readers knows who waits for each key, which singleflight does not tell.
type readers struct {
	mu     sync.Mutex
	newest map[string]*waiter // by key
}

// waiter is a reader in the list of its key.
type waiter struct {
	Reader
	newer, older *waiter
}

func (rs *readers) add(key string, w *waiter) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if w.older = rs.newest[key]; w.older != nil {
		w.older.newer = w
	}
	rs.newest[key] = w
}

func (rs *readers) remove(key string, w *waiter) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if w.older != nil {
		w.older.newer = w.newer
	}
	switch {
	case w.newer != nil:
		w.newer.older = w.older
	case w.older != nil:
		rs.newest[key] = w.older
	default:
		delete(rs.newest, key)
	}
}

// anyWaits reports whether any reader still waits for key. It starts with the newest, which is the least likely to have given up.
func (rs *readers) anyWaits(key string, now time.Time) bool {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for w := rs.newest[key]; w != nil; w = w.older {
		if w.waits(now) {
			return true
		}
	}
	return false
}
