package policy

import (
	"bytes"
	"regexp"
	"slices"
)

var storedUUID = regexp.MustCompile(`^(?i)([0-9a-f]{8})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{12})`)

// SpellUUIDs normalizes the uuid parameters in a key, or in the start of a group, that was built from a row's columns. A column
// may hold a UUID in capitals, without hyphens or padded with spaces, but a rule accepts only lower case with hyphens.
func (r *Rule) SpellUUIDs(key []byte) []byte {
	if !hasPrefix(key, r.head()) {
		return key
	}
	at := len(r.head())
	for _, q := range r.Params.params {
		if q.typ == UUID && q.length(key[at:]) == 0 {
			if m := storedUUID.FindSubmatch(key[at:]); m != nil {
				key = bytes.Join([][]byte{key[:at], bytes.ToLower(bytes.Join(m[1:], []byte("-"))), key[at+len(m[0]):]}, nil)
			}
		}
		at += q.length(key[at:])
		if padding := leadingSpaces(key[at:]) - leadingSpaces(q.then); q.typ == UUID && padding > 0 {
			key = slices.Concat(key[:at], key[at+padding:])
		}
		if !bytes.HasPrefix(key[at:], q.then) {
			break
		}
		at += len(q.then)
	}
	return key
}

func leadingSpaces(b []byte) int { return len(b) - len(bytes.TrimLeft(b, " ")) }
