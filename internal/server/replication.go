package server

import (
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// replConf handles REPLCONF before SYNC. It does not send ACK or GETACK: Redis ignores them from a client that is not a replica
// and sends no reply, so the next command's reply would be taken for theirs.
func replConf(c *client) {
	args := c.cmd.Args
	for i := 1; i < len(args) && len(args)%2 == 1 && c.state.mode != subscriber; i += 2 {
		if resp.Is(args[i], "ack") || resp.Is(args[i], "getack") {
			if err := c.server.ACL.Check(c.route.identity, c.cmd.Raw); err != nil {
				c.replies.Reply(resp.Error(err))
			}
			return
		}
	}
	c.route.goPrivate()
	c.route.private.pinned = true
	c.pass()
}

// startReplicating makes the private connection a plain tunnel, since a snapshot is not framed like a reply.
func startReplicating(c *client) {
	c.route.attach()
	c.replies.AwaitReplies()
	c.state.mode = replicating
	c.state.set(settings, true)
	tunnel(c).Tunnel()
	replicate(c)
}

// tunnel returns the private connection. The assertion holds because SYNC is refused on a Cluster.
func tunnel(c *client) *upstream.Conn { return c.route.private.Private.(*upstream.Conn) }

// maxUnsent bounds the bytes from a replica that may wait to be written to Redis. Acknowledgments get no replies, so the reply
// queue's window does not slow a flood of them.
const maxUnsent = 64 << 10

// replicate passes on the commands that a replica needs. Any other command closes the client, since it would bypass the rules.
func replicate(c *client) {
	role := c.cmd.Spec.Role
	if role != command.ReplConf && role != command.Sync && c.cmd.Spec.Name != "ping" || tunnel(c).Unsent()+len(c.cmd.Raw) > maxUnsent {
		c.replies.Stop()
		return
	}
	tunnel(c).Send(c.cmd.Raw, 0, nil)
	tunnel(c).Flush()
}
