package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// replConf keeps REPLCONF ACK and GETACK from Redis. They mean nothing from a
// client that is no replica, and get no reply, which would put the count out.
func (c *client) replConf() {
	args := c.cmd.Args
	for i := 1; i < len(args) && len(args)%2 == 1 && !c.listening; i += 2 {
		if resp.Is(args[i], "ack") || resp.Is(args[i], "getack") {
			if refusal := c.proxy.redis.Refusal(c.identity, c.cmd.Raw); refusal != nil {
				c.answer(refusal)
			}
			return
		}
	}
	c.pinned = true
	c.pass()
}

// startReplicating makes the private connection a plain tunnel, since a snapshot is not framed like a reply.
func (c *client) startReplicating() {
	c.attach()
	c.await(func() bool { return c.head == nil })
	c.replicating, c.stateful = true, true
	c.tunnel().Tunnel()
	c.replicate()
}

// tunnel is the private connection. A Cluster, where it is more than one, has refused SYNC by now.
func (c *client) tunnel() *upstream.Conn { return c.private.Private.(*upstream.Conn) }

// maxUnsent bounds what a replica may have waiting for Redis. It only acknowledges, and no reply paces it.
const maxUnsent = 64 << 10

// replicate passes on what a replica sends. Anything else would escape the rules.
func (c *client) replicate() {
	role := c.cmd.Spec.Role
	if role != command.ReplConf && role != command.Sync && c.cmd.Spec.Name != "ping" || c.tunnel().Unsent()+len(c.cmd.Raw) > maxUnsent {
		c.stop()
		return
	}
	c.send(nil, c.cmd.Raw, 0)
}
