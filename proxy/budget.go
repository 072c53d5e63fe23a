package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

const (
	// Memory is charged to the shared total in steps, so that small traffic never touches it.
	chargeStep = 16 << 10
	// argumentCost is what splitting a request into arguments takes for each.
	argumentCost = 24
)

// account is the memory that a client holds besides its outbox. client.mu guards it.
type account struct {
	input   int // an unfinished request
	parked  int // replies that wait behind an unfinished one
	charged int // its share of Proxy.buffered
}

// noteInput ends a read, of which pending bytes are an unfinished request.
// If there are some, or the read filled its buffer, the batch goes on in the next.
func (c *client) noteInput(commands, used, pending int, filled bool) {
	c.mu.Lock()
	if !c.midBatch {
		c.batchCommands, c.batchBytes = 0, 0
	}
	c.batchCommands, c.batchBytes = c.batchCommands+commands, c.batchBytes+used
	if c.midBatch = pending > 0 || filled; !c.midBatch {
		c.batch++
	}
	c.dispatching.Store(false)
	c.input = pending + argumentCost*c.framer.Arguments()
	c.flushAndUnlock()
}

// chargeLocked brings the client's share up to date and enforces its own cap. It reports whether the share grew.
func (c *client) chargeLocked() bool {
	held := c.input + c.parked + c.out.Len()
	if limit := c.proxy.started.Limits.ClientBuffer; held > limit && !c.killed {
		c.evictLocked("client_buffer", limit)
		return false
	}
	if held -= held % chargeStep; c.killed {
		held = 0
	}
	change := held - c.charged
	if change != 0 {
		c.charged = held
		c.proxy.buffered.Add(int64(change))
	}
	return change > 0
}

// evictLocked disconnects a client that holds too much. It is told why if it can be: not in the middle of a reply.
func (c *client) evictLocked(setting string, limit int) {
	c.proxy.metrics.limited.WithLabelValues(setting).Inc()
	c.proxy.log.Warn("closed a client that is past a limit", "client", c.socket.RemoteAddr(), "setting", "limits."+setting, "limit", limit)
	if c.head != nil || c.out.Len() > 0 || c.stopped.Load() {
		c.killLocked()
		return
	}
	c.input = 0
	c.out.Append(resp.Errorf("the request is past limits.%s (%d)", setting, limit))
	c.stopLocked()
	c.chargeLocked()
}

// enforceTotalBuffer disconnects the clients that hold the most until all together are under the cap.
func (p *Proxy) enforceTotalBuffer() {
	limit := p.started.Limits.TotalBuffer
	if p.buffered.Load() <= int64(limit) {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.buffered.Load() > int64(limit) {
		var largest *client
		most := 0
		for c := range p.clients {
			c.mu.Lock()
			if c.charged > most {
				largest, most = c, c.charged
			}
			c.mu.Unlock()
		}
		if largest == nil {
			return
		}
		largest.mu.Lock()
		largest.evictLocked("total_buffer", limit)
		largest.mu.Unlock()
	}
}
