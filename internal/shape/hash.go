package shape

import "unicode/utf8"

const (
	// MaxHashed is how many bytes of a key Hash reads.
	MaxHashed = 256
	// A varying part of tokenLength bytes or more is a digest, a UUID or a session's token, and not a row's number.
	tokenLength = 24
	// A word of more than maxNameWord letters counts as a varying part.
	maxNameWord = 32

	// These stand for the varying parts in the hash. No UTF-8 text holds them.
	shortPart, longPart = 0xfe, 0xff

	fnvOffset, fnvPrime = 14695981039346656037, 1099511628211
)

type byteClass uint8

const (
	other byteClass = iota
	letter
	digit
	wordEnd
	fieldEnd
)

var classes = func() (classes [256]byteClass) {
	for b := range classes {
		switch {
		case 'a' <= b && b <= 'z', 'A' <= b && b <= 'Z', b >= utf8.RuneSelf:
			classes[b] = letter
		case '0' <= b && b <= '9':
			classes[b] = digit
		}
	}
	for _, b := range wordEnds {
		classes[b] = wordEnd
	}
	for _, b := range fieldEnds {
		classes[b] = fieldEnd
	}
	return classes
}()

// Hash returns the same number for keys that differ only in their numbers and tokens, in every process. It allocates nothing.
//
// One key cannot show whether a word varies, so every word of letters counts as fixed: page:home and page:about have two
// shapes. A caller that keeps something for each shape must therefore bound the number of shapes.
func Hash(key []byte) uint64 {
	key = key[:min(len(key), MaxHashed)]
	hash := uint64(fnvOffset)
	for len(key) > 0 {
		end := fieldLength(key)
		names := namesLength(key[:end])
		for _, b := range key[:names] {
			hash = mix(hash, b)
		}
		switch varying := end - names; {
		case varying >= tokenLength:
			hash = mix(hash, longPart)
		case varying > 0:
			hash = mix(hash, shortPart)
		}
		if end == len(key) {
			break
		}
		hash, key = mix(hash, key[end]), key[end+1:]
	}
	return hash
}

func fieldLength(key []byte) (length int) {
	for length < len(key) && classes[key[length]] != fieldEnd {
		length++
	}
	return length
}

func mix(hash uint64, b byte) uint64 { return (hash ^ uint64(b)) * fnvPrime }

// namesLength returns the length of the fixed words at the start of a field, such as product_ in product_7, or item in item42.
func namesLength(field []byte) int {
	const uuidLength = 36
	if len(field) == uuidLength && field[8] == '-' && field[13] == '-' && field[18] == '-' && field[23] == '-' {
		return 0
	}
	for start := 0; ; {
		letters := skip(field, start, letter)
		end := skip(field, letters, digit)
		switch {
		case letters-start > maxNameWord, end < len(field) && classes[field[end]] != wordEnd:
			return start
		case end > letters, end == len(field):
			return letters
		}
		start = end + 1
	}
}

// skip returns the index of the first byte from at on that is not of the class.
func skip(field []byte, at int, class byteClass) int {
	for at < len(field) && classes[field[at]] == class {
		at++
	}
	return at
}
