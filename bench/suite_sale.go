package main

import (
	_ "embed"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// plenty is more stock than a run can sell.
const plenty, segments = 1_000_000_000, 10

//go:embed decrement.lua
var decrementLua string

func saleSuite(l *lab) { l.workload("sales", flashSale) }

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

func counterKey(segment int) string { return "stock:" + strconv.Itoa(segment) }

// buy sells one unit from one of the first counters, with GET and SET under that counter's lock.
func (k locking) buy(counters int) step {
	return func(i int, c *client) error {
		counter := counterKey(rand.IntN(counters))
		lock, owner := "lock:"+counter, "buyer-"+strconv.Itoa(i)
		if err := k.acquire(c, lock, owner); err != nil {
			return err
		}
		left, err := c.number("GET", counter)
		if err != nil {
			return err
		}
		if _, err := c.do("SET", counter, strconv.FormatInt(left-1, 10)); err != nil {
			return err
		}
		return c.expect(1, k.release(lock, owner)...)
	}
}

// audited fails a run after which the counters have not fallen by the number of its sales.
func audited(l *lab, redis *testenv.Redis, s side) side {
	sold := func() (units float64, err error) {
		for segment := range segments {
			left, getErr := redis.Client().Get(l.ctx, counterKey(segment)).Float64()
			units, err = units+plenty-left, errors.Join(err, getErr)
		}
		return units, err
	}
	return side{s.target, func() (measured sample, err error) {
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

func flashSale(l *lab) error {
	const setnx, waiting, script, take = "SETNX lock, direct", "LOCK.ACQUIRE with WAIT", "Lua decrement, direct", "STOCK.TAKE"
	redis, p, err := l.startRelay("")
	if err != nil {
		return err
	}
	c, err := l.dial(redis.Addr)
	if err != nil {
		return err
	}
	for segment := range segments {
		c.queue("SET", counterKey(segment), strconv.Itoa(plenty))
	}
	c.queue("SCRIPT", "LOAD", decrementLua)
	digest, err := c.exchange(segments + 1)
	if err != nil {
		return err
	}

	var sides []side
	for _, way := range []struct {
		target
		buy step
	}{
		{directTo(redis).named(setnx), setnxLock(0).buy(1)},
		{directTo(redis).named("SETNX lock with 10 ms between tries, direct"), setnxLock(10 * time.Millisecond).buy(1)},
		{p.target(waiting), waitingLock.buy(1)},
		{directTo(redis).named("Ten SETNX locks, direct"), setnxLock(0).buy(segments)},
		{p.target("Ten locks with WAIT"), waitingLock.buy(segments)},
	} {
		clients, err := l.dialMany(crowd, way.addr)
		if err != nil {
			return err
		}
		sides = append(sides, audited(l, redis, side{way.target, func() (sample, error) { return l.repeatFor(l.RunTime, clients, 0, way.buy) }}))
	}
	oneCommand := func(to target, command ...string) side {
		return audited(l, redis, l.benchmarking(to, traffic{command: command, clients: crowd, pipeline: 1, keys: 1}))
	}
	race, err := l.race(5, append(sides,
		oneCommand(directTo(redis).named(script), "EVALSHA", string(resp.Text(digest)), "1", counterKey(0)),
		oneCommand(p.target(take), take, counterKey(0), "1"))...)
	if err != nil {
		return err
	}
	l.paragraph("%d buyers take one unit at a time, and a request is one sale. Under a lock that is a GET and a SET, from the benchmark's own clients; "+
		"the last two rows are from redis-benchmark. SETNX is tried again at once unless stated. After each run, the stock has fallen by exactly its sales.", crowd)
	l.printRaces(race)
	l.atLeast("STOCK.TAKE against the Lua decrement", race.ratio(rate, take, script).median, 0.6, fraction)
	return nil
}
