package maintain

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

// shownBytes is how much of a value is kept for display.
const shownBytes = 1000

// Content is a summary of a value of any size: enough to show it, and to compare it with another.
type Content struct {
	Text   string // its start, safe for a terminal
	digest [sha256.Size]byte
}

var noRow = Content{Text: "no row"}

// Equal reports whether two values are the same. The order of fields and the spelling of JSON do not count.
func (c Content) Equal(other Content) bool { return c.digest == other.digest }

// Printable returns text unchanged if it is safe and unambiguous on a terminal, and otherwise in Go's quotes.
func Printable(text string) string {
	// A lone byte that is not UTF-8 reads as the replacement character.
	unsafe := func(r rune) bool { return !strconv.IsPrint(r) || r == '\uFFFD' }
	if text == "" || text[0] == '"' || strings.TrimSpace(text) != text || strings.ContainsFunc(text, unsafe) {
		return strconv.Quote(text)
	}
	return text
}

// contentOf summarizes a value of the given shape. It does not modify the value, since other loads may share it.
func contentOf(shape policy.Shape, value backend.Value) Content {
	var elements []string
	switch shape {
	case policy.Hash:
		for _, f := range value.Fields {
			elements = append(elements, fmt.Sprintf("%q: %q", f.Name, f.Value))
		}
		slices.Sort(elements)
	case policy.ZSet:
		byRank := func(a, b backend.Member) int {
			return cmp.Or(cmp.Compare(a.Score, b.Score), cmp.Compare(a.Name, b.Name))
		}
		for _, m := range slices.SortedFunc(slices.Values(value.Members), byRank) {
			// Redis may drop the sign of a zero.
			elements = append(elements, fmt.Sprintf("%q: %v", m.Name, cmp.Or(m.Score, 0)))
		}
	case policy.JSON, policy.Rows:
		return summarize("string ", value.Bytes, canonicalJSON(value.Bytes))
	default:
		return summarize("string ", value.Bytes, value.Bytes)
	}
	if elements == nil {
		return noRow // Redis has no empty hash or sorted set.
	}
	text := []byte("{" + strings.Join(elements, ", ") + "}")
	return summarize(shape.String()+" ", text, text)
}

func summarize(kind string, shown, compared []byte) Content {
	c := Content{Text: kind + Printable(string(shown[:min(len(shown), shownBytes)])), digest: sha256.Sum256(append([]byte(kind), compared...))}
	if len(shown) > shownBytes {
		c.Text += fmt.Sprintf(" (the first %d of %d bytes)", shownBytes, len(shown))
	}
	return c
}

// canonicalJSON normalizes spacing and the order of fields, so that a row which the application wrote itself can equal the source's.
func canonicalJSON(text []byte) []byte {
	var value any
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	if !json.Valid(text) || decoder.Decode(&value) != nil {
		return text
	}
	canonical, _ := json.Marshal(value)
	return canonical
}
