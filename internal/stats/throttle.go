package stats

import (
	"sync/atomic"
	"time"
)

// Throttle keeps a fault that strikes every request from flooding the log.
type Throttle struct{ second atomic.Int64 }

// Allow reports true at most once in each second.
func (t *Throttle) Allow() bool {
	now := time.Now().Unix()
	return t.second.Swap(now) != now
}
