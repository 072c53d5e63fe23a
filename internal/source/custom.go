package source

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/backend"
)

// customLoader runs a program's own Loader, and counts each failing key only once towards opening the breaker.
// Its errors do not tell a few bad keys from an outage, but in an outage many different keys fail.
type customLoader struct {
	*source

	mu     sync.Mutex
	failed []string // the keys that have failed since the last success; at most failuresToOpen
}

func (c *customLoader) Load(ctx context.Context, req backend.Request) (backend.Value, error) {
	c.shared.queries.Add(1)
	value, err := c.custom.Load(ctx, req)
	if hasEnded(ctx) || errors.Is(err, backend.ErrRejected) {
		return value, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case err == nil, errors.Is(err, backend.ErrNotFound):
		c.failed = nil
	case len(c.failed) == failuresToOpen: // the breaker is open, and each probe's failure must count
		return value, err
	case slices.Contains(c.failed, req.Key):
		err = backend.Reject(err)
	default:
		c.failed = append(c.failed, req.Key)
	}
	return value, err
}
