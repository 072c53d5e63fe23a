package policy

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// reader collects the problems of one file. Its messages never repeat a value, since any value may be a password in the wrong
// place.
type reader struct {
	file       string
	problems   Problems
	unexpanded map[string]string // maps each value that had a ${NAME} to its text as written, for RulesHash
}

func (r *reader) failf(line int, path, format string, args ...any) {
	r.problems = append(r.problems, Problem{r.file, line, path, fmt.Sprintf(format, args...)})
}

// resolve makes a relative path start from the file's folder.
func (r *reader) resolve(path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(filepath.Dir(r.file), path)
}

// setting is one place in the file. If the setting is not set, node is nil and line is that of the section that lacks it.
type setting struct {
	reader *reader
	node   *node
	path   string
	line   int
}

func (s setting) isSet() bool { return s.node != nil }

func (s setting) failf(format string, args ...any) { s.reader.failf(s.line, s.path, format, args...) }

// required reports a problem if s is not set.
func (s setting) required(example string) setting {
	if !s.isSet() {
		s.failf("is missing: write, for example, %s", example)
	}
	return s
}

// refuse reports a problem if s is set. where completes the phrase "has no effect".
func (s setting) refuse(where string) {
	if s.isSet() {
		s.failf("has no effect %s: remove it", where)
	}
}

// read parses s into dst, and reports whether it did. If s is wrong or not
// set, dst keeps its default.
func read[T any](s setting, dst *T, parse func(string) (T, error)) bool {
	return readExpanded(s, dst, parse, verbatim)
}

// readURL is read for a URL, inside which variables are escaped.
func readURL[T any](s setting, dst *T, parse func(string) (T, error)) bool {
	return readExpanded(s, dst, parse, escapeInURL)
}

func readExpanded[T any](s setting, dst *T, parse func(string) (T, error), escape escaper) bool {
	if !s.isSet() {
		return false
	}
	if s.node.kind == nullNode {
		s.failf(`has no value: write one, in quotes if it is "" or "null"`)
		return false
	}
	if s.node.kind != scalarNode {
		s.failf("must be a single value: put quotes around text that ends in a colon or starts with [ or {")
		return false
	}
	text, errs := expand(s.node.text, escape)
	for _, err := range errs {
		s.failf("%v", err)
	}
	if len(errs) > 0 {
		return false
	}
	if text != s.node.text {
		s.reader.unexpanded[text] = s.node.text
	}
	value, err := parse(text)
	if err != nil {
		s.failf("%v", err)
		return false
	}
	*dst = value
	return true
}

// is reports whether s is set, and is either empty or a collection of the given kind. Any other value is reported as a problem.
func (s setting) is(kind nodeKind, description string) bool {
	if s.isSet() && s.node.kind != kind && s.node.kind != nullNode {
		s.failf("must be %s", description)
		return false
	}
	return s.isSet()
}

func (s setting) isMapping() bool {
	return s.is(mapNode, `a mapping: write "name: value" lines, with a space after each colon`)
}

func (s setting) child(name string, value *node, line int) setting {
	if s.path != "" {
		name = s.path + "." + name
	}
	return setting{s.reader, value, name, line}
}

// items returns the elements of a list.
func (s setting) items() []setting {
	if !s.is(listNode, `a list: start each item with "- "`) {
		return nil
	}
	items := make([]setting, len(s.node.items))
	for i, n := range s.node.items {
		items[i] = setting{s.reader, n, fmt.Sprintf("%s[%d]", s.path, i), n.line}
	}
	return items
}

// entries visits a mapping whose names the user chooses.
func (s setting) entries(visit func(name string, entry setting)) {
	if !s.isMapping() {
		return
	}
	for _, f := range s.node.fields {
		if f.printable() {
			visit(f.key, s.child(f.key, f.value, f.line))
		} else {
			s.reader.failf(f.line, s.path, "has an empty or misnamed entry: write a name of up to 64 letters, digits, _ . and -, with its settings under it")
		}
	}
}

// section is a mapping of settings. Each call of get adds a name to known, and any other name in the mapping is an error.
type section struct {
	setting
	known []string
}

// section lets body read the settings in s, then reports all others as unknown.
func (s setting) section(body func(*section)) {
	if !s.isMapping() {
		return
	}
	sec := &section{setting: s}
	body(sec)
	for _, f := range s.node.fields {
		holdsAnchors := s.path == "" && strings.HasPrefix(f.key, "x-")
		if !holdsAnchors && !slices.Contains(sec.known, f.key) {
			sec.unknown(f)
		}
	}
}

func (s *section) get(name string) setting {
	if !slices.Contains(s.known, name) {
		s.known = append(s.known, name)
	}
	for _, f := range s.node.fields {
		if f.key == name {
			return s.child(name, f.value, f.line)
		}
	}
	return s.child(name, nil, s.line)
}

func (s *section) unknown(f field) {
	if f.printable() {
		s.child(f.key, f.value, f.line).failf("unknown setting: %s", suggest(f.key, s.known))
	} else {
		s.reader.failf(f.line, s.path, "unknown setting: %s", suggest(f.key, s.known))
	}
}

// suggest says what to write in place of a word that is not among known.
func suggest(word string, known []string) string {
	word = strings.ToLower(word)
	best, least := "", min(len(word)/3+2, 4)
	for _, candidate := range known {
		if d := editDistance(word, strings.ToLower(candidate)); d < least {
			best, least = candidate, d
		}
	}
	if best == "" {
		return "write " + oneOf(known)
	}
	return fmt.Sprintf("did you mean %s?", best)
}

func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
