package backend

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
)

// slots shares a source's max_concurrent among its rules. Running work cannot be made to give way,
// so fairness means keeping some slots free:
//
//   - One rule never holds the spare slots as well as all the others.
//   - Of the free slots, one is kept for each rule that holds none, up to the number of spares.
//   - A slot goes to the waiting rule that holds the fewest, and among equals to each in turn.
type slots struct {
	size   int
	shares []*share // fixed before first use

	mu       sync.Mutex
	released sync.Cond
	taken    int
	grants   uint64
}

// share is one rule's part in slots.
type share struct {
	of   *slots
	line *semaphore.Weighted // first come, first served: only its holder asks for a slot

	// Guarded by of.mu.
	held      int
	wanted    chan struct{} // closed to grant a slot; nil if nobody is asking
	lastGrant uint64
}

func newSlots(size int) *slots {
	s := &slots{size: size}
	s.released.L = &s.mu
	return s
}

func (s *slots) newShare() *share {
	h := &share{of: s, line: semaphore.NewWeighted(1)}
	s.shares = append(s.shares, h)
	return h
}

// acquire reports whether it got a slot before ctx ended.
func (h *share) acquire(ctx context.Context) bool {
	if h.line.Acquire(ctx, 1) != nil {
		return false
	}
	defer h.line.Release(1)

	granted := make(chan struct{})
	h.of.mu.Lock()
	h.wanted = granted
	h.of.grant()
	h.of.mu.Unlock()
	select {
	case <-granted:
		return true
	case <-ctx.Done():
	}
	h.of.mu.Lock()
	justGranted := h.wanted == nil
	h.wanted = nil
	h.of.mu.Unlock()
	if justGranted {
		h.release()
	}
	return false
}

func (h *share) release() {
	h.of.mu.Lock()
	defer h.of.mu.Unlock()
	h.held--
	h.of.taken--
	h.of.grant()
	h.of.released.Broadcast()
}

func (h *share) holdsAny() bool {
	h.of.mu.Lock()
	defer h.of.mu.Unlock()
	return h.held > 0
}

// grant hands out what can be. The caller holds mu.
func (s *slots) grant() {
	for h := s.next(); h != nil; h = s.next() {
		s.taken++
		s.grants++
		close(h.wanted)
		h.held, h.wanted, h.lastGrant = h.held+1, nil, s.grants
	}
}

func (s *slots) next() (best *share) {
	var emptyHanded, spare int
	for _, h := range s.shares {
		if h.held == 0 {
			emptyHanded++
		}
		if h.wanted != nil && (best == nil || h.held < best.held || h.held == best.held && h.lastGrant < best.lastGrant) {
			best = h
		}
	}
	if len(s.shares) > 1 {
		spare = max(1, s.size/4)
	}
	free := s.size - s.taken
	if best == nil || free == 0 || best.held > 0 && (best.held >= s.size-spare || free <= min(spare, emptyHanded)) {
		return nil
	}
	return best
}

func (s *slots) running() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.taken
}

// drain waits until no slot is taken.
func (s *slots) drain() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.taken > 0 {
		s.released.Wait()
	}
}
