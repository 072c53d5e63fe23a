package proxy

import (
	"iter"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/feature"
)

// holding is what a held reply needs to know of the commands behind it. client.mu guards it.
type holding struct {
	order  uint64        // of the call among the client's
	batch  uint64        // that it came in
	signal chan struct{} // closed when overtaken
	claim
}

// claim is a request's interest in the client's later writes to a key.
type claim struct {
	key       feature.Key
	overtaken bool
	awaited   bool // a later write was the fill that it may be held for
}

// claimsLocked yields the claims on key of the unfinished commands, each with its call.
func (c *client) claimsLocked(key feature.Key) iter.Seq2[*claim, *call] {
	return func(yield func(*claim, *call) bool) {
		for k := c.head; k != nil && c.keyed > 0; k = k.next {
			if k.key != 0 && !k.finished && k.key.Matches(key) && !yield(&k.claim, k) {
				return
			}
			if r := k.run; r != nil {
				for i := r.screened; i < len(r.screens); i++ {
					if s := &r.screens[i]; s.key.Matches(key) && !yield(&s.claim, k) {
						return
					}
				}
			}
		}
	}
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

// noteFinishedLocked ends k's own hold. Unless it is muted, its reply now waits for those ahead.
func (c *client) noteFinishedLocked(k *call) {
	c.held = slices.DeleteFunc(c.held, func(h heldCall) bool { return h.order == k.order })
	if !k.muted {
		c.noteParkedLocked(k)
	}
}

// noteParkedLocked tells the held replies ahead of k that a reply in k waits for them.
func (c *client) noteParkedLocked(k *call) {
	c.lastParked = max(c.lastParked, k.order)
	c.held = slices.DeleteFunc(c.held, func(h heldCall) bool {
		if h.order < k.order {
			close(h.delaying)
		}
		return h.order < k.order
	})
}

// Overtake implements feature.Client.
func (c *client) Overtake(key feature.Key, filling bool) {
	c.sendRun()
	c.mu.Lock()
	defer c.mu.Unlock()
	for read, k := range c.claimsLocked(key) {
		switch {
		case read.overtaken || read.awaited:
		case filling && k.batch != c.batch:
			read.awaited = true
		default:
			if read.overtaken = true; k.signal != nil {
				close(k.signal)
			}
		}
	}
}
