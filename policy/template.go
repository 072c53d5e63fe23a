package policy

import (
	"errors"
	"regexp"
	"slices"
	"strings"
)

// KeyTemplate is a key with <name> placeholders, which stand for a rule's
// parameters or a table's columns.
type KeyTemplate struct {
	text  string
	lead  string // the literal before the first placeholder
	slots []slot
}

type slot struct {
	name string
	then string // the literal after it
}

var placeholderSyntax = regexp.MustCompile(`<([\pL_][\pL\d_$]*)>`)

func parseKeyTemplate(text string) (KeyTemplate, error) {
	literals := placeholderSyntax.Split(text, -1)
	switch {
	case text == "":
		return KeyTemplate{}, errors.New(`is empty: write a key, such as "profile:<id>"`)
	case strings.ContainsAny(strings.Join(literals, ""), "<>"):
		return KeyTemplate{}, errors.New("has a malformed placeholder: write <name>, such as <id>, with no type")
	case strings.HasSuffix(text, "*"):
		return KeyTemplate{}, errors.New("is one key, not a pattern: write <name> in place of the *")
	}
	t := KeyTemplate{text: text, lead: literals[0]}
	for i, m := range placeholderSyntax.FindAllStringSubmatch(text, -1) {
		t.slots = append(t.slots, slot{m[1], literals[i+1]})
	}
	return t, nil
}

// String returns the template as written.
func (t KeyTemplate) String() string { return t.text }

// Names returns the names of the placeholders, each once, in order of first use.
func (t KeyTemplate) Names() []string {
	var names []string
	for _, s := range t.slots {
		if !slices.Contains(names, s.name) {
			names = append(names, s.name)
		}
	}
	return names
}

// Expand returns a new key, with what value gives in place of each placeholder.
func (t KeyTemplate) Expand(value func(name string) string) []byte {
	key := []byte(t.lead)
	for _, s := range t.slots {
		key = append(append(key, value(s.name)...), s.then...)
	}
	return key
}
