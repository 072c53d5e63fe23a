package policy

import (
	"regexp"
	"slices"
	"strings"
)

// IsSelect reports whether the query begins like one that can stand as a subquery.
func (q Query) IsSelect() bool {
	return slices.Contains([]string{"select", "with", "values", "("}, q.verb)
}

// Verb returns the query's first token, in lower case.
func (q Query) Verb() string { return q.verb }

// Trimmed returns the query without the semicolon and comments at its end, so that other SQL can enclose it.
func (q Query) Trimmed() Query {
	q.SQL = q.SQL[:q.end]
	return q
}

// Comparison is a parameter that a query compares with a bare column, by = or IN.
type Comparison struct {
	Param, Column string
	// Tables are the tables that the column may belong to. They are guessed from the text, so some may not exist.
	Tables []TableName
}

// TableName has no quotes. Schema is empty unless the query gives one.
type TableName struct{ Schema, Name string }

// These are matched against a query's tokens, joined by spaces. Only plain names are recognized.
var (
	columnThenParam = regexp.MustCompile(`(?i)(?: (\w+) \.)? (\w+) (?:=|in \() : (\w+)\b`)
	paramThenColumn = regexp.MustCompile(` : (\w+) =(?: (\w+) \.)? (\w+)\b( [(.])?`)
	quotedName      = regexp.MustCompile("^[\"`\\[](\\w+)[\"`\\]]$")
	tableAtStart    = regexp.MustCompile(`(?i)^(?:(\w+) \. )?(\w+)(?: as)?(?: (\w+))?`)
)

// Comparisons returns the comparisons that the query's text shows, without asking a database. It may miss some.
func (q Query) Comparisons() (found []Comparison) {
	tokens := q.dialect.tokens(q.SQL)
	for i, token := range tokens {
		if tokens[i] = quotedName.ReplaceAllString(token, "$1"); strings.Contains(tokens[i], " ") {
			tokens[i] = "''" // a string's words are not SQL
		}
	}
	text := " " + strings.Join(tokens, " ")
	for _, m := range columnThenParam.FindAllStringSubmatch(text, -1) {
		table, column, param := m[1], m[2], m[3]
		found = append(found, Comparison{param, column, tablesCalled(tokens, table)})
	}
	for _, m := range paramThenColumn.FindAllStringSubmatch(text, -1) {
		param, table, column, next := m[1], m[2], m[3], m[4]
		if next == "" { // A name before a bracket or a dot is a function or a table, and no column.
			found = append(found, Comparison{param, column, tablesCalled(tokens, table)})
		}
	}
	return found
}

// tablesCalled returns the tables that have this name or alias or, if it is empty, all of them.
func tablesCalled(tokens []string, name string) (tables []TableName) {
	inFrom := false
	for i, token := range tokens {
		token = strings.ToLower(token)
		startsList := token == "from" || token == "join" || token == "update"
		inFrom = startsList || inFrom && !slices.Contains([]string{"select", "where", "set", "by"}, token)
		if !startsList && (token != "," || !inFrom) {
			continue
		}
		m := tableAtStart.FindStringSubmatch(strings.Join(tokens[i+1:min(i+6, len(tokens))], " "))
		if m == nil {
			continue
		}
		if schema, table, alias := m[1], m[2], m[3]; name == "" || strings.EqualFold(table, name) || strings.EqualFold(alias, name) {
			tables = append(tables, TableName{schema, table})
		}
	}
	return tables
}
