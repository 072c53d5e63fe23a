package demo

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	visitors = 16
	// pause is the mean time between one visitor's page views.
	pause = 150 * time.Millisecond
)

// keepBusy simulates a shop's visitors until ctx ends. They do not touch demo:user:<id>, which the user is invited to try, and every
// key that they store expires within a minute.
func (s *Stage) keepBusy(ctx context.Context, proxy net.Addr) {
	client := s.client(proxy)
	defer client.Close()
	var group sync.WaitGroup
	for range visitors {
		group.Go(func() {
			popular := rand.NewZipf(rand.New(rand.NewPCG(rand.Uint64(), 0)), 1.3, 2, products-1)
			for wake.Sleep(ctx, rand.N(2*pause)) {
				// Errors are ignored: this traffic is there to fill the status page, which shows them.
				client.Get(ctx, "demo:product:"+strconv.FormatUint(1+popular.Uint64(), 10))
				switch rand.N(4) {
				case 0:
					compute(ctx, client, "demo:report:"+[]string{"sales", "returns", "stock"}[rand.N(3)], 2*time.Second)
				case 1:
					// No rule covers these, so that suggest has something to say.
					compute(ctx, client, "demo:page:"+strconv.FormatUint(1+popular.Uint64()%40, 10), 3*time.Second)
				}
			}
		})
	}
	group.Wait()
}

// compute is an application's own cache-aside.
func compute(ctx context.Context, client *redis.Client, key string, ttl time.Duration) {
	if errors.Is(client.Get(ctx, key).Err(), redis.Nil) && wake.Sleep(ctx, 100*time.Millisecond+rand.N(80*time.Millisecond)) {
		client.Set(ctx, key, "computed at "+time.Now().Format(time.TimeOnly), ttl)
	}
}
