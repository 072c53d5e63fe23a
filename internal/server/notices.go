package server

import (
	"bytes"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

var ownPrefix = []byte(command.ReservedPrefix)

// withoutOwnKeys removes the proxy's own keys from a tracking invalidation or a keyspace notification. It returns nil if
// nothing is left.
func withoutOwnKeys(frame []byte) []byte {
	if !bytes.Contains(frame, ownPrefix) {
		return frame
	}
	fields := resp.Elements(frame)
	if len(fields) < 2 || !isMessage(frame, true) {
		return frame
	}
	// The last two fields are a message's channel and payload, or an invalidation's kind and keys.
	channel, payload := resp.Text(fields[len(fields)-2]), fields[len(fields)-1]
	space, subject, _ := bytes.Cut(channel, []byte("__:"))
	switch {
	case payload[0] == '*': // Only an invalidation has a list.
		if keys := slices.DeleteFunc(resp.Elements(payload), command.IsOwnKey); len(keys) > 0 {
			return slices.Concat(frame[:len(frame)-len(payload)], resp.Array(keys))
		}
		return nil
	case bytes.HasPrefix(space, []byte("__keyspace@")) && bytes.HasPrefix(subject, ownPrefix),
		bytes.HasPrefix(space, []byte("__keyevent@")) && command.IsOwnKey(payload):
		return nil
	}
	return frame
}
