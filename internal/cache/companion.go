package cache

import (
	"bytes"

	"github.com/cacheproxy/cacheproxy/internal/command"
)

// companionPrefix starts every name that companion gives. A change to such a key may end a negative entry.
const companionPrefix = command.ReservedPrefix + "{"

// companion names the key that holds key's lease or negative marker.
func companion(key []byte) string { return command.Companion("", key) }

// lateRecord names the key that holds key's outstanding misses, for late_fill_ttl.
func lateRecord(key []byte) string { return command.Companion("late", key) }

// ownerOf returns the key whose lease, negative entry or outstanding misses name holds, or nil.
func ownerOf(name string) []byte {
	_, key, _ := bytes.Cut([]byte(name), []byte("}"))
	if name == companion(key) || name == lateRecord(key) {
		return key
	}
	return nil
}
