package lock_test

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func awaitSubscribers(t *testing.T, store *proxytest.Store, want int64) {
	t.Helper()
	const channel = "__cp:lock:0:k"
	testenv.Eventually(t, fmt.Sprint(want, " proxies listen"), func() bool {
		var n int64
		// go-redis may subscribe on any node of a Cluster, since each hears every message.
		for _, server := range store.Nodes() {
			n += server.Client().PubSubNumSub(t.Context(), channel).Val()[channel]
		}
		return n == want
	})
}

// wokenBy fails unless the waiter's last attempt follows word of the release.
// The recheck would get it the lock too, and may by chance come first.
func wokenBy(t *testing.T, store *proxytest.Store, p *proxytest.Proxy, what string, release func()) {
	t.Helper()
	const timer = `cacheproxy_lock_wakeups_total{cause="timer"`
	waiter := p.Dial()
	for range 3 {
		store.Direct.Set(t.Context(), "k", "holder", 0)
		woken := p.Metric(`cacheproxy_lock_wakeups_total{cause="release"`)
		waiter.Pipeline("LOCK.ACQUIRE k waiter WAIT 20000")
		awaitSubscribers(t, store, 1)
		testenv.Eventually(t, "the subscription has woken the waiter", func() bool {
			return p.Metric(`cacheproxy_lock_wakeups_total{cause="release"`) > woken
		})
		timed := p.Metric(timer)
		release()
		asToken(t, waiter.Receive(), 0)
		awaitSubscribers(t, store, 0)
		if p.Metric(timer) == timed {
			return
		}
	}
	t.Errorf("%s does not wake a waiter", what)
}

func TestAWaiterIsWokenByTheRelease(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		p, other := proxytest.Start(t, store.Config), proxytest.Start(t, store.Config)
		near, far, mute := p.Dial(), other.Dial(), other.Dial()
		store.OnPrimaries(t, "ACL SETUSER mute on >pw ~* resetchannels +@all")
		mute.Must("AUTH mute pw", "OK")
		for what, release := range map[string]func(){
			"a release on another proxy":          func() { far.Must("LOCK.RELEASE k holder", "1") },
			"a release by a user with no channel": func() { mute.Must("LOCK.RELEASE k holder", "1") },
			"DEL":                                 func() { near.Must("DEL k", "1") },
			"a script":                            func() { near.Must("EVAL return(redis.call('del',KEYS[1])) 1 k", "1") },
			"a transaction": func() {
				near.Pipeline("MULTI", "UNLINK k", "EXEC")
				near.Expect("OK", "QUEUED", "[1]")
			},
			"a release that was meant for a waiter on another proxy, who could not take it": func() {
				const wakeups = `cacheproxy_lock_wakeups_total{cause="release"`
				store.OnPrimaries(t, "ACL SETUSER heir on >pw ~* &* +@all")
				heir, woken := other.Dial(), other.Metric(wakeups)
				heir.Must("AUTH heir pw", "OK")
				heir.Pipeline("LOCK.ACQUIRE k heir WAIT 20000")
				testenv.Eventually(t, "the heir listens", func() bool { return other.Metric(wakeups) > woken })
				store.OnPrimaries(t, "ACL SETUSER heir -set")
				far.Must("LOCK.RELEASE k holder", "1")
				heir.Expect("-NOPERM*")
			},
			"a release while the subscription was lost": func() {
				for _, server := range store.Nodes() {
					server.Client().ClientKillByFilter(t.Context(), "TYPE", "pubsub")
				}
				far.Must("LOCK.RELEASE k holder", "1")
			},
		} {
			wokenBy(t, store, p, what, release)
		}
	})
}

func TestAWaiterFindsAnExpiryOrAnUnannouncedDeleteAndElseGivesUp(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		c := proxytest.Start(t, store.Config).Dial()
		c.Must("SET k plain NX PX 200", "OK")
		token := asToken(t, c.Do("LOCK.ACQUIRE k a WAIT 20000"), 0)
		c.Must("LOCK.ACQUIRE k b WAIT 50", "nil")
		awaitSubscribers(t, store, 0)
		c.Pipeline("LOCK.ACQUIRE k b WAIT 20000")
		awaitSubscribers(t, store, 1)
		store.Direct.Del(t.Context(), "k")
		asToken(t, c.Receive(), token)
	})
}

func TestWaitersAreServedInOrderAndOneThatLeavesTakesNothing(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		p := proxytest.Start(t, store.Config)
		holder := p.Dial()
		token := asToken(t, holder.Do("LOCK.ACQUIRE k holder"), 0)
		var waiters []*proxytest.Conn
		for i := range 8 {
			waiters = append(waiters, p.Dial())
			acquire := fmt.Sprintf("LOCK.ACQUIRE k w%d WAIT 20000", i)
			if i%4 == 0 {
				waiters[i].Pipeline(acquire)
			} else {
				// What is sent behind the wait runs under the lock.
				waiters[i].Pipeline("PING", acquire, fmt.Sprint("RPUSH turns ", i), fmt.Sprint("LOCK.RELEASE k w", i))
				waiters[i].Expect("PONG")
			}
			awaitMetric(t, p, "waiters", i+1)
		}
		holder.Must("LOCK.ACQUIRE k holder WAIT 20000", fmt.Sprint(token))
		_, _ = waiters[0].Close(), waiters[4].Close()
		awaitMetric(t, p, "waiters", 6)
		holder.Must("LOCK.RELEASE k holder", "1")
		for i, waiter := range waiters {
			if i%4 != 0 {
				token = asToken(t, waiter.Receive(), token)
				waiter.Expect("*", "1")
			}
		}
		holder.Must("LRANGE turns 0 -1", "[1 2 3 5 6 7]")
		awaitSubscribers(t, store, 0)
	})
}

func TestAWaiterThatLeavesAsItIsGrantedTheLockGivesItBack(t *testing.T) {
	t.Parallel()
	for retried, want := range map[bool]int64{false: 0, true: 1} {
		store := proxytest.Standalone(t)
		link := testenv.NewLink(t, store.Primaries[0].Addr)
		p := proxytest.Start(t, fmt.Sprintf("redis: {url: 'redis://%s', timeout: 30s}", link.Addr))
		waiter, other := p.Dial(), proxytest.Start(t, store.Config).Dial()
		asToken(t, other.Do("LOCK.ACQUIRE k holder"), 0)
		// This watchdog's end shows that the proxy has seen the waiter leave.
		asToken(t, waiter.Do("LOCK.ACQUIRE witness w PX 600000 WATCHDOG"), 0)
		waiter.Pipeline("LOCK.ACQUIRE k waiter WAIT 20000")
		awaitSubscribers(t, store, 1)

		// The attempt is held on its way, and the waiter leaves meanwhile.
		release := link.HoldRequests()
		link.AwaitHeld("waiter")
		other.Must("LOCK.RELEASE k holder", "1")
		_ = waiter.Close()
		awaitMetric(t, p, "watchdogs", 0)
		releaseReplies := link.HoldReplies()
		release()
		testenv.Eventually(t, "the waiter has the lock", func() bool { return other.Do("GET k") == "waiter" })
		if retried { // Then the owner knows the token, and the lock must stay.
			asToken(t, other.Do("LOCK.ACQUIRE k waiter"), 0)
		}
		releaseReplies()
		awaitMetric(t, p, "waiters", 0)
		other.Must("EXISTS k", fmt.Sprint(want))
	}
}

func TestALineThatNeverEndsLetsAnotherProxyIn(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		busy, outsider := proxytest.Start(t, store.Config), proxytest.Start(t, store.Config).Dial()
		for _, size := range []int{2, 8} {
			var done atomic.Bool
			var workers sync.WaitGroup
			woken := busy.Metric(`cacheproxy_lock_wakeups_total{cause="release"`)
			for i := range size {
				c := busy.Dial()
				workers.Go(func() {
					for !done.Load() {
						c.Do(fmt.Sprintf("LOCK.ACQUIRE k w%d WAIT 20000", i))
						// No release finds the line empty.
						testenv.Eventually(t, "another waits", func() bool { return done.Load() || busy.Metric("cacheproxy_lock_waiters") > 0 })
						c.Must(fmt.Sprint("LOCK.RELEASE k w", i), "1")
					}
				})
			}
			testenv.Eventually(t, "the lock changes hands", func() bool {
				return busy.Metric(`cacheproxy_lock_wakeups_total{cause="release"`) > woken+3
			})
			for range 2 {
				asToken(t, outsider.Do("LOCK.ACQUIRE k outsider WAIT 15000"), 0)
				outsider.Must("LOCK.RELEASE k outsider", "1")
			}
			done.Store(true)
			workers.Wait()
		}
	})
}

func TestAReleaseDoesNotOvertakeAWriteOnAnotherNode(t *testing.T) {
	store := proxytest.Cluster(t)
	p := proxytest.Start(t, store.Config)
	holder, other := p.Dial(), p.Dial()
	asToken(t, holder.Do("LOCK.ACQUIRE a holder"), 0)
	node := proxytest.Dial(t, store.Primaries[0].Addr)
	node.Must("CLIENT PAUSE 60000 WRITE", "OK")
	holder.Pipeline("INCR b", "LOCK.RELEASE a holder")
	store.Primaries[0].AwaitBlocked(t, "incr")
	other.Must("LOCK.ACQUIRE a other", "nil")
	node.Must("CLIENT UNPAUSE", "OK")
	holder.Expect("1", "1")
}
