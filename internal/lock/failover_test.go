package lock_test

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

// No lock is released here, so one that is granted twice has two owners.
func TestWithAReplicaNoLockHasTwoOwnersAcrossAFailover(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(testing.TB) *testenv.Topology{
		"sentinel": func(t testing.TB) *testenv.Topology { return testenv.NewSentinel(t, "") },
		"cluster":  testenv.NewCluster,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			store := proxytest.StoreOf(t, start(t))
			// {b} lies on a Cluster's first primary.
			p := proxytest.Start(t, store.Config+"rules: [{prefix: '{b}safe:', lock: {ttl: 10m, replicas: 1}}]")
			c := p.Dial()
			before := asToken(t, c.Do("LOCK.ACQUIRE {b}safe:fence a"), 0)
			c.Must("LOCK.RELEASE {b}safe:fence a", "1")

			var granted sync.Map
			var grants, asked atomic.Int64
			ctx, stop := context.WithCancel(t.Context())
			var load sync.WaitGroup
			for range 4 {
				owner := p.Dial()
				load.Go(func() {
					for ctx.Err() == nil {
						key := fmt.Sprint("{b}safe:", asked.Add(1))
						if _, err := strconv.Atoi(owner.Do("LOCK.ACQUIRE " + key + " first")); err == nil {
							granted.Store(key, true)
							grants.Add(1)
						}
					}
				})
			}
			testenv.Eventually(t, "locks are being granted", func() bool { return grants.Load() > 100 })
			// From here on the primary has locks that its replica will never get.
			replica := store.Replicas[0]
			replica.Freeze()
			store.Primaries[0].Client().ClientKillByFilter(t.Context(), "TYPE", "replica")
			keys := store.Primaries[0].Client().DBSize(t.Context()).Val()
			spare := p.Dial()
			spare.Pipeline("LOCK.ACQUIRE {b}safe:unreplicated first")
			testenv.Eventually(t, "the primary has run ahead", func() bool { return store.Primaries[0].Client().DBSize(t.Context()).Val() > keys })
			stop()
			store.Primaries[0].Kill()
			replica.Thaw()
			spare.Expect("-ERR cacheproxy: *")
			load.Wait()

			testenv.Eventually(t, "the replica serves", func() bool { return c.Do("SET {b}probe 1") == "OK" })
			store.Primaries[0].Start()
			testenv.Eventually(t, "locks are granted again", func() bool {
				token, err := strconv.ParseInt(c.Do("LOCK.ACQUIRE {b}safe:fence a"), 10, 64)
				if err == nil && token <= before {
					t.Errorf("the token went from %d to %d", before, token)
				}
				if err != nil && !store.Clustered {
					// Sentinel would, but takes many seconds.
					host, port, _ := net.SplitHostPort(replica.Addr)
					store.Primaries[0].Client().Do(t.Context(), "REPLICAOF", host, port)
				}
				return err == nil
			})
			for key := range granted.Range {
				c.Must(fmt.Sprint("LOCK.ACQUIRE ", key, " second"), "nil")
			}
		})
	}
}

func TestWaitersAndWatchdogsSurviveAReload(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	p := proxytest.Start(t, store.Config)
	holder, waiter := p.Dial(), p.Dial()
	token := asToken(t, holder.Do("LOCK.ACQUIRE k holder PX 3000 WATCHDOG"), 0)
	waiter.Pipeline("LOCK.ACQUIRE k waiter WAIT 20000")
	awaitMetric(t, p, "waiters", 1)
	if err := p.Reload(func() (*policy.Config, error) {
		return proxytest.Config(t, store.Config+"rules: [{prefix: k, lock: {}}]"), nil
	}); err != nil {
		t.Fatal(err)
	}
	deadline := store.Direct.PExpireTime(t.Context(), "k").Val()
	testenv.Eventually(t, "the watchdog renews", func() bool { return store.Direct.PExpireTime(t.Context(), "k").Val() > deadline+time.Millisecond })
	holder.Must("LOCK.RELEASE k holder", "1")
	asToken(t, waiter.Receive(), token)
}
