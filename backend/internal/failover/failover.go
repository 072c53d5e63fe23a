// Package failover notices when a feed's server is lost, or is no longer the one that its URL leads to.
// A host name can move while open connections stay on the old server, whose log then shows no more changes.
package failover

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/hold"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// dialPause is the time between two checks of where the name leads, while the feed's server takes writes.
// A read-only server has probably been replaced, so the name is then checked at every tick.
const dialPause = 5 * time.Second

var errMoved = errors.New("the url leads to another server now, so the feed moves there")

// Ask asks a server about itself.
type Ask func(context.Context) (backend.Server, error)

// Watch blocks until the stream from the server with this identity must end, and returns the reason. It works however
// slowly the stream is read. own asks on the feed's connection, which also keeps that connection alive.
// named asks on a new connection, and so reaches the server that the name leads to now.
func Watch(ctx context.Context, identity string, own, named Ask) error {
	var readOnly atomic.Bool
	work, ctx := errgroup.WithContext(ctx)
	work.Go(func() error {
		for wake.Sleep(ctx, hold.TickInterval) {
			s, err := own(ctx)
			if err != nil {
				return err
			}
			if s.ID != identity {
				return errMoved
			}
			readOnly.Store(s.ReadOnly)
		}
		return ctx.Err()
	})
	work.Go(func() error {
		for dialed := time.Now(); wake.Sleep(ctx, hold.TickInterval); {
			demoted := readOnly.Load()
			if !demoted && time.Since(dialed) < dialPause {
				continue
			}
			dialed = time.Now()
			// A server that takes writes is left only for another that does.
			switch s, err := named(ctx); {
			case err != nil && demoted:
				return fmt.Errorf("the feed's server is read-only, and the url may lead to another: %w", err)
			case err == nil && s.ID != identity && (demoted || !s.ReadOnly):
				return errMoved
			}
		}
		return ctx.Err()
	})
	return work.Wait()
}
