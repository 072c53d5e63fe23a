package command

import (
	"bytes"
	"strconv"
	"strings"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Slots is the number of hash slots in a Redis Cluster.
const Slots = 16384

// ReservedPrefix starts every key that the proxy keeps for itself.
const ReservedPrefix = "__cp:"

// IsOwnKey reports whether a reply names a key that the proxy keeps for itself.
func IsOwnKey(reply []byte) bool { return bytes.HasPrefix(resp.Text(reply), []byte(ReservedPrefix)) }

// Slot returns a key's Cluster slot.
func Slot(key []byte) int {
	if open := bytes.IndexByte(key, '{'); open >= 0 {
		if n := bytes.IndexByte(key[open+1:], '}'); n > 0 {
			key = key[open+1 : open+1+n]
		}
	}
	return int(crc16(0, key) % Slots)
}

func crc16(crc uint16, text []byte) uint16 {
	for _, c := range text {
		crc = crc<<8 ^ crcTable[byte(crc>>8)^c]
	}
	return crc
}

// Companion returns the name of one of the proxy's own keys that lies in the same slot as key, whatever bytes key holds. kind
// tells a key's companions apart, and must hold no brace or @. The names are stored in Redis, so they must not change.
//
// The companion of a key with no } is __cp:KIND{N}KEY, where {N} is the SlotTag of the key's slot.
//
// A key with a } gets no further braces, because servers disagree about which braces enclose a hash tag: Redis Cloud's standard
// hashing reads up to the last }. Its companion is __cp:KIND@SALT:KEY, which has the same tag as the key under either reading.
// If the key has no tag, both names are hashed whole, and the salt makes them hash alike.
func Companion(kind string, key []byte) string {
	var buf [128]byte
	return string(AppendCompanion(buf[:0], kind, key))
}

// AppendCompanion appends what Companion returns.
func AppendCompanion(b []byte, kind string, key []byte) []byte {
	if bytes.IndexByte(key, '}') >= 0 {
		return append(append(b, withZeroCRC(ReservedPrefix+kind+"@")...), key...)
	}
	return appendTaggedCompanion(b, kind, key)
}

// CompanionV1 is the name that format version 1 gave to every companion.
func CompanionV1(kind string, key []byte) string {
	var buf [128]byte
	return string(appendTaggedCompanion(buf[:0], kind, key))
}

// appendTaggedCompanion appends __cp:KIND{N}KEY, where {N} is the SlotTag of the key's slot.
func appendTaggedCompanion(b []byte, kind string, key []byte) []byte {
	b = append(append(b, ReservedPrefix...), kind...)
	return append(appendSlotTag(b, Slot(key)), key...)
}

// withZeroCRC appends a salt to head: a number, two letters and a colon, chosen so that the CRC of the result is zero. Zero is
// the CRC's starting value, so any text that follows has the same CRC as it would alone.
func withZeroCRC(head string) string {
	isLetter := func(c byte) bool { return 'a' <= c|0x20 && c|0x20 <= 'z' }
	start := crc16(0, []byte(head))
	for n := 0; ; n++ {
		number := strconv.Itoa(n)
		pair := crc16(start, []byte(number)) ^ zeroBeforeColon
		if first, second := byte(pair>>8), byte(pair); isLetter(first) && isLetter(second) {
			return head + number + string([]byte{first, second, ':'})
		}
	}
}

// zeroBeforeColon is the pair of bytes that has a CRC of zero when a colon follows it. The CRC is linear, so after a text whose
// CRC is c, the pair c XOR zeroBeforeColon and a colon bring the CRC to zero too.
const zeroBeforeColon = 0x7daf

// CompanionOwner undoes Companion and CompanionV1. It reports false for a name that neither gives.
func CompanionOwner(name string) (kind string, key []byte, ok bool) {
	rest := strings.TrimPrefix(name, ReservedPrefix)
	end := strings.IndexAny(rest, "{@")
	if end < 0 {
		return "", nil, false
	}
	naming, closer := CompanionV1, "}"
	if rest[end] == '@' {
		naming, closer = Companion, ":"
	}
	_, owner, _ := strings.Cut(rest[end:], closer)
	if kind, key = rest[:end], []byte(owner); name != naming(kind, key) {
		return "", nil, false
	}
	return kind, key, true
}

// CompanionPrefixes returns the prefixes that match every companion of this kind, and none of another kind.
func CompanionPrefixes(kind string) []string {
	return []string{ReservedPrefix + kind + "{", ReservedPrefix + kind + "@"}
}

// CompanionGlob returns a Redis glob for the companions, of any kind, of the keys that match keyGlob.
// It may match other names too, so check each with CompanionOwner.
func CompanionGlob(keyGlob string) string { return ReservedPrefix + "*[}:]" + keyGlob }

// SlotTag returns {N}, where N is the smallest decimal number that hashes to slot.
func SlotTag(slot int) string {
	var buf [16]byte
	return string(appendSlotTag(buf[:0], slot))
}

func appendSlotTag(b []byte, slot int) []byte {
	return append(strconv.AppendInt(append(b, '{'), int64(slotNumbers()[slot]), 10), '}')
}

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
