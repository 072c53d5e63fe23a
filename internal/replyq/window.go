package replyq

import (
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// These bound what one client may have outstanding. Past them the dispatcher waits for Redis to answer. It never waits for the
// client to read, because many clients write a whole pipeline before they read anything.
const (
	maxQueued   = 1024    // commands in the queue, and the largest window
	firstWindow = 32      // the window before the size of any reply is known
	windowBytes = 4 << 20 // bytes of requests in flight, and of the replies that are expected to them
	// A reply larger than maxSharedReply sets Queue.Bulky.
	maxSharedReply = 1 << 20
)

// window is how many of a client's commands may await Redis's reply. It shrinks when replies
// are large, so that one client cannot fill a shared connection. Queue.Mutex guards what is not atomic.
type window struct {
	size         int
	longestBatch atomic.Int32
	bulky        atomic.Bool

	inflight      int // commands that await Redis
	inflightBytes int
	blocked, slow int       // how many commands in flight are Blocking, and how many are Slow
	blockedAt     time.Time // when the latest Blocking command was sent
}

func (w *window) init() {
	w.size = firstWindow
	w.longestBatch.Store(firstWindow / 2)
}

func (w *window) full() bool { return w.inflight >= w.size || w.inflightBytes > windowBytes }

func (w *window) halfEmpty() bool { return w.inflight <= w.size/2 && w.inflightBytes <= windowBytes/2 }

// resize grows the window by one for each reply, but only as far as replies of the largest size would fit in windowBytes.
func (w *window) resize(replies, largest int) {
	w.size = min(w.size+replies, maxQueued)
	if largest*w.size > windowBytes {
		w.size = max(2, windowBytes/largest)
	}
	if largest > maxSharedReply {
		w.bulky.Store(true)
	}
	if longest := int32(min(w.size/2, upstream.MaxBatch)); longest != w.longestBatch.Load() {
		w.longestBatch.Store(longest)
	}
}

// count adds call to what is in flight or, with sign -1, takes it away.
func (w *window) count(call *Call, sign int) {
	w.inflight += sign
	w.inflightBytes += sign * call.size
	if call.flags&command.Slow != 0 {
		w.slow += sign
	}
	if call.flags&command.Blocking != 0 {
		w.blocked += sign
		if sign > 0 {
			w.blockedAt = time.Now()
		}
	}
}
