package cache

import (
	"bytes"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// randomKeyDraws is how often RANDOMKEY is tried before it answers that there is none.
const randomKeyDraws = 20

var reservedPrefix = []byte(command.ReservedPrefix)

// hideOwnKeys keeps the proxy's own keys out of SCAN, KEYS and RANDOMKEY.
func hideOwnKeys(c feature.Client, cmd *feature.Command) bool {
	filter := keyFilter{scan: cmd.Spec.Name == "scan"}
	switch inMulti := c.State()&feature.InMulti != 0; {
	case cmd.Spec.Name == "randomkey" && inMulti:
		return false
	case cmd.Spec.Name == "randomkey":
		c.Reply(drawKey(c, cmd.Raw))
	case inMulti:
		c.Queue(feature.Step{Raw: cmd.Raw, After: func(reply []byte, _ [][]byte) []byte { return filter.Replied(nil, reply) }})
	default:
		c.Relay(feature.Request{Raw: cmd.Raw, Hook: filter})
	}
	return true
}

func drawKey(c feature.Client, raw []byte) []byte {
	for range randomKeyDraws {
		if reply := c.Do(raw)[0]; !isOwnKey(reply) {
			return reply
		}
	}
	return resp.Null(c.Identity().Protocol)
}

func isOwnKey(reply []byte) bool { return bytes.HasPrefix(resp.Text(reply), reservedPrefix) }

type keyFilter struct{ scan bool }

func (f keyFilter) Replied(_ feature.Call, reply []byte) []byte {
	if resp.IsError(reply) || !bytes.Contains(reply, reservedPrefix) {
		return reply
	}
	elements := resp.Elements(reply)
	if f.scan {
		elements[1] = keyFilter{}.Replied(nil, elements[1])
		return resp.Array(elements)
	}
	return resp.Array(slices.DeleteFunc(elements, isOwnKey))
}
