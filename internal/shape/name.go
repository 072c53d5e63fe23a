package shape

import (
	"strings"
	"unicode"
	"unicode/utf8"
)

// Name returns a key's shape as Hash sees it, with * for each varying part, as in user:*:orders. literal is the number of
// leading bytes that are kept as they are, such as a rule's prefix. Characters that cannot be printed become U+FFFD.
func Name(key []byte, literal int) string {
	key = key[:min(len(key), MaxHashed)]
	var name []byte
	for start := 0; start < len(key); {
		end := start + fieldLength(key[start:])
		kept := max(start+namesLength(key[start:end]), min(literal, end))
		if name = append(name, key[start:kept]...); kept < end {
			name = append(name, '*')
		}
		if end < len(key) {
			name = append(name, key[end])
		}
		start = end + 1
	}
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return utf8.RuneError
		}
		return r
	}, string(name))
}
