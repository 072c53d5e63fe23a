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

// reach tells which tables may have been changed by a write that was logged as a statement. Triggers, views and functions
// can lead such a write to tables that it does not name.
//
// MySQL logs the databases that the statement used, and every table in those counts. MariaDB does not. There the tables
// that the statement names count, and all tables if it names a view, a function or a table with a trigger.
type reach struct {
	server *server
	list   func() (*detours, error)

	// These keep the last result of list, until a statement in the log may have changed it.
	known    *detours
	failure  error
	listedAt time.Time
	// trustedUntil is where the log ended when the list was read. The list shows the server as of then, so it lacks
	// whatever a statement before that place has dropped, although earlier writes may have gone through it.
	trustedUntil logOffset
}

// relistPause keeps each statement from waiting for a list that fails.
const relistPause = 5 * time.Second

const statementCause = "a write was logged as a statement"

// of returns a test for the tables that the write may have changed, and the cause to log when their rules are cleared.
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

// outdatedBy takes DDL and its place in the log. It reports whether the DDL may have removed a trigger, view or
// function that an earlier write went through, and that the list therefore lacked.
func (r *reach) outdatedBy(sql string, at logOffset) bool {
	r.forget() // Even DDL before trustedUntil may have run after the names were read.
	return at.before(r.trustedUntil) && removes.MatchString(sql)
}

// detours are the tables with triggers, the views and the functions of a whole server.
type detours struct {
	names  []tableName
	logEnd logOffset // read after names
}

const (
	// sightQuery counts two privileges, without which detoursQuery would silently leave out what the user may not see.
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
