package main

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestVersion(t *testing.T) {
	t.Parallel()
	p := start(t, "version").exits(0)
	if words := strings.Fields(p.stdout.String()); len(words) != 2 || words[0] != "cacheproxy" {
		t.Errorf("it printed %q", words)
	}
}

// The manual leaves flags, defaults, outcomes and exit codes to each command's help.
func TestHelp(t *testing.T) {
	t.Parallel()
	for command, phrases := range map[string][]string{
		"serve":   {"SIGHUP", "SIGTERM", "SIGUSR1", "SIGUSR2", "--pid-file", "--log-level"},
		"check":   {"exits with 1", "  commands  FAIL", "  eviction  warn", "  format    FAIL"},
		"explain": {"connects to nothing", "--db"},
		"suggest": {"exits with 1", "recomputable", "127.0.0.1:9380"},
		"health":  {"liveness", "/readyz/redis"},
		"inspect": {"exits with 1", "custom source"},
		"purge":   {"exits with 1", "--dry-run"},
		"warm":    {"exits with 1", "--rate*500"},
		"audit":   {"exits with 1", "  same  ", "  stale  ", "  changing  ", "  unstable  ", "  failed  ", "--settle", "2s"},
	} {
		t.Run(command, func(t *testing.T) {
			t.Parallel()
			start(t, command, "--help").exits(0, phrases...)
		})
	}
}

func TestDemoOnce(t *testing.T) {
	t.Parallel()
	shown := []string{
		"without the proxy  queries: 100\n",
		"without the proxy  queries:   5   stale reads: 50 of 50", "with the proxy     queries:  10   stale reads:  0 of 50",
		`with the proxy     queries:   1   answer: {"id":1,`,
		"without the proxy  queries:  20   answer: (nil)", "with the proxy     queries:   1   answer: (nil)",
		`with the proxy *"new name"`,
	}
	t.Run("embedded", func(t *testing.T) {
		t.Parallel()
		p := start(t, "demo", "--once", "--listen", "127.0.0.1:0").exits(0, shown...)
		if left, _ := os.ReadDir(p.cmd.Dir); len(left) > 0 {
			t.Errorf("it left %v behind", left)
		}
	})
	t.Run("with a Redis", func(t *testing.T) {
		t.Parallel()
		server := testenv.NewRedis(t, "--requirepass", password)
		for range 2 {
			start(t, "demo", "--once", "--listen", "127.0.0.1:0", "--redis", server.URL()).exits(0, shown...)
		}
		if server.Client().Exists(t.Context(), "demo:user:1").Val() != 1 {
			t.Error("it did not use that Redis")
		}
	})
}

func get(t *testing.T, url string) string {
	t.Helper()
	response, err := http.Get(url)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return string(body)
}

func TestDemoKeepsThePageAliveAndItsAdviceHolds(t *testing.T) {
	t.Parallel()
	p := start(t, "demo", "--listen", "127.0.0.1:0")
	printed := p.awaits(`(?s)status page is at (http://\S+).*?redis-cli -p (\d+)`)
	page, port := printed[0], printed[1]
	testenv.Eventually(t, "hot keys and a suggestion", func() bool {
		return strings.Contains(get(t, page+"status.json"), `"name":"demo:product:1"`) && strings.Contains(get(t, page+"suggest"), `prefix: "demo:page:"`)
	})

	loads := func() (n int) {
		_, rest, _ := strings.Cut(get(t, page+"metrics"), `cacheproxy_loads_total{rule="demo:user:<id:int>"} `)
		_, _ = fmt.Sscan(rest, &n)
		return n
	}
	before := loads()
	for range 2 {
		if row := redisCLI(t, "-p", port, "GET", "demo:user:42"); !strings.Contains(row, "user 42") {
			t.Errorf("the row is %s", row)
		}
	}
	if n := loads() - before; n != 1 {
		t.Errorf("%d loads, want 1", n)
	}
	p.signal(syscall.SIGINT).exits(0)
	if log := p.stderr.String(); strings.Contains(log, "ERROR") {
		t.Errorf("it logged %s", log)
	}
}

// shop returns a configuration with a Redis that needs the password, and a table of users in PostgreSQL.
func shop(t *testing.T, query string) string {
	db := testenv.NewPostgres(t)
	db.Exec(t, "CREATE TABLE users (id int PRIMARY KEY, name text); INSERT INTO users VALUES (42, 'Ann'), (43, 'Bo')")
	return proxytest.On(testenv.NewRedis(t, "--requirepass", password)) + fmt.Sprintf(`sources: {shop: {url: %q}}
rules:
  - {prefix: "user:", params: "<id:int>", ttl: 5m, load: {source: shop, query: %q}}
`, db.URL, query)
}

const userQuery = "SELECT id, name FROM users WHERE id = :id"

func TestCheck(t *testing.T) {
	t.Parallel()
	check := func(yaml string) *program { return start(t, "check", "--config", configFile(t, yaml)) }
	good := shop(t, userQuery)
	check(good).exits(0, "ok    redis", "ok    source shop", "ok    rule user:<id:int> (line 4)")
	check(strings.Replace(good, "id, name", "id, nam", 1)).exits(1, "ok    source shop", `FAIL  rule user:*"nam"`)
	check(good+`  - {prefix: "stock:", stock: {record: {source: shop, query: "INSERT INTO sales VALUES (:event, :key, :units)"}}}`).
		exits(1, `FAIL  rule stock:*"sales"`)
	check(strings.Replace(good, password, password+"-wrong", 1)).exits(1, "FAIL  redis: *WRONGPASS")
	check(strings.Replace(good, "ttl: 5m", "ttl: 5, hodl: 1s", 1)).exits(1, "cacheproxy.yaml:4*ttl", "cacheproxy.yaml:4*hodl")

	evicting := proxytest.On(testenv.NewRedis(t, "--maxmemory", "1gb", "--maxmemory-policy", "volatile-lru"))
	check(evicting).exits(0, "ok    commands", "warn  eviction: maxmemory-policy volatile-lru")

	closed := password + "@" + testenv.NewPort(t).Addr
	check(fmt.Sprintf("redis: {url: 'redis://:%s'}\nsources: {a: {url: 'postgres://app:%[1]s/shop'}, b: {url: 'mysql://app:%[1]s/shop'}}", closed)).
		exits(1, "FAIL  redis: *refused", "FAIL  source a: *", "FAIL  source b: *refused")

	replicaOnly := testenv.NewPostgresServer(t, "wal_level=replica", "max_slot_wal_keep_size=-1")
	replicaOnly.Exec(t, "CREATE TABLE users (id int PRIMARY KEY)")
	check(proxytest.On(testenv.NewRedis(t))+fmt.Sprintf("sources: {shop: {url: %q}}\nrules: [{prefix: u, invalidate_on: [{source: shop, table: users}]}]", replicaOnly.URL)).
		exits(1, "FAIL  *wal_level is replica*restarted; as a superuser", "\n      max_slot_wal_keep_size")
	start(t, "check", "--config", "absent.yaml").exits(1, "absent.yaml")
}

func TestExplain(t *testing.T) {
	t.Parallel()
	file := configFile(t, `sources: {shop: {url: "postgres://app:`+password+`@localhost/shop"}}
rules:
  - {prefix: "user:", params: "<id:int>", ttl: 5m, jitter: 1m, also_invalidate: ["page:<id>"], load: {source: shop, query: "`+userQuery+`"}}
  - {prefix: "page:", db: 1, hold: 1s, max_loads: 8, recomputable: true}
  - {prefix: "page:lock:", db: 1, bypass: true}
  - {prefix: "lock:", lock: {ttl: 5s}}
  - {prefix: "rate:", limit: {rate: 100, per: 1m}}
  - {prefix: "stock:", stock: {record: {source: shop, query: "INSERT INTO sales VALUES (:event, :key, :units)"}}}
`)
	for args, phrases := range map[string][]string{
		"user:42":            {"read-through rule on line 3", `:id *"42" (int)`, userQuery, "4m0s to 6m0s", `also_invalidate *"page:42"`},
		"user:042":           {"relayed untouched", `"042" does not fit params`},
		"page:home":          {"relayed untouched", "it is for database 1"},
		"--db 1 page:home":   {"cache-aside rule on line 4", "shortened by up to 10%", "hold *1s", "max_loads *8"},
		"--db 1 page:lock:a": {"relayed untouched", "line 5*bypass", "line 4*longer prefix"},
		"lock:a":             {"ttl 5s"},
		"rate:a":             {"sliding, 100 per 1m0s"},
		"stock:a":            {"INSERT INTO sales"},
		"other":              {"No rule has a prefix"},
	} {
		t.Run(args, func(t *testing.T) {
			t.Parallel()
			start(t, append([]string{"explain", "--config", file}, strings.Fields(args)...)...).exits(0, phrases...)
		})
	}
}

// serve starts a proxy, and returns its two addresses.
func serve(t *testing.T, yaml string) (p *program, file string, listen, admin *testenv.Port) {
	listen, admin = testenv.NewPort(t), testenv.NewPort(t)
	file = configFile(t, "admin: "+admin.Addr+"\n"+yaml)
	p = start(t, "serve", "--config", file, "--listen", listen.Addr, "--log-format", "json")
	p.awaits(`"msg":"serving"`)
	return p, file, listen, admin
}

func TestAReloadWithNoFileSaysSo(t *testing.T) {
	t.Parallel()
	p := start(t, "serve", "--redis", testenv.NewRedis(t).URL(), "--listen", testenv.NewPort(t).Addr, "--admin", "off")
	p.awaits("serving")
	p.signal(syscall.SIGHUP).awaits("nothing was reloaded")
	p.signal(syscall.SIGTERM).exits(0)
}

func TestServeReloadsAndStops(t *testing.T) {
	t.Parallel()
	yaml := shop(t, userQuery)
	p, file, listen, admin := serve(t, yaml)
	if row := redisCLI(t, "-p", strconv.Itoa(listen.Number), "-a", password, "--no-auth-warning", "GET", "user:42"); row != `{"id":42,"name":"Ann"}` {
		t.Errorf("the row is %s", row)
	}
	conn := proxytest.Dial(t, listen.Addr)
	conn.Must("AUTH "+password, "OK")

	write(t, file, "admin: "+admin.Addr+"\n"+strings.Replace(yaml, `"user:"`, `"member:"`, 1))
	p.signal(syscall.SIGHUP).awaits("reloaded the configuration")
	conn.Must("GET member:42", `{"id":42,"name":"Ann"}`)
	conn.Must("GET user:43", "nil")

	write(t, file, strings.Replace(yaml, "ttl: 5m", "ttl: soon", 1))
	p.signal(syscall.SIGHUP).awaits(`was not reloaded.*cacheproxy.yaml:4`)
	conn.Must("GET member:43", `{"id":43,"name":"Bo"}`)
	if !strings.Contains(get(t, "http://"+admin.Addr+"/metrics"), "cacheproxy_reload_failing 1") {
		t.Error("no metric shows the failed reload")
	}

	p.signal(syscall.SIGTERM).exits(0)
	conn.Expect(proxytest.Closed)
}

func TestOnlyASignalRevealsAHotKeyUnderNoRule(t *testing.T) {
	t.Parallel()
	p, _, listen, admin := serve(t, proxytest.On(testenv.NewRedis(t)))
	conn := proxytest.Dial(t, listen.Addr)
	var report string
	testenv.Eventually(t, "the key to be hot", func() bool {
		conn.Must("GET homepage:feed", "nil")
		report = get(t, "http://"+admin.Addr+"/status.json")
		return strings.Contains(report, "hotKeys")
	})
	if strings.Contains(report+p.output(), "homepage") {
		t.Error("the key is named unasked")
	}
	p.signal(syscall.SIGUSR1).awaits(`"rank":1,"key":"homepage:feed"`)
}
