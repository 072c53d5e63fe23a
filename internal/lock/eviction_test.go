package lock_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const volatileLRU = "CONFIG SET maxmemory 1gb maxmemory-policy volatile-lru"

// volatileRedis returns a Redis that may evict any key with an expiry.
func volatileRedis(t *testing.T) *proxytest.Store {
	store := proxytest.Standalone(t)
	store.OnPrimaries(t, volatileLRU)
	return store
}

// pinningProxy returns a proxy that has learned of the policy, however slow the machine is.
func pinningProxy(t *testing.T, store *proxytest.Store) *proxytest.Proxy {
	p := proxytest.Start(t, store.Config)
	testenv.Eventually(t, "the proxy knows the policy", func() bool {
		_, page := p.Get("/metrics")
		return strings.Contains(page, `policy="volatile-lru"`)
	})
	return p
}

// evictAll has Redis evict every key that it may, and leaves it full.
func evictAll(t *testing.T, store *proxytest.Store) {
	store.Direct.Set(t.Context(), "cached", "v", time.Hour)
	store.OnPrimaries(t, "CONFIG SET maxmemory 1")
	testenv.Eventually(t, "Redis has nothing left to evict", func() bool { return store.Direct.Set(t.Context(), "more", "v", time.Hour).Err() != nil })
	if store.Direct.Exists(t.Context(), "cached").Val() != 0 {
		t.Fatal("nothing was evicted")
	}
}

func TestAHeldLockIsNotEvictedWithTheKeysThatExpire_redisVersions(t *testing.T) {
	t.Parallel()
	store := volatileRedis(t)
	p := pinningProxy(t, store)
	holder, other := p.Dial(), p.Dial()
	token := asToken(t, holder.Do("LOCK.ACQUIRE k a PX 600000"), 0)
	evictAll(t, store)
	holder.Pipeline("LOCK.EXTEND k a PX 600000", "LOCK.ACQUIRE k a")
	holder.Expect("1", fmt.Sprint(token))

	store.OnPrimaries(t, volatileLRU)
	other.Pipeline("LOCK.ACQUIRE k b", "SET k b NX PX 1000", "GET k")
	other.Expect("nil", "nil", "a")
	holder.Must("LOCK.RELEASE k a", "1")
	livesFor(t, store, grantOf("k"), 10*time.Second+time.Millisecond)
	token = asToken(t, other.Do("LOCK.ACQUIRE k b"), token)
	other.Must("DEL k", "1")
	asToken(t, holder.Do("LOCK.ACQUIRE k a"), token)
}

func TestAPinnedLockEndsWithItsLeaseEvenIfNoProxyHasFreedIt(t *testing.T) {
	t.Parallel()
	store := volatileRedis(t)
	store.OnPrimaries(t, "ACL SETUSER default -zrange")
	c := pinningProxy(t, store).Dial()
	token := asToken(t, c.Do("LOCK.ACQUIRE k a PX 100"), 0)
	token = asToken(t, c.Do("LOCK.ACQUIRE k b PX 1 WAIT 20000"), token)
	testenv.Eventually(t, "the lease is over", func() bool { return store.Direct.Time(t.Context()).Val().UnixMicro() > token+2000 })
	c.Pipeline("GET k", "LOCK.EXTEND k b", "LOCK.RELEASE k b")
	c.Expect("b", "0", "0")
	asToken(t, c.Do("LOCK.ACQUIRE k b"), token)
}

func TestAnotherProxyFreesThePinnedLocksWhoseLeasesEnd(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		store.OnPrimaries(t, volatileLRU)
		defer store.OnPrimaries(t, "CONFIG SET maxmemory 0 maxmemory-policy noeviction")
		first := pinningProxy(t, store)
		c := first.Dial()
		c.Pipeline("LOCK.ACQUIRE lapsed a PX 50", "LOCK.ACQUIRE deleted a PX 50", "DEL deleted", "LOCK.ACQUIRE replaced a PX 50", "DEL replaced", "HSET replaced f v",
			"LOCK.ACQUIRE shortened a PX 600000", "LOCK.EXTEND shortened a PX 50", "LOCK.ACQUIRE held a PX 600000")
		c.Expect("1*", "1*", "*", "1*", "*", "1", "1*", "1", "1*")
		first.Stop()
		// The held lock is looked at too early.
		store.Direct.ZIncrBy(t.Context(), "__cp:pins", -600_000, "0:held")

		c = pinningProxy(t, store).Dial()
		testenv.Eventually(t, "only the held lock is listed", func() bool { return c.Do("ZRANGE __cp:pins 0 -1") == "[0:held]" })
		c.Pipeline("MGET lapsed shortened held", "HGET replaced f", "PTTL "+grantOf("held"))
		c.Expect("[nil nil a]", "v", "-1")
		for _, key := range []string{"lapsed", "deleted", "replaced", "shortened"} {
			if c.Do("PTTL "+grantOf(key)) == "-1" {
				t.Errorf("the grant of %s never expires", key)
			}
		}
	})
}

func TestAPinnedLockIsFreedAfterAChangeOfPolicyAndARestart(t *testing.T) {
	t.Parallel()
	store := volatileRedis(t)
	store.OnPrimaries(t, "ACL SETUSER default -zrange") // The first proxy cannot free it.
	first := pinningProxy(t, store)
	asToken(t, first.Dial().Do("LOCK.ACQUIRE k a PX 50"), 0)
	first.Stop()
	store.OnPrimaries(t, "CONFIG SET maxmemory-policy noeviction")
	store.OnPrimaries(t, "ACL SETUSER default +zrange")

	c := proxytest.Start(t, store.Config).Dial()
	testenv.Eventually(t, "the lock is free", func() bool { return c.Do("SET k b NX") == "OK" })
}

// The names and values are those that format 2 stored.
func TestLocksAndTokensOfFormat2StillCount(t *testing.T) {
	t.Parallel()
	for _, store := range []*proxytest.Store{proxytest.Standalone(t), volatileRedis(t)} {
		c := proxytest.Start(t, store.Config).Dial()
		token := time.Now().Add(time.Hour).UnixMicro() // The clock alone would give less.
		const owner = "@1"
		store.Direct.Set(t.Context(), "{0}x", owner, time.Minute)
		store.Direct.Set(t.Context(), "__cp:lock@27kc:{0}x", fmt.Sprint(token, " 1 ", owner), 2*time.Hour)
		store.Direct.Set(t.Context(), "__cp:lock{17328}freed", token, 2*time.Hour)
		c.Pipeline("LOCK.ACQUIRE {0}x b", "LOCK.ACQUIRE {0}x "+owner, "LOCK.EXTEND {0}x "+owner, "LOCK.RELEASE {0}x "+owner)
		c.Expect("nil", fmt.Sprint(token), "1", "1")
		c.Pipeline("LOCK.ACQUIRE {0}x b", "LOCK.ACQUIRE freed b")
		c.Expect(fmt.Sprint(token+1), fmt.Sprint(token+1))
	}
}
