package changefeed

import (
	"fmt"
	"sync"
	"time"
)

const (
	// A stream whose follower has not written to this Redis for so long counts as not followed.
	maxSilence = 15 * time.Second
	// A stream that keeps up says so about once a second. Until this much time has passed, that wait is no lag.
	caughtUpGrace = 2 * time.Second
)

// status is what a follower tells the health check and the metrics.
type status struct {
	markKey string

	mu       sync.Mutex
	problem  error
	backlog  *backlog  // nil unless this proxy has the stream
	heard    time.Time // when any follower was last known to be at work
	caughtUp time.Time // every commit before it has been read, here or by the proxy that follows
}

func (s *status) lastProblem() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.problem
}

// silence is an error once nobody has followed the feed for long.
func (s *status) silence() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.backlog != nil || time.Since(s.heard) < maxSilence {
		return nil
	}
	return fmt.Errorf("no follower reports to this Redis: either a new slot waits for a long transaction, "+
		"or this Redis is a copy of another that has the stream, and %s must be deleted here", s.markKey)
}

// setProblem reports whether the problem is a new one.
func (s *status) setProblem(problem error) (isNew bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	isNew = problem != nil && (s.problem == nil || s.problem.Error() != problem.Error())
	s.problem = problem
	return isNew
}

// setBacklog takes nil when this proxy does not have the stream.
func (s *status) setBacklog(b *backlog) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.backlog, s.heard = b, time.Now()
}

func (s *status) setCaughtUp(t time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if t.After(s.caughtUp) {
		s.caughtUp = t
	}
}

func (s *status) following() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.backlog != nil
}

func (s *status) lag() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	unread := time.Since(s.caughtUp)
	switch {
	case s.backlog == nil:
		return unread
	case unread < caughtUpGrace:
		return s.backlog.age()
	}
	return max(unread, s.backlog.age())
}
