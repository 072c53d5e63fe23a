package mysql

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/go-mysql-org/go-mysql/replication"

	"github.com/cacheproxy/cacheproxy/backend/internal/feedtext"
)

// reach tells which tables a write may have changed that was logged as a statement.
// Triggers, views and functions can lead it to tables that it does not name.
type reach struct {
	server *server
	list   func() (*detours, error)

	// What list gave, until a statement may have changed that.
	known    *detours
	failure  error
	listedAt time.Time
	// trustedUntil is where the log ended at the last list. A definition before it is newer than the writes that the list was used for.
	trustedUntil logOffset
}

// relistPause keeps each statement from waiting for a list that fails.
const relistPause = 5 * time.Second

const statementCause = "a write was logged as a statement"

// of also returns the cause to give for the tables that the write reaches.
func (r *reach) of(event *replication.QueryEvent) (reaches func(tableName) bool, cause string) {
	everything := func(tableName) bool { return true }
	if !r.server.mariaDB {
		databases, told := accessedDatabases(event.StatusVars)
		if !told {
			return everything, statementCause
		}
		return func(name tableName) bool {
			return slices.ContainsFunc(databases, func(database string) bool { return strings.EqualFold(database, name.database) })
		}, statementCause + ", and used the table's database"
	}
	if r.known == nil && (r.failure == nil || time.Since(r.listedAt) > relistPause) {
		r.known, r.failure = r.list()
		r.listedAt = time.Now()
	}
	if r.failure != nil {
		return everything, statementCause + ", and " + r.failure.Error()
	}
	r.trustedUntil = r.known.logEnd
	sql := strings.ToLower(string(event.Query))
	named := func(name tableName) bool { return mayName(sql, string(event.Schema), name) }
	if i := slices.IndexFunc(r.known.names, named); i >= 0 {
		return everything, statementCause + ", and may have gone through a trigger, view or function: " + r.known.names[i].String()
	}
	return named, statementCause + ", and names the table"
}

func (r *reach) forget() { r.known, r.failure = nil, nil }

var removes = regexp.MustCompile(`(?i)\b(DROP|RENAME|REPLACE)\b`)

// outdatedBy takes a definition and its place. It reports whether that may have removed something which an earlier write went through.
func (r *reach) outdatedBy(sql string, at logOffset) bool {
	r.forget() // One before trustedUntil may still have come after the names were read.
	return at.before(r.trustedUntil) && removes.MatchString(sql)
}

// detours are the tables with triggers, the views and the functions of a whole server.
type detours struct {
	names  []tableName
	logEnd logOffset // read after names
}

const (
	// Without these, the lists would silently lack what the user may not see.
	sightQuery = `SELECT COUNT(DISTINCT privilege_type) FROM information_schema.user_privileges
WHERE privilege_type IN ('SELECT', 'TRIGGER') AND REPLACE(grantee, "'", '') = CURRENT_USER()`

	detoursQuery = `SELECT event_object_schema, event_object_table FROM information_schema.triggers
UNION ALL SELECT table_schema, table_name FROM information_schema.views
UNION ALL SELECT routine_schema, routine_name FROM information_schema.routines WHERE routine_type <> 'PROCEDURE'`
)

// readDetours has a session of its own, since a query that times out ends its session.
func readDetours(ctx context.Context, control *session, s *server) (*detours, error) {
	failed := errors.New("the server's triggers, views and functions could not be listed")
	conn, err := control.another(ctx)
	if err != nil {
		return nil, failed
	}
	defer conn.close()
	if other, err := conn.identify(ctx); err != nil || other.ID != s.identity() {
		return nil, failed
	}
	if privileges, err := conn.value(ctx, sightQuery); err != nil {
		return nil, failed
	} else if privileges != "2" {
		return nil, feedtext.Advise("the user may not see where triggers, views and functions lead", "GRANT SELECT, TRIGGER ON *.* TO "+s.account)
	}
	rows, err := conn.query(ctx, detoursQuery)
	if err != nil {
		return nil, failed
	}
	// What is locked is left out, with only a warning.
	if warnings, err := conn.value(ctx, "SELECT @@warning_count"); err != nil || warnings != "0" {
		return nil, failed
	}
	status, err := s.readLogStatus(ctx, conn)
	if err != nil {
		return nil, failed
	}
	found := &detours{logEnd: status.end}
	for _, row := range rows {
		found.names = append(found.names, tableName{row[0], row[1]})
	}
	return found, nil
}
