package source

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

// permits shares a source's max_concurrent among its rules. A running statement cannot be made to give way, so a slow rule
// must be kept from taking every permit. With several rules, a quarter of the permits, and at least one, are spares:
//
//   - One rule holds at most the permits that are not spares: 6 of 8.
//   - One permit is kept free for each rule that holds none, up to the number of spares.
//   - A permit goes to the waiting rule that holds the fewest, and among equals to each in turn.
type permits struct {
	mu         sync.Mutex
	released   sync.Cond
	size       int
	withheld   int // permits that are out of use while the database refuses further connections
	widening   *time.Timer
	byRule     map[string]*share // of every rule that any configuration has had
	configured []*share          // of the configuration in force
	waiting    []*share
	taken      int
	grants     uint64
}

// widenPause is the time between tries for one more connection, once the database has refused one.
const widenPause = 250 * time.Millisecond

// share is one rule's part in permits.
type share struct {
	of     *permits
	head   *semaphore.Weighted // keeps the rule's waiters in order: only its holder asks for a permit
	queued atomic.Int64        // loads whose query has not begun

	// Guarded by of.mu.
	held      int
	granted   chan struct{} // closed to give the first waiter its permit
	lastGrant uint64
}

func newPermits(size int) *permits {
	p := &permits{size: size, byRule: map[string]*share{}}
	p.released.L = &p.mu
	return p
}

func (p *permits) shareOf(rule string) *share {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.byRule[rule] == nil {
		p.byRule[rule] = &share{of: p, head: semaphore.NewWeighted(1)}
	}
	return p.byRule[rule]
}

// configure changes the limit, and the shares for which permits are kept free. Others can still get one.
func (p *permits) configure(size int, shares []*share) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.size, p.withheld, p.configured = size, 0, shares
	p.grant()
}

// acquire reports whether it got a permit before ctx ended.
func (s *share) acquire(ctx context.Context) bool {
	if s.head.Acquire(ctx, 1) != nil {
		return false
	}
	defer s.head.Release(1)

	p, granted := s.of, make(chan struct{})
	p.mu.Lock()
	s.granted, p.waiting = granted, append(p.waiting, s)
	p.grant()
	p.mu.Unlock()
	select {
	case <-granted:
		return true
	case <-ctx.Done():
	}
	p.mu.Lock()
	wasWaiting := p.stopWaiting(s)
	p.mu.Unlock()
	if !wasWaiting { // the permit came just as ctx ended
		s.release()
	}
	return false
}

func (s *share) release() {
	s.of.mu.Lock()
	defer s.of.mu.Unlock()
	s.held--
	s.of.taken--
	s.of.grant()
	s.of.released.Broadcast()
}

// narrow is called by the holder of a permit whom the database has refused a connection. It lowers the limit to the
// permits that others hold, so that loads wait for the connections that are open.
func (p *permits) narrow() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.withheld = max(p.withheld, p.size-(p.taken-1))
	if p.widening == nil {
		p.widening = time.AfterFunc(widenPause, p.widen)
	}
}

// widen raises the limit again by steps, since PostgreSQL may refuse all of several connections that come together.
func (p *permits) widen() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.widening, p.withheld = nil, max(0, p.withheld-1-(p.size-p.withheld)/4)
	if p.withheld > 0 {
		p.widening = time.AfterFunc(widenPause, p.widen)
	}
	p.grant()
}

// grant hands out every permit that the rules above allow. The caller holds mu, as for next and stopWaiting.
func (p *permits) grant() {
	for s := p.next(); s != nil; s = p.next() {
		p.stopWaiting(s)
		p.taken++
		p.grants++
		s.held, s.lastGrant = s.held+1, p.grants
		close(s.granted)
	}
}

func (p *permits) stopWaiting(s *share) (wasWaiting bool) {
	before := len(p.waiting)
	p.waiting = slices.DeleteFunc(p.waiting, func(other *share) bool { return other == s })
	return len(p.waiting) < before
}

func (p *permits) next() (best *share) {
	for _, s := range p.waiting {
		if best == nil || s.held < best.held || s.held == best.held && s.lastGrant < best.lastGrant {
			best = s
		}
	}
	var holdingNone, spare int
	for _, s := range p.configured {
		if s.held == 0 {
			holdingNone++
		}
	}
	size := p.size - p.withheld
	if len(p.configured) > 1 {
		spare = max(1, size/4)
	}
	free := size - p.taken
	if best == nil || free <= 0 || best.held > 0 && (best.held >= size-spare || free <= min(spare, holdingNone)) {
		return nil
	}
	return best
}

func (p *permits) running() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.taken
}

func (p *permits) limit() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.size
}

// drain waits until no permit is taken.
func (p *permits) drain() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.taken > 0 {
		p.released.Wait()
	}
}
