package cluster

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// split sends a command whose keys lie in several slots as one command for each slot. It reports false for a command that
// cannot be split.
func (rt *router) split(u unit, r upstream.Receiver) bool {
	width, merge := 1, sum
	var places [][]int // for each slot, the positions of its keys in the reply to MGET
	switch u.spec.Name {
	case "del", "unlink", "exists", "touch":
	case "mset":
		width, merge = 2, first
	case "mget":
		keys := len(u.args) - 1
		merge = func(parts [][]byte) []byte {
			values := make([][]byte, keys)
			for i, part := range parts {
				for j, value := range resp.Elements(part) {
					values[places[i][j]] = value
				}
			}
			return resp.Array(values)
		}
	default:
		return false
	}
	if (len(u.args)-1)%width != 0 {
		upstream.Flush(r.Receive(redcon.AppendError(nil, "ERR wrong number of arguments for 'mset' command")))
		return true
	}

	var slots []int
	var commands [][][]byte
	indexOf := map[int]int{}
	for at := 1; at < len(u.args); at += width {
		slot := command.Slot(u.args[at])
		i, seen := indexOf[slot]
		if !seen {
			i, indexOf[slot] = len(slots), len(slots)
			slots, commands, places = append(slots, slot), append(commands, [][]byte{u.args[0]}), append(places, nil)
		}
		commands[i], places[i] = append(commands[i], u.args[at:at+width]...), append(places[i], at-1)
	}
	all := newJoin(r, 1, unlessFailed(merge))
	var raw []byte
	for i, slot := range slots {
		raw = resp.AppendCommand(raw[:0], commands[i]...)
		rt.toSlot(rt.newRequest(unit{raw: raw, replies: 1, spec: u.spec, slot: slot, several: len(places[i]) > 1}, all.part(1)))
	}
	all.start()
	return true
}

// spreading describes a command with no key that goes to every primary, and how the replies are merged.
type spreading struct {
	merge func(parts [][]byte) []byte
	// replicas is set for a command that Redis does not replicate, and whose effect must outlast a failover.
	replicas bool
}

var spreadings = func() map[string]spreading {
	all := map[string]spreading{
		"dbsize":               {merge: unlessFailed(sum)},
		"keys":                 {merge: unlessFailed(concatenate)},
		"randomkey":            {merge: unlessFailed(anyOf(resp.IsNull))},
		"script|exists":        {merge: unlessFailed(byElement(least))},
		"script|kill":          {merge: anyOf(isNotBusy)},
		"function|kill":        {merge: anyOf(isNotBusy)},
		"pubsub|shardchannels": {merge: unlessFailed(concatenate)},
		"pubsub|shardnumsub":   {merge: unlessFailed(byElement(sumOrFirst))},
	}
	for name := range strings.FieldsSeq("flushall flushdb function|load function|delete function|flush function|restore") {
		all[name] = spreading{merge: unlessFailed(first)}
	}
	for name := range strings.FieldsSeq("script|load script|flush config|set config|resetstat config|rewrite acl|setuser acl|deluser acl|load acl|save") {
		all[name] = spreading{merge: unlessFailed(first), replicas: true}
	}
	return all
}()

// SpansNodes reports whether, on a Cluster, a command goes to more than one node.
func SpansNodes(name string) bool { return name == "scan" || spreadings[name].merge != nil }

// spread sends a command for which SpansNodes is true, and reports false for any other.
func (rt *router) spread(u unit, r upstream.Receiver) bool {
	if u.spec.Name == "scan" {
		return rt.scan(u, r)
	}
	how, spreads := spreadings[u.spec.Name]
	if nodes := rt.slots.primaries; spreads {
		if how.replicas {
			nodes = slices.Concat(nodes, rt.slots.replicas)
		}
		rt.toAll(nodes, u, newJoin(r, 1, how.merge))
	}
	return spreads
}

func (rt *router) toAll(nodes []string, u unit, all *join) {
	for _, node := range nodes {
		rt.toNode(node, rt.newRequest(u, all.part(1)))
	}
	all.start()
}

// cursorNodes bounds the primaries that SCAN can walk. The cursor that a client sees is the node's cursor times cursorNodes,
// plus the node's index.
const cursorNodes = 1024

func (rt *router) scan(u unit, r upstream.Receiver) bool {
	if len(u.args) < 2 {
		return false
	}
	cursor, err := strconv.ParseUint(string(u.args[1]), 10, 64)
	if err != nil {
		return false
	}
	nodes := uint64(len(rt.slots.primaries))
	at := min(cursor%cursorNodes, nodes-1)
	u.args[1] = strconv.AppendUint(nil, cursor/cursorNodes, 10)
	u.raw = resp.AppendCommand(nil, u.args...)
	rt.toAll(rt.slots.primaries[at:at+1], u, newJoin(r, 1, unlessFailed(func(parts [][]byte) []byte {
		page := resp.Elements(parts[0])
		next, _ := strconv.ParseUint(string(resp.Text(page[0])), 10, 64)
		if next == 0 {
			at = (at + 1) % nodes
		}
		page[0] = redcon.AppendBulkUint(nil, next*cursorNodes+at)
		return resp.Array(page)
	})))
	return true
}

var errPartial = resp.Error(upstream.ErrPartial)

// unlessFailed merges replies only if none is an error.
func unlessFailed(merge func(parts [][]byte) []byte) func([][]byte) []byte {
	return func(parts [][]byte) []byte {
		failure := resp.FirstError(parts)
		switch {
		case failure == nil:
			return merge(parts)
		// An error of the proxy's own says whether the command may have run. If the parts differ, no part's error is true of the whole.
		case slices.ContainsFunc(parts, resp.IsOwnError) && slices.ContainsFunc(parts, func(part []byte) bool { return !bytes.Equal(part, failure) }):
			return errPartial
		}
		return failure
	}
}

func isNotBusy(reply []byte) bool { return resp.HasCode(reply, "NOTBUSY") }

func least(parts [][]byte) []byte { return slices.MinFunc(parts, bytes.Compare) }

func sumOrFirst(parts [][]byte) []byte {
	if parts[0][0] == ':' {
		return sum(parts)
	}
	return parts[0]
}

func first(parts [][]byte) []byte { return parts[0] }

func sum(parts [][]byte) []byte { return redcon.AppendInt(nil, resp.Sum(parts)) }

func concatenate(parts [][]byte) []byte {
	var elements [][]byte
	for _, part := range parts {
		elements = append(elements, resp.Elements(part)...)
	}
	return resp.Array(elements)
}

// byElement merges arrays of equal length, element by element.
func byElement(merge func(column [][]byte) []byte) func([][]byte) []byte {
	return func(parts [][]byte) []byte {
		columns := make([][][]byte, len(resp.Elements(parts[0])))
		for _, part := range parts {
			for i, element := range resp.Elements(part) {
				columns[i] = append(columns[i], element)
			}
		}
		merged := make([][]byte, len(columns))
		for i, column := range columns {
			merged[i] = merge(column)
		}
		return resp.Array(merged)
	}
}

// anyOf picks a random reply, and prefers those for which hasNothing is false.
func anyOf(hasNothing func(reply []byte) bool) func([][]byte) []byte {
	return func(parts [][]byte) []byte {
		if others := slices.DeleteFunc(slices.Clone(parts), hasNothing); len(others) > 0 {
			return others[rand.IntN(len(others))]
		}
		return parts[0]
	}
}
