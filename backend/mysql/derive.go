package mysql

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/derive"
	"github.com/cacheproxy/cacheproxy/backend/internal/feedtext"
	"github.com/cacheproxy/cacheproxy/policy"
)

// definitions keeps what Derive has read of tables and views. Its session is not the follower's, which holds a lock.
type definitions struct {
	conn   *session // nil until needed
	server *server
	tables map[tableName]*table
}

func (d *definitions) close() {
	if d.conn != nil {
		d.conn.close()
		d.conn = nil
	}
}

// Derive implements [backend.Deriver]. While no definition changes, it costs one round trip, plus two for each table and one for each view.
func (f *feed) Derive(ctx context.Context, query policy.Query, params []backend.Param) (_ backend.Derivation, err error) {
	d := &f.definitions
	reused := d.conn != nil
	if !reused {
		if d.conn, err = openSession(ctx, f.source.URL, f.source.Timeout); err != nil {
			return backend.Derivation{}, err
		}
		d.server, err = readServer(ctx, d.conn)
	}
	var derived backend.Derivation
	if err == nil {
		derived, err = (&reading{definitions: d, ctx: ctx, current: map[tableName]*table{}}).derive(query, params)
	}
	if err != nil && !errors.Is(err, backend.ErrRejected) {
		d.close() // the server may have ended an idle session
		if reused && !errors.Is(err, errLocked) {
			return f.Derive(ctx, query, params)
		}
	}
	return derived, err
}

// reading is one call of Derive. It looks at each definition once.
type reading struct {
	*definitions
	ctx     context.Context
	current map[tableName]*table
	version []string
	views   []string
}

func (r *reading) derive(query policy.Query, params []backend.Param) (d backend.Derivation, _ error) {
	settings, err := r.conn.query(r.ctx, "SELECT @@GLOBAL.sql_mode, @@GLOBAL.init_connect")
	if err != nil {
		return d, err
	}
	sqlMode, initConnect := settings[0][0], settings[0][1]
	b := &builder{reading: r, tables: map[*table]*derive.Table{}, primaryKeys: map[*derive.Table][]int{}}
	if strings.Contains(strings.ToLower(initConnect), "sql_mode") {
		b.doubt("init_connect sets sql_mode, by which it is read")
	}
	model := b.statement(query, params, sqlMode)
	if b.err != nil {
		return d, b.err
	}
	if b.doubted == "" {
		d = derive.Derive(model, params)
		d.Unseen = b.unseen
	} else {
		var tables []string
		if err = r.mistakeIn(query); err == nil {
			tables, err = r.tablesOf(query.SQL, r.conn.config.DBName, map[tableName]bool{})
		}
		derive.Cover(&d, tables, "the query is not understood, as "+b.doubted)
		d.Unseen = []string{"any function that the query calls, since the query is not understood"}
	}
	d.Version, d.Views = feedtext.Hash(r.version...), r.views
	return d, err
}

// mistakeIn has the server check a query that the parser here does not understand, and returns an error if it is wrong.
// Nothing else would, since the query of a cache-aside rule is never run.
//
// EXPLAIN also needs the right to read every table behind the query's views. So if it passes, tablesOf can find them all.
func (r *reading) mistakeIn(query policy.Query) (mistake error) {
	sql, _ := query.Bind(func(int, string) string { return "?" })
	for _, step := range []string{
		fmt.Sprintf("SET sql_mode = @@GLOBAL.sql_mode, @query = _utf8mb4 X'%x'", "EXPLAIN "+sql), "PREPARE query FROM @query", "SET sql_mode = ''",
	} {
		_, err := r.conn.query(r.ctx, step)
		switch number := errorNumber(err); {
		case number == errViewHidesTables:
			mistake = backend.Reject(fmt.Errorf("the user may not see what the query's views read: grant %s SHOW VIEW on them, and SELECT on their tables", r.server.account))
		case slices.Contains([]uint16{errParse, errNoTable, errNoColumn, errTableDenied}, number):
			mistake = backend.Reject(err)
		case err != nil && (number == 0 || strings.HasPrefix(step, "SET")):
			return err
		}
	}
	return mistake
}

// tablesOf is for SQL that is not understood. It returns each table whose name is a word in the SQL,
// and does the same for the definition of each view whose name is.
func (r *reading) tablesOf(sql, database string, seen map[tableName]bool) (tables []string, _ error) {
	names, err := r.tablesMentioned(strings.ToLower(sql), database)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		if seen[name] {
			continue
		}
		seen[name] = true
		t, err := r.table(name)
		if err == nil {
			err = r.refusal(t)
		}
		var found []string
		switch {
		case err != nil:
		case t.isView:
			found, err = r.tablesOf(t.created, name.database, seen)
		case t.engine() != constantEngine:
			found = []string{r.entryName(name)}
		}
		if err != nil {
			return nil, err
		}
		tables = append(tables, found...)
	}
	return tables, nil
}

func (r *reading) tablesMentioned(sql, database string) (names []tableName, _ error) {
	databases, err := r.conn.query(r.ctx, "SHOW DATABASES")
	if err != nil {
		return nil, err
	}
	for _, in := range databases {
		if !strings.EqualFold(in[0], database) && !mentions(sql, in[0], anywhere) {
			continue
		}
		rows, err := r.conn.query(r.ctx, "SHOW TABLES FROM "+quoteName(in[0]))
		if err != nil && errorNumber(err) != errDatabaseDenied && errorNumber(err) != errNoDatabase {
			return nil, err
		}
		for _, row := range rows {
			if name := (tableName{r.server.fold(in[0]), r.server.fold(row[0])}); mayName(sql, database, name) {
				names = append(names, name)
			}
		}
	}
	return names, nil
}

var errLocked = errors.New("is locked, so its definition cannot be read")

// table returns a table or view as it is now. For a locked table it returns the last definition, since no query can read the table either.
func (r *reading) table(name tableName) (t *table, err error) {
	if t = r.current[name]; t != nil {
		return t, nil
	}
	if slices.Contains([]string{"information_schema", "performance_schema", "mysql", "sys"}, strings.ToLower(name.database)) {
		return nil, backend.Reject(fmt.Errorf("%s is the server's own, and the binary log lacks its changes", name))
	}
	if t = r.tables[name]; t == nil || r.changed(t) {
		if t, err = readTable(r.ctx, r.conn, r.server, name); errorNumber(err) == errInvalidView {
			return nil, backend.Reject(err)
		} else if err != nil {
			return nil, err
		} else if t.locked {
			return nil, fmt.Errorf("%s %w", name, errLocked)
		}
		r.tables[name] = t
	}
	r.current[name] = t
	if t.columns != nil {
		r.version = append(r.version, name.String(), t.created)
	}
	if t.isView {
		r.views = append(r.views, r.entryName(name))
	}
	return t, nil
}

func (r *reading) changed(t *table) bool {
	if t.columns == nil {
		return true
	}
	if !t.isView && isLocked(r.ctx, r.conn, t.name) { // Opening a view may run its query.
		return false
	}
	created, err := r.conn.query(r.ctx, "SHOW CREATE TABLE "+t.name.String())
	return errorNumber(err) != errLockTimeout && (err != nil || withoutCounter(created[0][1]) != t.created)
}

var (
	engineSyntax = regexp.MustCompile(`\n\)[^\n]* ENGINE=(\w+)`)
	// The rows of other engines, such as FEDERATED and MERGE, change with no event in the log that names the table.
	loggedEngines = strings.Fields("innodb myisam aria memory rocksdb tokudb archive csv ndbcluster")
)

// constantEngine is that of MariaDB's tables such as seq_1_to_10.
const constantEngine = "sequence"

func (t *table) engine() string {
	if match := engineSyntax.FindStringSubmatch(t.created); match != nil {
		return strings.ToLower(match[1])
	}
	return ""
}

// refusal says why a query that reads t cannot be followed.
func (r *reading) refusal(t *table) error {
	switch {
	case t.name.database == "":
		return backend.Reject(t.name.errNoDatabase())
	case t.denied:
		return backend.Reject(feedtext.Advise(fmt.Sprintf("the user may not see the definition of %s", t.name),
			fmt.Sprintf("GRANT SELECT, SHOW VIEW ON %s TO %s", t.name, r.server.account)))
	case t.columns == nil:
		return backend.Reject(fmt.Errorf("table %s does not exist", t.name))
	case !t.isView && t.engine() != constantEngine && !slices.Contains(loggedEngines, t.engine()):
		return backend.Reject(fmt.Errorf("%s has the engine %s, whose changes the binary log may lack", t.name, t.engine()))
	}
	return nil
}

var bareName = regexp.MustCompile(`^[\pL_][\pL\d_$]*$`)

// entryName spells a table as invalidate_on does.
func (r *reading) entryName(name tableName) string {
	return r.spell(name, func(part string) string {
		if bareName.MatchString(part) {
			return part
		}
		return `"` + strings.ReplaceAll(part, `"`, `""`) + `"`
	})
}

func (r *reading) spell(name tableName, quote func(string) string) string {
	if name.database == r.server.fold(r.conn.config.DBName) {
		return quote(name.table)
	}
	return quote(name.database) + "." + quote(name.table)
}
