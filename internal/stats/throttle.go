package stats

import (
	"log/slog"
	"sync/atomic"
	"time"
)

// Throttle keeps a fault that strikes every request from flooding the log.
type Throttle struct{ second atomic.Int64 }

// Warn logs a warning, unless this Throttle has already logged one in the same second.
func (t *Throttle) Warn(log *slog.Logger, message string, attributes ...any) {
	if now := time.Now().Unix(); t.second.Swap(now) != now {
		log.Warn(message, attributes...)
	}
}
