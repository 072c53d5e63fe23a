package fleet_test

import (
	"os"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }

const rules = "rules: [{prefix: 'page:'}]\n"

// reload makes a proxy announce itself now, and not after its pause.
func reload(t *testing.T, p *proxytest.Proxy, yaml string) {
	if err := p.Reload(func() (*policy.Config, error) { return proxytest.Config(t, yaml), nil }); err != nil {
		t.Fatal(err)
	}
}

func TestProxiesWarnOfEachOthersRules(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		sees := func(p *proxytest.Proxy, yaml string, differing int) {
			t.Helper()
			testenv.Eventually(t, "the count of differing proxies", func() bool {
				reload(t, p, store.Config+yaml)
				return p.Metric("cacheproxy_peers_differing") == differing
			})
		}
		ruled, relay := proxytest.StartAs(t, "ruled", store.Config+rules), proxytest.StartAs(t, "relay", store.Config)
		sees(relay, "", 1)
		sees(ruled, rules, 1)
		if strings.Count(ruled.Log(), "other=relay") != 1 || !strings.Contains(relay.Log(), "other=ruled") {
			t.Errorf("each should warn once:\n%s\n%s", ruled.Log(), relay.Log())
		}
		if ruled.Metric(`cacheproxy_config_info{hash="`+proxytest.Config(t, rules).RulesHash()) != 1 {
			t.Error("the hash is not exported")
		}

		sees(relay, rules, 0)
		sees(ruled, rules, 0)
		sees(relay, "", 1)
		sees(ruled, rules, 1)
		relay.Stop()
		if n := store.Direct.HLen(t.Context(), "__cp:proxies").Val(); n != 1 {
			t.Errorf("%d proxies are listed after one has left", n)
		}

		store.Direct.HSet(t.Context(), "__cp:proxies", "crashed", `1 {"rulesHash":"other"}`)
		testenv.Eventually(t, "the lapsed entry to go", func() bool {
			sees(ruled, rules, 0)
			return store.Direct.HLen(t.Context(), "__cp:proxies").Val() == 1
		})
	})
}

func TestPlainRelaysStoreNothing(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	proxytest.StartAs(t, "relay", store.Config)
	testenv.Eventually(t, "the announcement", func() bool {
		return strings.Contains(store.Direct.Info(t.Context(), "commandstats").Val(), "cmdstat_hgetall")
	})
	if n := store.Direct.DBSize(t.Context()).Val(); n != 0 {
		t.Errorf("Redis has %d keys", n)
	}
}
