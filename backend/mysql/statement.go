package mysql

import (
	"regexp"
	"strings"
	"unicode/utf8"
)

// statementKind is what a statement in the log means to the feed.
type statementKind int

const (
	// unknownWrite may have changed any table, through views, triggers and functions.
	unknownWrite statementKind = iota
	harmless
	definition // changes only tables that it names
	begin
	end
	xaEnd
	xaCommit
	xaRollback
)

const (
	commentSyntax = `/\*.*?\*/|(?:#|--\s)[^\n]*\n`
	quotedSyntax  = `'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"`
)

var (
	// preamble is spaces, comments, the ends of a comment that the server executes, and MariaDB's settings for one statement.
	preamble = regexp.MustCompile(`^(?is:\s|/\*M?!\d*|\*/|` + commentSyntax + `|SET\s+STATEMENT\s(?:` + commentSyntax + `|` + quotedSyntax + `|[^'"])*?\bFOR\b)*`)

	// The first that matches applies.
	statementKinds = []struct {
		syntax *regexp.Regexp
		kind   statementKind
	}{
		{opening(`BEGIN$|XA START\b`), begin},
		{opening(`(COMMIT|ROLLBACK)$`), end},
		{opening(`XA END `), xaEnd},
		{opening(`XA COMMIT `), xaCommit},
		{opening(`XA ROLLBACK `), xaRollback},
		{opening(`(SAVEPOINT|ROLLBACK TO|RELEASE|GRANT|REVOKE|FLUSH|ANALYZE|OPTIMIZE|SET\s+(PASSWORD|DEFAULT\s+ROLE))\b`), harmless},
		{opening(`(INSERT\s+INTO|DELETE\s+FROM)\s+mysql\.rds_`), harmless}, // RDS logs its own bookkeeping as statements
		{opening(`CREATE\s+(OR\s+REPLACE\s+)?(TEMPORARY\s+)?TABLE\b.*\bSELECT\b`), unknownWrite},
		{opening(`(CREATE|ALTER|DROP|RENAME|TRUNCATE|REPAIR)\b`), definition},
	}
	dropsDatabase = regexp.MustCompile(`(?is)\b(DROP|REPLACE)\b.*\b(DATABASE|SCHEMA)\b`)
	plainName     = regexp.MustCompile(`^[\w$ -]+$`)
	wordSyntax    = regexp.MustCompile(`^\w`)
	// qualifier ends the text before a name that has its database with it.
	qualifier = regexp.MustCompile("([\\w$]+)[`\"]?\\.[`\"]?$")
)

func opening(syntax string) *regexp.Regexp { return regexp.MustCompile(`(?is)^(?:` + syntax + `)`) }

// classify returns a statement's kind, and the text after its opening keywords. In an XA statement, that text is the ID.
func classify(sql string) (_ statementKind, rest string) {
	sql = sql[len(preamble.FindString(sql)):]
	for _, k := range statementKinds {
		if match := k.syntax.FindString(sql); match != "" {
			return k.kind, sql[len(match):]
		}
	}
	return unknownWrite, ""
}

// mayDefine reports whether a definition, run in a database, may concern a table. It errs towards yes.
func mayDefine(sql, database string, name tableName) bool {
	sql = strings.ToLower(sql)
	return mayName(sql, database, name) || mentions(sql, name.database, anywhere) && dropsDatabase.MatchString(sql)
}

// mayName reports whether SQL in lower case, run in a database, may name a table or the like. It errs towards yes.
func mayName(sql, database string, name tableName) bool {
	own := strings.ToLower(name.database)
	// notElsewhere is false only if the text before the name surely qualifies it by another database. What looks like another
	// database may be the last word of an unusual name, or our name after the version of an executed comment: /*!50000shop.users.
	notElsewhere := func(before string) bool {
		other := qualifier.FindStringSubmatch(before[max(0, len(before)-maxNameLength):])
		return other == nil || !plainName.MatchString(own) || strings.HasSuffix(own, other[1]) && !isWord(own) ||
			strings.HasSuffix(other[1], own) && strings.Trim(strings.TrimSuffix(other[1], own), "0123456789") == ""
	}
	return (strings.EqualFold(database, name.database) || mentions(sql, name.database, anywhere)) && mentions(sql, name.table, notElsewhere)
}

// maxNameLength has room for a database's name, its quotes and a dot.
const maxNameLength = 80

func isWord(name string) bool { return !strings.ContainsAny(name, " -") }

func anywhere(string) bool { return true }

// mentions reports whether SQL in lower case has the name as a word, at a place where counts accepts the text before it.
// The SQL is in the client's character set, so an unusual name may be spelled in any way, and is taken as mentioned.
func mentions(sql, name string, counts func(before string) bool) bool {
	if !isASCII(name) {
		return !isASCII(sql)
	}
	if !plainName.MatchString(name) {
		return true
	}
	name = strings.ToLower(name)
	for at := 0; ; at++ {
		i := strings.Index(sql[at:], name)
		if i < 0 {
			return false
		}
		at += i
		// A digit before it may end the version of an executed comment.
		startsWord := at == 0 || strings.IndexByte("_abcdefghijklmnopqrstuvwxyz", sql[at-1]) < 0
		if startsWord && !wordSyntax.MatchString(sql[at+len(name):]) && counts(sql[:at]) {
			return true
		}
	}
}

func isASCII(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r >= utf8.RuneSelf })
}
