package upstream

import (
	"context"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// recheckPause is the least time between two checks of a server, so that a burst of failures causes few checks.
	recheckPause = 50 * time.Millisecond
	// recheckInterval is how long a Topology waits between checks while nothing suggests a change.
	recheckInterval = time.Second
)

// AwaitRecheck waits until a Topology should ask again which servers are the primaries: after about a second, or
// sooner if stale is signaled. It reports false if ctx ends first.
func AwaitRecheck(ctx context.Context, stale <-chan struct{}) bool {
	return wake.Sleep(ctx, recheckPause) && wake.SleepUnless(ctx, recheckInterval-recheckPause, stale)
}
