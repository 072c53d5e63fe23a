// Package stats has the tools with which other packages report what happens: metrics, throttled warnings, and how a rule's
// latest load ended.
package stats

import (
	"sync/atomic"
)

const shards = 8

// Counter is a sum that only rises. Clients on different cores can raise it without touching the same cache line.
type Counter struct {
	shards [shards]struct {
		n atomic.Uint64
		_ [56]byte
	}
}

// Add raises the counter. clientID is any number that differs between clients.
func (c *Counter) Add(clientID, n int) { c.shards[uint(clientID)%shards].n.Add(uint64(n)) }

// Value returns the sum.
func (c *Counter) Value() float64 {
	var sum uint64
	for i := range c.shards {
		sum += c.shards[i].n.Load()
	}
	return float64(sum)
}
