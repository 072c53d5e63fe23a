package cache_test

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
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

func TestWarmingKeysAgainIsJittered(t *testing.T) {
	asideRun(t, "jitter: 50%", func(_ *testing.T, w *asideWorld) { w.spreads("SETEX $ 100 v;SETEX $ 1000000 v") })
}

func TestAWriterReadsItsOwnWriteDuringALoad(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		// With no rule the writer gets nil and loads its own write, but the old value is kept.
		slow, writer := w.lease(w.a, "other"), w.dial(w.b)
		writer.Must("DEL other", "0")
		writer.Must("GET other", "nil")
		slow.Must("SET other old", "OK")
		writer.Must("GET other", "old")

		deletes := []string{"DEL $", "UNLINK $", "GETDEL $", "EXPIRE $ 0", "MULTI;DEL $;EXEC"}
		for i, fill := range []string{"SET $ old", "SET $ old EX 100", "SETEX $ 100 old", "PSETEX $ 100000 old", "SET $ old KEEPTTL"} {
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

// overlap waits until Redis has been told that two connections want key.
func (w *asideWorld) overlap(key string) {
	w.t.Helper()
	const overlapped = "return cmsgpack.unpack(redis.call('GET', KEYS[1])).overlapped"
	testenv.Eventually(w.t, "the readers to overlap", func() bool {
		return w.Direct.Eval(w.t.Context(), overlapped, []string{asideRecord(key)}).Err() == nil
	})
}

func TestAWriteThatCannotBeDroppedIsNotGivenToThoseWhoWaited(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		for i, fill := range []string{"SET $ old NX", "MSET $ old", "MULTI;SET $ old;EXEC", "EVAL return(redis.call('SET',KEYS[1],'old')) 1 $"} {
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
		// This nil is never answered, and under WATCH nobody waits for it.
		w.lease(w.a, "c:k")
		c := w.dial(w.b)
		c.Must("DEL c:k", "0")
		for loads := 0; asideSend(t, c, "WATCH $;GET $;UNWATCH;EXISTS $", "c:k") == "0"; loads++ {
			if loads == 10 {
				t.Fatal("the key is still not cached")
			}
			c.Must("SET c:k v", "OK")
		}
		w.counted(asideDropped, 9)
	})
}

func TestACrowdOfNilsIsOnlyCounted(t *testing.T) {
	asideRun(t, asideForever, func(t *testing.T, w *asideWorld) {
		w.lease(w.a, "c:k")
		crowd := w.dial(w.b)
		asideSend(t, crowd, "WATCH other"+strings.Repeat(";GET $", 70), "c:k")
		if size := w.Direct.StrLen(t.Context(), asideRecord("c:k")).Val(); size == 0 || size > 200 {
			t.Errorf("the record takes %d bytes", size)
		}
		// No fill will be dropped, so the writer must not wait for one.
		writer := w.dial(w.a)
		writer.Must("DEL c:k", "0")
		writer.Must("GET c:k", "nil")
		w.lease(w.b, "c:k").Must("SET c:k v", "OK")
		writer.Must("GET c:k", "v")
	})
}

// staleReads has 16 clients read 8 keys and, one time in 20, commit and delete. A read is stale if it is older than a
// delete that was acknowledged before it began.
func staleReads(t *testing.T, w *asideWorld, prefix string) int64 {
	var rows, deleted [8]atomic.Int64
	var writers [8]sync.Mutex
	var stale atomic.Int64
	var all sync.WaitGroup
	for i := range 16 {
		c, random := w.dial([]*proxytest.Proxy{w.a, w.b}[i%2]), rand.New(rand.NewPCG(1, uint64(i)))
		all.Go(func() {
			for range 150 {
				k := random.IntN(len(rows))
				key := fmt.Sprint(prefix, k)
				if random.IntN(20) == 0 {
					writers[k].Lock()
					version := rows[k].Add(1)
					c.Do("DEL " + key)
					deleted[k].Store(version)
					writers[k].Unlock()
					continue
				}
				oldest, reply := deleted[k].Load(), c.Do("GET "+key)
				if reply == "nil" {
					version := rows[k].Load()
					time.Sleep(3 * time.Millisecond) // the load
					c.Do(fmt.Sprint("SETEX ", key, " 100 ", version))
				} else if version, err := strconv.ParseInt(reply, 10, 64); err != nil {
					t.Errorf("a read gave %s", reply)
				} else if version < oldest {
					stale.Add(1)
				}
			}
		})
	}
	all.Wait()
	return stale.Load()
}

func TestAnUnchangedApplicationReadsNothingStale(t *testing.T) {
	asideBare(t, func(t *testing.T, w *asideWorld) {
		testenv.Eventually(t, "a stale read under no rule", func() bool { return staleReads(t, w, "other") > 0 })
		// Each proxy sees callers overlap once.
		for i, p := range []*proxytest.Proxy{w.a, w.b} {
			key := fmt.Sprint("c:10", i)
			holder := w.lease(p, key)
			reader := w.reader(p, "GET "+key)
			w.overlap(key)
			holder.Must("SET "+key+" v", "OK")
			reader.Receive()
		}
		if stale := staleReads(t, w, "c:"); stale > 0 {
			t.Errorf("%d reads were stale", stale)
		}
	})
}
