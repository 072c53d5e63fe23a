package server

import (
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// replConf keeps REPLCONF ACK and GETACK from Redis. They mean nothing from a
// client that is no replica, and get no reply, which would put the count out.
func replConf(c *client) {
	args := c.cmd.Args
	for i := 1; i < len(args) && len(args)%2 == 1 && c.state.mode != listening; i += 2 {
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

// tunnel is the private connection. A Cluster, where it is more than one, has refused SYNC by now.
func tunnel(c *client) *upstream.Conn { return c.route.private.Private.(*upstream.Conn) }

// maxUnsent bounds what a replica may have waiting for Redis. It only acknowledges, and no reply paces it.
const maxUnsent = 64 << 10

// replicate passes on what a replica sends. Anything else would escape the rules.
func replicate(c *client) {
	role := c.cmd.Spec.Role
	if role != command.ReplConf && role != command.Sync && c.cmd.Spec.Name != "ping" || tunnel(c).Unsent()+len(c.cmd.Raw) > maxUnsent {
		c.replies.Stop()
		return
	}
	tunnel(c).Send(c.cmd.Raw, 0, nil)
	tunnel(c).Flush()
}
