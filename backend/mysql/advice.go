package mysql

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/backend/internal/feedtext"
)

// report is the state of a feed's server and tables. Each error has one problem to a line.
type report struct {
	server  *server
	status  logStatus
	catalog *catalog // read after status, so the definitions are no older than the log's end

	replicatesUnlogged bool

	fatal    error    // the log cannot be read, or lacks changes
	unfit    error    // the feed would not do what the rules say
	warnings []string // the feed will outdate more than it should
}

func (f *feed) examine(ctx context.Context) (_ *report, err error) {
	r := new(report)
	if r.server, err = readServer(ctx, f.conn); err != nil {
		return nil, err
	}
	if r.replicatesUnlogged, err = r.server.replicatesUnlogged(ctx, f.conn); err != nil {
		return nil, err
	}
	r.checkSettings()
	if err := r.checkLock(ctx, f.conn); err != nil {
		return nil, err
	}
	if err := r.checkPrivileges(ctx, f.conn); err != nil {
		return nil, err
	}
	if r.catalog, err = readCatalog(ctx, f.conn, r.server, f.triggers, nil); err != nil {
		return nil, err
	}
	for _, t := range r.catalog.order {
		r.checkTable(t)
	}
	return r, nil
}

// onRDS reports whether the server is on RDS or Aurora. Neither has an option file, or allows SET GLOBAL.
func (s *server) onRDS() bool {
	return strings.HasPrefix(s.variables["basedir"], "/rdsdbbin/") || s.onAurora()
}

func (s *server) onAurora() bool { return s.variables["aurora_version"] != "" }

// settingsPlace is where settings are kept across restarts.
func (s *server) settingsPlace() string {
	switch {
	case s.onAurora():
		return "the cluster's parameter group"
	case s.onRDS():
		return "the parameter group"
	}
	return "the server's option file"
}

func (r *report) checkSettings() {
	v, place := r.server.variables, r.server.settingsPlace()
	set := func(effect, name, value string) error {
		problem := fmt.Sprintf("%s is %s, %s", name, v[name], effect)
		switch {
		case r.server.onRDS():
			return fmt.Errorf("%s: set %s = %s in %s, and reconnect the writers", problem, name, value, place)
		case r.server.mariaDB:
			return feedtext.Advise(problem+"; change it in "+place+" too, and reconnect the writers", "SET GLOBAL "+name+" = '"+value+"'")
		}
		return feedtext.Advise(problem+"; after changing it, reconnect the writers", "SET PERSIST "+name+" = '"+value+"'")
	}
	switch {
	case v["log_bin"] == "ON":
	case r.server.onAurora():
		r.fatal = fmt.Errorf("the binary log is off: set binlog_format = ROW in %s, and reboot the writer", place)
	case r.server.onRDS():
		r.fatal = fmt.Errorf("the binary log is off: turn on automated backups, and set binlog_format = ROW in %s", place)
	default:
		r.fatal = fmt.Errorf("the binary log is off: put log_bin in %s, and restart it", place)
	}
	if r.replicatesUnlogged || (r.server.readOnly() || v["wsrep_on"] == "ON") && !r.server.logsReplicated() {
		name := "log_replica_updates"
		if r.server.mariaDB {
			name = "log_slave_updates"
		}
		r.fatal = errors.Join(r.fatal, errors.New("the server does not log what it replicates: "+
			"name a source whose url leads to the primary, or put "+name+" in "+place+", and restart it"))
	}
	if v["binlog_format"] != "ROW" {
		r.unfit = set("so any write may clear every rule", "binlog_format", "ROW")
	}
	if v["binlog_row_image"] != "FULL" {
		const effect = "so the log lacks old values: a key that needs them gives way to clearing its rule, and a column of columns counts as changed whenever it is set"
		r.warnings = append(r.warnings, set(effect, "binlog_row_image", "FULL").Error())
	}
}

// checkLock tries a lock of the kind that elects the follower, which some clusters forbid.
func (r *report) checkLock(ctx context.Context, conn *session) error {
	const name = "CONCAT('cacheproxy_check_', CONNECTION_ID())"
	_, err := conn.query(ctx, "SELECT GET_LOCK("+name+", 0), RELEASE_LOCK("+name+")")
	if errorNumber(err) == 0 {
		return err
	}
	problem := fmt.Sprintf("the server refuses GET_LOCK, by which the proxies elect a follower (%v)", err)
	refusal := errors.New(problem + ": name a source whose url leads to a replica outside the cluster")
	if r.server.variables["pxc_strict_mode"] == "ENFORCING" {
		refusal = feedtext.Advise(problem+"; on the node that the url leads to", "SET PERSIST pxc_strict_mode = 'PERMISSIVE'")
	}
	r.fatal = errors.Join(r.fatal, refusal)
	return nil
}

// checkPrivileges tries what the feed will do, since privileges may come through roles, and have several names.
func (r *report) checkPrivileges(ctx context.Context, conn *session) error {
	denied := func(err error) bool {
		return slices.Contains([]uint16{errNeedsPrivilege, errAccessDenied}, errorNumber(err))
	}
	// Without PROCESS, the list of sessions would silently lack those of other users.
	_, err := conn.query(ctx, "SELECT COUNT(*) FROM information_schema.innodb_trx")
	if err == nil && r.server.variables["log_bin"] == "ON" {
		r.status, err = r.server.readLogStatus(ctx, conn)
	}
	if err == nil && r.status.end.file != "" {
		var d *dump
		if d, err = openDump(ctx, conn, r.server, r.status.end, 0); err == nil {
			d.close()
		}
	}
	if denied(err) {
		r.fatal = errors.Join(r.fatal, feedtext.Advise("the user may not read the binary log, or see when its commits end",
			"GRANT REPLICATION SLAVE, REPLICATION CLIENT, PROCESS ON *.* TO "+r.server.account))
		return nil
	}
	return err
}

func (r *report) checkTable(t *table) {
	unfit := func(format string, args ...any) { r.unfit = errors.Join(r.unfit, fmt.Errorf(format, args...)) }
	switch {
	case t.name.database == "":
		unfit("%w", t.name.errNoDatabase())
	case t.denied:
		r.fatal = errors.Join(r.fatal, feedtext.Advise(fmt.Sprintf("the user may not see the columns and foreign keys of %s", t.name),
			fmt.Sprintf("GRANT SELECT ON %s TO %s", t.name, r.server.account)))
	case t.locked:
		r.warnings = append(r.warnings, fmt.Sprintf("%s is locked, so it is not checked, and each change clears its rules until it can be read", t.name))
	case t.columns == nil:
		unfit("table %s does not exist", t.name)
	case t.isView:
		unfit("%s is a view: name the tables that it reads", t.name)
	case !r.server.logs(r.status, t.name.database):
		r.fatal = errors.Join(r.fatal, fmt.Errorf("the binary log leaves out %s: change binlog_do_db or binlog_ignore_db in %s, and restart it",
			t.name, r.server.settingsPlace()))
	default:
		for _, reader := range t.readers {
			r.checkColumns(t, reader)
		}
	}
}

func (r *report) checkColumns(t *table, reader rowReader) {
	for _, name := range reader.RowColumns() {
		i, found := reader.indexes[name]
		if !found {
			r.unfit = errors.Join(r.unfit, fmt.Errorf("line %d: table %s has no column %q", reader.Line, t.name, name))
		} else if slices.Contains(reader.KeyColumns(), name) && !t.columns[i].printable() {
			r.warnings = append(r.warnings, fmt.Sprintf("line %d: no key can be made of the %s column %q, so each change clears the rule: "+
				"use a generated column that holds it as utf8mb4 text", reader.Line, t.columns[i].typeName, name))
		}
	}
}
