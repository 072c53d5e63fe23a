package cache_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// asideGiven is the TTL of these tests, so long that the time they take is lost in it.
const asideGiven = 1000000 * time.Second

// spreads checks that commands, run on many keys, leave TTLs all over the upper half of asideGiven.
func (w *asideWorld) spreads(commands string) {
	w.t.Helper()
	c := w.dial(w.a)
	var lives []time.Duration
	for i := range 8 {
		key := fmt.Sprint("c:", i)
		asideSend(w.t, c, commands, key)
		lives = append(lives, w.life(key))
		w.direct("DEL " + key)
	}
	if lo, hi := slices.Min(lives), slices.Max(lives); lo < asideGiven/2-time.Minute || hi > asideGiven || hi-lo < time.Hour {
		w.t.Errorf("%s left TTLs from %v to %v", commands, lo, hi)
	}
}

func TestJitterShortensEveryWayToGiveATTL(t *testing.T) {
	asideRun(t, "jitter: 50%", func(_ *testing.T, w *asideWorld) {
		end := time.Now().Add(asideGiven)
		ways := []string{"SETEX $ 1000000 v", "PSETEX $ 1000000000 v", "HSET $ f v;EXPIRE $ 1000000", "SET $ v;EXPIRE $ 1000000 LT"}
		for _, unit := range []struct {
			option, command string
			n               int64
		}{{"ex", "expire", 1e6}, {"PX", "PEXPIRE", 1e9}, {"EXAT", "EXPIREAT", end.Unix()}, {"PXAT", "PEXPIREAT", end.UnixMilli()}} {
			ways = append(ways,
				fmt.Sprintf("SET $ v %s %d", unit.option, unit.n),
				fmt.Sprintf("MSET $ v;%s $ %d", unit.command, unit.n))
		}
		for _, way := range append(ways, "SET $ nx GET EX 1000000", "SET $ v EX 5 EX 1000000") {
			w.spreads(way)
			w.spreads("MULTI;" + way + ";EXEC")
		}
	})
}

func TestJitterNeedsNoCommandThatTheUserLacks(t *testing.T) {
	asideRun(t, "jitter: 50%", func(t *testing.T, w *asideWorld) {
		w.OnPrimaries(t, "ACL SETUSER plain on >secret ~c:* +setex +expire +multi +exec")
		w.greetings = append(w.greetings, "AUTH plain secret")
		w.spreads("SETEX $ 1000000 v")
		w.spreads("MULTI;SETEX $ 1000000 v;EXEC")
	})
}

func TestOddTTLsAreAnsweredAsRedisWould(t *testing.T) {
	asideRun(t, "jitter: 50%, ttl: 1d, nx_is_fill: true, late_fill_ttl: 1s", func(t *testing.T, w *asideWorld) {
		c := w.dial(w.a)
		for _, odd := range []string{
			"SET $ v EX 0", "SET $ v EX -5", "SET $ v EX", "SET $ v EX ten", "SET $ v EX 010", "SET $ v EX 100 PX 100000",
			"SET $ v PX 100000 EX 100", "SET $ v EX 100 EX 200", "SET $ v EX 100 KEEPTTL", "SET $ v NX XX", "SET $ v EXAT 1",
			"SET $ v EX 9223372036854775807", "SET $ v EX 9000000000", "SET $", "SETEX $ 100", "SETEX $ 0 v", "SETEX $ 100 v w",
			"EXPIRE $", "EXPIRE $ 0", "EXPIRE $ -1", "EXPIRE $ 100 SOON", "EXPIRE $ 100 GT", "EXPIREAT $ 1",
			"GETEX $ EX 0", "GETEX $ EX", "GETEX $ EX ten", "GETEX $ EX 100 PX 5", "GETEX $ EX 100 EX 200", "GETEX $ EXAT 1", "GETEX $ PERSIST",
		} {
			var got [2][]string
			for i, key := range []string{"c:k", "other"} {
				w.direct("SET " + key + " old")
				c.Pipeline(asideFor(odd, key), "GET "+key)
				got[i] = []string{c.Receive(), c.Receive()}
			}
			if !slices.Equal(got[0], got[1]) {
				t.Errorf("%s and a GET gave %q, but under no rule %q", odd, got[0], got[1])
			}
		}
	})
}

func TestTTLIsForFillsThatBringNone(t *testing.T) {
	asideRun(t, "ttl: 1000000s, jitter: 50%", func(t *testing.T, w *asideWorld) {
		for _, fill := range []string{"SET $ v", "SET $ v KEEPTTL", "MSET $ v", "GETSET $ v", "HSET $ f v", "HMSET $ f v"} {
			w.spreads(fill)
			w.spreads("MULTI;" + fill + ";EXEC")
		}
		for i, fill := range []string{"SET $ v EX 1000", "SET $ v EX 1000;SET $ v KEEPTTL", "MULTI;MSET $ v;EXPIRE $ 1000;EXEC", "HSET $ f v;EXPIRE $ 1000;HSET $ g v"} {
			key := fmt.Sprint("c:", i)
			asideSend(t, w.dial(w.a), fill, key)
			w.lives(key, 500*time.Second, 1000*time.Second)
		}
	})
}

func TestALockKeepsItsConditionAndItsTTL(t *testing.T) {
	asideRun(t, "ttl: 1d, jitter: 50%, refresh_ahead: 1h", func(t *testing.T, w *asideWorld) {
		c := w.dial(w.a)
		for i, lock := range []string{
			"SET $ me NX EX 1000000", "MULTI;SET $ me nx PX 1000000000;EXEC", "SETNX $ me;EXPIRE $ 1000000",
			"SET $ me NX EX 100;PEXPIRE $ 1000000000", "SET $ me NX EX 100;GETEX $ EX 1000000",
			"SET $ me NX EX 100;SET $ me XX EX 1000000;SET $ me XX EX 1000000",
		} {
			key := fmt.Sprint("c:", i)
			asideSend(t, c, lock, key)
			w.lives(key, asideGiven, asideGiven)
		}

		c.Must("SETNX c:endless me", "1")
		c.Must("TTL c:endless", "-1")

		// No proxy gives an early nil for a lock, however many callers look at it.
		asideSend(t, w.lease(w.b, "c:short"), "MULTI;GET $;GET $;EXEC", "c:short")
		c.Must("SET c:short me NX PX 100000", "OK")
		w.direct("EXPIRE c:short 10")
		for range 4 {
			w.dial(w.a).Must("GET c:short", "me")
			w.dial(w.b).Must("GET c:short", "me")
		}
	})
}

func TestNXIsFillJittersNXWrites(t *testing.T) {
	asideRun(t, "ttl: 1000000s, jitter: 50%, nx_is_fill: true", func(_ *testing.T, w *asideWorld) {
		for _, fill := range []string{"SET $ v NX EX 1000000", "SET $ v NX", "SETNX $ v", "MSETNX $ v"} {
			w.spreads(fill)
		}
		c := w.dial(w.a)
		c.Pipeline("SET c:k first NX", "SET c:k second NX", "GET c:k")
		c.Expect("OK", "nil", "first")
	})
}

func TestGETEXCannotProlongAReadThroughEntry(t *testing.T) {
	t.Parallel()
	db := testenv.NewSQLite(t)
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		w := &asideWorld{Store: store, t: t}
		c := proxytest.Start(t, store.Config+fmt.Sprintf(`sources: {db: {url: %q}}
rules: [{prefix: "c:", params: "<id:int>", ttl: 100s, jitter: 0, load: {source: db, query: "SELECT :id", as: raw}}]`, db.URL)).Dial()
		for _, option := range []string{"EX 1000", "EX 1000 EX 1000", "PERSIST", "PERSIST PERSIST"} {
			c.Must("GETEX c:7 "+option, "7")
			w.lives("c:7", 100*time.Second, 100*time.Second)
		}
		c.Must("GETEX c:7 EX ten", "-ERR value is not an integer*")
	})
}

const asideLate = asideForever + ", jitter: 0, late_fill_ttl: 100s"

func TestAFillThatMayPredateADeleteLivesBriefly(t *testing.T) {
	asideRun(t, asideLate, func(t *testing.T, w *asideWorld) {
		deletes := []string{"DEL $", "UNLINK $", "GETDEL $", "EXPIRE $ 0", "MULTI;DEL $;EXEC"}
		for i, fill := range []string{"SET $ old EX 1000000", "SET $ old", "MULTI;MSET $ old;EXPIRE $ 1000000;EXEC", "HSET $ f old;EXPIRE $ 1000000", "SET $ old;GETEX $ PERSIST"} {
			key := fmt.Sprint("c:", i)
			slow := w.lease(w.a, key)
			asideSend(t, w.dial(w.b), deletes[i], key)
			asideSend(t, slow, fill, key)
			w.lives(key, 100*time.Second, 100*time.Second)
		}
	})
}

func TestAFreshFillDoesNotClearTheWayForALateOne(t *testing.T) {
	asideRun(t, asideLate, func(_ *testing.T, w *asideWorld) {
		slow := w.lease(w.a, "c:k")
		w.dial(w.b).Must("DEL c:k", "0")
		quick := w.lease(w.b, "c:k")
		quick.Must("SET c:k new EX 1000000", "OK")
		w.dial(w.a).Must("GETEX c:k EX 1000000", "new")
		w.lives("c:k", 100*time.Second, 100*time.Second)
		slow.Must("SET c:k old EX 1000000", "OK")
		w.lives("c:k", 100*time.Second, 100*time.Second)
	})
}

func TestLateFillTTLLeavesALockAlone(t *testing.T) {
	asideRun(t, asideLate, func(t *testing.T, w *asideWorld) {
		for i, lock := range []string{"SET $ me NX EX 1000000", "EVAL return(redis.call('SET',KEYS[1],'me','NX','EX',1000000)) 1 $"} {
			key := fmt.Sprint("c:", i)
			asideSend(t, w.lease(w.a, key), "DEL $;"+lock, key)
			w.lives(key, asideGiven, asideGiven)
		}
	})
}

func TestADeleteWithNoMissOutstandingShortensNothing(t *testing.T) {
	asideRun(t, asideLate, func(t *testing.T, w *asideWorld) {
		c := w.dial(w.a)
		for range 2 {
			c.Must("DEL c:k", "*")
			c.Must("GET c:k", "nil")
			c.Must("SET c:k v EX 1000000", "OK")
			w.lives("c:k", asideGiven, asideGiven)
		}
		c.Must("GET c:other", "nil")
		w.OnPrimaries(t, "CONFIG SET maxmemory 1")
		c.Must("DEL c:other", "0")
		c.Must("DEL c:k", "1")
		w.OnPrimaries(t, "CONFIG SET maxmemory 0")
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
			for i, count := range []string{"INCR $;EXPIRE $ 1000000", "MULTI;INCR $;EXPIRE $ 1000000;EXEC"} {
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

func TestOnlyTheFillThatIsStoredIsJittered(t *testing.T) {
	asideRun(t, "hold: 0, jitter: 50%, nx_is_fill: true", func(_ *testing.T, w *asideWorld) {
		c := w.dial(w.a)
		for range 20 {
			c.Must("GET c:k", "nil")
		}
		c.Must("SET c:k v NX EX 1000000", "OK")
		first := w.life("c:k")
		for range 19 {
			c.Must("SET c:k v NX EX 1000000", "nil")
		}
		w.lives("c:k", first, first)
	})
}
