package testenv

import (
	"cmp"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"syscall"
	"testing"

	_ "github.com/go-sql-driver/mysql" // registers the driver
)

var sharedMariaDB shared[*MariaDB]

// mysqlServer is the path of a mysqld that stands in for MariaDB, or empty.
var mysqlServer = os.Getenv("CACHEPROXY_MYSQL_SERVER")

// BinlogArgs turn on a binary log of rows, and change nothing else.
var BinlogArgs = []string{"--log-bin=binlog", "--binlog-format=ROW"}

// IsMySQL reports whether this package starts MySQL wherever it is asked for MariaDB.
func IsMySQL() bool { return mysqlServer != "" }

// MariaDB is a running MariaDB. The embedded Database is an empty one named "test".
type MariaDB struct {
	*Database
	Socket string // the path of its Unix socket

	server   *server
	password string
}

// StartMariaDB starts a MariaDB with further arguments, such as "--wait-timeout=1".
func StartMariaDB(extraArgs ...string) (*MariaDB, error) {
	s, err := newServer(cmp.Or(mysqlServer, "mariadbd"))
	if err != nil {
		return nil, err
	}
	m := &MariaDB{Socket: s.path("mariadb.sock"), server: s, password: rand.Text()}
	if err := m.boot(extraArgs); err != nil {
		return nil, errors.Join(err, s.close())
	}
	return m, nil
}

func (m *MariaDB) boot(extraArgs []string) error {
	s := m.server
	storage := []string{
		"--no-defaults", "--datadir=" + s.path("data"), "--tmpdir=" + s.dir, "--skip-name-resolve",
		"--innodb-flush-log-at-trx-commit=0",
	}
	installer, installFlag := "mariadb-install-db", "--skip-test-db"
	if IsMySQL() {
		installer, installFlag = mysqlServer, "--initialize-insecure"
		storage = append(storage, "--innodb-redo-log-capacity=8M", "--innodb-flush-method=nosync", "--sync-binlog=0",
			"--skip-auto-generate-certs", "--loose-mysqlx=off")
	} else {
		storage = append(storage, "--innodb-log-file-size=8M", "--debug-no-sync")
	}
	s.ping = func() error { return pingSQL(m.open("test")) }
	s.args = func() []string {
		return slices.Concat(storage, []string{
			"--bind-address=127.0.0.1", "--port=" + strconv.Itoa(s.port.Number), "--socket=" + m.Socket,
			"--init-file=" + s.path("init.sql"), "--character-set-server=utf8mb4", "--max-connections=500",
			"--default-time-zone=+00:00",
		}, extraArgs)
	}
	initSQL := "CREATE DATABASE IF NOT EXISTS test;\n" +
		"CREATE USER IF NOT EXISTS 'test'@'%' IDENTIFIED BY '" + m.password + "';\n" +
		"GRANT ALL ON *.* TO 'test'@'%' WITH GRANT OPTION;\n"
	if err := errors.Join(s.dropRoot(), s.writeFile("init.sql", initSQL)); err != nil {
		return err
	}
	err := s.initialize(installer, append(slices.Clone(storage), installFlag)...)
	if err != nil {
		return err
	}
	if err := s.startOnFreePort(); err != nil {
		return err
	}
	m.Database, err = m.open("test")
	return err
}

// NewMariaDBServer starts a MariaDB of the test's own, with further arguments.
func NewMariaDBServer(t testing.TB, extraArgs ...string) *MariaDB {
	t.Helper()
	m, err := StartMariaDB(extraArgs...)
	must(t, err)
	cleanUp(t, m.Close)
	return m
}

// NewMariaDB creates a database on the MariaDB that the test binary shares.
func NewMariaDB(t testing.TB) *Database {
	t.Helper()
	return sharedMariaDB.get(t, StartMariaDB).NewDatabase(t)
}

// NewDatabase creates one more database on the server.
func (m *MariaDB) NewDatabase(t testing.TB) *Database {
	t.Helper()
	name := uniqueName("test")
	m.Exec(t, "CREATE DATABASE "+name)
	d, err := m.open(name)
	must(t, err)
	cleanUp(t, d.Close)
	return d
}

// Stop shuts the server down in good order.
func (m *MariaDB) Stop() { m.server.stop(syscall.SIGTERM) }

// Kill ends the server as a crash would.
func (m *MariaDB) Kill() { m.server.stop(m.server.killSignal) }

// Start runs the server again on the same port and data, with further arguments for this run.
func (m *MariaDB) Start(t testing.TB, extraArgs ...string) {
	t.Helper()
	args := m.server.args
	defer func() { m.server.args = args }()
	m.server.args = func() []string { return append(args(), extraArgs...) }
	must(t, m.server.start())
}

// Close stops the server and removes its files.
func (m *MariaDB) Close() error { return errors.Join(m.Database.Close(), m.server.close()) }

func (m *MariaDB) open(name string) (*Database, error) {
	addr := m.server.port.Addr
	pool, err := sql.Open("mysql", fmt.Sprintf("test:%s@tcp(%s)/%s?multiStatements=true", m.password, addr, name))
	return &Database{URL: fmt.Sprintf("mysql://test:%s@%s/%s", m.password, addr, name), Addr: addr, DB: pool}, err
}
