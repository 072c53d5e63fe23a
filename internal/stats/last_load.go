package stats

import (
	"sync/atomic"
	"time"
)

// Failure is one load that failed.
type Failure struct {
	Time time.Time
	Key  string // cut short if it is long
	Err  error
}

// LastLoad remembers how a rule's latest load ended, which counters cannot tell. Any goroutine may use it.
type LastLoad struct {
	failed  atomic.Bool
	failure atomic.Pointer[Failure]
}

// Succeeded notes that loads work.
func (l *LastLoad) Succeeded() {
	// Loading first means that most calls do not write to a cache line that all cores share.
	if l.failed.Load() {
		l.failed.Store(false)
	}
}

// Failed records a failed load. turnedAway means that the source refused the load without trying it. That is usually a result
// of an earlier failure, so it does not replace a failure that still lasts.
func (l *LastLoad) Failed(key []byte, err error, turnedAway bool) {
	const longestKey = 200
	if !turnedAway || !l.failed.Load() {
		l.failure.Store(&Failure{time.Now(), string(key[:min(len(key), longestKey)]), err})
		l.failed.Store(true)
	}
}

// Failure returns the latest failure or nil, and whether no load has succeeded since.
func (l *LastLoad) Failure() (latest *Failure, lasts bool) {
	lasts = l.failed.Load()
	return l.failure.Load(), lasts
}
