package proxy

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// wait makes WAIT cover the client's writes on other connections. Redis's WAIT
// covers the last write on its own connection, and with it all earlier ones. So
// each primary first gets a fence: a write that leaves no trace.
func (c *client) wait() {
	redis := c.proxy.redis
	c.goPrivate()
	if c.listening || !c.unfenced && !redis.Clustered() {
		c.pass()
		return
	}
	var commands [][]byte
	for _, tag := range redis.SlotTags() {
		key := command.ReservedPrefix + "wait" + tag
		commands = append(commands, resp.Command("SET", key, "", "PX", "1000"), resp.Command("DEL", key), c.cmd.Raw)
	}

	c.drain()
	if redis.Refusal(c.identity, commands[0]) == nil && redis.Refusal(c.identity, commands[1]) == nil {
		c.unfenced = false
	} else if refusal := redis.Refusal(c.identity, c.cmd.Raw); refusal != nil {
		c.answer(refusal)
		return
	} else {
		// The user may WAIT, but not write the fence.
		defer c.borrowPrivate(redis.OwnIdentity(c.identity.DB, 2))()
	}

	var counts [][]byte
	for replies := range slices.Chunk(resp.Split(c.roundTrip(bytes.Join(commands, nil), len(commands), c.send)), 3) {
		if failure := resp.FirstError(replies[:2]); failure != nil && !resp.IsError(replies[2]) {
			replies[2] = resp.Errorf("cannot make WAIT cover the earlier writes: %s", resp.Text(failure))
		}
		counts = append(counts, replies[2])
	}
	if failure := resp.FirstError(counts); failure != nil {
		c.unfenced = true
		c.answer(failure)
		return
	}
	// Shorter numbers are smaller. WAITAOF's reply is two of them.
	c.answer(slices.MinFunc(counts, func(a, b []byte) int { return cmp.Or(len(a)-len(b), bytes.Compare(a, b)) }))
}
