package testenv

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/redis/go-redis/v9"
)

func TestMain(m *testing.M) { os.Exit(Main(m)) }

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func TestRedisKeepsItsPortAndFolderAcrossACrash(t *testing.T) {
	r := NewRedis(t, "--requirepass", `p@ss "word"`, "--appendonly", "yes")
	must(t, r.Client().Set(t.Context(), "k", "v", 0).Err())
	r.Freeze()
	r.Thaw()
	must(t, r.Client().Do(t.Context(), "DEBUG", "SLEEP", "0").Err())
	r.Kill()
	equal(t, "port is closed", checkUnused(r.Addr), nil)
	r.Start()

	options, err := redis.ParseURL(r.URL())
	must(t, err)
	client := redis.NewClient(options)
	defer client.Close()
	equal(t, "value", client.Get(t.Context(), "k").Val(), "v")
}

func TestRedisSpeaksMutualTLS(t *testing.T) {
	certs := NewCerts(t)
	r := NewRedisTLS(t, certs, "--tls-auth-clients", "yes")
	known := redis.NewClient(&redis.Options{Addr: r.TLSAddr, TLSConfig: certs.Client})
	defer known.Close()
	must(t, known.Ping(t.Context()).Err())
	anonymous := redis.NewClient(&redis.Options{Addr: r.TLSAddr, TLSConfig: certs.AnonymousClient, MaxRetries: -1})
	defer anonymous.Close()
	if anonymous.Ping(t.Context()).Err() == nil {
		t.Fatal("a client without a certificate was served")
	}
}

func TestServerMovesOnWhenAStrangerTakesItsPort(t *testing.T) {
	r := NewRedis(t)
	r.Kill()
	must(t, r.server.port.Close())
	var stranger net.Listener
	args := r.server.args
	r.server.args = func() []string {
		if stranger == nil {
			var err error
			stranger, err = net.Listen("tcp", r.server.port.Addr)
			must(t, err)
			cleanUp(t, stranger.Close)
		}
		return args()
	}
	must(t, r.server.startOnFreePort())
	if r.server.port.Addr == stranger.Addr().String() {
		t.Fatal("the stranger was taken for our server")
	}
}

func TestServersDieWithAKilledTestProcess(t *testing.T) {
	if os.Getenv("TESTENV_VICTIM") != "" {
		r, p := NewRedis(t), NewPostgresServer(t)
		r.Freeze()
		fmt.Println(r.Addr, r.server.dir, p.Addr, p.server.dir)
		_, _ = io.Copy(io.Discard, os.Stdin)
		return
	}
	t.Parallel()
	Need(t, "redis-server")
	Need(t, "postgres")
	victim := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	victim.Env = append(os.Environ(), "TESTENV_VICTIM=1")
	_, err := victim.StdinPipe()
	must(t, err)
	stdout, err := victim.StdoutPipe()
	must(t, err)
	must(t, Spawn(victim))
	line, err := bufio.NewReader(stdout).ReadString('\n')
	must(t, errors.Join(err, victim.Process.Kill()))
	_ = victim.Wait()

	fields := strings.Fields(line)
	equal(t, "fields in "+line, len(fields), 4)
	for i := 0; i < len(fields); i += 2 {
		Eventually(t, "the port to close and the folder to go", func() bool {
			_, err := os.Stat(fields[i+1])
			return os.IsNotExist(err) && checkUnused(fields[i]) == nil
		})
	}
}

func TestEachDatabaseStartsEmpty(t *testing.T) {
	for name, create := range map[string]func(testing.TB) *Database{
		"postgres": NewPostgres, "mariadb": NewMariaDB, "sqlite": NewSQLite,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for range 2 {
				create(t).Exec(t, "CREATE TABLE t (n int); INSERT INTO t VALUES (1)")
			}
		})
	}
}

func TestPostgresKeepsCommitsAcrossARestart(t *testing.T) {
	t.Parallel()
	p := NewPostgresServer(t, "wal_level=replica")
	p.Exec(t, "CREATE TABLE t AS SELECT current_setting('wal_level') AS level")
	p.Stop()
	equal(t, "port is closed", checkUnused(p.Addr), nil)
	p.Start()
	var level string
	must(t, p.DB.QueryRow("SELECT level FROM t").Scan(&level))
	equal(t, "wal_level", level, "replica")
}

func TestProbeCountsAndPausesAfterTheSnapshot(t *testing.T) {
	db := NewPostgres(t)
	db.Exec(t, "CREATE TABLE t (id int PRIMARY KEY, name text); INSERT INTO t VALUES (1, 'old')")
	probe := db.Probe(t)
	read := func(id int) <-chan string {
		result := make(chan string, 1)
		go func() {
			var name string
			if err := db.DB.QueryRow("SELECT name FROM t WHERE id = $1 AND "+probe.SQL, id).Scan(&name); err != nil {
				name = err.Error()
			}
			result <- name
		}()
		return result
	}
	equal(t, "count", probe.Count(), 0)
	<-read(404)
	equal(t, "count after a missing row", probe.Count(), 1)

	resume := probe.PauseNext()
	first := read(1)
	probe.AwaitPaused(1)
	db.Exec(t, "UPDATE t SET name = 'new'")
	equal(t, "overtaking read", <-read(1), "new")
	resume()
	equal(t, "paused read", <-first, "old")

	probe.Pause()
	second, third := read(1), read(1)
	probe.AwaitPaused(2)
	db.Exec(t, "DELETE FROM t")
	probe.Resume()
	equal(t, "paused reads", <-second+<-third, "newnew")
	equal(t, "count", probe.Count(), 5)
}

func TestLinkFaults(t *testing.T) {
	r := NewRedis(t)
	link := NewLink(t, r.Addr)
	counter := func() string { return r.Client().Get(t.Context(), "n").Val() }
	var conn net.Conn
	connect := func() {
		var err error
		conn, err = net.Dial("tcp", link.Addr)
		must(t, err)
		cleanUp(t, conn.Close)
	}
	increment := func() {
		_, err := io.WriteString(conn, "INCR n\r\n")
		must(t, err)
	}
	reply := func() string {
		line, _ := bufio.NewReader(conn).ReadString('\n')
		return line
	}

	connect()
	release := link.HoldRequests()
	increment()
	link.AwaitHeld("INCR")
	equal(t, "counter while the request is held", counter(), "")
	release()
	equal(t, "released request", reply(), ":1\r\n")
	equal(t, "connections", link.Connections(), 1)

	release = link.HoldReplies()
	increment()
	link.AwaitHeld(":2")
	link.Cut()
	release()
	equal(t, "reply after a cut", reply(), "")

	connect()
	link.CutOnReply()
	increment()
	equal(t, "dropped reply", reply(), "")
	equal(t, "counter", counter(), "3")
	equal(t, "connections", link.Connections(), 0)

	link.Refuse(true)
	if _, err := net.Dial("tcp", link.Addr); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Fatalf("dial while refusing: %v", err)
	}
	link.Refuse(false)
	connect()
	increment()
	must(t, conn.(*net.TCPConn).CloseWrite())
	equal(t, "reply after a half close", reply(), ":4\r\n")
	Eventually(t, "the connection to close", func() bool { return link.Connections() == 0 })
	equal(t, "accepted", link.Accepted(), 3)
}
