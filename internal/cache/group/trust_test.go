package group_test

import (
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func verifiedKey(t *testing.T, store *proxytest.Store) string {
	return store.Direct.Keys(t.Context(), "__cp:index:*:verified").Val()[0]
}

func TestWritesDoNotWaitForABuildAndLeaveNoSpellingStale(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	c, other := s.proxy(slugRule).Dial(), s.proxy(slugRule).Dial()
	awaitUpkeep(t, s.store)
	// It looks as if another proxy were building the index, and never ended.
	claim := strings.Replace(verifiedKey(t, s.store), "verified", "build", 1)
	s.store.Direct.Set(t.Context(), claim, "another", 0)
	other.Must("MGET slug:MUG slug:Mug slug:mUg slug:muG slug:NONE", "[1 1 1 1 nil]")
	loseIndex(t, s.store)

	s.version.Store(2)
	c.Must("DEL slug:mug slug:none", "0")
	other.Pipeline("GETDEL slug:mUg", "MGET slug:MUG slug:NONE")
	other.Expect("nil", "[2 2]")
	s.version.Store(3)
	other.Must("GET slug:MUG", "2") // It has an entry now, and so is cached.
	c.Must("SET slug:mug mine", "OK")
	other.Must("GET slug:MUG", "3")

	s.store.Direct.Del(t.Context(), claim)
	s.store.Direct.Del(t.Context(), strings.Replace(claim, "build", "upkeep", 1))
	s.proxy(slugRule)
	awaitUpkeep(t, s.store)
	s.version.Store(4)
	other.Must("MGET slug:Mug slug:muG slug:MUG", "[4 4 3]")
}

func TestAProxyUserWithNoRightToTheIndexStillWritesAndServesNothingStale(t *testing.T) {
	t.Parallel()
	for _, rights := range []string{"-scan -@sortedset", "-scan", "-zadd", "-zrangebylex"} {
		t.Run(rights, func(t *testing.T) {
			s := newCatalogue(t, proxytest.Standalone(t))
			s.store.OnPrimaries(t, "ACL SETUSER default "+rights)
			c := s.proxy(slugRule).Dial()
			c.Must("MGET slug:mug slug:MUG slug:cup", "[1 1 1]")
			s.version.Store(2)
			c.Pipeline("DEL slug:mug", "MGET slug:mug slug:MUG slug:cup")
			c.Expect("1", "[2 2 1]")
			c.Pipeline("SET slug:Mug mine", "MULTI", "SET slug:MUG mine", "EXEC")
			c.Expect("OK", "OK", "QUEUED", "[OK]")
			s.version.Store(3)
			c.Pipeline("SET slug:mug mine", "MGET slug:mug slug:Mug slug:MUG")
			c.Expect("OK", "[mine 3 3]")
		})
	}
}

func TestALockThatCannotBeIndexedIsTakenAndSaidToBe(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	c := s.proxy(allRules).Dial()
	awaitUpkeep(t, s.store)
	s.store.OnPrimaries(t, "ACL SETUSER default -zadd")
	c.Pipeline("SET html:5:1 me NX", "SET html:5:1 you NX", "GET html:5:1")
	c.Expect("OK", "nil", "me")
}

func TestTheDependentsOfEverySpellingGoWithIt(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	p := s.proxy(strings.Replace(slugRule, "ttl: 1h,", "ttl: 1h, also_invalidate: ['page:<slug>'],", 1))
	c := p.Dial()
	for _, invalidate := range []func(){
		func() { c.Must("DEL slug:Mug", "0") },
		func() {
			if err := p.Invalidate(t.Context(), 0, "slug:Mug"); err != nil {
				t.Fatal(err)
			}
		},
	} {
		c.Pipeline("GET slug:MUG", "MSET page:mug a page:MUG a page:Mug a page:cup a")
		c.Expect("1", "OK")
		invalidate()
		c.Must("MGET page:mug page:MUG page:Mug page:cup", "[nil nil nil a]")
	}
}

func TestADependentIsDeletedAfterTheSpellingsThatItMayBeMadeFrom(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	p := s.proxy(strings.Replace(slugRule, "ttl: 1h,", "ttl: 1h, also_invalidate: [home],", 1))
	c := p.Dial()
	awaitUpkeep(t, s.store)
	s.store.OnPrimaries(t, "CONFIG SET slowlog-log-slower-than 0 slowlog-max-len 10000")
	for _, invalidate := range []func(){
		func() { c.Must("DEL slug:mug", "0") },
		func() { _ = p.Invalidate(t.Context(), 0, "slug:mug") },
	} {
		c.Must("GET slug:MUG", "1")
		s.store.OnPrimaries(t, "SLOWLOG RESET")
		invalidate()
		var newestFirst []string
		for _, entry := range s.store.Primaries[0].Client().SlowLogGet(t.Context(), 10000).Val() {
			if entry.Args[0] == "UNLINK" && (entry.Args[1] == "home" || entry.Args[1] == "slug:MUG") {
				newestFirst = append(newestFirst, entry.Args[1])
			}
		}
		if order := strings.Join(newestFirst, " "); !strings.HasPrefix(order, "home") || !strings.Contains(order, "slug:MUG") {
			t.Errorf("the deletes were, newest first: %s", order)
		}
	}
}

func TestAStartWithTheSameSpellingsScansNothing(t *testing.T) {
	t.Parallel()
	s := newCatalogue(t, proxytest.Standalone(t))
	first := s.proxy(slugRule)
	awaitUpkeep(t, s.store)
	first.Stop()
	verified, server := verifiedKey(t, s.store), s.store.Primaries[0].Client()
	server.Set(t.Context(), verified, "untouched", 0)
	server.ConfigResetStat(t.Context())
	s.proxy(slugRule)
	testenv.Eventually(t, "the proxy has asked whether a scan is due", func() bool {
		return strings.Contains(server.Info(t.Context(), "commandstats").Val(), "cmdstat_pttl:")
	})
	// A start looks at the format of cached keys, which here takes one SCAN. Upkeep would take two.
	if note, n := server.Get(t.Context(), verified).Val(), scans(t, s.store); note != "untouched" || n > 1 {
		t.Errorf("the note of the last scan is %q, after %d SCANs", note, n)
	}
}
