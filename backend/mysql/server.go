package mysql

import (
	"context"
	"fmt"
	"slices"
	"strings"

	protocol "github.com/go-mysql-org/go-mysql/mysql"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/feedtext"
)

// server is what MySQL or MariaDB says of itself.
type server struct {
	variables map[string]string
	mariaDB   bool
	account   string // the session's, quoted for GRANT
	encrypted bool   // the session has TLS
}

const variablesQuery = `SHOW GLOBAL VARIABLES WHERE variable_name IN ('version', 'log_bin', 'binlog_format', 'binlog_row_image',
	'server_id', 'server_uuid', 'hostname', 'port', 'lower_case_table_names', 'log_slave_updates', 'log_replica_updates', 'read_only', 'wsrep_on',
	'innodb_read_only', 'gtid_slave_pos', 'basedir', 'aurora_version', 'pxc_strict_mode')`

// readVariables returns a server without account and encrypted, which readServer adds.
func readVariables(ctx context.Context, s *session) (*server, error) {
	variables, err := s.pairs(ctx, variablesQuery)
	return &server{variables: variables, mariaDB: strings.Contains(variables["version"], "MariaDB")}, err
}

func readServer(ctx context.Context, s *session) (*server, error) {
	found, err := readVariables(ctx, s)
	if err != nil {
		return nil, err
	}
	status, err := s.pairs(ctx, "SHOW SESSION STATUS LIKE 'Ssl_cipher'")
	if err != nil {
		return nil, err
	}
	account, err := s.value(ctx, "SELECT CURRENT_USER()")
	at := max(strings.LastIndexByte(account, '@'), 0)
	found.encrypted = status["Ssl_cipher"] != ""
	found.account = quoteName(account[:at]) + "@" + quoteName(strings.TrimPrefix(account[at:], "@"))
	return found, err
}

// identityVariables tell one server from another. MariaDB has no UUID.
func (s *server) identityVariables() []string {
	if s.mariaDB {
		return []string{"server_id", "hostname", "port"}
	}
	return []string{"server_uuid"}
}

// identify tells which server the session is on.
func (s *session) identify(ctx context.Context) (backend.Server, error) {
	found, err := readVariables(ctx, s)
	return backend.Server{ID: found.identity(), ReadOnly: found.readOnly()}, err
}

// identifyAnother tells which server a new connection leads to.
func (s *session) identifyAnother(ctx context.Context) (backend.Server, error) {
	other, err := s.another(ctx)
	if err != nil {
		return backend.Server{}, err
	}
	defer other.close()
	return other.identify(ctx)
}

// readOnly also knows Aurora's readers, which have only innodb_read_only.
func (s *server) readOnly() bool {
	return s.variables["read_only"] != "OFF" || s.variables["innodb_read_only"] == "ON"
}

func (s *server) identity() string {
	var values []string
	for _, name := range s.identityVariables() {
		values = append(values, s.variables[name])
	}
	return feedtext.Hash(values...)
}

// fold spells the name of a database or table as the server compares it.
func (s *server) fold(name string) string {
	if s.variables["lower_case_table_names"] == "0" {
		return name
	}
	return strings.ToLower(name)
}

// logStatus is where the log ends, and which databases it takes.
type logStatus struct {
	end          logOffset
	only, except string // lists with commas
}

func (s *server) readLogStatus(ctx context.Context, conn *session) (logStatus, error) {
	sql := "SHOW MASTER STATUS"
	number, _, _ := strings.Cut(s.variables["version"], "-")
	if order, _ := protocol.CompareServerVersions(number, "8.2.0"); !s.mariaDB && order >= 0 {
		sql = "SHOW BINARY LOG STATUS"
	}
	rows, err := conn.query(ctx, sql)
	if err != nil {
		return logStatus{}, err
	}
	if len(rows) == 0 {
		return logStatus{}, fmt.Errorf("%s names no binary log", sql)
	}
	row := rows[0]
	return logStatus{end: parseOffset(row[0], row[1]), only: row[2], except: row[3]}, nil
}

func (s *server) logs(status logStatus, database string) bool {
	if status.only != "" {
		return slices.Contains(strings.Split(s.fold(status.only), ","), database)
	}
	return status.except == "" || !slices.Contains(strings.Split(s.fold(status.except), ","), database)
}
