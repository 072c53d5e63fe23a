package proxy

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// Once a write is lost with its connection, nothing that the client sent before it
// heard of that may run, or a pipeline would have a hole in it. Closing the client
// ensures that, but makes many libraries send the write again. So the error is kept
// back for a moment. A client that stays silent is waiting for it, and stays connected.
// Any other is closed after the replies to what has been read.
const (
	// The client must be silent for two of these, so that a pause of the proxy itself does not count.
	silenceTick = 50 * time.Millisecond
	// Libraries write a long pipeline in pieces of 4 kB or more. Anything shorter than this is no such piece.
	shortBatch = 1 << 10
)

var errBehindLoss = errors.New("an earlier command got no reply from Redis, so this one was not sent")

// loss is what a client's lost commands mean for its later ones. client.mu guards what is not atomic.
type loss struct {
	routeFailed atomic.Bool // the shared route refuses further commands, and must be replaced
	writeLost   atomic.Bool // and the client has yet to hear of it
	dispatching atomic.Bool

	lostBatch                 uint64
	silentTicks               int
	batchCommands, batchBytes int // of the latest batch
}

// noteLossLocked is told of a command that Redis did not answer.
func (c *client) noteLossLocked(batch uint64, onlyReads bool) {
	c.routeFailed.Store(true)
	if !onlyReads && !c.writeLost.Swap(true) {
		c.lostBatch, c.silentTicks = batch, 0
		c.out.Pause(!c.stopped.Load())
		time.AfterFunc(silenceTick, c.checkSilence)
	}
}

// noteReplyLocked finds the losses that a feature has met on the proxy's own connections.
func (c *client) noteReplyLocked(reply []byte, batch uint64, onlyReads bool) {
	if !onlyReads && resp.IsError(reply) && upstream.IsLoss(reply) {
		c.noteLossLocked(batch, false)
	}
}

func (c *client) checkSilence() {
	c.mu.Lock()
	defer c.flushAndUnlock()
	dispatching := c.dispatching.Load()
	c.silentTicks++
	if dispatching || c.head != nil {
		c.silentTicks = 0
	}
	switch {
	case c.stopped.Load():
	case !dispatching && (c.batch != c.lostBatch+1 || c.batchCommands > 1 && c.batchBytes > shortBatch):
		c.stopLocked()
	case c.silentTicks >= 2:
		c.writeLost.Store(false)
		c.out.Pause(false)
	default:
		time.AfterFunc(silenceTick, c.checkSilence)
	}
}

// recoverFromLoss prepares for the first input after a loss. It reports false if the client must be closed instead.
func (c *client) recoverFromLoss() bool {
	if !c.writeLost.Load() {
		c.drain()
	}
	if c.writeLost.Load() {
		c.stop()
		return false
	}
	c.routeFailed.Store(false)
	c.releaseShared()
	return true
}

// refuseBehindLoss answers a command that came together with a lost write.
func (c *client) refuseBehindLoss(ordinary bool) {
	c.Reply(resp.Error(errBehindLoss))
	if !ordinary {
		c.stop() // It would go on in a state that it has not got.
	}
}

// failBehindLoss fails a request if a write was lost while it waited to be sent, and reports whether it did.
func (c *client) failBehindLoss(k *call, replies int) bool {
	if !c.writeLost.Load() {
		return false
	}
	for range replies {
		k.Fail(errBehindLoss)
	}
	if c.private != nil && c.private.attached.Load() {
		c.stop()
	}
	return true
}
