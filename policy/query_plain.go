package policy

import (
	"regexp"
	"slices"
	"strings"
)

// These are matched against a query's tokens, joined by spaces.
const (
	sqlName     = "(?:[a-zA-Z_]\\w*|`\\w+`)"
	plainColumn = `(?:` + sqlName + ` \. ){0,2}(?:\*|` + sqlName + `(?:(?: (?i:as))? ` + sqlName + `)?)`
)

var (
	plainColumns = regexp.MustCompile(`^` + plainColumn + `(?: , ` + plainColumn + `)*$`)
	plainTable   = regexp.MustCompile(`^(?:(` + sqlName + `) \. )?(` + sqlName + `)(?: [^.]|$)`)
	// MySQL executes the contents of /*! and /*M! comments, and takes /*+ as a hint for the whole statement.
	activeComment = regexp.MustCompile(`/\*(M?!|\+)`)
)

// PlainSelect is a query that selects only columns, from tables that it names, and neither locks nor sets anything.
type PlainSelect struct {
	Tables []TableName

	query Query
	from  int // the offset of FROM
}

// Plain returns the query as a PlainSelect. It reports false unless the text alone shows that the query is one.
func (q Query) Plain() (_ PlainSelect, ok bool) {
	if q.verb != "select" || activeComment.MatchString(q.SQL) {
		return PlainSelect{}, false
	}
	p, tokens := PlainSelect{query: q.Trimmed()}, q.dialect.tokens(q.SQL)
	depth, inFrom := 0, false
	for i, token := range tokens {
		switch word := strings.ToLower(token); {
		case slices.Contains([]string{"@", "for", "lock", "into", "union", "except", "intersect", "minus", "rollup", "procedure"}, word):
			return PlainSelect{}, false
		case word == "(":
			depth++
		case word == ")":
			depth--
		case depth > 0, i > 0 && tokens[i-1] == ".":
		case word == "from" && p.from == 0:
			if inFrom, p.from = true, q.offsetOf(i); !plainColumns.MatchString(strings.Join(tokens[1:i], " ")) {
				return PlainSelect{}, false
			}
			fallthrough
		case inFrom && (word == "join" || word == "straight_join" || word == ","):
			m := plainTable.FindStringSubmatch(strings.Join(tokens[i+1:min(i+5, len(tokens))], " "))
			if m == nil {
				return PlainSelect{}, false
			}
			p.Tables = append(p.Tables, TableName{strings.Trim(m[1], "`"), strings.Trim(m[2], "`")})
		case slices.Contains([]string{"where", "group", "having", "order", "limit"}, word):
			inFrom = false
		}
	}
	return p, p.from > 0
}

// offsetOf returns where the token of that index begins.
func (q Query) offsetOf(index int) (at int) {
	for {
		n := q.dialect.blankLength(q.SQL[at:])
		if n == 0 && index == 0 {
			return at
		} else if n == 0 {
			n, index = q.dialect.tokenLength(q.SQL[at:]), index-1
		}
		at += n
	}
}

// Cut returns the query's text before FROM, and from FROM on, with placeholder in place of every parameter.
func (p PlainSelect) Cut(placeholder string) (columns, rest string) {
	sql, _ := p.query.Bind(func(int, string) string { return placeholder })
	return sql[:p.from], sql[p.from:] // The offset still holds, since no parameter comes before FROM.
}
