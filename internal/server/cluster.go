package server

import (
	"crypto/sha1"
	"fmt"
	"net"
	"regexp"
	"strings"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream/cluster"
)

// answerAsOneNode handles the commands that would reveal the Cluster behind the proxy, or that cannot span its nodes. It
// reports whether it has dealt with the current command.
func answerAsOneNode(c *client) bool {
	spec := c.cmd.Spec
	if c.route.mayBlock {
		// While a command blocks on one node, the commands behind it must not run on another.
		c.replies.Drain()
	}
	c.route.mayBlock = spec.Is(command.Blocking)
	if c.replies.Stopped() {
		return true
	}
	switch name, role := spec.Name, spec.Role; {
	case c.state.mode == subscriber && role != command.Subscribe && role != command.Reset && role != command.Quit:
		c.replies.Reply(asSubscriber(c.cmd.Args))
	case spec.HasKeys() && role == command.Ordinary:
		return false
	case name == "readonly" || name == "readwrite" || name == "asking":
		replaceReply(c, resp.Ping, func([]byte) []byte { return resp.OK })
	case name == "info":
		replaceReply(c, c.cmd.Raw, withoutReplicas)
	case name == "role":
		replaceReply(c, c.cmd.Raw, func(reply []byte) []byte {
			fields := resp.Elements(reply)
			return resp.Array([][]byte{fields[0], fields[1], resp.Array(nil)})
		})
	case strings.HasPrefix(name, "cluster|") && name != "cluster|keyslot":
		if view := clusterView(c, name); view != nil {
			replaceReply(c, c.cmd.Raw, func([]byte) []byte { return view })
		} else {
			c.Reply(resp.Errorf("the proxy shows the Cluster as one node; send %s to a real one", name))
		}
	case role == command.Sync:
		c.Reply(resp.Errorf("a replica cannot follow a whole Cluster"))
	case c.state.inMulti() && (role == command.Subscribe || role == command.Stateful || role == command.Tracking || role == command.Handshake && name != "select"),
		c.state.inMulti() && cluster.SpansNodes(name):
		c.Reply(resp.Errorf("on a Cluster, %s cannot be part of a transaction, which runs on one node", name))
	default:
		return false
	}
	return true
}

// asSubscriber answers a RESP2 subscriber's command as one Redis would. On a Cluster only the subscribed connections would
// refuse the command, and the client's connections to other nodes would run it.
func asSubscriber(args [][]byte) []byte {
	if resp.Is(args[0], "ping") && len(args) <= 2 {
		return resp.AppendCommand(nil, []byte("pong"), append(args, nil)[1])
	}
	return redcon.AppendError(nil, fmt.Sprintf("ERR Can't execute '%.64s': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context",
		strings.ToLower(string(args[0]))))
}

var replicaLines = regexp.MustCompile(`(?m)^(slave\d+|master_host|master_port):.*\n|^connected_slaves:\d+`)

func withoutReplicas(info []byte) []byte {
	return textReply(info[0] == '=', string(replicaLines.ReplaceAllFunc(resp.Text(info), func(line []byte) []byte {
		if line[0] == 'c' {
			return []byte("connected_slaves:0")
		}
		return nil
	})))
}

func textReply(verbatim bool, text string) []byte {
	if verbatim {
		return fmt.Appendf(nil, "=%d\r\ntxt:%s\r\n", len("txt:")+len(text), text)
	}
	return redcon.AppendBulkString(nil, text)
}

// clusterView describes a Cluster of one node, at the address that the client reached. It returns nil for any other subcommand.
func clusterView(c *client, name string) []byte {
	host, port := "", 0
	if local, ok := c.socket.LocalAddr().(*net.TCPAddr); ok {
		host, port = local.IP.String(), local.Port
	}
	id := fmt.Sprintf("%x", sha1.Sum([]byte(c.socket.LocalAddr().String())))
	resp3 := c.route.identity.Protocol == 3
	text := func(s string) []byte { return redcon.AppendBulkString(nil, s) }
	number := func(n int) []byte { return redcon.AppendInt(nil, int64(n)) }
	list := func(elements ...[]byte) []byte { return resp.Array(elements) }
	pairs := func(elements ...[]byte) []byte {
		if resp3 {
			return append(fmt.Appendf(nil, "%%%d\r\n", len(elements)/2), resp.Contents(list(elements...))...)
		}
		return list(elements...)
	}
	const last = command.Slots - 1

	switch name {
	case "cluster|slots":
		return list(list(number(0), number(last), list(text(host), number(port), text(id), pairs())))
	case "cluster|shards":
		node := pairs(text("id"), text(id), text("port"), number(port), text("ip"), text(host), text("endpoint"), text(host),
			text("role"), text("master"), text("replication-offset"), number(0), text("health"), text("online"))
		return list(pairs(text("slots"), list(number(0), number(last)), text("nodes"), list(node)))
	case "cluster|nodes":
		return textReply(resp3, fmt.Sprintf("%s %s:%d@0 myself,master - 0 0 1 connected 0-%d\n", id, host, port, last))
	case "cluster|info":
		return textReply(resp3, fmt.Sprintf("cluster_state:ok\r\ncluster_slots_assigned:%[1]d\r\ncluster_slots_ok:%[1]d\r\n"+
			"cluster_slots_pfail:0\r\ncluster_slots_fail:0\r\ncluster_known_nodes:1\r\ncluster_size:1\r\ncluster_current_epoch:1\r\ncluster_my_epoch:1\r\n", command.Slots))
	case "cluster|myid", "cluster|myshardid":
		return text(id)
	}
	return nil
}

// replaceReply sends raw, so that Redis checks the client's access. Unless Redis answers an error, the client gets what change
// returns.
func replaceReply(c *client, raw []byte, change func(reply []byte) []byte) {
	c.Send(feature.Request{Raw: raw, Hook: feature.Rewrite(func(reply []byte) []byte {
		if resp.IsError(reply) {
			return reply
		}
		return change(reply)
	})})
}
