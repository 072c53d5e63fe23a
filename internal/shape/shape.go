// Package shape finds what a family of keys has in common, such as user:<int>:orders. Shapes.Learn compares a set of keys, and
// gives shapes for people to read. Hash looks at one key alone, and is fast enough to run for every command.
package shape

import (
	"regexp"
	"strings"
	"unicode"
)

// Shape is what a family of keys has in common, such as user:<int>:orders. It
// always has a placeholder: <int>, <uuid> or <text>. Its literal parts hold
// only letters, digits and separators, and each was seen in many distinct keys.
type Shape string

const (
	// ManyKeys is how many distinct keys must have a word in the same place before it counts as literal. How often each key is
	// used does not matter.
	ManyKeys = 10
	maxParts = 16

	fieldEnds = ":/|{}"
	wordEnds  = fieldEnds + "._-"
	anyText   = "<text>"
)

// Prefix is what comes before the first placeholder.
func (s Shape) Prefix() string { return string(s[:strings.IndexByte(string(s), '<')]) }

// Shapes maps the names of keys to their shapes.
type Shapes map[string]Shape

// Learn gives each name in the map its shape.
func (s Shapes) Learn() {
	keys := make([]cursor, 0, len(s))
	for name := range s {
		keys = append(keys, cursor{name, name})
	}
	s.split(keys, "", maxParts)
}

// cursor is a key's name, and the rest of that name which is not yet part of a shape.
type cursor struct{ name, rest string }

// split finds the next part of the shape for keys whose shapes share start, and then does the same for each group.
func (s Shapes) split(keys []cursor, start string, partsLeft int) {
	words := map[string]int{}
	numbers := 0
	for _, k := range keys {
		words[firstWord(k.rest)]++
		if field, _ := firstField(k.rest); isInt(field) {
			numbers++
		}
	}
	next := map[string][]cursor{}
	for _, k := range keys {
		word := firstWord(k.rest)
		field, end := firstField(k.rest)
		part, length := anyText+end, len(field)+len(end)
		switch {
		case k.rest == "" && strings.Contains(start, "<"):
			s[k.name] = Shape(start)
			continue
		case k.rest == "" || partsLeft == 0:
			s[k.name] = Shape(start + anyText)
			continue
		case isInt(field):
			// A small number that never varies is a version, as in Django's :1:.
			if part = "<int>" + end; len(field) <= 2 && words[word] == numbers && numbers >= ManyKeys {
				part = word
			}
		case len(field) == len("01234567-0123-0123-0123-0123456789ab") && uuid.MatchString(field):
			part = "<uuid>" + end
		case words[word] >= ManyKeys && isName(word) && !strings.Contains(field, "@"):
			part, length = word, len(word)
		}
		next[part] = append(next[part], cursor{k.name, k.rest[length:]})
	}
	for part, keys := range next {
		s.split(keys, start+part, partsLeft-1)
	}
}

func firstField(s string) (field, end string) {
	if at := strings.IndexAny(s, fieldEnds); at >= 0 {
		return s[:at], s[at : at+1]
	}
	return s, ""
}

// firstWord includes the separator that ends it.
func firstWord(s string) string {
	if at := strings.IndexAny(s, wordEnds); at >= 0 {
		return s[:at+1]
	}
	return s
}

var uuid = regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)

// isInt accepts only numbers that would fit an int parameter of a rule.
func isInt(s string) bool {
	return s == "0" || s != "" && len(s) <= 18 && s[0] != '0' && strings.TrimLeft(s, "0123456789") == ""
}

// isName reports whether a word looks like a name that a programmer chose. A token is not a name, even if it is part of many
// keys, as in cart:TOKEN:ITEM.
func isName(word string) bool {
	text := strings.TrimRight(word, wordEnds)
	wholeField := !strings.ContainsAny(word, "._-")
	switch {
	case !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsLetter(r) }):
		// Random text often starts with a hyphen, or with a letter and a hyphen.
		return len(text) <= 32 && (wholeField || len(text) >= 2 || word == ".")
	case strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) && r != '+' }):
		return false
	}
	// Words of up to ten letters and digits pass, because Symfony's namespaces are hashes of that length.
	return wholeField && len(text) <= 10 && strings.ContainsFunc(text, unicode.IsLetter)
}
