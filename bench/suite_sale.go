package main

import (
	_ "embed"
	"fmt"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const (
	stockKey = "stock"
	// plenty is more stock than a run can sell.
	plenty = 1_000_000_000
)

//go:embed decrement.lua
var decrementLua string

func saleSuite(l *lab) {
	l.describe("Buyers take one unit at a time, and a request is one sale. Under a lock, a sale is a GET and a SET from the benchmark's own clients. " +
		"The single commands come from redis-benchmark. After each turn, the stock must have fallen by exactly its sales.")
	l.workload("one command", atomicSales)
	l.workload("under a lock", lockedSales)
}

// locking is a way to hold a lock.
type locking struct {
	acquire func(c *client, lock, owner string) error
	release func(lock, owner string) []string
}

func setnxLock(retryAfter time.Duration) locking {
	return locking{
		acquire: func(c *client, lock, owner string) error {
			for ; ; time.Sleep(retryAfter) {
				if taken, err := c.number("SETNX", lock, owner); err != nil || taken == 1 {
					return err
				}
			}
		},
		release: func(lock, _ string) []string { return []string{"DEL", lock} },
	}
}

var waitingLock = locking{
	acquire: func(c *client, lock, owner string) error {
		_, err := c.number("LOCK.ACQUIRE", lock, owner, "WAIT", "30000")
		return err
	},
	release: func(lock, owner string) []string { return []string{"LOCK.RELEASE", lock, owner} },
}

// buy sells one unit, with a GET and a SET under the lock.
func (k locking) buy(i int, c *client) error {
	lock, owner := "lock:"+stockKey, "buyer-"+strconv.Itoa(i)
	if err := k.acquire(c, lock, owner); err != nil {
		return err
	}
	left, err := c.number("GET", stockKey)
	if err != nil {
		return err
	}
	if _, err := c.do("SET", stockKey, strconv.FormatInt(left-1, 10)); err != nil {
		return err
	}
	return c.expect(1, k.release(lock, owner)...)
}

// audited fails a run after which the stock has not fallen by the number of its sales.
func audited(l *lab, redis *testenv.Redis, s side) side {
	sold := func() (float64, error) {
		left, err := redis.Client().Get(l.ctx, stockKey).Float64()
		return plenty - left, err
	}
	return side{target: s.target, run: func() (measured sample, err error) {
		taken, err := rise(sold, func() (err error) {
			measured, err = s.run()
			return err
		})
		// A run that only calibrates reports no requests.
		if err == nil && measured.requests > 0 && taken != measured.requests {
			err = fmt.Errorf("%.0f sales took %.0f units", measured.requests, taken)
		}
		return measured, err
	}}
}

// startShop starts a Redis that has the stock, and a proxy.
func (l *lab) startShop() (*testenv.Redis, *proxy, error) {
	redis, p, err := l.startUnder(noRule)
	if err != nil {
		return nil, nil, err
	}
	return redis, p, redis.Client().Set(l.ctx, stockKey, plenty, 0).Err()
}

func atomicSales(l *lab) error {
	const script, take = "Lua decrement, direct", "STOCK.TAKE"
	redis, p, err := l.startShop()
	if err != nil {
		return err
	}
	digest, err := redis.Client().ScriptLoad(l.ctx, decrementLua).Result()
	if err != nil {
		return err
	}
	selling := func(to target, command ...string) side {
		return audited(l, redis, l.benchmarking(to, traffic{command: command, clients: crowd, pipeline: 1, keys: 1}))
	}
	race, err := l.race(selling(directTo(redis).named(script), "EVALSHA", digest, "1", stockKey), selling(p.target().named(take), take, stockKey, "1"))
	if err == nil {
		l.atLeast("STOCK.TAKE against the Lua decrement", race.ratio(rate, take, script), 0.6, fraction)
	}
	return err
}

func lockedSales(l *lab) error {
	redis, p, err := l.startShop()
	if err != nil {
		return err
	}
	var sides []side
	for _, way := range []struct {
		target
		locking
	}{
		{directTo(redis).named("SETNX retried at once, direct"), setnxLock(0)},
		{directTo(redis).named("SETNX retried after 10 ms, direct"), setnxLock(10 * time.Millisecond)},
		{p.target().named("LOCK.ACQUIRE with WAIT"), waitingLock},
	} {
		clients, err := l.dialMany(crowd, way.addr)
		if err != nil {
			return err
		}
		sides = append(sides, audited(l, redis, side{target: way.target, run: func() (sample, error) { return l.repeatForATurn(clients, way.buy) }}))
	}
	_, err = l.race(sides...)
	return err
}
