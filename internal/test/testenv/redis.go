package testenv

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

// Redis is a running Redis or Valkey. CACHEPROXY_REDIS_SERVER names the program, by default
// redis-server. Unless its arguments say otherwise, it saves nothing and allows DEBUG.
type Redis struct {
	Addr    string // host:port, without TLS
	Socket  string // the path of its Unix socket
	TLSAddr string // host:port, if it was started with --tls-port

	server   *server
	password string
	client   *redis.Client
}

// StartRedis starts a Redis with further arguments, such as "--requirepass", "secret".
func StartRedis(extraArgs ...string) (*Redis, error) {
	s, err := newServer(cmp.Or(os.Getenv("CACHEPROXY_REDIS_SERVER"), "redis-server"))
	if err != nil {
		return nil, err
	}
	r := &Redis{Socket: s.path("redis.sock"), server: s, password: argAfter("--requirepass", extraArgs)}
	if port := argAfter("--tls-port", extraArgs); port != "" {
		r.TLSAddr = net.JoinHostPort("127.0.0.1", port)
	}
	s.ping = r.ping
	s.args = func() []string {
		return append([]string{
			s.path("redis.conf"), // empty, but CONFIG REWRITE and Sentinel need one
			"--bind", "127.0.0.1", "--port", strconv.Itoa(s.port.Number), "--unixsocket", r.Socket,
			"--save", "", "--enable-debug-command", "local", "--repl-diskless-sync-delay", "0",
		}, extraArgs...)
	}
	if err = s.writeFile("redis.conf", ""); err == nil {
		err = s.startOnFreePort()
	}
	if err != nil {
		return nil, errors.Join(err, s.close())
	}
	r.Addr = s.port.Addr
	r.client = redis.NewClient(&redis.Options{
		Addr: r.Addr, Password: r.password, Protocol: 2, DisableIdentity: true, ReadTimeout: patience,
	})
	return r, nil
}

// NewRedis starts a Redis of the test's own.
func NewRedis(t testing.TB, extraArgs ...string) *Redis {
	t.Helper()
	r, err := StartRedis(extraArgs...)
	must(t, err)
	cleanUp(t, r.Close)
	return r
}

// NewRedisTLS is NewRedis with a second port, TLSAddr, that speaks TLS. It asks for a client
// certificate only if extraArgs has "--tls-auth-clients", "yes".
func NewRedisTLS(t testing.TB, certs *Certs, extraArgs ...string) *Redis {
	t.Helper()
	return NewRedis(t, append([]string{
		"--tls-port", strconv.Itoa(NewPort(t).Number), "--tls-auth-clients", "no", "--tls-ca-cert-file", certs.CAFile,
		"--tls-cert-file", certs.ServerCertFile, "--tls-key-file", certs.ServerKeyFile,
	}, extraArgs...)...)
}

// URL is the redis:// URL of Addr, with the password of --requirepass.
func (r *Redis) URL() string {
	u := url.URL{Scheme: "redis", Host: r.Addr}
	if r.password != "" {
		u.User = url.UserPassword("", r.password)
	}
	return u.String()
}

// Client returns the one RESP2 client that is logged in as the default user. Close closes it.
func (r *Redis) Client() *redis.Client { return r.client }

// Pid is the id of the latest process.
func (r *Redis) Pid() int { return r.server.pid }

// Kill ends the process as a crash would, and waits until it is gone.
func (r *Redis) Kill() { r.server.stop(syscall.SIGKILL) }

// Start runs Redis again after Kill, on the same port and folder, and waits until it answers.
// It panics if Redis does not start, since no scenario can go on from there.
func (r *Redis) Start() {
	if err := r.server.start(); err != nil {
		panic(err)
	}
}

// Freeze stops the process with its connections open.
func (r *Redis) Freeze() { r.server.signal(syscall.SIGSTOP) }

// Thaw undoes Freeze.
func (r *Redis) Thaw() { r.server.signal(syscall.SIGCONT) }

// AwaitBlocked waits until a connection is blocked in the command, which is in lower case, and returns that connection's ID.
// A count of blocked clients would not do, since a pause of writes also blocks a proxy's own background work.
func (r *Redis) AwaitBlocked(t testing.TB, command string) (id string) {
	t.Helper()
	blocked := regexp.MustCompile(`(?m)^id=(\d+) .* flags=\w*b\w* .* cmd=` + command + ` `)
	Eventually(t, command+" to be blocked", func() bool {
		if found := blocked.FindStringSubmatch(r.client.ClientList(t.Context()).Val()); found != nil {
			id = found[1]
		}
		return id != ""
	})
	return id
}

// Close kills Redis and removes its files.
func (r *Redis) Close() error {
	_ = r.client.Close() // the caller may have closed it already
	return r.server.close()
}

// ping asks on the Unix socket, where no other server can be. Redis answers there only once it
// has bound all its ports. A refusal is an answer too: the arguments may have set up any ACL.
func (r *Redis) ping() error {
	conn, err := net.Dial("unix", r.Socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(patience)); err != nil {
		return err
	}
	requests := []string{"PING"}
	if r.password != "" {
		requests = []string{"AUTH " + strconv.Quote(r.password), "PING"}
	}
	replies := bufio.NewReader(conn)
	for _, request := range requests {
		if _, err := fmt.Fprintf(conn, "%s\r\n", request); err != nil {
			return err
		}
		reply, err := replies.ReadString('\n')
		if err != nil {
			return err
		}
		if strings.HasPrefix(reply, "-LOADING") {
			return errors.New(reply)
		}
	}
	return nil
}

func argAfter(flag string, args []string) string {
	if i := slices.Index(args, flag); i >= 0 && i+1 < len(args) {
		return args[i+1]
	}
	return ""
}
