package server

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// wait handles WAIT and WAITAOF. Redis waits only for the replication of the last write on the same connection, but the
// client's writes may have used other connections. So each primary first gets a fence: a SET and a DEL of one of the proxy's
// keys. Replication is in order, so waiting for the fence also waits for every earlier write.
func wait(c *client) {
	redis := c.server.Redis
	c.route.goPrivate()
	if c.state.mode == subscriber || !c.route.needsFence && !redis.Clustered() {
		c.pass()
		return
	}
	var commands [][]byte
	for _, tag := range redis.SlotTags() {
		key := command.ReservedPrefix + "wait" + tag
		commands = append(commands, resp.Command("SET", key, "", "PX", "1000"), resp.Command("DEL", key), c.cmd.Raw)
	}

	c.replies.Drain()
	if c.server.ACL.Check(c.route.identity, commands[:2]...) == nil {
		c.route.needsFence = false
	} else if err := c.server.ACL.Check(c.route.identity, c.cmd.Raw); err != nil {
		c.replies.Reply(resp.Error(err))
		return
	} else {
		// The user may run WAIT but may not write the fence, so the proxy's own user runs both.
		defer c.route.borrowPrivate(redis.OwnIdentity(c.route.identity.DB, 2))()
	}

	var counts [][]byte
	for replies := range slices.Chunk(resp.Split(c.route.roundTrip(feature.Request{Commands: commands}, c.route.send)), 3) {
		if failure := resp.FirstError(replies[:2]); failure != nil && !resp.IsError(replies[2]) {
			replies[2] = resp.Errorf("cannot make WAIT cover the earlier writes: %s", resp.Text(failure))
		}
		counts = append(counts, replies[2])
	}
	if failure := resp.FirstError(counts); failure != nil {
		c.route.needsFence = true
		c.replies.Reply(failure)
		return
	}
	c.replies.Reply(smallestCounts(counts))
}

// smallestCounts merges the primaries' replies to WAIT, which are one count each, or to WAITAOF, which are two.
func smallestCounts(replies [][]byte) []byte {
	smaller := func(a, b []byte) []byte {
		countA, _ := resp.Int(a)
		if countB, _ := resp.Int(b); countB < countA {
			return b
		}
		return a
	}
	merged := replies[0]
	for _, reply := range replies[1:] {
		if ours, theirs := resp.Elements(merged), resp.Elements(reply); len(ours) == 2 && len(theirs) == 2 {
			merged = resp.Array([][]byte{smaller(ours[0], theirs[0]), smaller(ours[1], theirs[1])})
		} else {
			merged = smaller(merged, reply)
		}
	}
	return merged
}
