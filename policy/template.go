package policy

import (
	"errors"
	"regexp"
	"slices"
	"strings"
)

// KeyTemplate is a key with <name> placeholders, which stand for a rule's
// parameters or a table's columns. If it ends in *, it names a group.
type KeyTemplate struct {
	text  string
	lead  string // the literal before the first placeholder
	slots []slot
	group bool // text ends in *, which is not part of the last literal
}

type slot struct {
	name string
	then string // the literal after it
}

var (
	placeholderSyntax = regexp.MustCompile(`<` + identifier + `>`)
	bareName          = regexp.MustCompile(`^[\pL_][\pL\d_$]*$`)
)

// KeyOf returns the rule's key as a template, with the columns in place of its leading parameters. With fewer columns than
// parameters, the template is a group. KeyOf returns nil if the template would stand for every key of the rule.
func (r *Rule) KeyOf(columns []string) *KeyTemplate {
	t := &KeyTemplate{text: r.head(), lead: r.head(), group: len(columns) < len(r.Params.params)}
	if len(columns) == 0 && (t.group || !r.Params.written) {
		return nil
	}
	for i, name := range columns {
		then := string(r.Params.params[i].then)
		t.slots = append(t.slots, slot{name, then})
		if !bareName.MatchString(name) {
			name = `"` + strings.ReplaceAll(name, `"`, `""`) + `"`
		}
		t.text += "<" + name + ">" + then
	}
	if t.group {
		t.text += "*"
	}
	return t
}

func parseKeyTemplate(text string) (KeyTemplate, error) {
	body, group := strings.CutSuffix(text, "*")
	literals := placeholderSyntax.Split(body, -1)
	switch {
	case text == "":
		return KeyTemplate{}, errors.New(`is empty: write a key, such as "profile:<id>"`)
	case strings.ContainsAny(strings.Join(literals, ""), "<>"):
		return KeyTemplate{}, errors.New("has a malformed placeholder: write <name>, such as <id>, with no type")
	case group && strings.Contains(strings.Join(literals, ""), "*"):
		return KeyTemplate{}, errors.New("has a * that is not at its end: write <name> in its place, or end the group there")
	case group && literals[len(literals)-1] == "":
		return KeyTemplate{}, errors.New(`has no separator before its *: end a group where a parameter starts, as in "cat:<cat>:page:*"`)
	}
	t := KeyTemplate{text: text, lead: literals[0], group: group}
	for i, m := range placeholderSyntax.FindAllStringSubmatch(text, -1) {
		name := m[1]
		if name[0] == '"' {
			name = strings.ReplaceAll(name[1:len(name)-1], `""`, `"`)
		}
		t.slots = append(t.slots, slot{name, literals[i+1]})
	}
	return t, nil
}

// String returns the template as written.
func (t KeyTemplate) String() string { return t.text }

// IsGroup reports whether the template ends in *, and so stands for every key that begins with what Expand gives.
func (t KeyTemplate) IsGroup() bool { return t.group }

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

// Expand returns a new key, with what value gives in place of each placeholder. It leaves out a group's *.
func (t KeyTemplate) Expand(value func(name string) string) []byte {
	key := []byte(t.lead)
	for _, s := range t.slots {
		key = append(append(key, value(s.name)...), s.then...)
	}
	return key
}

// literals returns the text around the placeholders, from the first to the last.
func (t KeyTemplate) literals() []string {
	literals := []string{t.lead}
	for _, s := range t.slots {
		literals = append(literals, s.then)
	}
	return literals
}

// given returns what t stands for if only the first n of params are known. That is t itself if it uses no others, and otherwise
// the group of the keys that start like t up to its first unknown placeholder.
func (t KeyTemplate) given(params Params, n int) KeyTemplate {
	if i := slices.IndexFunc(t.slots, func(s slot) bool { return params.index(s.name) >= n }); i >= 0 {
		t.slots, t.group = t.slots[:i], true
	}
	return t
}
