package group_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
)

// Each row has a version, and each read must give at least the one whose invalidation was acknowledged before the read began.
func TestNoReadIsStaleWhileTheIndexIsEvicted(t *testing.T) {
	t.Parallel()
	for name, open := range map[string]func(testing.TB) *proxytest.Store{
		"standalone": func(t testing.TB) *proxytest.Store { return proxytest.Standalone(t) },
		"cluster":    proxytest.Cluster,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const rows, changes, seed = 3, 50, 16
			var committed, acknowledged [rows]atomic.Int64
			loader := backend.LoaderFunc(func(_ context.Context, request backend.Request) (backend.Value, error) {
				row := request.Arg("cat").Int
				if slug := request.Arg("slug").Text; slug != "" {
					row = int64(slug[len(slug)-1] - '0')
				}
				version := committed[row].Load()
				time.Sleep(time.Duration(version%3) * time.Millisecond)
				return backend.Value{Bytes: fmt.Append(nil, version)}, nil
			})
			s := newCatalogue(t, open(t))
			proxies := [2]*proxytest.Proxy{}
			for i := range proxies {
				proxies[i] = proxytest.Start(t, s.yaml(allRules), proxytest.Loaders{"code": loader})
			}
			spellings := []string{"mug", "MUG", "múg", "Mug"}
			check := func(c *proxytest.Conn, row, n int) {
				key := fmt.Sprintf("cat:%d:page:%d", row, n)
				if n < len(spellings) {
					key = fmt.Sprint("slug:", spellings[n], row)
				}
				least, reply := acknowledged[row].Load(), c.Do("GET "+key)
				if got, err := strconv.ParseInt(reply, 10, 64); err != nil || got < least {
					t.Errorf("%s gave %s after version %d was acknowledged", key, reply, least)
				}
			}

			ctx, stop := context.WithCancel(t.Context())
			var others, writers sync.WaitGroup
			for i := range uint64(4) {
				c, random := proxies[i%2].Dial(), rand.New(rand.NewPCG(seed, i))
				others.Go(func() {
					for ctx.Err() == nil && !t.Failed() {
						check(c, random.IntN(rows), random.IntN(10))
					}
				})
			}
			var evicted atomic.Int64
			for row := range rows {
				c, random := proxies[row%2].Dial(), rand.New(rand.NewPCG(seed, uint64(10+row)))
				writers.Go(func() {
					for range changes {
						if random.IntN(10) == 0 {
							for _, shard := range shards(t, s.store) {
								if random.IntN(2) == 0 {
									evicted.Add(s.store.Direct.Del(ctx, shard).Val())
								}
							}
						}
						version := committed[row].Add(1)
						if reply := c.Do(fmt.Sprintf("DEL product:%d slug:%s%[1]d", row, spellings[random.IntN(len(spellings))])); proxytest.Matches(reply, "-*") {
							t.Error(reply)
						}
						acknowledged[row].Store(version)
						check(c, row, random.IntN(10))
					}
				})
			}
			writers.Wait()
			stop()
			others.Wait()
			c := proxies[0].Dial()
			for i := range rows * 10 {
				check(c, i%rows, i/rows)
			}
			if evicted.Load() == 0 {
				t.Error("no shard was evicted")
			}
		})
	}
}
