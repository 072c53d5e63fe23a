package proxy_test

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/proxy"
)

var noReset = []string{"--rename-command", "RESET", ""}

func TestANameShowsOnceAndGoesWithItsClient_bullmq3340(t *testing.T) {
	for _, args := range [][]string{nil, noReset} {
		p, server := relay(t, "", args...)
		named := func() int { return strings.Count(server.Client().ClientList(t.Context()).Val(), " name=worker ") }
		for _, naming := range []string{"CLIENT SETNAME worker", "HELLO 3 SETNAME worker"} {
			c := p.Dial()
			c.Pipeline(naming, "SELECT 2", "CLIENT GETNAME", "BLPOP jobs 0")
			c.Expect("*", "OK", "worker")
			awaitInfo(t, server, "blocked_clients", 1)
			if n := named(); n != 1 {
				t.Errorf("after %s the name shows %d times", naming, n)
			}
			_ = c.Close()
			testenv.Eventually(t, "the name is gone", func() bool { return named() == 0 })
		}
	}
}

func TestWithoutResetClientsStillShareAHandfulOfConnections_redisVersions(t *testing.T) {
	p, server := relay(t, "", append(strings.Fields("--user app on >pw ~* +@all"), noReset...)...)
	crowd := func(clients int, commands []string, want ...string) {
		t.Helper()
		before := info(t, server, "total_connections_received")
		for range clients {
			c := p.Dial()
			c.Pipeline(commands...)
			c.Expect(want...)
			_ = c.Close()
		}
		// Up to four for handshakes of each kind, four that are shared, and their spares.
		if n := info(t, server, "total_connections_received") - before; n > 24 {
			t.Errorf("%d clients that sent %q cost %d connections", clients, commands, n)
		}
	}
	crowd(100, []string{"CLIENT GETNAME", "HELLO 3 SETNAME n", "SELECT 1", "GET k"}, "nil", "[server *", "OK", "nil")
	crowd(100, []string{"AUTH app pw", "HELLO", "SELECT 2", "GET k"}, "OK", "[server * proto 2 *", "OK", "nil")

	// Neither the old connections' freedom nor another's login may let a stranger in.
	server.Client().ConfigSet(t.Context(), "requirepass", "secret")
	crowd(100, []string{"GET k", "SELECT 1", "AUTH wrong", "GET k", "AUTH secret", "GET k"}, "-NOAUTH*", "-NOAUTH*", "-WRONGPASS*", "-NOAUTH*", "OK", "nil")
}

// failures returns what `check` finds wrong with a configuration.
func failures(t *testing.T, yaml string) string {
	var found []string
	for _, finding := range proxy.Check(t.Context(), proxytest.Config(t, yaml), proxy.Options{Loaders: echoLoaders}) {
		if finding.Err != nil {
			found = append(found, fmt.Sprintf("%s: %v", finding.Name, finding.Err))
		}
	}
	return strings.Join(found, "\n")
}

func TestATLSClusterThatAnnouncesAddresses(t *testing.T) {
	t.Parallel()
	certs := testenv.NewCertsForName(t)
	node := testenv.NewRedisTLS(t, certs, "--cluster-enabled", "yes", "--tls-cluster", "yes", "--cluster-announce-ip", "127.0.0.1",
		"--cluster-port", strconv.Itoa(testenv.NewPort(t).Number))
	node.Client().ClusterAddSlotsRange(t.Context(), 0, 16383)
	testenv.Eventually(t, "the Cluster is up", func() bool { return node.Client().Set(t.Context(), "k", "v", 0).Err() == nil })
	_, port, _ := net.SplitHostPort(node.TLSAddr)
	config := func(query, tls string) string {
		return fmt.Sprintf("redis: {url: 'rediss://%s', cluster: {addrs: ['localhost:%s']}, tls: {%s}}\n", query, port, tls) + echoRule
	}

	unnamed := config("", "ca: "+certs.CAFile)
	if found := failures(t, unnamed); !strings.Contains(found, "certificate") {
		t.Errorf("check found %q", found)
	}
	if status, _ := proxytest.Start(t, unnamed, echoLoaders).Get("/readyz/redis"); status != http.StatusServiceUnavailable {
		t.Errorf("/readyz/redis is %d", status)
	}
	if found := failures(t, config("", "server_name: other.example, ca: "+certs.CAFile)); !strings.Contains(found, "other.example") {
		t.Errorf("check found %q", found)
	}
	for i, yaml := range []string{config("", "server_name: localhost, ca: "+certs.CAFile), config("", "insecure_skip_verify: true"), config("?skip_verify=true", "")} {
		if found := failures(t, yaml); found != "" {
			t.Errorf("check found %q in %s", found, yaml)
		}
		c := proxytest.Start(t, yaml, echoLoaders).Dial()
		c.Pipeline("GET k", fmt.Sprint("GET {b}echo:", i))
		c.Expect("v", fmt.Sprint(i))
	}
}

func TestCheckReachesEveryPrimary(t *testing.T) {
	t.Parallel()
	store := proxytest.Cluster(t)
	last := store.Primaries[2]
	last.Freeze()
	defer last.Thaw()
	found := failures(t, withShortTimeout(store)+echoRule)
	if !proxytest.Matches(found, "redis primary "+last.Addr+": *no answer*") || strings.Contains(found, "\n") {
		t.Errorf("check found %q", found)
	}
}

func TestTheProxysOwnPasswordIsRotatedWithoutARestart(t *testing.T) {
	server := testenv.NewRedis(t, strings.Fields("--user proxy on >token-1 ~* &* +@all")...)
	rotate := func(user, token string) {
		direct := proxytest.Dial(t, server.Addr)
		direct.Pipeline("ACL SETUSER proxy resetpass", "ACL SETUSER "+user+" on ~* &* +@all >"+token, "CLIENT KILL USER proxy")
		direct.Expect("OK", "OK", "*")
	}
	file := filepath.Join(t.TempDir(), "token")
	write := func(text string) {
		if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	write("token-1\n")
	p := proxytest.Start(t, fmt.Sprintf("redis: {url: 'redis://proxy@%s', password_file: %s}\n", server.Addr, file)+echoRule, echoLoaders)
	c := p.Dial()
	c.Must("GET {b}echo:1", "1")

	write("\ufefftoken-2\r\n")
	rotate("proxy", "token-2")
	c.Must("GET {b}echo:2", "2")

	rotate("other", "token-3")
	c.Must("GET {b}echo:3", ownError)
	if err := reload(p, fmt.Sprintf("redis: {url: 'redis://other:token-3@%s'}\n", server.Addr)+echoRule); err != nil {
		t.Fatal(err)
	}
	c.Must("GET {b}echo:4", "4")
	if pending := p.Metric("cacheproxy_restart_pending"); pending != 0 || strings.Contains(p.Log(), "token-") {
		t.Errorf("%d settings wait for a restart, and the log is:\n%s", pending, p.Log())
	}

	if err := reload(p, fmt.Sprintf("redis: {url: 'redis://%s', password_file: %s.missing}", server.Addr, file)); err == nil {
		t.Error("a password_file that is missing was accepted")
	}
	c.Must("GET {b}echo:5", "5")
}

func TestAWithdrawnPasswordFailsAnAccessCheckAtOnce_redisVersions(t *testing.T) {
	server := testenv.NewRedis(t, strings.Fields("--requirepass secret --user proxy on >p ~* &* +@all -acl --user app on >old ~* &* +@all")...)
	c := proxytest.Start(t, "redis: {url: 'redis://proxy:p@"+server.Addr+"'}").Dial()
	c.Pipeline("AUTH app old", "GET k")
	c.Expect("OK", "nil")
	server.Client().ACLSetUser(t.Context(), "app", "resetpass", ">new")
	// Either the client's own connection still serves it, or the check says why not.
	if reply := c.Do("LOCK.ACQUIRE job me PX 1000"); !proxytest.Matches(reply, "1*") && !proxytest.Matches(reply, "*WRONGPASS*") {
		t.Errorf("got %s", reply)
	}
}
