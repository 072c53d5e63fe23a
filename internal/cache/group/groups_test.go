package group_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/cacheproxy/cacheproxy/internal/maintain"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/proxy"
)

func TestAGroupLosesItsValuesNegativeEntriesAndLoadsWithNoScan(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newCatalogue(t, store)
		c, other := s.proxy(allRules).Dial(), s.proxy(allRules).Dial()
		awaitUpkeep(t, store)
		c.Must("MGET cat:5:page:0 cat:5:page:1 cat:55:page:1 cat:6:page:1", "[nil 1 1 1]")
		c.Pipeline("SET cat:5:page:2 mine EX 86400", "SET html:5:1 a", "HSET html:5:2 f v", "SET html:55:1 a", "SET html:5:other a")
		c.Expect("OK", "OK", "1", "OK", "OK")
		c.Send("EVAL", "return redis.call('SET', KEYS[1], 'a')", "1", "html:5:3")
		c.Pipeline("MULTI", "SET html:5:4 a", "EXEC")
		c.Expect("OK", "OK", "QUEUED", "[OK]")
		resume := s.pausedRead(other, "cat:5:page:3")

		s.version.Store(2)
		c.Pipeline("DEL product:5", "DEL product:7", "EXISTS html:5:1 html:5:2 html:5:3 html:5:4")
		c.Expect("0", "0", "0")
		resume()
		other.Expect("1")
		other.Must("MGET cat:5:page:0 cat:5:page:1 cat:5:page:2 cat:5:page:3", "[2 2 2 2]")
		other.Must("MGET cat:55:page:1 cat:6:page:1 html:55:1 html:5:other", "[1 1 a a]")

		before := scans(t, store)
		c.Pipeline("DEL product:5", "DEL product:5", "DEL product:8")
		c.Expect("0", "0", "0")
		if n := scans(t, store) - before; n > 0 {
			t.Errorf("%d SCANs", n)
		}
		if n := entries(t, store); n != 3 {
			t.Errorf("the index has %d entries, want those of the 3 keys that are left", n)
		}
	})
}

func TestALostIndexLeavesNoMemberStale(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newCatalogue(t, store)
		p := s.proxy(allRules)
		c, waiting := p.Dial(), p.Dial()
		c.Pipeline("MGET cat:5:page:0 cat:5:page:1 cat:6:page:1 slug:MUG", "SET html:5:1 a")
		c.Expect("[nil 1 1 1]", "OK")
		resume := s.pausedRead(waiting, "cat:5:page:3")
		awaitUpkeep(t, store)
		loseIndex(t, store)
		c.Must("GET cat:5:page:2", "1") // This makes the shard anew.

		s.version.Store(2)
		c.Must("DEL product:5", "0")
		resume()
		waiting.Expect("1")
		c.Must("MGET cat:5:page:0 cat:5:page:1 cat:5:page:2 cat:5:page:3 html:5:1 cat:6:page:1", "[2 2 2 2 nil 1]")

		before := scans(t, store)
		c.Pipeline("DEL product:6 slug:mug", "MGET cat:6:page:1 slug:MUG")
		c.Expect("0", "[2 2]")
		if n := scans(t, store) - before; n > 0 {
			t.Errorf("%d SCANs after the index was built again", n)
		}
	})
}

func TestMembersFromBeforeTheGroupAreFound(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	p := s.proxy(pagesRule + asideRule)
	c := p.Dial()
	for round := range 2 { // The second finds an index that is out of date.
		c.Must(fmt.Sprint("GET cat:5:page:1", round), fmt.Sprint(round+1))
		c.Must("SET html:5:1 a", "OK")
		s.reload(p, allRules)
		s.version.Add(1)
		c.Must("DEL product:5", "0")
		c.Must(fmt.Sprint("MGET html:5:1 cat:5:page:1", round), fmt.Sprintf("[nil %d]", round+2))
		awaitUpkeep(t, s.store)
		s.reload(p, pagesRule+asideRule)
		testenv.Eventually(t, "the index is given up", func() bool {
			for _, name := range shards(t, s.store) {
				if s.store.Direct.ZScore(t.Context(), name, "!complete").Err() == nil {
					return false
				}
			}
			return true
		})
	}
}

func TestAStartInvalidatesWhatAProxyWithoutTheGroupHasStored(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	c, old := s.proxy(allRules).Dial(), s.proxy(pagesRule+asideRule)
	awaitUpkeep(t, s.store)
	c.Must("GET cat:6:page:1", "1")
	old.Dial().Must("MGET cat:5:page:0 cat:5:page:1", "[nil 1]")
	old.Dial().Must("SET html:5:1 a", "OK")
	s.version.Store(2)
	c.Must("DEL product:5", "0")

	old.Stop()
	s.proxy(allRules)
	testenv.Eventually(t, "the read-through keys are gone", func() bool { return c.Do("MGET cat:5:page:0 cat:5:page:1 html:5:1") == "[2 2 a]" })
	c.Must("GET cat:6:page:1", "1")
	// The cache-aside key, which may be a lock, has been given an entry instead.
	c.Pipeline("DEL product:5", "GET html:5:1")
	c.Expect("0", "nil")
}

func TestARecomputableKeyThatWasWrittenStraightToRedisIsInvalidatedByTheScan(t *testing.T) {
	t.Parallel()
	rules := strings.Replace(allRules, asideRule, "\n  - {prefix: 'html:', params: '<cat:int>:<page:int>', recomputable: true}", 1)
	s := newCatalogue(t, proxytest.Standalone(t))
	first := s.proxy(rules)
	awaitUpkeep(t, s.store)
	first.Dial().Must("SET html:6:1 indexed", "OK")
	first.Stop()
	s.store.Direct.Set(t.Context(), "html:5:1", "stale", 0)

	c := s.proxy(rules).Dial()
	testenv.Eventually(t, "the key with no entry is gone", func() bool { return s.store.Direct.Exists(t.Context(), "html:5:1").Val() == 0 })
	c.Must("GET html:6:1", "indexed")
}

func TestAGroupOfSeveralPagesOfEntriesIsInvalidatedWhole(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	c, pairs := s.proxy(allRules).Dial(), ""
	for page := range 1100 {
		pairs += fmt.Sprintf(" html:5:%d a", page)
	}
	c.Pipeline("MSET"+pairs, "DEL product:5", "KEYS html:*")
	c.Expect("OK", "0", "[]")
}

func TestWhatDependsOnAGroupGoesEvenIfNoMemberIsCached(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	c := s.proxy(strings.Replace(pagesRule, "ttl: 1h,", "ttl: 1h, also_invalidate: ['html:<cat>:<page>', 'top:<cat>'],", 1) + asideRule +
		strings.Replace(productRule, ", 'html:<cat>:*'", "", 1)).Dial()
	c.Pipeline("MSET html:5:1 a html:6:1 a top:5 a top:6 a", "DEL product:5", "MGET html:5:1 top:5 html:6:1 top:6")
	c.Expect("OK", "0", "[nil nil a a]")
}

func TestEmbeddersAndPurgeReachGroupsSpellingsAndLocalCopies(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	rules := strings.ReplaceAll(allRules, "negative_ttl", "local: 1h, negative_ttl")
	p := s.proxy(rules)
	c := p.Dial()
	testenv.Eventually(t, "copies are used", func() bool {
		c.Must("MGET cat:5:page:1 slug:MUG", "[1 1]")
		return p.Metric("cacheproxy_local_hits_total") > 1
	})
	s.version.Store(2)
	if err := p.Invalidate(t.Context(), 0, "product:5", "slug:Mug"); err != nil {
		t.Fatal(err)
	}
	c.Must("MGET cat:5:page:1 slug:MUG", "[2 2]")

	s.store.Direct.Set(t.Context(), "product:5", "a", 0)
	err := proxy.Maintain(proxytest.Config(t, s.yaml(rules)), proxy.Options{Loaders: proxytest.Loaders{"code": s}}, func(m proxy.Maintenance) error {
		return m.Purge(t.Context(), 0, "product:*", false, func(maintain.Result) {})
	})
	if left := s.store.Direct.Exists(t.Context(), "cat:5:page:1").Val(); err != nil || left > 0 {
		t.Errorf("%d members are left after a purge: %v", left, err)
	}
}

func TestAUserWithNoRightToTheIndexStillKeepsIt(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	s.store.OnPrimaries(t, "ACL SETUSER plain on >pw ~html:5:* ~product:* ~slug:* +get +set +del")
	s.store.OnPrimaries(t, "ACL SETUSER noscripts on >pw ~* +@all -@scripting")
	p := s.proxy(allRules)
	awaitUpkeep(t, s.store)
	for _, user := range []string{"plain", "noscripts"} {
		c := p.Dial()
		c.Pipeline("AUTH "+user+" pw", "SET html:5:1 a", "SET slug:MUG a", "GET slug:MUG", "DEL product:5 slug:mug", "GET html:5:1", "GET slug:MUG")
		c.Expect("OK", "OK", "OK", "a", "0", "nil", "1")
	}
	c, before := p.Dial(), entries(t, s.store)
	c.Pipeline("AUTH plain pw", "SET html:6:1 a")
	c.Expect("OK", "-NOPERM*")
	if n := entries(t, s.store); n != before {
		t.Errorf("a refused write made %d entries", n-before)
	}
}

func TestAKeyThatCannotBeIndexedIsNotCached(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	c := s.proxy(allRules).Dial()
	awaitUpkeep(t, s.store)
	s.store.OnPrimaries(t, "ACL SETUSER default -zadd")
	c.Must("GET cat:5:page:1", "1")
	s.version.Store(2)
	c.Must("GET cat:5:page:1", "2")
}

func TestAFullRedisStillInvalidatesGroupsAndTakesNoEntries(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	c := s.proxy(allRules).Dial()
	c.Pipeline("MGET cat:5:page:1 cat:6:page:1", "MSET html:5:1 a html:6:1 a")
	c.Expect("[1 1]", "OK")
	awaitUpkeep(t, s.store)
	s.store.OnPrimaries(t, "CONFIG SET maxmemory 1")
	s.version.Store(2)
	c.Pipeline("DEL product:5", "MGET cat:5:page:1 html:5:1")
	c.Expect("0", "[2 nil]")
	c.Must("SET html:7:1 a", "-OOM*")
	if n := entries(t, s.store); n != 2 {
		t.Errorf("the index has %d entries, want those of the 2 keys", n)
	}
	loseIndex(t, s.store)
	c.Pipeline("DEL product:6", "MGET cat:6:page:1 html:6:1")
	c.Expect("0", "[2 nil]")
}

func TestAGroupIsInvalidatedAgainAfterARestartFromASnapshot(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	p := s.proxy(allRules)
	c := p.Dial()
	c.Must("MGET cat:5:page:1 cat:5:page:2 slug:MUG cat:6:page:1", "[1 1 1 1]")
	awaitUpkeep(t, s.store)
	c.Must("SAVE", "OK")
	// Two are evicted and pruned, so the invalidation does not meet them.
	s.store.Direct.Del(t.Context(), "cat:5:page:2", "slug:MUG")
	loseIndex(t, s.store)
	s.version.Store(2)
	c.Must("DEL product:5 slug:mug", "0")

	s.store.Primaries[0].Kill()
	s.store.Primaries[0].Start()
	testenv.Eventually(t, "they are gone again", func() bool {
		c := p.Dial()
		defer c.Close()
		return c.Do("MGET cat:5:page:1 cat:5:page:2 slug:MUG cat:6:page:1") == "[2 2 2 1]"
	})
}

func TestAClusterNodeThatHasLostEntriesIsNotBelieved(t *testing.T) {
	topology, err := testenv.StartCluster(false)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = topology.Close() })
	s := newCatalogue(t, proxytest.StoreOf(t, topology))
	p := s.proxy(allRules)
	c, keys := p.Dial(), ""
	awaitUpkeep(t, s.store)
	s.store.OnPrimaries(t, "SAVE")
	for page := range 20 {
		keys += fmt.Sprint(" cat:5:page:", page+1)
	}
	c.Must("MGET"+keys, "[1 *1]")
	for _, server := range topology.Primaries {
		for _, name := range server.Client().Keys(t.Context(), "__cp:index:*:?").Val() {
			if server.Client().ZCard(t.Context(), name).Val() > 1 {
				server.Kill()
				server.Start()
			}
		}
	}
	s.version.Store(2)
	testenv.Eventually(t, "the Cluster is back", func() bool {
		c := p.Dial()
		defer c.Close()
		return c.Do("DEL product:5") == "0"
	})
	c.Must("MGET"+keys, "["+strings.TrimSpace(strings.Repeat("2 ", 20))+"]")
}

func TestAGroupIsFoundEvenIfTheIndexIsNeverComplete(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	c := s.proxy(allRules).Dial()
	c.Pipeline("MGET cat:5:page:0 cat:5:page:1 cat:6:page:1 slug:MUG", "SET html:5:1 a")
	c.Expect("[nil 1 1 1]", "OK")
	awaitUpkeep(t, s.store)

	// It looks as if other proxies built the index again and again, and it was evicted each time.
	claim := strings.Replace(s.store.Direct.Keys(t.Context(), "__cp:index:*:verified").Val()[0], "verified", "build", 1)
	s.store.Direct.Set(t.Context(), claim, 0, 0)
	ctx, stop := context.WithCancel(t.Context())
	var claiming sync.WaitGroup
	claiming.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
			s.store.Direct.Incr(ctx, claim)
		}
	})
	defer claiming.Wait()
	defer stop()
	loseIndex(t, s.store)
	s.version.Store(2)
	c.Pipeline("DEL product:5 slug:mug", "MGET cat:5:page:0 cat:5:page:1 html:5:1 slug:MUG cat:6:page:1")
	c.Expect("0", "[2 2 nil 2 1]")
}

func TestTheEntriesOfKeysThatHaveGoneArePruned(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	p, ctx := s.proxy(allRules), t.Context()
	c, waiting, keys := p.Dial(), p.Dial(), ""
	for page := range 1000 {
		keys += fmt.Sprint(" cat:5:page:", page+10)
	}
	c.Pipeline("MGET cat:5:page:0 cat:5:page:1", "MSET"+strings.ReplaceAll(keys+" ", " cat", " a cat")[2:]+"a", "SET html:5:1 a")
	c.Expect("[nil 1]", "OK", "OK")
	resume := s.pausedRead(waiting, "cat:5:page:2")
	awaitUpkeep(t, s.store)
	s.store.Direct.Del(ctx, strings.Fields(keys)...)
	// The entries are dated back, and the next round of upkeep is made due.
	for _, shard := range shards(t, s.store) {
		_, err := s.store.Direct.TxPipelined(ctx, func(pipe redis.Pipeliner) error {
			for _, entry := range s.store.Direct.ZRangeByLex(ctx, shard, &redis.ZRangeBy{Min: "[0", Max: "+"}).Val() {
				pipe.ZRem(ctx, shard, entry)
				pipe.ZAdd(ctx, shard, redis.Z{Member: entry[:len(entry)-16] + strings.Repeat("0", 16)})
			}
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	s.store.Direct.Del(ctx, s.store.Direct.Keys(ctx, "__cp:index:*:upkeep").Val()...)
	s.proxy(allRules)
	testenv.Eventually(t, "only the value, negative entry, lease and cache-aside key are left", func() bool { return entries(t, s.store) == 4 })

	s.version.Store(2)
	c.Must("DEL product:5", "0")
	resume()
	waiting.Expect("1")
	c.Must("MGET cat:5:page:0 cat:5:page:1 cat:5:page:2 html:5:1", "[2 2 2 nil]")
}

func TestAWriteWhoseClientLeavesAtOnceStillOutdatesSpellings(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	p := s.proxy(allRules)
	c, leaving := p.Dial(), p.Dial()
	c.Must("GET slug:MUG", "1")
	s.version.Store(2)
	leaving.Pipeline("CLIENT REPLY OFF", "DEL slug:mug")
	_ = leaving.Close()
	testenv.Eventually(t, "the other spelling is gone", func() bool { return c.Do("GET slug:MUG") == "2" })
}

func TestAFillThatIsOlderThanItsGroupsInvalidationIsNotKept(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	p := s.proxy(strings.Replace(allRules, "<page:int>', hold: 0", "<page:int>', hold: 1h", 1))
	c := p.Dial()
	awaitUpkeep(t, s.store)
	for category, evicted := range []bool{false, true} {
		key, filler := fmt.Sprintf("html:%d:1", category), p.Dial()
		filler.Must("GET "+key, "nil")
		if evicted {
			loseIndex(t, s.store)
		}
		c.Must(fmt.Sprint("DEL product:", category), "0")
		filler.Must("SET "+key+" old", "OK")
		c.Must("EXISTS "+key, "0")
	}
}
