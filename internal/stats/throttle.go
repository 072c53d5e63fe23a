package stats

import (
	"log/slog"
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

// Warn logs a warning, unless this Throttle has already logged one in the same second.
func (t *Throttle) Warn(log *slog.Logger, message string, attributes ...any) {
	if t.Allow() {
		log.Warn(message, attributes...)
	}
}
