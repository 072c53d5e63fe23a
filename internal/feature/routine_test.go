package feature

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cacheproxy/cacheproxy/policy"
)

func TestARoutineRunsAtTheStartAfterAReloadAndAfterEachPause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rounds := make(chan *policy.Config, 10)
		routine := NewRoutine(func(_ context.Context, cfg *policy.Config) time.Duration {
			rounds <- cfg
			return time.Minute
		})
		expectOneRound := func(when string, want *policy.Config) {
			t.Helper()
			synctest.Wait()
			if n := len(rounds); n != 1 || <-rounds != want {
				t.Fatalf("%s: %d rounds, want one with the configuration in force", when, n)
			}
		}
		first, second := new(policy.Config), new(policy.Config)
		routine.Configure(first, nil)
		expectOneRound("at the start", first)
		time.Sleep(time.Minute)
		expectOneRound("after a pause", first)
		routine.Configure(second, nil)
		expectOneRound("after a reload", second)
		routine.Wake()
		expectOneRound("after Wake", second)
		routine.Close()
		if time.Sleep(time.Hour); len(rounds) > 0 {
			t.Error("a round ran after Close")
		}
	})
}
