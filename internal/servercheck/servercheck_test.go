package servercheck_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
	"github.com/cacheproxy/cacheproxy/proxy"
)

func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }

const everyRule = `
sources: {shop: {url: "postgres://app@%s/shop"}}
rules:
  - {prefix: "user:", params: "", ttl: 1m, load: {source: shop, query: "SELECT 1", as: hash}, invalidate_on: [{source: shop, table: users}]}
  - {prefix: "page:", late_fill_ttl: 1s}
  - {prefix: "lock:", lock: {replicas: 1}}
  - {prefix: "rate:", limit: {rate: 1, per: 1s}}
  - {prefix: "stock:", stock: {record: {source: shop, query: "INSERT INTO sales VALUES (:event, :key, :units)"}}}
  - {prefix: "other:", bypass: true}
`

func rules(t *testing.T) string { return fmt.Sprintf(everyRule, testenv.NewPort(t).Addr) }

// findings returns what the checks whose names start with name have to say.
func findings(t *testing.T, yaml, name string) (text string) {
	for _, f := range proxy.Check(t.Context(), proxytest.Config(t, yaml), proxy.Options{}) {
		switch {
		case !strings.HasPrefix(f.Name, name):
		case f.Err != nil:
			text += fmt.Sprintf("FAIL %s: %v\n", f.Name, f.Err)
		case f.Warning != "":
			text += fmt.Sprintf("warn %s: %s\n", f.Name, f.Warning)
		default:
			text += "ok\n"
		}
	}
	return strings.TrimSpace(text)
}

func want(t *testing.T, got, pattern string) {
	t.Helper()
	if !proxytest.Matches(got, pattern) {
		t.Errorf("got %q, want %q", got, pattern)
	}
}

func awaitLog(t *testing.T, p *proxytest.Proxy, pattern string) {
	t.Helper()
	testenv.Eventually(t, "the log has "+pattern, func() bool { return proxytest.Matches(p.Log(), "*"+pattern+"*") })
}

func TestTheManualsUserHasAllThatEveryRuleNeeds_redisVersions(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	store.OnPrimaries(t, "ACL SETUSER own on >pw ~* &__cp:* +@all -@admin")
	own := fmt.Sprintf("redis: {url: 'redis://own:pw@%s'}", store.Primaries[0].Addr)
	want(t, findings(t, own+rules(t), "commands"), "ok")
	store.OnPrimaries(t, "CONFIG SET maxmemory 1")
	want(t, findings(t, own+rules(t), "commands"), "ok")
	if n := store.Direct.DBSize(t.Context()).Val(); n != 0 {
		t.Errorf("the check has left %d keys", n)
	}
}

func TestAMissingCommandIsNamedWithTheRulesThatNeedIt_redisVersions(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t, "--rename-command", "PEXPIRETIME", "")
	const lacks = " needs PEXPIRETIME (unknown, or denied to the proxy's user)"
	want(t, findings(t, store.Config+rules(t), "commands"), "FAIL commands: rule user:"+lacks+"; rule lock:*"+lacks+"; rule stock:*"+lacks)
	want(t, findings(t, store.Config+"rules: [{prefix: r, limit: {rate: 1, per: 1s}}]", "commands"), "ok")
	awaitLog(t, proxytest.Start(t, store.Config+rules(t)), "level=ERROR*rule lock:*"+lacks)

	store = proxytest.Standalone(t, "--rename-command", "EVAL", "")
	want(t, findings(t, store.Config+"rules: [{prefix: page}]", "commands"), "FAIL commands: rule page* needs EVAL (ERR unknown command 'EVAL')")
	want(t, findings(t, store.Config, "commands"), "ok")
	want(t, findings(t, store.Config+"rules: [{prefix: page, db: 99}]", "commands"), "FAIL commands: rule *page* needs database 99 (ERR *)")
}

func TestEveryPrimaryIsChecked(t *testing.T) {
	store := proxytest.Cluster(t)
	last := proxytest.Dial(t, store.Primaries[2].Addr)
	last.Pipeline("ACL SETUSER default -xadd", "CONFIG SET maxmemory 1gb maxmemory-policy allkeys-lfu")
	last.Expect("OK", "OK")
	defer last.Must("ACL SETUSER default +@all", "OK")
	defer last.Must("CONFIG SET maxmemory 0 maxmemory-policy noeviction", "OK")
	want(t, findings(t, store.Config+rules(t), "commands"), "ok\nok\nFAIL commands on "+store.Primaries[2].Addr+": rule stock:* needs XADD (*)")
	want(t, findings(t, store.Config, "eviction"), "ok\nok\nwarn eviction on "+store.Primaries[2].Addr+": maxmemory-policy allkeys-lfu *")
}

func TestAPolicyThatCanEvictALockOrASaleIsNamedWithoutConfig_redisVersions(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		maxmemory, policy, finding string
		locks, sales               int
	}{
		{"1gb", "noeviction", "ok", 0, 0},
		{"0", "allkeys-lru", "ok", 0, 0},
		{"1gb", "volatile-lru", "warn eviction: maxmemory-policy volatile-lru can evict locks that are taken with SET NX,*", 1, 0},
		{"1gb", "allkeys-random", "warn eviction: maxmemory-policy allkeys-random can evict held locks, *sales*", 1, 1},
	} {
		store := proxytest.Standalone(t, "--maxmemory", c.maxmemory, "--maxmemory-policy", c.policy, "--rename-command", "CONFIG", "")
		want(t, findings(t, store.Config, "eviction"), c.finding)
		p := proxytest.Start(t, store.Config+"rules: [{prefix: k, lock: {}}]")
		awaitPolicy(t, p, c.policy)
		locks, sales := p.Metric(`cacheproxy_redis_evictable{data="locks"`), p.Metric(`cacheproxy_redis_evictable{data="sales"`)
		if locks != c.locks || sales != c.sales {
			t.Errorf("under %s, the metric is %d for locks and %d for sales", c.policy, locks, sales)
		}
		if warned := proxytest.Matches(p.Log(), "*level=WARN*"+c.policy+"*"); warned != (c.locks == 1) {
			t.Errorf("under %s, the log is %q", c.policy, p.Log())
		}
	}
}

func awaitPolicy(t *testing.T, p *proxytest.Proxy, name string) {
	t.Helper()
	testenv.Eventually(t, "the metric names "+name, func() bool {
		_, page := p.Get("/metrics")
		return strings.Contains(page, `policy="`+name+`"`)
	})
}

func TestAChangedPolicyIsNoticedAndEachFindingIsLoggedOnce(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t, "--rename-command", "PEXPIRETIME", "", "--maxmemory", "1gb")
	yaml := store.Config + "rules: [{prefix: k, lock: {}}]"
	p := proxytest.Start(t, yaml)
	awaitPolicy(t, p, "noeviction")
	store.OnPrimaries(t, "CONFIG SET maxmemory-policy volatile-ttl")
	if err := p.Reload(func() (*policy.Config, error) { return proxytest.Config(t, yaml), nil }); err != nil {
		t.Fatal(err)
	}
	awaitPolicy(t, p, "volatile-ttl")
	if log := p.Log(); strings.Count(log, "PEXPIRETIME") != 1 || strings.Count(log, "volatile-ttl") != 1 {
		t.Errorf("the log is %q", log)
	}

	store.OnPrimaries(t, "ACL SETUSER default -info")
	want(t, findings(t, yaml, "eviction"), "warn eviction: INFO does not give*")
}

func TestABusyRedisIsNotSaidToLackAnything(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	yaml := store.Config + "rules: [{prefix: k, lock: {}}]"
	p := proxytest.Start(t, yaml)
	awaitPolicy(t, p, "noeviction")
	store.Primaries[0].Busy(t)
	if err := p.Reload(func() (*policy.Config, error) { return proxytest.Config(t, yaml), nil }); err != nil {
		t.Fatal(err)
	}
	awaitPolicy(t, p, "unknown")
	if strings.Contains(p.Log(), "check=") {
		t.Errorf("the log is %q", p.Log())
	}
}
