package aside

import (
	"bytes"
	"hash/maphash"
)

// shapeID stands for the keys that differ only in their IDs, and so are probably loaded by the same code.
type shapeID uint64

var shapeSeed = maphash.MakeSeed()

// longestWord is the length above which a run of letters is taken for a random token.
const longestWord = 20

// shapeOf takes a key without its rule's prefix.
func shapeOf(name []byte) shapeID {
	var buf [128]byte
	return shapeID(maphash.Bytes(shapeSeed, appendShape(buf[:0], name)))
}

// appendShape writes name with # for each ID. In a name with no ID, what follows the last colon is taken for one.
func appendShape(shape, name []byte) []byte {
	hasID := false
	for rest := name; len(rest) > 0; {
		end := 0
		for end < len(rest) && (isDigit(rest[end]) || isLetter(rest[end])) {
			end++
		}
		if end == 0 {
			shape, rest = append(shape, rest[0]), rest[1:]
			continue
		}
		word, isID := splitID(rest[:end])
		shape, rest = append(shape, word...), rest[end:]
		if isID {
			shape, hasID = append(shape, '#'), true
		}
	}
	if colon := bytes.LastIndexByte(shape, ':'); !hasID && colon >= 0 {
		return append(shape[:colon+1], '#')
	}
	return shape
}

// splitID returns the word with which a run of letters and digits starts, as in user42, and whether an ID follows.
func splitID(run []byte) (word []byte, isID bool) {
	word = bytes.TrimRight(run, "0123456789")
	isHex := len(bytes.TrimLeft(run, "0123456789abcdefABCDEF")) == 0
	switch {
	case len(run) > longestWord || bytes.ContainsAny(word, "0123456789"):
		return nil, true
	case isHex && (len(word) < len(run) || len(run) >= 4):
		return nil, true
	}
	return word, len(word) < len(run)
}

func isDigit(c byte) bool { return '0' <= c && c <= '9' }

// isLetter takes every byte of a multi-byte character for a letter.
func isLetter(c byte) bool { return 'a' <= c|0x20 && c|0x20 <= 'z' || c >= 0x80 }
