package clients

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-redsync/redsync/v4"
	redsyncredis "github.com/go-redsync/redsync/v4/redis"
	"github.com/go-redsync/redsync/v4/redis/goredis/v9"
	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
)

func TestRedlockOverThreePairsSurvivesTheLossOfOne(t *testing.T) {
	var pools []redsyncredis.Pool
	var killLast func()
	for range 3 {
		store := proxytest.Standalone(t)
		p := proxytest.StartProcess(t, store.Config+`rules: [{prefix: "lock:", lock: {}}]`)
		client := redis.NewClient(&redis.Options{Addr: p.Addr, MaxRetries: -1, DialerRetries: 1, DialerRetryTimeout: time.Millisecond})
		defer client.Close()
		pools = append(pools, goredis.NewPool(client))
		killLast = func() {
			p.Kill()
			store.Primaries[0].Kill()
		}
	}
	const workers, turns = 3, 4
	var inside, done atomic.Int32
	var group sync.WaitGroup
	for range workers {
		mutex := redsync.New(pools...).NewMutex("lock:job", redsync.WithExpiry(time.Minute), redsync.WithTries(1000))
		group.Go(func() {
			for range turns {
				if err := mutex.Lock(); err != nil {
					t.Error(err)
					return
				}
				if inside.Add(1) != 1 {
					t.Error("two workers hold the lock")
				}
				if extended, err := mutex.Extend(); !extended {
					t.Errorf("the holder cannot extend: %v", err)
				}
				if done.Add(1) == workers*turns/2 {
					killLast()
				}
				inside.Add(-1)
				_, _ = mutex.Unlock() // The holder who kills may have had no majority without that pair.
			}
		})
	}
	group.Wait()
	if done.Load() != workers*turns {
		t.Errorf("%d turns were taken", done.Load())
	}
}
