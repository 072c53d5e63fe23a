package mysql

import (
	"regexp"
	"strings"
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

var (
	// preamble is spaces, comments, and the opening of a comment that the server executes.
	preamble = regexp.MustCompile(`^(?s:\s|/\*M?!\d*|/\*.*?\*/|(?:#|--\s)[^\n]*\n)*`)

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
	plainName     = regexp.MustCompile(`^[\w$-]+$`)
	wordSyntax    = regexp.MustCompile(`^\w`)
)

func opening(syntax string) *regexp.Regexp { return regexp.MustCompile(`(?is)^(?:` + syntax + `)`) }

// classify also returns what follows the words that it went by, which is the ID in an XA statement.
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
	inDatabase := strings.EqualFold(database, name.database) || mentions(sql, name.database)
	return inDatabase && mentions(sql, name.table) || mentions(sql, name.database) && dropsDatabase.MatchString(sql)
}

// mentions takes SQL in lower case. That is in the client's character set, so an unusual name may be spelled in any way.
func mentions(sql, name string) bool {
	if !plainName.MatchString(name) {
		return true
	}
	for name = strings.ToLower(name); ; {
		before, after, found := strings.Cut(sql, name)
		if !found {
			return false
		}
		// A digit before it may end the version of an executed comment.
		if !wordSyntax.MatchString(after) && strings.TrimRight(before, "_abcdefghijklmnopqrstuvwxyz") == before {
			return true
		}
		sql = sql[len(before)+1:]
	}
}
