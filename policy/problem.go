package policy

import (
	"fmt"
	"strings"
)

// Problem is one thing that is wrong with a configuration. It never holds a
// password.
type Problem struct {
	File    string // empty for a command-line flag
	Line    int    // from 1; 0 when no one line is at fault
	Path    string // the setting, such as rules[2].load.query, or the flag
	Message string // what is wrong, and what to write instead
}

func (p Problem) String() string {
	var parts []string
	if p.Line > 0 {
		parts = append(parts, fmt.Sprintf("%s:%d", p.File, p.Line))
	} else if p.File != "" {
		parts = append(parts, p.File)
	}
	if p.Path != "" {
		parts = append(parts, p.Path)
	}
	return strings.Join(append(parts, p.Message), ": ")
}

// Problems is the error for a wrong configuration: all that is wrong with it,
// in line order.
type Problems []Problem

// Error lists the problems, one a line.
func (ps Problems) Error() string {
	lines := make([]string, len(ps))
	for i, p := range ps {
		lines[i] = p.String()
	}
	return strings.Join(lines, "\n")
}

// oneOf spells out a choice: "a, b or c".
func oneOf(words []string) string {
	last := len(words) - 1
	if last < 1 {
		return strings.Join(words, "")
	}
	return strings.Join(words[:last], ", ") + " or " + words[last]
}
