package policy

import (
	"errors"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"
)

// Query is a SQL statement with :name parameters.
type Query struct {
	SQL string // as written

	marks   []mark
	dialect *dialect
	end     int    // the offset after the last token, not counting a final semicolon
	verb    string // the first token, in lower case
}

// mark is one :name, with the offset of its colon.
type mark struct {
	at   int
	name string
}

// Bind returns the statement with each :name replaced by what placeholder
// gives for it, and the name of each occurrence. n counts occurrences from 1.
func (q Query) Bind(placeholder func(n int, name string) string) (sql string, names []string) {
	var b strings.Builder
	done := 0
	for i, m := range q.marks {
		b.WriteString(q.SQL[done:m.at])
		if m.at > 0 && isWordByte(q.SQL[m.at-1]) {
			b.WriteByte(' ') // PostgreSQL would read LIMIT$1 as one word
		}
		b.WriteString(placeholder(i+1, m.name))
		done = m.at + len(":") + len(m.name)
		names = append(names, m.name)
	}
	b.WriteString(q.SQL[done:])
	return b.String(), names
}

// Names returns the names of the parameters, each once, in order of first use.
func (q Query) Names() (names []string) {
	for _, m := range q.marks {
		if !slices.Contains(names, m.name) {
			names = append(names, m.name)
		}
	}
	return names
}

// WithEmptyText returns the query with an empty string in place of the named parameters. An empty [Arg] would be NULL.
func (q Query) WithEmptyText(names []string) (Query, error) {
	return q.Replace(names, func(string) string { return "''" })
}

// Replace returns the query with what sql gives in place of each :name among names.
func (q Query) Replace(names []string, sql func(name string) string) (Query, error) {
	replaced, _ := q.Bind(func(_ int, name string) string {
		if slices.Contains(names, name) {
			return sql(name)
		}
		return ":" + name
	})
	return q.dialect.parse(replaced)
}

// dialect has the lexical rules of a database that are needed to find each :name outside strings and comments. Strings are read
// as the servers read them by default: with standard_conforming_strings on, and without NO_BACKSLASH_ESCAPES.
type dialect struct {
	quotes         string         // bytes that open a string or a quoted name
	escaping       string         // the quotes inside which a backslash escapes
	lineComment    *regexp.Regexp // a whole comment that ends with its line
	ownPlaceholder *regexp.Regexp
	nestedComments bool
	escapeStrings  bool // E'...'
	dollarQuotes   bool // $tag$...$tag$
	arraySlices    bool // a[lo:hi]
}

var dialects = map[Driver]*dialect{
	Postgres: {
		quotes:         `'"`,
		lineComment:    regexp.MustCompile(`^--[^\r\n]*`),
		ownPlaceholder: regexp.MustCompile(`^\$\d`),
		nestedComments: true, escapeStrings: true, dollarQuotes: true, arraySlices: true,
	},
	MySQL: {
		quotes:         "'\"`",
		escaping:       `'"`,
		lineComment:    regexp.MustCompile(`^(#.*|--(\n|$|\s.*))`),
		ownPlaceholder: regexp.MustCompile(`^\?`),
	},
	SQLite: {
		quotes:         "'\"`[",
		lineComment:    regexp.MustCompile(`^--.*`),
		ownPlaceholder: regexp.MustCompile(`^([?@$#]|:\d)`),
	},
}

var dollarTag = regexp.MustCompile(`^\$([\pL_][\pL\d_]*)?\$`)

// unclosed is the length of a token that does not end.
const unclosed = -1

func parseQuery(sql string, driver Driver) (Query, error) { return dialects[driver].parse(sql) }

func (d *dialect) parse(sql string) (Query, error) {
	q := Query{SQL: sql, dialect: d}
	var brackets int
	var ended bool
	for at, n := 0, 0; at < len(sql); at += n {
		rest := sql[at:]
		if n = d.blankLength(rest); n > 0 {
			continue
		}
		if n != unclosed {
			n = d.tokenLength(rest)
		}
		switch {
		case n == unclosed:
			return Query{}, errors.New("has a string, quoted name or comment that never ends: close it")
		case rest[0] == ';':
			ended = true
			continue
		case ended:
			return Query{}, errors.New("holds several statements: write one")
		case strings.Contains(rest[:wordLength(rest[:n])], "\u00a0"):
			return Query{}, errNoBreakSpace
		case d.ownPlaceholder.MatchString(rest):
			return Query{}, errors.New("uses the database's own placeholder: write :name, with a name from params")
		case d.arraySlices && rest[0] == '[':
			brackets++
		case d.arraySlices && rest[0] == ']':
			brackets--
		case rest[0] == ':' && n == 1 && len(rest) > 1 && startsName(rest[1]):
			if brackets > 0 && endsOperand(sql[at-1]) {
				break // a slice, a[1:n]
			}
			n += wordLength(rest[1:])
			q.marks = append(q.marks, mark{at, rest[1:n]})
		}
		if q.end == 0 {
			q.verb = strings.ToLower(rest[:n])
		}
		q.end = at + n
	}
	if q.end == 0 {
		return Query{}, errors.New("holds no statement: write one, such as SELECT name FROM users WHERE id = :id")
	}
	return q, nil
}

// fillsInList reports whether m stands as IN (:name), and not after NOT.
func (q Query) fillsInList(m mark) bool {
	before := " " + strings.ToLower(strings.Join(q.dialect.tokens(q.SQL[:m.at]), " "))
	after := q.dialect.tokens(q.SQL[m.at+len(":")+len(m.name):])
	return strings.HasSuffix(before, " in (") && !strings.HasSuffix(before, " not in (") && len(after) > 0 && after[0] == ")"
}

// tokens splits SQL that parseQuery has accepted.
func (d *dialect) tokens(sql string) []string {
	var tokens []string
	for n := 0; sql != ""; sql = sql[n:] {
		if n = d.blankLength(sql); n == 0 {
			n = d.tokenLength(sql)
			tokens = append(tokens, sql[:n])
		}
	}
	return tokens
}

// blankLength measures the space or comment that s starts with, if any.
func (d *dialect) blankLength(s string) int {
	if s[0] <= ' ' {
		return 1
	}
	if !strings.HasPrefix(s, "/*") {
		return len(d.lineComment.FindString(s))
	}
	for depth, i := 1, 2; i+1 < len(s); i++ {
		switch pair := s[i : i+2]; {
		case pair == "*/":
			depth, i = depth-1, i+1
		case pair == "/*" && d.nestedComments:
			depth, i = depth+1, i+1
		}
		if depth == 0 {
			return i + 1
		}
	}
	return unclosed
}

// tokenLength measures the string, word, cast or single sign that s starts with.
func (d *dialect) tokenLength(s string) int {
	switch {
	case strings.IndexByte(d.quotes, s[0]) >= 0:
		return quotedLength(s, 0, strings.IndexByte(d.escaping, s[0]) >= 0)
	case d.escapeStrings && (strings.HasPrefix(s, "E'") || strings.HasPrefix(s, "e'")):
		return quotedLength(s, 1, true)
	case d.dollarQuotes && dollarTag.MatchString(s):
		tag := dollarTag.FindString(s)
		body, _, closed := strings.Cut(s[len(tag):], tag)
		if !closed {
			return unclosed
		}
		return len(body) + 2*len(tag)
	case strings.HasPrefix(s, "::"):
		return 2
	}
	return max(1, wordLength(s))
}

// quotedLength measures s up to the end of the quotation that opens at s[open].
func quotedLength(s string, open int, backslashEscapes bool) int {
	closer := s[open]
	if closer == '[' {
		closer = ']'
	}
	for i := open + 1; i < len(s); i++ {
		switch {
		case s[i] == '\\' && backslashEscapes:
			i++
		case s[i] != closer:
		case closer != ']' && i+1 < len(s) && s[i+1] == closer:
			i++
		default:
			return i + 1
		}
	}
	return unclosed
}

func wordLength(s string) int {
	n := 0
	for n < len(s) && isWordByte(s[n]) {
		n++
	}
	return n
}

func startsName(c byte) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || c == '_' || c >= utf8.RuneSelf
}

func isWordByte(c byte) bool { return startsName(c) || isDigit(c) || c == '$' }

func endsOperand(c byte) bool { return isWordByte(c) || strings.IndexByte(`)]'"`, c) >= 0 }
