package changefeed

import (
	"fmt"
	"sync"
	"time"
)

const (
	// maxSilence is how long the mark may go unwritten before the feed counts as not followed.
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

// silence returns an error if no proxy has followed the feed for maxSilence.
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

// setBacklog notes that some follower is at work. b is nil if that is not this proxy.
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

// lag is the age of the oldest change that is being applied or, past caughtUpGrace, the time since the stream last reached
// the end of the log. So it also rises while the database decodes a large transaction in a table that is not followed.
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
