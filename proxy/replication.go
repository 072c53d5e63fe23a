package proxy

import (
	"bytes"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// Redis's WAIT covers the writes of its own connection, and with them all
// earlier ones. So a write that leaves no trace makes it cover the client's
// writes on other connections.
var (
	fenceKey = command.ReservedPrefix + "wait"
	fence    = [][]byte{resp.Command("SET", fenceKey, "", "PX", "1000"), resp.Command("DEL", fenceKey)}
)

func (c *client) wait() {
	c.goPrivate()
	if !c.unfenced || c.listening {
		c.pass()
		return
	}
	redis, login := c.proxy.redis, c.identity.Login
	if redis.Refusal(login, fence[0]) != nil || redis.Refusal(login, fence[1]) != nil {
		c.waitOnOwnConnection()
		return
	}
	if failure := fenceFailure(c.roundTrip(bytes.Join(fence, nil), len(fence), c.send)); failure != nil {
		c.answer(failure)
		return
	}
	c.unfenced = false
	c.pass()
}

// waitOnOwnConnection is for a user who may WAIT, but not write the fence.
func (c *client) waitOnOwnConnection() {
	redis := c.proxy.redis
	if refusal := redis.Refusal(c.identity.Login, c.cmd.Raw); refusal != nil {
		c.answer(refusal)
		return
	}
	c.Settle()
	own := c.private
	c.private = redis.Open(redis.OwnIdentity(c.identity.DB, 2), upstream.Labels{}, standIn{})
	replies := c.roundTrip(bytes.Join(append(fence[:2:2], c.cmd.Raw), nil), len(fence)+1, c.send)
	c.private.Close()
	c.private = own
	if failure := fenceFailure(replies[:len(fence)]); failure != nil {
		c.answer(failure)
		return
	}
	c.answer(replies[len(fence)])
}

func fenceFailure(replies [][]byte) []byte {
	// On a replica, WAIT has an error of its own to give.
	if failure := resp.FirstError(replies); failure != nil && !resp.HasCode(failure, "READONLY") {
		return resp.Errorf("cannot make WAIT cover the earlier writes: %s", resp.Text(failure))
	}
	return nil
}

// standIn owns a connection that blocks on a client's behalf.
type standIn struct{}

func (standIn) Unsolicited(_ []byte, awaited bool) (upstream.Flusher, bool) { return nil, !awaited }
func (standIn) Patient() bool                                               { return true }
func (standIn) Lost(*upstream.Conn)                                         {}

// replConf keeps REPLCONF ACK and GETACK from Redis. They mean nothing from a
// client that is no replica, and get no reply, which would put the count out.
func (c *client) replConf() {
	args := c.cmd.Args
	for i := 1; i < len(args) && len(args)%2 == 1 && !c.listening; i += 2 {
		if resp.Is(args[i], "ack") || resp.Is(args[i], "getack") {
			if refusal := c.proxy.redis.Refusal(c.identity.Login, c.cmd.Raw); refusal != nil {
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
	c.private.Tunnel()
	c.replicate()
}

// replicate passes on what a replica sends. Anything else would escape the rules.
func (c *client) replicate() {
	if role := c.cmd.Spec.Role; role != command.ReplConf && role != command.Sync && c.cmd.Spec.Name != "ping" {
		c.stop()
		return
	}
	c.send(nil, c.cmd.Raw, 0)
}
