package main

import (
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// crowd is the number of clients, unless a workload says otherwise.
const crowd = 50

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

// repeatForATurn has each client take steps until the turn is over or it fails. Each step counts as one request.
// The rate leaves out the steps that end after the turn, when ever fewer clients are at work.
func (l *lab) repeatForATurn(clients []*client, do step) (sample, error) {
	times, end := make([][]float64, len(clients)), time.Now().Add(l.RunTime)
	var inTime atomic.Int64
	err := together(clients, func(i int, c *client) error {
		for {
			began := time.Now()
			if err := do(i, c); err != nil {
				return err
			}
			times[i] = append(times[i], time.Since(began).Seconds())
			if time.Now().After(end) {
				return nil
			}
			inTime.Add(1)
		}
	})
	all := slices.Concat(times...)
	return sample{requests: float64(len(all)), rate: float64(inTime.Load()) / l.RunTime.Seconds(), p99: quantile(all, 0.99)}, err
}

// touch sends a command that has to reach Redis.
func touch(_ int, c *client) error { return c.expect(0, "EXISTS", "nothing") }
