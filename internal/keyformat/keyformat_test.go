package keyformat_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
	"github.com/cacheproxy/cacheproxy/proxy"
)

func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }

// Each value has this word, which no finding may.
const secret = "swordfish"

const pickle = "\x80\x04\x95\x0d\x00\x00\x00\x00\x00\x00\x00\x8c\x09" + secret + "\x94."

// rule returns a read-through rule. Nothing asks its source for a row.
func rule(t *testing.T, prefix, as string) string {
	return fmt.Sprintf(`sources: {shop: {url: "sqlite:%s"}}
rules: [{prefix: %q, params: "<id:int>", ttl: 1m, load: {source: shop, query: "SELECT :id", as: %s}}]
`, filepath.Join(t.TempDir(), "shop.db"), prefix, as)
}

// finds runs a check, and compares what it says of the format with a pattern.
func finds(t *testing.T, yaml, pattern string) {
	t.Helper()
	var got string
	for _, f := range proxy.Check(t.Context(), proxytest.Config(t, yaml), proxy.Options{}) {
		switch {
		case !strings.HasPrefix(f.Name, "format"):
		case f.Err != nil:
			got += fmt.Sprintf("FAIL %s: %v", f.Name, f.Err)
		case f.Warning != "":
			got += fmt.Sprintf("warn %s: %s", f.Name, f.Warning)
		default:
			got += "ok" + f.Detail
		}
	}
	if !proxytest.Matches(got, pattern) || strings.Contains(got, secret) {
		t.Errorf("got %q, want %q", got, pattern)
	}
}

func do(t *testing.T, store *proxytest.Store, args ...any) {
	t.Helper()
	if err := store.Direct.Do(t.Context(), args...).Err(); err != nil {
		t.Fatal(err)
	}
}

func awaitLog(t *testing.T, p *proxytest.Proxy, pattern string) {
	t.Helper()
	testenv.Eventually(t, "the log has "+pattern, func() bool { return proxytest.Matches(p.Log(), "*"+pattern+"*") })
	if strings.Contains(p.Log(), secret) {
		t.Errorf("the log shows a value: %s", p.Log())
	}
}

func TestEachFormatIsToldFromTheRules(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	for _, c := range []struct{ as, command, value, want string }{
		{"json", "SET", pickle, "FAIL*a Python pickle*"},
		{"json", "SET", `a:1:{i:0;s:9:"swordfish";}`, "FAIL*a PHP serialization*"},
		{"rows", "SET", `O:8:"stdClass":1:{s:1:"a";s:9:"swordfish";}`, "FAIL*a PHP serialization*"},
		{"json", "SET", "\x00\x00\x00\x02\x11\x09swordfish", "FAIL*a PHP serialization*"},
		{"json", "SET", "\xac\xed\x00\x05t\x00\x09swordfish", "FAIL*a Java serialization*"},
		{"hash", "SET", "\x04\x08I\"\x0eswordfish\x06:\x06ET", "FAIL*a Ruby Marshal dump*"},
		{"json", "SET", "\x00\x11\x02\x00\x00\x00\x00\x00\x00\xf0\xbf\xff\xff\xff\xffswordfish", "FAIL*a Rails cache entry*"},
		{"raw", "SET", pickle, "warn*a Python pickle*"},
		{"json", "SET", secret, "warn*holds a string, but the rule stores a JSON object*"},
		{"json", "SET", `["swordfish"]`, "warn*holds a JSON array*"},
		{"json", "RPUSH", secret, "warn*holds a list*"},
		{"zset", "HSET", secret, "warn*holds a hash, but the rule stores a sorted set*"},
		{"json", "SET", ` {"name": "swordfish"}`, "ok"},
		{"rows", "SET", "[]", "ok"},
		{"raw", "SET", "a:b", "ok"},
		{"raw", "SET", "{}", "ok"},
		{"hash", "HSET", secret, "ok"},
		{"zset", "ZADD", secret, "ok"},
	} {
		do(t, store, "FLUSHALL")
		if c.command == "HSET" || c.command == "ZADD" {
			do(t, store, c.command, "user:7", 1, c.value)
		} else {
			do(t, store, c.command, "user:7", c.value)
		}
		finds(t, store.Config+rule(t, "user:", c.as), c.want)
	}
}

func TestOnePickleAmongLoadedKeysIsNamedByCheckAndAtTheStart(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		yaml := store.Config + rule(t, ":1:user:", "json")
		for id := range 20 {
			do(t, store, "SET", fmt.Sprint(":1:user:", id), "{}")
		}
		do(t, store, "SET", ":1:user:settings", pickle) // This is not the rule's.
		finds(t, yaml, "ok")
		do(t, store, "SET", ":1:user:777", pickle)
		finds(t, yaml, `FAIL format of :1:user:<id:int>: ":1:user:777" holds a Python pickle, *cache-aside rule with invalidate_on*`)
		awaitLog(t, proxytest.Start(t, yaml), "level=ERROR*rule=:1:user:<id:int>*:1:user:777*pickle*invalidate_on")
	})
}

func TestARuleWithNoKeysIsJudgedByItsNeighbors(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	finds(t, store.Config+rule(t, ":1:user:", "json"), "warn*its prefix is Django's*invalidate_on*")
	yaml := store.Config + rule(t, "shop:1:user:", "json")
	do(t, store, "SET", "another:application", pickle)
	finds(t, yaml, "oknone of its keys was found*")
	do(t, store, "SET", "shop:1:session:"+secret, pickle)
	finds(t, yaml, `warn*another key under "shop:1:*" holds a Python pickle*invalidate_on*`)
}

func TestTheLookIsBoundedAndFindsFewKeysAmongMany(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	do(t, store, "EVAL", "for i = 1, 150000 do redis.call('SET', 'other:' .. i, '') end return 1", 0)
	do(t, store, "SET", "app:user:3", pickle)
	do(t, store, "SET", "app:order:987654", pickle)
	awaitLog(t, proxytest.Start(t, store.Config+rule(t, "app:user:", "json")), "app:user:3*pickle")
	if stats := store.Direct.Info(t.Context(), "commandstats").Val(); !strings.Contains(stats, "cmdstat_scan:calls=50,") {
		t.Errorf("want 50 SCANs:\n%s", stats)
	}
	finds(t, store.Config+rule(t, "app:order:", "json"), "FAIL*app:order:987654*")
}

func TestAConfinedUser(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	yaml := fmt.Sprintf("redis: {url: 'redis://own:pw@%s'}\n", store.Primaries[0].Addr) + rule(t, "app:user:", "json")
	store.OnPrimaries(t, "ACL SETUSER own on >pw ~app:user:* ~__cp:* +@all -@admin -getrange")
	do(t, store, "SET", "app:session", pickle)
	finds(t, yaml, "oknone of its keys was found*")
	do(t, store, "SET", "app:user:987654", pickle)
	finds(t, yaml, "FAIL*app:user:987654*pickle*")

	store.OnPrimaries(t, "ACL SETUSER own -scan")
	finds(t, yaml, "warn*cannot be listed (NOPERM*")
	do(t, store, "SET", "app:user:3", pickle)
	finds(t, yaml, "FAIL*app:user:3*pickle*")
	store.OnPrimaries(t, "ACL SETUSER own resetkeys ~__cp:*")
	finds(t, yaml, "warn*cannot look at*NOPERM*")
}

func TestAReloadLooksAtNewRulesOnly(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	do(t, store, "MSET", "user:1", pickle, "order:1", pickle)
	first := store.Config + rule(t, "user:", "json")
	p := proxytest.Start(t, first)
	awaitLog(t, p, "user:1")
	both := strings.Replace(first, "}}]", `}}, {prefix: "order:", params: "<id:int>", ttl: 1m, load: {source: shop, query: "SELECT :id"}}]`, 1)
	if err := p.Reload(func() (*policy.Config, error) { return proxytest.Config(t, both), nil }); err != nil {
		t.Fatal(err)
	}
	awaitLog(t, p, "order:1")
	if n := strings.Count(p.Log(), "user:1"); n != 1 {
		t.Errorf("the first rule's key is named %d times", n)
	}
}
