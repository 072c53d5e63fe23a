package lock_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestAFullRedisRenewsExtendsAndReleases_redisVersions(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	p := proxytest.Start(t, store.Config)
	holder, other := p.Dial(), p.Dial()
	token := asToken(t, holder.Do("LOCK.ACQUIRE k a PX 1500 WATCHDOG"), 0)
	store.OnPrimaries(t, "CONFIG SET maxmemory 1")
	other.Must("SET plain a NX", "-OOM*")

	before := p.Metric("cacheproxy_lock_renewals_total")
	testenv.Eventually(t, "a whole lease has passed", func() bool { return p.Metric("cacheproxy_lock_renewals_total") >= before+4 })
	other.Must("LOCK.ACQUIRE k b", "nil")
	holder.Must("LOCK.EXTEND k a PX 3600000", "1")
	other.Must("LOCK.ACQUIRE k a", fmt.Sprint(token))
	livesFor(t, store, "k", time.Hour)
	livesFor(t, store, grantOf("k"), time.Hour+10*time.Second)
	holder.Pipeline("LOCK.RELEASE k a", "LOCK.ACQUIRE k a", "EXISTS k")
	holder.Expect("1", "-OOM*", "0")
}

func TestAWatchdogOutlastsTheEvictionOfItsGrant(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	c := proxytest.Start(t, store.Config).Dial()
	token := c.Do("LOCK.ACQUIRE k a PX 3000 WATCHDOG")
	store.Direct.Del(t.Context(), grantOf("k"))
	testenv.Eventually(t, "the grant is back", func() bool { return store.Direct.Exists(t.Context(), grantOf("k")).Val() == 1 })
	c.Must("LOCK.ACQUIRE k a", token)
}

// The names and values are those that format 1 stored for the key {0}k.
func TestAGrantOfFormat1StillCounts(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		const old = "__cp:lock{0}{0}k"
		c := proxytest.Start(t, store.Config).Dial()
		token := time.Now().Add(time.Hour).UnixMicro() // The clock alone would give less.
		store.Direct.Set(t.Context(), "{0}k", "a", time.Minute)
		store.Direct.Set(t.Context(), old, fmt.Sprint(token, " 1 a"), 2*time.Hour)
		c.Must("LOCK.ACQUIRE {0}k a", fmt.Sprint(token))
		c.Must("LOCK.RELEASE {0}k a", "1")
		token = asToken(t, c.Do("LOCK.ACQUIRE {0}k b"), token)
		if store.Direct.Exists(t.Context(), old).Val() != 0 {
			t.Error("the old grant is still there")
		}

		store.OnPrimaries(t, "FLUSHALL")
		store.Direct.Set(t.Context(), old, token, 2*time.Hour)
		asToken(t, c.Do("LOCK.ACQUIRE {0}k c"), token)
	})
}

func TestLocksWorkInASlotThatIsLeftMigrating_redisVersions(t *testing.T) {
	t.Parallel()
	store := proxytest.StoreOf(t, testenv.NewCluster(t))
	p := proxytest.Start(t, store.Config+"rules: [{prefix: '{b}safe', lock: {replicas: 1}}]")
	c := p.Dial()
	tokens := map[string]int64{}
	for _, name := range []string{"stays", "moved", "split", "safe", "freed"} {
		tokens[name] = asToken(t, c.Do("LOCK.ACQUIRE {b}"+name+" a PX 600000"), 0)
	}
	c.Must("LOCK.RELEASE {b}freed a", "1")
	// Only a grant that is found can make the next token higher than this.
	tokens["freed"] += time.Hour.Microseconds()
	store.Direct.Set(t.Context(), grantOf("{b}freed"), tokens["freed"], time.Hour)
	c.Must("SET {b}plain a", "OK")

	move := store.BeginMove(t, command.Slot([]byte("b")), store.Primaries[0], store.Primaries[1])
	move.Keys("{b}moved", grantOf("{b}split"))

	tokens["new"] = asToken(t, c.Do("LOCK.ACQUIRE {b}new a"), 0)
	tokens["freed"] = asToken(t, c.Do("LOCK.ACQUIRE {b}freed a"), tokens["freed"])
	for name, token := range tokens {
		key := "{b}" + name
		if name == "split" {
			c.Must("LOCK.ACQUIRE "+key+" a", "-ERR cacheproxy: the key's slot is being moved*was not run*")
		} else {
			c.Must("LOCK.ACQUIRE "+key+" a", fmt.Sprint(token))
		}
		c.Pipeline("LOCK.ACQUIRE "+key+" b", "LOCK.EXTEND "+key+" a", "GET "+key, "LOCK.RELEASE "+key+" a", "GET "+key, "LOCK.ACQUIRE "+key+" b PX 600000", "GET "+key)
		c.Expect("nil", "1", "a", "1", "nil")
		tokens[name] = asToken(t, c.Receive(), token)
		c.Expect("b")
	}
	c.Pipeline("LOCK.ACQUIRE {b}plain b", "LOCK.EXTEND {b}plain a", "LOCK.RELEASE {b}plain a")
	c.Expect("nil", "1", "1")

	waiter := p.Dial()
	waiter.Pipeline("LOCK.ACQUIRE {b}new c PX 1500 WAIT 20000 WATCHDOG")
	awaitMetric(t, p, "waiters", 1)
	c.Must("LOCK.RELEASE {b}new b", "1")
	asToken(t, waiter.Receive(), tokens["new"])
	testenv.Eventually(t, "the watchdog renews", func() bool { return p.Metric("cacheproxy_lock_renewals_total") > 0 })
	delete(tokens, "new")

	move.Finish()
	for name, token := range tokens {
		c.Must("LOCK.ACQUIRE {b}"+name+" b", fmt.Sprint(token))
	}
}
