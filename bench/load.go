package main

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// crowd is the number of clients, unless a workload says otherwise.
const crowd = 50

// errDone ends one client's part in repeat.
var errDone = errors.New("nothing is left to do")

// step is what client number i does once.
type step func(i int, c *client) error

// together has all clients take one step at the same moment.
func together(clients []*client, do step) error {
	var group errgroup.Group
	gate := make(chan struct{})
	for i, c := range clients {
		group.Go(func() error {
			<-gate
			return do(i, c)
		})
	}
	close(gate)
	return group.Wait()
}

// repeat has each client take steps, with a pause after each, until ctx ends, one fails, or all are done.
// Each step counts as one request.
func repeat(ctx context.Context, clients []*client, pause time.Duration, do step) (sample, error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	times := make([][]float64, len(clients))
	began := time.Now()
	err := together(clients, func(i int, c *client) error {
		for more := true; more; more = ctx.Err() == nil {
			sent := time.Now()
			if err := do(i, c); errors.Is(err, errDone) {
				break
			} else if err != nil {
				stop()
				return err
			}
			times[i] = append(times[i], time.Since(sent).Seconds())
			time.Sleep(pause)
		}
		return nil
	})
	elapsed, all := time.Since(began), slices.Concat(times...)
	requests := float64(len(all))
	return sample{requests: requests, rate: requests / elapsed.Seconds(), p50: median(all), p99: quantile(all, 0.99)}, err
}

// repeatFor leaves out of the rate the last steps, which end late and with ever fewer clients at work.
func (s *scope) repeatFor(length time.Duration, clients []*client, pause time.Duration, do step) (sample, error) {
	ctx, cancel := context.WithTimeout(s.ctx, length)
	defer cancel()
	var late atomic.Int64
	measured, err := repeat(ctx, clients, pause, func(i int, c *client) error {
		err := do(i, c)
		if err == nil && ctx.Err() != nil {
			late.Add(1)
		}
		return err
	})
	measured.rate = (measured.requests - float64(late.Load())) / length.Seconds()
	return measured, err
}

// during runs work, and each of the others beside it until work returns.
func (s *scope) during(work func() error, others ...func(context.Context) error) error {
	ctx, stop := context.WithCancel(s.ctx)
	var group errgroup.Group
	for _, other := range others {
		group.Go(func() error { return other(ctx) })
	}
	err := work()
	stop()
	return errors.Join(err, group.Wait())
}

// repeating is repeat for during. It leaves its sample in result.
func repeating(result *sample, clients []*client, pause time.Duration, do step) func(context.Context) error {
	return func(ctx context.Context) (err error) {
		*result, err = repeat(ctx, clients, pause, do)
		return err
	}
}

// touch sends a command that has to reach Redis.
func touch(_ int, c *client) error { return c.expect(0, "EXISTS", "nothing") }
