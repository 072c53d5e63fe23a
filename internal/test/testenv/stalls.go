package testenv

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

const (
	// stall is how late a heartbeat must be to count.
	stall = 100 * time.Millisecond
	// stalledAttempts is how often a scenario is played if the machine stalls each time.
	stalledAttempts = 4
)

// Stalls counts the times that the machine has kept this process, or a Redis, from running.
type Stalls struct{ count atomic.Int64 }

// WatchStalls watches until the test ends.
func WatchStalls(t testing.TB, servers ...*Redis) *Stalls {
	s := &Stalls{}
	var watchers sync.WaitGroup
	t.Cleanup(watchers.Wait)
	for _, server := range servers {
		watchers.Go(func() {
			const pause = 25 * time.Millisecond
			for t.Context().Err() == nil {
				began := time.Now()
				time.Sleep(pause)
				server.Client().Ping(t.Context())
				if time.Since(began) > pause+stall {
					s.count.Add(1)
				}
			}
		})
	}
	return s
}

// Excuse plays a scenario whose outcome rests on real times, and fails the test with the goals that it has missed.
// If the machine stalled meanwhile, the scenario did not have the times that it meant to, and is played again.
func (s *Stalls) Excuse(t testing.TB, scenario func() (missed []string)) {
	t.Helper()
	for attempt := 1; ; attempt++ {
		before := s.count.Load()
		missed := scenario()
		stalls := s.count.Load() - before
		if len(missed) == 0 {
			return
		}
		if stalls == 0 || attempt == stalledAttempts {
			t.Errorf("%q, in attempt %d, with %d stalls", missed, attempt, stalls)
			return
		}
		t.Logf("once more, after %d stalls: %q", stalls, missed)
	}
}
