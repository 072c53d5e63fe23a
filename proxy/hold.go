package proxy

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/feature"
)

// holding is what a held reply needs to know of the commands behind it. client.mu guards it.
type holding struct {
	order     uint64 // of the call among the client's
	batch     uint64 // of the read that brought it
	overtaken bool
	awaited   bool          // a later write was the fill that it may be held for
	signal    chan struct{} // closed when overtaken
}

// heldCall is a held reply that no other has yet had to wait behind.
type heldCall struct {
	order    uint64
	delaying chan struct{}
}

// Hold implements feature.Call.
func (k *call) Hold() feature.HoldSignals {
	c := k.client
	c.mu.Lock()
	defer c.mu.Unlock()
	delaying := make(chan struct{})
	if c.lastParked > k.order {
		close(delaying)
	} else {
		c.held = append(c.held, heldCall{k.order, delaying})
	}
	// With the queue full, the commands behind are not even read, and the fill may be among them.
	if c.queued >= maxQueued {
		c.endHoldsLocked()
	}
	if k.signal = make(chan struct{}); k.overtaken {
		close(k.signal)
	}
	return feature.HoldSignals{Delaying: delaying, Overtaken: k.signal}
}

// endHoldsLocked tells every reply that is held, or will be, that it delays another command.
func (c *client) endHoldsLocked() {
	for _, h := range c.held {
		close(h.delaying)
	}
	c.held, c.lastParked = nil, c.lastOrder+1
}

// noteFinishedLocked tells the held replies ahead of k that its reply now waits for them.
func (c *client) noteFinishedLocked(k *call) {
	if !k.muted {
		c.lastParked = max(c.lastParked, k.order)
	}
	c.held = slices.DeleteFunc(c.held, func(h heldCall) bool {
		delays := h.order < k.order && !k.muted
		if delays {
			close(h.delaying)
		}
		return delays || h.order == k.order
	})
}

// Overtake implements feature.Client.
func (c *client) Overtake(key feature.Key, filling bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for k := c.head; k != nil && c.keyed > 0; k = k.next {
		switch {
		case k.key == 0 || k.finished || k.overtaken || k.awaited || !k.key.Matches(key):
		case filling && k.batch != c.batch:
			k.awaited = true
		default:
			if k.overtaken = true; k.signal != nil {
				close(k.signal)
			}
		}
	}
}
