package cache

import (
	"github.com/cacheproxy/cacheproxy/internal/command"
)

// companion names the key that holds key's lease or negative marker.
func companion(key []byte) string { return command.Companion("", key) }

// lateRecord names the key that holds key's outstanding misses, for late_fill_ttl.
func lateRecord(key []byte) string { return command.Companion("late", key) }

// ownerOf returns the key whose lease, negative entry or outstanding misses name holds, or nil.
func ownerOf(name string) []byte {
	_, key, _ := command.CompanionOwner(name)
	if name == companion(key) || name == lateRecord(key) {
		return key
	}
	return nil
}
