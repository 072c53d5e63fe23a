package proxy

import (
	"errors"
	"time"
)

var errDraining = errors.New("the proxy is about to shut down")

// Drain makes the proxy report that it is not ready, while it goes on serving.
// It returns drain_delay, which is how long the caller should wait before Shutdown.
func (p *Proxy) Drain() time.Duration {
	p.draining.Store(true)
	return p.current.Load().config.DrainDelay
}
