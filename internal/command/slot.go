package command

import (
	"bytes"
	"strconv"
	"strings"
	"sync"
)

// Slots is the number of hash slots in a Redis Cluster.
const Slots = 16384

// ReservedPrefix starts every key that the proxy keeps for itself.
const ReservedPrefix = "__cp:"

// Slot returns a key's Cluster slot.
func Slot(key []byte) int {
	if open := bytes.IndexByte(key, '{'); open >= 0 {
		if n := bytes.IndexByte(key[open+1:], '}'); n > 0 {
			key = key[open+1 : open+1+n]
		}
	}
	var crc uint16
	for _, c := range key {
		crc = crc<<8 ^ crcTable[byte(crc>>8)^c]
	}
	return int(crc % Slots)
}

// Companion names a key of the proxy's own that lies in the same slot as key,
// whatever bytes key holds: __cp:KIND{N}KEY. kind tells a key's companions
// apart and holds no braces. The names are stored in Redis: they must not change.
func Companion(kind string, key []byte) string {
	return ReservedPrefix + kind + SlotTag(Slot(key)) + string(key)
}

// CompanionOwner undoes Companion. It reports false for a name that Companion does not give.
func CompanionOwner(name string) (kind string, key []byte, ok bool) {
	head, rest, _ := strings.Cut(name, "}")
	kind, _, _ = strings.Cut(strings.TrimPrefix(head, ReservedPrefix), "{")
	key = []byte(rest)
	if name != Companion(kind, key) {
		return "", nil, false
	}
	return kind, key, true
}

// CompanionPrefixes returns the texts with which the names of one kind of companion start, and those of no other kind.
func CompanionPrefixes(kind string) []string { return []string{ReservedPrefix + kind + "{"} }

// CompanionGlob returns a Redis glob for the companions, of any kind, of the keys that match keyGlob.
// It may match other names too, so check each with CompanionOwner.
func CompanionGlob(keyGlob string) string { return ReservedPrefix + "*}" + keyGlob }

// SlotTag returns {N}, where N is the smallest decimal number that hashes to slot.
func SlotTag(slot int) string { return "{" + strconv.Itoa(int(slotNumbers()[slot])) + "}" }

var slotNumbers = sync.OnceValue(func() *[Slots]int32 {
	var numbers [Slots]int32
	var seen [Slots]bool
	var digits []byte
	for n, found := int32(0), 0; found < Slots; n++ {
		digits = strconv.AppendInt(digits[:0], int64(n), 10)
		if slot := Slot(digits); !seen[slot] {
			numbers[slot], seen[slot] = n, true
			found++
		}
	}
	return &numbers
})

// crcTable is for CRC-16/XMODEM, which the Cluster specification prescribes.
var crcTable = func() (table [256]uint16) {
	for i := range table {
		crc := uint16(i) << 8
		for range 8 {
			crc = crc<<1 ^ crc>>15*0x1021
		}
		table[i] = crc
	}
	return table
}()
