package testenv

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"database/sql"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	_ "github.com/jackc/pgx/v5/stdlib" // registers the driver
)

var postgresSettings = []string{
	"listen_addresses=127.0.0.1", "unix_socket_directories=", "max_connections=500", "timezone=UTC",
	"fsync=off", "full_page_writes=off", "dynamic_shared_memory_type=mmap",
	"wal_level=logical", "max_slot_wal_keep_size=2GB", "max_replication_slots=64", "max_wal_senders=64",
}

var sharedPostgres shared[*Postgres]

// Postgres is a running PostgreSQL, ready for logical replication. The embedded Database is the
// one that every server has, "postgres".
type Postgres struct {
	*Database

	server   *server
	password string
}

// postgresProgram is in the folder CACHEPROXY_POSTGRES_BIN, if that is set.
func postgresProgram(name string) string {
	return filepath.Join(os.Getenv("CACHEPROXY_POSTGRES_BIN"), name)
}

// StartPostgres starts a PostgreSQL with further settings, such as "wal_level=replica".
func StartPostgres(settings ...string) (*Postgres, error) {
	s, err := newServer(postgresProgram("postgres"))
	if err != nil {
		return nil, err
	}
	p := &Postgres{server: s, password: rand.Text()}
	s.killSignal = syscall.SIGQUIT // SIGKILL would leave its children and shared memory behind
	s.ping = func() error { return pingSQL(p.open("postgres")) }
	s.args = func() []string {
		args := []string{"-D", s.path("data"), "-p", strconv.Itoa(s.port.Number)}
		for _, group := range [][]string{postgresSettings, settings} {
			for _, setting := range group {
				args = append(args, "-c", setting)
			}
		}
		return args
	}
	if err := p.boot(); err != nil {
		return nil, errors.Join(err, s.close())
	}
	return p, nil
}

func (p *Postgres) boot() error {
	s := p.server
	if err := errors.Join(s.dropRoot(), s.writeFile("password", scramSecret(p.password))); err != nil {
		return err
	}
	err := s.initialize(postgresProgram("initdb"), "--pgdata=data", "--username=postgres", "--pwfile=password",
		"--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync")
	if err != nil {
		return err
	}
	if err := s.startOnFreePort(); err != nil {
		return err
	}
	p.Database, err = p.open("postgres")
	return err
}

// scramSecret returns a password as PostgreSQL stores it (RFC 5803), but hashed in one round.
// The usual 4,096 rounds are most of what a connection costs under the race detector.
func scramSecret(password string) string {
	sign := func(key []byte, text string) []byte {
		mac := hmac.New(sha256.New, key)
		mac.Write([]byte(text))
		return mac.Sum(nil)
	}
	salt, encode := rand.Text(), base64.StdEncoding.EncodeToString
	salted := sign([]byte(password), salt+"\x00\x00\x00\x01") // the first round of PBKDF2
	storedKey := sha256.Sum256(sign(salted, "Client Key"))
	return fmt.Sprintf("SCRAM-SHA-256$1:%s$%s:%s", encode([]byte(salt)), encode(storedKey[:]), encode(sign(salted, "Server Key")))
}

// NewPostgresServer starts a PostgreSQL of the test's own, which it may stop or reconfigure.
func NewPostgresServer(t testing.TB, settings ...string) *Postgres {
	t.Helper()
	p, err := StartPostgres(settings...)
	must(t, err)
	cleanUp(t, p.Close)
	return p
}

// NewPostgres creates a database on the PostgreSQL that the test binary shares. When the test
// ends, the database is dropped with its replication slots.
func NewPostgres(t testing.TB) *Database {
	t.Helper()
	return NewPostgresWith(t, "")
}

// NewPostgresWith is NewPostgres with options of CREATE DATABASE, such as an encoding.
func NewPostgresWith(t testing.TB, options string) *Database {
	t.Helper()
	p := sharedPostgres.get(t, StartPostgres)
	name := uniqueName("test")
	// The default strategy writes the whole copy to the WAL, which every other test's feed then reads.
	p.Exec(t, "CREATE DATABASE "+name+" STRATEGY FILE_COPY "+options)
	d, err := p.open(name)
	must(t, err)
	cleanUp(t, func() error {
		err := d.Close()
		// An active slot prevents the drop even by force, and lets go a moment after it is told to.
		var dropErr error
		poll(func() bool {
			_, dropErr = p.DB.Exec("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE database = $1", name)
			if dropErr == nil {
				_, dropErr = p.DB.Exec("DROP DATABASE " + name + " WITH (FORCE)")
			}
			return dropErr == nil
		})
		return errors.Join(err, dropErr)
	})
	return d
}

// Stop ends the server and all its sessions at once, as a crash would. Commits survive.
func (p *Postgres) Stop() { p.server.stop(p.server.killSignal) }

// Start runs the server again after Stop, on the same port and data, and waits until DB works.
// It panics if PostgreSQL does not start, since no scenario can go on from there.
func (p *Postgres) Start() {
	if err := p.server.start(); err != nil {
		panic(err)
	}
	// The pool's idle connections died with the server.
	p.DB.SetMaxIdleConns(0)
	p.DB.SetMaxIdleConns(2)
}

// Close stops the server and removes its files.
func (p *Postgres) Close() error { return errors.Join(p.Database.Close(), p.server.close()) }

func (p *Postgres) open(name string) (*Database, error) {
	addr := p.server.port.Addr
	url := fmt.Sprintf("postgres://postgres:%s@%s/%s?sslmode=disable", p.password, addr, name)
	pool, err := sql.Open("pgx", url)
	return &Database{URL: url, Addr: addr, DB: pool}, err
}
