package cache_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const asideDropped = "cacheproxy_voided_fills_total"

// asideBare runs a scenario once on each topology, under a rule that is only a prefix.
func asideBare(t *testing.T, scenario func(*testing.T, *asideWorld)) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		config := store.Config + "rules: [{prefix: 'c:'}]"
		scenario(t, &asideWorld{store, t, proxytest.Start(t, config), proxytest.Start(t, config), []string{"PING"}})
	})
}

func TestATTLIsJitteredOnce(t *testing.T) {
	asideRun(t, "jitter: 50%", func(t *testing.T, w *asideWorld) {
		a, b := w.dial(w.a), w.dial(w.b)
		// The keys under no rule are the control.
		for _, key := range []string{"other", "c:k"} {
			for _, rewrite := range []string{"SETEX $ %s v", "MULTI;SETEX $ %s v;EXEC", "EXPIRE $ %s"} {
				a.Must("SETEX "+key+" 1000000 v", "OK")
				first := w.life(key)
				for range 10 {
					asideSend(t, a, fmt.Sprintf(rewrite, a.Do("TTL "+key)), key)
				}
				w.lives(key, first, first+time.Minute)
			}
			first := w.life(key)
			for range 10 {
				b.Must(fmt.Sprint("SETEX ", key, " ", int(w.life(key).Seconds()), " v"), "OK")
			}
			w.lives(key, first, first+time.Minute)
		}
	})
}

func TestRenewalsAndCountersKeepTheirTTL(t *testing.T) {
	asideRun(t, "jitter: 50%", func(t *testing.T, w *asideWorld) {
		a, b := w.dial(w.a), w.dial(w.b)
		for _, prefix := range []string{"other", "c:"} {
			for i, renewal := range []string{"EXPIRE $ 1000000", "PEXPIRE $ 1000000000", "GETEX $ EX 1000000", "SET $ me XX EX 1000000"} {
				key := fmt.Sprint(prefix, "lock", i)
				a.Must("SET "+key+" me NX EX 100", "OK")
				for range 2 {
					asideSend(t, b, renewal, key)
					w.lives(key, asideGiven, asideGiven)
				}
			}
			for i, count := range []string{"INCR $;EXPIRE $ 1000000", "MULTI;INCR $;EXPIRE $ 1000000;EXEC", "SET $ 0;INCR $;EXPIRE $ 1000000"} {
				key := fmt.Sprint(prefix, "count", i)
				asideSend(t, a, count, key)
				w.lives(key, asideGiven, asideGiven)
			}
		}
	})
}

func TestASessionKeepsItsTTL(t *testing.T) {
	asideRun(t, "jitter: 50%", func(t *testing.T, w *asideWorld) {
		c := w.dial(w.a)
		for i := range 4 {
			key := fmt.Sprint("c:", i)
			w.direct("SET " + key + " v EX 100")
			c.Must("GET "+key, "v")
			c.Must("SETEX "+key+" 1000000 v", "OK")
			w.lives(key, asideGiven, asideGiven)
		}
	})
}

func TestWarmingKeysAgainIsJittered(t *testing.T) {
	asideRun(t, "jitter: 50%", func(_ *testing.T, w *asideWorld) { w.spreads("SETEX $ 100 v;SETEX $ 1000000 v") })
}

// showOverlap lets both proxies see two callers load one key of the shape c:N.
func (w *asideWorld) showOverlap() (pairs [][2]*proxytest.Conn) {
	for i, p := range []*proxytest.Proxy{w.a, w.b} {
		key := fmt.Sprint("c:200", i)
		first, second := w.lease(p, key), w.dial(p)
		asideSend(w.t, second, "WATCH other;GET $;UNWATCH", key)
		first.Must("SET "+key+" v", "OK")
		second.Must("SET "+key+" v", "OK")
		pairs = append(pairs, [2]*proxytest.Conn{first, second})
	}
	return pairs
}

// showPool is showOverlap, and then a fill on another connection than its nil.
func (w *asideWorld) showPool() {
	for i, pair := range w.showOverlap() {
		key := fmt.Sprint("c:300", i)
		pair[0].Must("GET "+key, "nil")
		pair[1].Must("SET "+key+" v", "OK")
	}
}

func TestTheFirstStaleFillThatAReaderWaitsForIsDropped(t *testing.T) {
	asideRun(t, asideForever, func(_ *testing.T, w *asideWorld) {
		slow, reader := w.lease(w.a, "c:k"), w.reader(w.b, "GET c:k")
		w.overlap("c:k")
		w.dial(w.b).Must("DEL c:k", "0")
		slow.Must("SET c:k old", "OK")
		reader.Expect("nil")
		w.counted(asideDropped, 1)
	})
}

func TestAWriteThatIsNoFillIsKept(t *testing.T) {
	asideRun(t, "hold: 50ms", func(t *testing.T, w *asideWorld) {
		// One caller takes a message and leaves another, on the two connections of a pool in turn.
		one, other := w.dial(w.a), w.dial(w.a)
		for i := range 3 {
			key := fmt.Sprint("c:message:", i)
			one.Must("GET "+key, "nil")
			other.Must("DEL "+key, "0")
			other.Must("GET "+key, "nil")
			one.Must("DEL "+key, "0")
			other.Must("SET "+key+" saved", "OK")
			one.Must("GET "+key, "saved")
		}

		w.showOverlap()
		slow, writer := w.lease(w.a, "c:1"), w.lease(w.b, "c:2")
		writer.Must("DEL c:1", "0")
		writer.Must("SET c:1 new", "OK")
		writer.Must("GET c:1", "new")
		w.counted(asideDropped, 0)
		slow.Must("SET c:1 old", "OK")
		writer.Must("EXISTS c:1", "0")

		w.lease(w.a, "c:3")
		writer.Must("DEL c:3", "0")
		asideSend(t, slow, "WATCH $;GET $;MULTI;SET $ 5;EXEC", "c:3")
		slow.Must("GET c:3", "5")
	})
}

func TestANewRowIsCachedAtOnceAfterItsMissing(t *testing.T) {
	asideRun(t, "hold: 50ms", func(_ *testing.T, w *asideWorld) {
		w.showOverlap()
		w.lease(w.a, "c:1")
		w.dial(w.b).Must("DEL c:1", "0")
		reader := w.lease(w.b, "c:1")
		reader.Must("SET c:1 new", "OK")
		reader.Must("GET c:1", "new")
	})
}

func TestAFillThatIsFollowedByACloseIsDropped(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		w.showOverlap()
		for i := range 10 {
			key := fmt.Sprint("c:", i)
			slow := w.lease(w.a, key)
			w.dial(w.b).Must("DEL "+key, "0")
			slow.Pipeline("SET " + key + " old")
			_ = slow.Close()
		}
		testenv.Eventually(t, "every fill to be dropped", func() bool { return w.sum(asideDropped) == 10 })
	})
}

func TestAWriterReadsItsOwnWriteDuringALoad(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		// With no rule the writer gets nil and loads its own write, but the old value is kept.
		slow, writer := w.lease(w.a, "other"), w.dial(w.b)
		writer.Must("DEL other", "0")
		writer.Must("GET other", "nil")
		slow.Must("SET other old", "OK")
		writer.Must("GET other", "old")

		w.showPool()
		deletes := []string{"DEL $", "UNLINK $", "GETDEL $", "EXPIRE $ 0", "MULTI;DEL $;EXEC"}
		for i, fill := range []string{"SET $ old", "SET $ old EX 100", "SETEX $ 100 old", "PSETEX $ 100000 old", "MSET $ old"} {
			key := fmt.Sprint("c:", i)
			w.lease(w.a, key)
			asideSend(t, writer, deletes[i], key)
			w.miss(w.b, writer, "GET "+key)
			w.overlap(key)
			// A pool may send the fill on another connection, to another proxy.
			if reply := asideSend(t, w.dial(w.b), fill, key); reply != "OK" {
				t.Errorf("%s gave %s", fill, reply)
			}
			writer.Expect("nil")
			later := w.reader(w.a, "GET "+key)
			writer.Must("SET "+key+" new", "OK")
			later.Expect("new")
		}
		w.counted(asideDropped, len(deletes))
	})
}

func TestAWriteThatCannotBeDroppedIsNotGivenToThoseWhoWaited(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		for i, fill := range []string{"SET $ old NX", "GETSET $ old", "EVAL return(redis.call('SET',KEYS[1],'old')) 1 $"} {
			key := fmt.Sprint("c:", string(rune('p'+i)))
			slow, writer := w.lease(w.a, key), w.dial(w.b)
			writer.Must("DEL "+key, "0")
			w.miss(w.b, writer, "GET "+key)
			asideSend(t, slow, fill, key)
			writer.Expect("nil")
			writer.Must("GET "+key, "old")
		}
		w.counted(asideDropped, 0)
	})
}

func TestALoneCallersWriteIsKept(t *testing.T) {
	asideBare(t, func(_ *testing.T, w *asideWorld) {
		c := w.lease(w.a, "c:k")
		for range 20 {
			c.Pipeline("DEL c:1", "GET c:1", "SET c:1 v", "GET c:1")
			c.Expect("*", "nil", "OK", "v")
		}
		c.Must("DEL c:k", "0")
		c.Must("GET c:k", "nil")
		c.Must("SET c:k v", "OK")
		c.Must("GET c:k", "v")
	})
}

func TestASessionsWriteIsKept(t *testing.T) {
	asideRun(t, asideForever, func(_ *testing.T, w *asideWorld) {
		c := w.dial(w.a)
		c.Must("SET c:1 first", "OK")
		c.Must("GET c:1", "first")
		c.Must("SET c:1 second", "OK")

		c.Must("GET c:2", "nil")
		other := w.reader(w.a, "GET c:2")
		w.overlap("c:2")
		c.Must("DEL c:2", "0")
		other.Expect("nil")
		c.Must("SET c:2 mine", "OK")
		c.Must("GET c:2", "mine")
	})
}

func TestANilEndsWithItsConnection(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		holder := w.lease(w.a, "c:k")
		reader := w.reader(w.b, "GET c:k")
		w.dial(w.a).Must("DEL c:k", "0")
		_ = holder.Close()
		reader.Expect("nil")
		reader.Must("SET c:k v", "OK")
		reader.Must("GET c:k", "v")
	})
}

func TestReadersThatCannotBeHeldDoNotKeepAKeyOutOfTheCache(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		w.showPool()
		// This nil is never answered, and under WATCH nobody waits for it.
		w.lease(w.a, "c:1")
		c := w.dial(w.b)
		c.Must("DEL c:1", "0")
		for loads := 0; asideSend(t, c, "WATCH $;GET $;UNWATCH;EXISTS $", "c:1") == "0"; loads++ {
			if loads == 10 {
				t.Fatal("the key is still not cached")
			}
			c.Must("SET c:1 v", "OK")
		}
		w.counted(asideDropped, 9)
	})
}

func TestNilsBeyondTheListedOnesAreCounted(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		const nils = 70
		w.showOverlap()
		c := w.dial(w.b)
		asideSend(t, c, "MULTI"+strings.Repeat(";GET $", nils)+";EXEC", "c:1")
		if listed := strings.Count(w.Direct.Get(t.Context(), asideRecord("c:1")).Val(), `"conn"`); listed != 64 {
			t.Errorf("the record lists %d nils", listed)
		}
		w.dial(w.a).Must("DEL c:1", "0")
		asideSend(t, c, strings.Repeat("SET $ old;", nils)+"PING", "c:1")
		w.counted(asideDropped, nils)
	})
}

func TestAWritersOwnValueIsKeptBehindItsDelete(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		w.showOverlap()
		for i, write := range []string{"DEL $;SET $ new", "MULTI;DEL $;SET $ new;EXEC"} {
			key := fmt.Sprint("c:", i)
			slow, writer := w.lease(w.a, key), w.dial(w.b)
			reader := w.reader(w.a, "GET "+key)
			w.overlap(key)
			asideSend(t, writer, write, key)
			writer.Must("GET "+key, "new")
			reader.Expect("nil")
			slow.Must("SET "+key+" old", "OK")
			writer.Must("EXISTS "+key, "0")
		}
	})
}

func TestAFillInATransactionIsDroppedOnlyAfterIt(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		w.showOverlap()
		slow := w.dial(w.a)
		asideSend(t, slow, "MULTI;GET $;EXEC", "c:1")
		w.dial(w.b).Must("DEL c:1", "0")
		if got := asideSend(t, slow, "MULTI;MSET $ old;EXPIRE $ 100;GET $;EXEC", "c:1"); got != "[OK 1 old]" {
			t.Errorf("the transaction gave %s", got)
		}
		slow.Must("EXISTS c:1", "0")
	})
}

func TestTheProxysOwnDeletesOutdateAFill(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		slow := w.lease(w.a, "c:k")
		if err := w.b.Invalidate(t.Context(), 0, "c:k"); err != nil {
			t.Fatal(err)
		}
		slow.Must("SET c:k old", "OK")
		slow.Must("EXISTS c:k", "0")
	})
}

func TestARefusedFillKeepsItsOwnError(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		c := w.lease(w.a, "c:k")
		c.Must("SET c:k v EX 0", "-ERR invalid expire time*")
		w.OnPrimaries(t, "CONFIG SET maxmemory 1")
		c.Must("SET c:k v", "-OOM*")
		w.OnPrimaries(t, "CONFIG SET maxmemory 0")
		w.OnPrimaries(t, "SCRIPT FLUSH")
		c.Must("SET c:k v", "OK")
		c.Must("GET c:k", "v")
	})
}

func TestAnApplicationThatMergesItsLoadsIsLeftAlone(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		w.showPool()
		// Five callers miss, one loads for all, and the other nils expire.
		c, writer := w.dial(w.a), w.dial(w.b)
		const missFiveTimes = "WATCH other;GET $;GET $;GET $;GET $;GET $;UNWATCH"
		asideSend(t, c, missFiveTimes, "c:1")
		c.Must("SET c:1 v", "OK")
		w.direct("DEL c:1")
		w.age("c:1", time.Hour)
		c.Must("GET c:1", "nil")
		w.age("c:1", time.Hour+time.Minute)
		c.Must("SET c:1 v", "OK")

		asideSend(t, c, missFiveTimes, "c:2")
		c.Must("SET c:2 v", "OK")
		writer.Must("DEL c:2", "1")
		c.Must("GET c:2", "nil")
		c.Must("SET c:2 new", "OK")
		c.Must("GET c:2", "new")
	})
}
