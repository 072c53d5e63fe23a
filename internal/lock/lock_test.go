package lock_test

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }

// asToken checks that a reply is a token above an earlier one.
func asToken(t *testing.T, reply string, above int64) int64 {
	t.Helper()
	token, err := strconv.ParseInt(reply, 10, 64)
	if err != nil || token <= above || token >= 1<<53 {
		t.Errorf("got %s, want a token above %d", reply, above)
	}
	return token
}

// livesFor allows for a slow machine.
func livesFor(t *testing.T, store *proxytest.Store, key string, want time.Duration) {
	t.Helper()
	if got := store.Direct.PTTL(t.Context(), key).Val(); got > want || got < want-10*time.Second {
		t.Errorf("%s lives for %v, want %v", key, got, want)
	}
}

func awaitMetric(t *testing.T, p *proxytest.Proxy, name string, want int) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint(name, " is ", want), func() bool { return p.Metric("cacheproxy_lock_"+name) == want })
}

func awaitExpiry(t *testing.T, store *proxytest.Store, key string) {
	t.Helper()
	testenv.Eventually(t, key+" has expired", func() bool { return store.Direct.Exists(t.Context(), key).Val() == 0 })
}

func grantOf(key string) string { return command.Companion("lock", []byte(key)) }

func TestOnlyTheOwnerExtendsOrReleases(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		a, b := proxytest.Start(t, store.Config).Dial(), proxytest.Start(t, store.Config).Dial()
		token := asToken(t, a.Do("LOCK.ACQUIRE k a"), 0)
		livesFor(t, store, "k", 30*time.Second)
		b.Pipeline("LOCK.ACQUIRE k b", "SET k b NX PX 1000", "LOCK.EXTEND k b", "LOCK.RELEASE k b", "GET k")
		b.Expect("nil", "nil", "0", "0", "a")

		b.Must("LOCK.EXTEND k a PX 3600000", "1")
		b.Must("LOCK.ACQUIRE k a", fmt.Sprint(token))
		livesFor(t, store, "k", time.Hour)
		livesFor(t, store, grantOf("k"), time.Hour+10*time.Second)

		b.Pipeline("LOCK.RELEASE k a", "LOCK.RELEASE k a", "LOCK.EXTEND k a", "EXISTS k")
		b.Expect("1", "0", "0", "0")
		livesFor(t, store, grantOf("k"), 10*time.Second+time.Millisecond)
		token = asToken(t, a.Do("LOCK.ACQUIRE k a"), token)

		// A plain lock excludes, and its owner may go on with the added commands.
		b.Pipeline("DEL k", "SET k b NX PX 60000", "LOCK.ACQUIRE k a", "LOCK.EXTEND k b")
		b.Expect("1", "OK", "nil", "1")
		asToken(t, b.Do("LOCK.ACQUIRE k b"), token)
	})
}

func TestTokensRiseAfterRedisLosesItsDataOrItsClockStepsBack(t *testing.T) {
	store := proxytest.Standalone(t)
	c := proxytest.Start(t, store.Config).Dial()
	token := asToken(t, c.Do("LOCK.ACQUIRE k a"), 0)
	store.Primaries[0].Kill()
	store.Primaries[0].Start()
	testenv.Eventually(t, "Redis is back, and empty", func() bool { return c.Do("DBSIZE") == "0" })
	token = asToken(t, c.Do("LOCK.ACQUIRE k b"), token)
	c.Must("LOCK.RELEASE k b", "1")

	// This is what a clock that was an hour ahead leaves behind.
	token += time.Hour.Microseconds()
	store.Direct.Set(t.Context(), grantOf("k"), token, time.Hour)
	for range 3 {
		token = asToken(t, c.Do("LOCK.ACQUIRE k a"), token)
		c.Must("LOCK.RELEASE k a", "1")
	}
	livesFor(t, store, grantOf("k"), time.Hour+10*time.Second+time.Millisecond)

	store.Direct.Set(t.Context(), grantOf("k"), 1<<53-1, time.Hour)
	c.Must("LOCK.ACQUIRE k a", "-ERR cacheproxy: fencing tokens have reached 2^53*")
	c.Must("EXISTS k", "0")
}

func TestMistakesChangeNothing(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		c := proxytest.Start(t, store.Config).Dial()
		for want, commands := range map[string]string{
			"wrong number":   "ACQUIRE k,EXTEND k,RELEASE k,RELEASE k a b",
			"syntax error":   "ACQUIRE k a PX,ACQUIRE k a EX 1,ACQUIRE k a PX 1 PX 2,ACQUIRE k a WATCHDOG WATCHDOG,EXTEND k a WAIT 1",
			"not an integer": "ACQUIRE k a PX 0,ACQUIRE k a PX 1.5,ACQUIRE k a WAIT -1,ACQUIRE k a PX 9223372036854775807,EXTEND k a PX -1",
		} {
			for command := range strings.SplitSeq(commands, ",") {
				c.Must("LOCK."+command, "-ERR cacheproxy: *"+want+"*")
			}
		}
		c.Send("LOCK.ACQUIRE", "k", "")
		c.Expect("-ERR cacheproxy: the owner is empty*")
		c.Must("HSET k a b", "1")
		for _, command := range []string{"ACQUIRE k a", "ACQUIRE k a WAIT 600000", "EXTEND k a", "RELEASE k a"} {
			c.Must("LOCK."+command, "-WRONGTYPE Operation against a key holding the wrong kind of value")
		}
		c.Must("HGETALL k", "[a b]")
		if store.Direct.Exists(t.Context(), grantOf("k")).Val() != 0 {
			t.Error("a token was drawn")
		}
	})
}

func TestKeysAndOwnersMayHoldAnyBytes(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		c := proxytest.Start(t, store.Config).Dial()
		const key, owner = "}{\x00\xff k", " 1 \x00\r\n%s\xff"
		c.Send("LOCK.ACQUIRE", key, owner)
		token := asToken(t, c.Receive(), 0)
		c.Send("LOCK.ACQUIRE", key, owner)
		c.Send("LOCK.RELEASE", key, owner[:3])
		c.Send("LOCK.RELEASE", key, owner)
		c.Expect(fmt.Sprint(token), "0", "1")
	})
}

func TestALockCanBeReleasedWhileRedisIsOutOfMemory(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		c := proxytest.Start(t, store.Config).Dial()
		asToken(t, c.Do("LOCK.ACQUIRE k a"), 0)
		store.OnPrimaries(t, "CONFIG SET maxmemory 1")
		defer store.OnPrimaries(t, "CONFIG SET maxmemory 0")
		c.Pipeline("LOCK.RELEASE k a", "LOCK.ACQUIRE k b", "EXISTS k")
		c.Expect("1", "-OOM*", "0")
	})
}

func TestUnderARuleABareSetNXGetsTheRulesTTL(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		p := proxytest.Start(t, store.Config+`rules: [{prefix: "lock:", lock: {ttl: 1h}}]`)
		c := p.Dial()
		c.Pipeline("SETNX lock:1 a", "SETNX lock:1 b", "SET lock:2 a nx", "SET lock:2 b NX GET", "MULTI", "SETNX lock:3 a", "SETNX lock:3 b", "EXEC")
		c.Expect("1", "0", "OK", "a", "OK", "QUEUED", "QUEUED", "[1 0]")
		asToken(t, c.Do("LOCK.ACQUIRE lock:4 a"), 0)
		store.OnPrimaries(t, "ACL SETUSER old on >pw ~lock:* +setnx")
		old := p.Dial()
		old.Pipeline("AUTH old pw", "SETNX lock:5 a", "SETNX lock:5 b")
		old.Expect("OK", "1", "0")
		for i := 1; i <= 5; i++ {
			livesFor(t, store, fmt.Sprint("lock:", i), time.Hour)
		}

		c.Pipeline("SET lock:6 a NX EX 60", "SET lock:7 a", "SETNX other a", "SETNX lock:8 a b", "TTL lock:7", "TTL other")
		c.Expect("OK", "OK", "1", "-ERR wrong number*", "-1", "-1")
		livesFor(t, store, "lock:6", time.Minute)
	})
}

func TestAWatchdogRenewsWhileItsConnectionLives(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	p := proxytest.Start(t, store.Config)
	holder, other := p.Dial(), p.Dial()
	token := asToken(t, holder.Do("LOCK.ACQUIRE k a PX 1500 WATCHDOG"), 0)
	testenv.Eventually(t, "the first lease is over", func() bool { return p.Metric("cacheproxy_lock_renewals_total") >= 4 })
	other.Must("LOCK.ACQUIRE k b", "nil")
	_ = holder.Close()
	asToken(t, other.Do("LOCK.ACQUIRE k b PX 3600000 WAIT 20000 WATCHDOG"), token)
	awaitMetric(t, p, "watchdogs", 1)
	other.Must("LOCK.RELEASE k b", "1")
	awaitMetric(t, p, "watchdogs", 0)
}

func TestAWatchdogStopsAtMaxHoldAndNeverRenewsAnothersLock(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	p := proxytest.Start(t, store.Config+"rules: [{prefix: k, lock: {ttl: 1500ms, max_hold: 2500ms}}]")
	c := p.Dial()
	token := asToken(t, c.Do("LOCK.ACQUIRE k a WATCHDOG"), 0)
	asToken(t, c.Do("LOCK.ACQUIRE k2 a WATCHDOG"), 0)
	c.Must("SET k2 b PX 60000", "OK")
	awaitMetric(t, p, "max_hold_total", 1)
	// The grant ends ten seconds after the lock.
	if ends := store.Direct.PExpireTime(t.Context(), grantOf("k")).Val().Milliseconds() - 10000; ends != token/1000+2500 {
		t.Errorf("the lock ends %d ms after its grant", ends-token/1000)
	}
	awaitExpiry(t, store, "k")
	awaitMetric(t, p, "watchdogs", 0)
	c.Must("GET k2", "b")
}

func TestALockIsGrantedOnlyOnceTheReplicasHaveIt(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t, "--repl-diskless-sync-delay", "0")
	link := testenv.NewLink(t, store.Primaries[0].Addr)
	host, port, _ := strings.Cut(link.Addr, ":")
	replica := testenv.NewRedis(t, "--replicaof", host, port).Client()
	c := proxytest.Start(t, store.Config+"rules: [{prefix: k, lock: {replicas: 1}}]").Dial()
	testenv.Eventually(t, "the replica follows", func() bool { return c.Do("LOCK.ACQUIRE k0 a")[0] != '-' })

	release := link.HoldReplies()
	c.Pipeline("LOCK.ACQUIRE k1 a PX 2000", "EXISTS k1", "LOCK.EXTEND k0 a PX 2000")
	c.Expect("-ERR cacheproxy: the lock was not granted: 0 of 1 replicas had it within 1s", "0", "-ERR cacheproxy: the longer lease may not survive*")
	c.Pipeline("LOCK.ACQUIRE k2 a WAIT 1000")
	link.AwaitHeld("k2")
	release()
	asToken(t, c.Receive(), 0)
	c.Pipeline("MULTI", "LOCK.ACQUIRE k3 a", "EXEC")
	c.Expect("OK", "QUEUED", "[1*]")
	if n := replica.Exists(t.Context(), "k1", "k2", "k3", grantOf("k3")).Val(); n != 3 {
		t.Errorf("the replica has %d of the keys", n)
	}
}

func TestTheReplicasAreThoseOfTheNodeThatHoldsTheLock(t *testing.T) {
	store := proxytest.Cluster(t)
	c := proxytest.Start(t, store.Config+"rules: [{prefix: k, lock: {replicas: 1}}]").Dial()
	for i := range 40 {
		asToken(t, c.Do(fmt.Sprintf("LOCK.ACQUIRE k%d a", i)), 0)
	}
	var copies int64
	for _, replica := range store.Replicas {
		copies += replica.Client().DBSize(t.Context()).Val()
	}
	if copies != 2*40 {
		t.Errorf("the replicas have %d keys of 40 locks and their grants", copies)
	}
}

func TestShutdownEndsWaitersAndLeavesWatchedLocksUntilMaxHold(t *testing.T) {
	store := proxytest.Standalone(t)
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	p := proxytest.Start(t, store.Config)
	holder, waiter := p.Dial(), p.Dial()
	asToken(t, holder.Do("LOCK.ACQUIRE k a WATCHDOG"), 0)
	asToken(t, holder.Do("LOCK.ACQUIRE unwatched a"), 0)
	left := p.Dial()
	asToken(t, left.Do("LOCK.ACQUIRE left a WATCHDOG"), 0)
	_ = left.Close()
	awaitMetric(t, p, "watchdogs", 1)
	waiter.Pipeline("LOCK.ACQUIRE k b WAIT 600000")
	awaitSubscribers(t, store, 1)
	p.Stop()
	waiter.Expect("nil")
	livesFor(t, store, "k", 10*time.Minute)
	livesFor(t, store, "unwatched", 30*time.Second)
	livesFor(t, store, "left", 30*time.Second)
}
