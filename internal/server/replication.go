package server

import (
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// replConf keeps REPLCONF ACK and GETACK from Redis. They mean nothing from a
// client that is no replica, and get no reply, so the next command's reply would be taken for theirs.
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

// tunnel returns the private connection. It is a single one, since SYNC is refused on a Cluster.
func tunnel(c *client) *upstream.Conn { return c.route.private.Private.(*upstream.Conn) }

// maxUnsent bounds what a replica may have waiting for Redis. A replica sends only short acknowledgements, but they get no replies, so nothing else would slow a flood of them.
const maxUnsent = 64 << 10

// replicate passes on the commands that a replica needs. Any other closes the client, since no rule sees what goes through the tunnel.
func replicate(c *client) {
	role := c.cmd.Spec.Role
	if role != command.ReplConf && role != command.Sync && c.cmd.Spec.Name != "ping" || tunnel(c).Unsent()+len(c.cmd.Raw) > maxUnsent {
		c.replies.Stop()
		return
	}
	tunnel(c).Send(c.cmd.Raw, 0, nil)
	tunnel(c).Flush()
}
