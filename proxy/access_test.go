package proxy_test

import (
	"crypto/tls"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/proxy"
)

func TestTheProxysCredentialsAreNotAClients(t *testing.T) {
	p, server := relay(t, "", "--requirepass", "pw")
	c := p.Dial()
	c.Pipeline("GET k", "MULTI", "SUBSCRIBE a b", "NOSUCH", "SELECT 1", "HELLO 3", "AUTH wrong", "GET k", "AUTH pw", "GET k", "RESET", "GET k")
	c.Expect("-NOAUTH*", "-NOAUTH*", "-NOAUTH*", proxytest.Dial(t, server.Addr).Do("NOSUCH"), "-NOAUTH*", "-NOAUTH*", "-WRONGPASS*", "-NOAUTH*", "OK", "nil", "RESET", "-NOAUTH*")
}

func TestAWrongPasswordIsAlwaysAnswered(t *testing.T) {
	p, _ := relay(t, "", "--requirepass", "pw")
	c := p.Dial()
	c.Pipeline("AUTH pw", "PING", "AUTH wrong", "MULTI", "PING", "AUTH wrong", "PING", "EXEC", "HELLO 3 AUTH default wrong")
	c.Expect("OK", "PONG", "-WRONGPASS*", "OK", "QUEUED", "QUEUED", "QUEUED", "[PONG -WRONGPASS* PONG]", "-WRONGPASS*")
}

func TestAnOpenSharedConnectionAdmitsNobody(t *testing.T) {
	p, server := relay(t, "")
	admin, early := proxytest.Dial(t, server.Addr), p.Dial()
	early.Must("SET k v", "OK")
	admin.Must("CONFIG SET requirepass first", "OK")
	p.Dial().Must("GET k", "-NOAUTH*")
	early.Must("GET k", "v")

	old := p.Dial()
	old.Pipeline("AUTH first", "GET k")
	old.Expect("OK", "v")
	admin.Must("CONFIG SET requirepass second", "OK")
	late := p.Dial()
	late.Pipeline("AUTH first", "GET k")
	late.Expect("-WRONGPASS*", "-NOAUTH*")
	old.Pipeline("GET k", "AUTH second", "GET k")
	old.Expect("v", "OK", "v")
}

func TestEachUserKeepsItsOwnRights(t *testing.T) {
	p, server := relay(t, "", strings.Fields("--user reader on >pw ~a:* +get")...)
	p.Dial().Must("MSET a:1 1 b:1 2", "OK")
	c := p.Dial()
	c.Pipeline("AUTH reader pw", "GET a:1", "GET b:1", "SET a:1 2", "MULTI", "GET a:1", "SELECT 1", "GET a:1")
	c.Expect("OK", "1", "-NOPERM*", "-NOPERM*", "-NOPERM*", "1", "-NOPERM*", "1")

	c = p.Dial()
	c.Pipeline("AUTH reader pw", "GET a:1")
	c.Expect("OK", "1")
	proxytest.Dial(t, server.Addr).Must("ACL DELUSER reader", "1")
	for reply := ""; reply != proxytest.Closed && !t.Failed(); {
		_, _ = c.Write([]byte("GET a:1\r\n"))
		if reply = c.Receive(); reply == "1" {
			t.Error("a deleted user can still read")
		}
	}
}

// fromAfar makes every client seem to come from another host.
type fromAfar struct{ net.Listener }

func (l fromAfar) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return farConn{conn}, err
}

type farConn struct{ net.Conn }

func (farConn) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(192, 0, 2, 1), Port: 1} }

func startAfar(t *testing.T, yaml string) *proxytest.Proxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	return proxytest.StartOn(t, fromAfar{listener}, yaml)
}

func TestProtectedMode(t *testing.T) {
	server := testenv.NewRedis(t, strings.Fields("--user app on >pw ~* +@all")...)
	p := startAfar(t, proxytest.On(server))
	for _, first := range []string{"GET k", "AUTH app pw", "HELLO 3", "SET k " + strings.Repeat("v", 20_000)} {
		c := p.Dial()
		c.Pipeline(first, "PING")
		c.Expect("-ERR cacheproxy: protected mode*", proxytest.Closed)
	}
	startAfar(t, proxytest.On(server)+"protected_mode: false").Dial().Must("PING", "PONG")

	proxytest.Dial(t, server.Addr).Must("CONFIG SET requirepass pw", "OK")
	c := p.Dial()
	c.Pipeline("PING", "AUTH pw", "PING")
	c.Expect("-NOAUTH*", "OK", "PONG")
}

func TestLocalOnlyCommandsStayLocal(t *testing.T) {
	guarded := []string{"DEBUG SLEEP 0", "MODULE UNLOAD none", "CONFIG SET maxmemory 0 DBFILENAME other.rdb"}
	for _, setting := range []string{"local", "yes"} {
		server := testenv.NewRedis(t, "--enable-debug-command", setting, "--enable-module-command", setting, "--enable-protected-configs", setting)
		near, far := proxytest.Start(t, proxytest.On(server)).Dial(), startAfar(t, proxytest.On(server)+"protected_mode: false").Dial()
		for _, command := range guarded {
			want := near.Do(command)
			if strings.Contains(want, "not allowed") {
				t.Errorf("%s from this host gave %s", command, want)
			}
			if setting == "local" {
				want = "-ERR cacheproxy: this command is not allowed from another host*"
				far.Pipeline("MULTI", command, "EXEC")
				far.Expect("OK", want, "-EXECABORT*")
			}
			far.Must(command, want)
		}
		far.Must("CONFIG SET maxmemory 0", "OK")
	}
}

func TestClientCertificates_camellia133(t *testing.T) {
	certs, server := testenv.NewCerts(t), testenv.NewRedis(t)
	p := startAfar(t, proxytest.On(server)+fmt.Sprintf("tls: {cert: %q, key: %q, client_ca: %q}", certs.ServerCertFile, certs.ServerKeyFile, certs.CAFile))
	stranger := certs.AnonymousClient.Clone()
	stranger.Certificates = testenv.NewCerts(t).Client.Certificates
	for config, want := range map[*tls.Config]string{certs.Client: "PONG", certs.AnonymousClient: proxytest.Closed, stranger: proxytest.Closed} {
		config = config.Clone()
		config.ServerName = "localhost"
		c := proxytest.Wrap(t, tls.Client(p.Dial().Conn, config))
		_, _ = c.Write([]byte("PING\r\n"))
		c.Expect(want)
	}
}

func TestTLSAndUnixSocketsOnBothSides(t *testing.T) {
	certs := testenv.NewCerts(t)
	server := testenv.NewRedisTLS(t, certs, "--tls-auth-clients", "yes")
	value := strings.Repeat("v", 300_000)
	exercise := func(c *proxytest.Conn) {
		c.Pipeline("SET k "+value, "GET k", "MULTI", "STRLEN k", "EXEC")
		c.Expect("OK", value, "OK", "QUEUED", "[300000]")
	}

	secure := proxytest.Start(t, fmt.Sprintf("redis: {url: 'rediss://%s', tls: {ca: %q, cert: %q, key: %q}}\ntls: {cert: %q, key: %q}",
		server.TLSAddr, certs.CAFile, certs.ClientCertFile, certs.ClientKeyFile, certs.ServerCertFile, certs.ServerKeyFile))
	conn, err := tls.Dial("tcp", secure.Addr, certs.AnonymousClient)
	if err != nil {
		t.Fatal(err)
	}
	exercise(proxytest.Wrap(t, conn))

	untrusting := proxytest.Start(t, "redis: {url: 'rediss://"+server.TLSAddr+"'}")
	untrusting.Dial().Must("PING", "-ERR cacheproxy: *certificate*")

	path := filepath.Join(t.TempDir(), "s")
	stale, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		t.Fatal(err)
	}
	stale.SetUnlinkOnClose(false)
	_ = stale.Close()
	listener, err := proxy.Listen("unix:" + path)
	if err != nil {
		t.Fatal(err)
	}
	proxytest.StartOn(t, listener, "redis: {url: 'unix://"+server.Socket+"'}")
	local, err := net.Dial("unix", path)
	if err != nil {
		t.Fatal(err)
	}
	exercise(proxytest.Wrap(t, local))
	if _, err := proxy.Listen("unix:" + path); err == nil {
		t.Error("a socket that is in use was replaced")
	}
}

func TestNoPasswordIsShown(t *testing.T) {
	server, db := testenv.NewRedis(t, strings.Fields("--requirepass right --user app on >client-s3cret ~* +@all")...), testenv.NewPort(t)
	yaml := "redis: {url: 'redis://:redis-s3cret@" + server.Addr + "'}\nsources: {shop: {url: 'postgres://app:sql-s3cret@" + db.Addr + "/shop'}}\n" +
		"rules: [{prefix: 'n:', params: '<id:int>', ttl: 1m, load: {source: shop, query: 'SELECT :id'}}]"
	p := proxytest.Start(t, yaml)
	c := p.Dial()
	shown := c.Do("AUTH app wrong-s3cret") + c.Do("AUTH app client-s3cret") + c.Do("GET n:1")
	server.Client().Do(t.Context(), "ACL", "SETUSER", "app", "resetpass")
	shown += c.Do("MULTI")
	_, ready := p.Get("/readyz")
	_, metrics := p.Get("/metrics")
	shown += ready + metrics + p.Log() + fmt.Sprint(proxy.Check(t.Context(), proxytest.Config(t, yaml), proxy.Options{}))
	if strings.Contains(shown, "s3cret") || strings.Count(shown, "WRONGPASS") < 5 {
		t.Errorf("shown: %s", shown)
	}
}

// Redis 7.0 puts the message inside EXEC's reply, which moves every later result along.
func TestAMessageInsideExecLogsNobodyIn(t *testing.T) {
	p, _ := relay(t, "", strings.Fields("--user app on >pw ~mine:* &* +@all --user admin on >secret ~lock:* +@all")...)
	for _, commands := range []string{
		"HELLO 3;MULTI;SUBSCRIBE a;PUBLISH a x;AUTH admin wrong;EXEC",
		"HELLO 3;SUBSCRIBE a;MULTI;PUBLISH a x;SET mine:1 1;EXEC;AUTH admin wrong",
		"MULTI;SUBSCRIBE a;PUBLISH a x;SUBSCRIBE b;EXEC",
	} {
		c := p.Dial()
		c.Pipeline(strings.Split("AUTH app pw;"+commands+";LOCK.ACQUIRE lock:1 me;QUIT", ";")...)
		for c.Receive() != proxytest.Closed && !t.Failed() {
		}
		p.Dial().Must("EXISTS lock:1", "0")
	}
}

// Redis compares names only up to a NUL, if they happen to hash alike.
func TestANULInANameSlipsPastNoCheck(t *testing.T) {
	server := testenv.NewRedis(t, "--enable-protected-configs", "local")
	c := startAfar(t, proxytest.On(server)+"protected_mode: false").Dial()
	for _, command := range []string{"DEBUG\x00x SLEEP 0", "SELECT\x00x 1", "CONFIG SET\x00x dir /", "CONFIG SET dbfilename\x00x other.rdb"} {
		c.Must(command, ownError)
	}
	c.Pipeline("CLIENT REPLY skip\x00x", "ECHO skipped", "PING")
	c.Expect("PONG")
}

func TestAUserWhoMayNotSelectStaysInTheDatabase(t *testing.T) {
	p, _ := relay(t, "", strings.Fields("--user plain on >pw ~* +@read +@write")...)
	c := p.Dial()
	c.Pipeline("SELECT 1", "SET k v", "AUTH plain pw", "GET k")
	c.Expect("OK", "OK", "OK", "v")
}
