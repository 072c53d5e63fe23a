package clients

import (
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const usualLoad = 200 * time.Millisecond

func TestEachLibraryUnderItsDocumentedRule(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, heading string
		library       library
		db            int
		locks         bool
		// Django's get_or_set returns whichever value was stored first, so on plain Redis too a writer may get the old one.
		firstFillWins bool
	}{
		{name: "Rails", heading: "Rails", library: rails, locks: true},
		{name: "Django", heading: "Django", library: django, locks: true, firstFillWins: true},
		{name: "Laravel", heading: "Laravel", library: laravel, db: 1, locks: true},
		{name: "Symfony", heading: "Symfony", library: symfony},
		{name: "redis-py", heading: "redis-py and ioredis", library: redisPy, locks: true},
		{name: "ioredis", heading: "redis-py and ioredis", library: programLibrary(node, "app.js", "ioredis", "1"), locks: true},
		{name: "cache-manager", heading: "cache-manager", library: programLibrary(node, "app.js", "cache-manager")},
		{name: "go-redis", heading: "go-redis", library: goCacheLibrary(fetchByHand)},
		{name: "go-redis cache", heading: "go-redis", library: goCacheLibrary(fetchByOnce)},
	} {
		t.Run(c.name, func(t *testing.T) {
			onBoth(t, documentedRule(t, c.heading), func(s site) {
				// The writer is another process, since the repeated read on a loading reader's connection is never held.
				callers, writer := s.start(c.library, 12), s.start(c.library, 1)[0]
				for n := 0; n < 3 && !c.firstFillWins; n++ {
					writerReadsItsOwnWrite(s, callers[:3], writer, fmt.Sprint("row_", n))
				}
				loads := s.afterLearning(func(n int) int { return s.soundBurst(callers, fmt.Sprint("item_", n), usualLoad) })
				s.checkLoads(loads, len(callers), 2)
				if c.locks {
					// The lock has the very shape of the entries, and a miss comes before it.
					s.expect(callers[0], "get item_99", "nil")
					began := time.Now()
					s.expect(callers[0], "lock item_99", "taken")
					s.expect(callers[1], "lock item_99", "busy")
					s.checkTTL(c.db, "item_99", time.Hour, began)
				}
			})
		})
	}
}

// writerReadsItsOwnWrite has readers miss a key. 80 ms into their load a writer commits and deletes, and 40 ms later it reads.
func writerReadsItsOwnWrite(s site, readers []caller, writer caller, key string) {
	var row atomic.Value
	row.Store("old")
	// No load ends before the writer has read, however busy the machine is.
	loadBegan, loadEnds := make(chan struct{}), make(chan struct{})
	begin := sync.OnceFunc(func() { close(loadBegan) })
	load := func() string {
		value := row.Load().(string)
		begin()
		time.Sleep(usualLoad)
		<-loadEnds
		return value
	}
	var all sync.WaitGroup
	defer all.Wait()
	for _, reader := range readers {
		all.Go(func() {
			defer begin()
			if answer := reader("fetch "+key, load); answer != "old" && answer != "new" {
				s.Errorf("a reader got %s", answer)
			}
		})
	}
	<-loadBegan
	time.Sleep(80 * time.Millisecond)
	row.Store("new")
	s.expect(writer, "delete "+key, "done")
	time.Sleep(40 * time.Millisecond)
	ends := sync.OnceFunc(func() { close(loadEnds) })
	if s.proxy != nil {
		time.AfterFunc(80*time.Millisecond, ends) // The writer may be held until the old load has ended.
	}
	defer ends()
	equal(s.T, "the writer's read of "+key, writer("fetch "+key, func() string { ends(); return load() }), "new")
}

func TestRailsNeverTimesOutOnASlowLoad(t *testing.T) {
	onBoth(t, documentedRule(t, "Rails"), func(s site) {
		callers := s.start(rails, 20)
		// Rails gives up after a second. The later bursts come when the proxy knows how long the load takes.
		for n := range 3 {
			s.soundBurst(callers, fmt.Sprint("report_", n), 3*time.Second)
			if s.proxy == nil {
				break
			}
		}
	})
}

func TestALoneDjangoReaderIsLeftAlone(t *testing.T) {
	onBoth(t, documentedRule(t, "Django"), func(s site) {
		callers := s.start(django, 8)
		equal(s.T, "reads held for a page that is never cached", s.held(func() {
			for range 5 {
				s.expect(callers[0], "missing_page /gone", "404")
			}
		}), 0)

		// With such slow loads, a hot key of this shape would be refreshed in the last half of six seconds.
		for n := 0; n < 2 && s.proxy != nil; n++ {
			s.soundBurst(callers, fmt.Sprint("item_", n), 1500*time.Millisecond)
		}
		s.expect(callers[0], "set item_99 6", "done")
		time.Sleep(3600 * time.Millisecond)
		s.expect(callers[0], "incr_version item_99", page)
	})
}

func TestDjangoRefreshesAHotEntryWithNXIsFill(t *testing.T) {
	t.Parallel()
	server := testenv.NewRedis(t)
	p := proxytest.Start(t, proxytest.On(server)+`rules: [{prefix: ":1:", nx_is_fill: true, hold: 3s, refresh_ahead: 10m}]`)
	s := site{t, server, p, p.Addr}
	callers := s.start(django, 12)
	s.soundBurst(callers, "item_1", usualLoad)
	value := must(server.Client().Get(t.Context(), ":1:item_1").Result())(t)
	must(server.Client().Set(t.Context(), ":1:item_2", value, 9*time.Minute).Result())(t)
	loads := 0
	testenv.Eventually(t, "an early refresh", func() bool {
		loads += s.soundBurst(callers, "item_2", usualLoad)
		return loads > 0
	})
	equal(t, "loads", loads, 1)
	if life := server.Client().TTL(t.Context(), ":1:item_2").Val(); life < 50*time.Minute {
		t.Errorf("the entry has %v to live: its SET NX did not land", life)
	}
}

func TestKeysThatAreNeverFilledLeaveTheirNeighboursProtected(t *testing.T) {
	onBoth(t, documentedRule(t, "redis-py and ioredis"), func(s site) {
		// A process reads on the connection that it used last, so the second read comes from another.
		callers, other := s.start(redisPy, 20), s.start(redisPy, 1)[0]
		held := s.held(func() {
			for n := range 30 {
				s.expect(callers[0], fmt.Sprint("get absent_", n), "nil")
				s.expect(other, fmt.Sprint("get absent_", n), "nil")
			}
		})
		if held > learningBursts {
			s.Errorf("%d of those reads were held", held)
		}
		loads := s.afterLearning(func(n int) int { return s.soundBurst(callers, fmt.Sprint("item_", n), usualLoad) })
		s.checkLoads(loads, len(callers), 2)
	})
}

// laravelSession returns an ID of forty letters and digits. Nothing in its key says that it is a session.
func laravelSession(n int) string { return fmt.Sprintf("Zq8%dbTk0Lw3mVx7RcY1uHn5sJd9eGa2oPf6iKt4B", n) }

func TestLaravelsSessionsKeepTheirLife(t *testing.T) {
	onBoth(t, documentedRule(t, "Laravel"), func(s site) {
		callers := s.start(laravel, 4)
		s.soundBurst(callers, "home", usualLoad)
		for n := range 5 {
			// A session's first write looks like a fill. Each later one must bring the full two hours.
			s.expect(callers[0], "visit "+laravelSession(n), "1")
			for visit := 2; visit <= len(callers); visit++ {
				began := time.Now()
				s.expect(callers[visit-1], "visit "+laravelSession(n), strconv.Itoa(visit))
				s.checkTTL(1, laravelSession(n), 2*time.Hour, began)
			}
		}
	})
}

func TestSuggestKeepsRulesOffLaravelsSessions(t *testing.T) {
	t.Parallel()
	server := testenv.NewRedis(t)
	p := proxytest.Start(t, proxytest.On(server))
	s := site{t, server, p, p.Addr}
	callers := s.start(laravel, 3)
	var all sync.WaitGroup
	for n := range 10 {
		for visit := 1; visit <= 3; visit++ {
			s.expect(callers[0], "visit "+laravelSession(n), strconv.Itoa(visit))
		}
		// One key has a prefix of its own, and the other the shape of a session. Every caller loads both.
		for _, key := range []string{fmt.Sprint("product:", n), fmt.Sprint("top", n)} {
			var loading sync.WaitGroup
			loading.Add(len(callers))
			for _, c := range callers {
				all.Go(func() {
					equal(t, key, c("fetch "+key, func() string { loading.Done(); loading.Wait(); return page }), page)
				})
			}
			all.Wait()
		}
	}
	_, text := p.Get("/suggest")
	proposed := proxytest.Config(t, text)
	const prefix = "laravel_database_laravel_cache:"
	if proposed.Match(1, []byte(prefix+laravelSession(77))) != nil || proposed.Match(1, []byte(prefix+"product:77")) == nil {
		t.Errorf("want a rule for products and none for sessions:\n%s", text)
	}
}

func TestABusyIoredisConnectionIsNotHeld(t *testing.T) {
	onBoth(t, documentedRule(t, "redis-py and ioredis"), func(s site) {
		const connections = 3
		all := s.start(programLibrary(node, "app.js", "ioredis", strconv.Itoa(connections)), connections+30)
		must(s.server.Client().Set(s.Context(), "app:unrelated", page, 0).Result())(s.T)
		var over atomic.Bool
		var others sync.WaitGroup
		for _, c := range all[:connections] {
			others.Go(func() {
				for ; !over.Load(); time.Sleep(10 * time.Millisecond) {
					s.expect(c, "get unrelated", page)
				}
			})
		}
		held := s.afterLearning(func(n int) int {
			return s.held(func() { s.soundBurst(all[connections:], fmt.Sprint("item_", n), usualLoad) })
		})
		over.Store(true)
		others.Wait()
		equal(s.T, "reads held in the worst burst", held[len(held)-1], 0)
	})
}
