package policy

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Params is the pattern for what follows a rule's prefix. The zero value, that
// of a rule with no params setting, fits anything.
type Params struct {
	written bool // the rule has the setting params, even if that is ""
	pattern string
	lead    string // the literal before the first parameter
	params  []param
}

type param struct {
	name string
	typ  ParamType
	then []byte // the literal after the parameter; empty only for the last parameter
}

// ParamType says which spellings a parameter fits.
type ParamType int

// The parameter types. Each value has one spelling, so each row has one key.
const (
	Int  ParamType = iota // an int64, with no plus sign or leading zeros
	UUID                  // lower case, with hyphens
	Text                  // non-empty UTF-8 with no NUL, up to the next literal
)

var paramTypeNames = []string{Int: "int", UUID: "uuid", Text: "text"}

func (t ParamType) String() string { return paramTypeNames[t] }

// Arg is the value that a key gives to a parameter.
type Arg struct {
	Name string
	Type ParamType
	Text string // as spelled in the key, whatever the type
	Int  int64  // set for Int
}

// String returns the pattern as written.
func (p Params) String() string { return p.pattern }

// Names returns the names of the parameters, in the order of the key.
func (p Params) Names() (names []string) {
	for _, q := range p.params {
		names = append(names, q.name)
	}
	return names
}

// TypeOf returns the type of a parameter, or Text if there is none of that name.
func (p Params) TypeOf(name string) ParamType {
	if i := p.index(name); i >= 0 {
		return p.params[i].typ
	}
	return Text
}

func (p Params) has(name string) bool { return p.index(name) >= 0 }

func (p Params) index(name string) int {
	return slices.IndexFunc(p.params, func(q param) bool { return q.name == name })
}

var paramSyntax = regexp.MustCompile(`<([A-Za-z_]\w*):(\w+)>`)

func parseParams(pattern string) (Params, error) {
	literals := paramSyntax.Split(pattern, -1)
	if strings.ContainsAny(strings.Join(literals, ""), "<>") {
		return Params{}, errors.New("has a malformed parameter: write <name:type>, such as <id:int>, with letters, digits and _ in the name")
	}
	p := Params{written: true, pattern: pattern, lead: literals[0]}
	found := paramSyntax.FindAllStringSubmatch(pattern, -1)
	for i, m := range found {
		name, typ, then := m[1], ParamType(slices.Index(paramTypeNames, m[2])), literals[i+1]
		switch {
		case typ < 0:
			return Params{}, fmt.Errorf("<%s> has an unknown type: write %s", name, oneOf(paramTypeNames))
		case p.has(name):
			return Params{}, fmt.Errorf("<%s> appears twice: give each parameter its own name", name)
		case then == "" && i < len(found)-1:
			return Params{}, fmt.Errorf(`is ambiguous, as nothing marks the end of <%s>: put a separator such as ":" after it`, name)
		case typ == Int && then != "" && isDigit(then[0]):
			return Params{}, fmt.Errorf(`is ambiguous, as a digit follows <%s>: put a separator such as ":" after it`, name)
		}
		p.params = append(p.params, param{name, typ, []byte(then)})
	}
	return p, nil
}

// match reports whether rest fits, in one pass with no backtracking. It
// allocates only to append the parameters to args, which may be nil.
func (p *Params) match(rest []byte, args *[]Arg) bool {
	if !p.written {
		return true
	}
	if !hasPrefix(rest, p.lead) {
		return false
	}
	rest = rest[len(p.lead):]
	for i := range p.params {
		q := &p.params[i]
		n := q.length(rest)
		if n == 0 || !bytes.HasPrefix(rest[n:], q.then) {
			return false
		}
		if args != nil {
			*args = append(*args, q.arg(string(rest[:n])))
		}
		rest = rest[n+len(q.then):]
	}
	return len(rest) == 0
}

func (q *param) arg(text string) Arg {
	arg := Arg{Name: q.name, Type: q.typ, Text: text}
	if q.typ == Int {
		arg.Int, _ = strconv.ParseInt(text, 10, 64) // intLength has checked it
	}
	return arg
}

// length returns the length of the parameter's value at the start of b, or 0 if b starts with none.
func (q *param) length(b []byte) int {
	switch q.typ {
	case Int:
		return intLength(b)
	case UUID:
		return uuidLength(b)
	default:
		return textLength(b, q.then)
	}
}

// intLength avoids strconv, whose errors allocate.
func intLength(b []byte) (end int) {
	if hasPrefix(b, "-") {
		end++
	}
	for end < len(b) && isDigit(b[end]) {
		end++
	}
	if _, ok := resp.ParseInt(b[:end]); !ok {
		return 0
	}
	return end
}

const uuidLayout = "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx"

func uuidLength(b []byte) int {
	if len(b) < len(uuidLayout) {
		return 0
	}
	for i, c := range b[:len(uuidLayout)] {
		if uuidLayout[i] == '-' && c != '-' || uuidLayout[i] == 'x' && !isHex(c) {
			return 0
		}
	}
	return len(uuidLayout)
}

func textLength(b, until []byte) int {
	if len(until) > 0 {
		b, _, _ = bytes.Cut(b, until)
	}
	if !utf8.Valid(b) || bytes.IndexByte(b, 0) >= 0 {
		return 0
	}
	return len(b)
}

func isDigit(c byte) bool { return '0' <= c && c <= '9' }

func isHex(c byte) bool { return isDigit(c) || 'a' <= c && c <= 'f' }
