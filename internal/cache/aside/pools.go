package aside

import (
	"sync"
	"time"
)

// Pool is what a client's connection pool does once held readers have all its connections.
type Pool string

// The kinds of pool.
const (
	Blocks Pool = "blocks" // the holder's fill waits, so readers on the holder's host are not held
	Raises Pool = "raises" // callers get errors, so nobody is held
)

// Pause is what has been learned of an application's pools. All its processes are taken to have the same kind.
type Pause struct {
	Pool   Pool
	Until  time.Time
	Length time.Duration
	// Nobody is held before Suspect either, while a proxy finds out whether a pool raises.
	Suspect time.Time
}

const (
	// A holder that failed looks like a full pool, so the first pause is short. One that is needed again is pauseGrowth times as long.
	firstPoolPause, pauseGrowth = 5 * time.Minute, 12
	// Trying again costs a pool that blocks some time, and one that raises errors.
	longestBlockingPause, longestPoolPause = time.Hour, 24 * time.Hour
	// pauseRefresh is how old this proxy's knowledge of the fleet's Pause may be when it holds a reader.
	pauseRefresh = 100 * time.Millisecond
)

// pools is one rule's Pause. Any goroutine may use it.
type pools struct {
	mu      sync.Mutex
	pause   Pause
	readAt  time.Time
	largest int // the most connections from a holder's host that have been held without keeping its fill away
}

func (p *pools) refresh(store Store, now time.Time) {
	p.mu.Lock()
	current := now.Sub(p.readAt) < pauseRefresh
	p.mu.Unlock()
	if current {
		return
	}
	pause := store.Pause()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.readAt = now
	if pause.Until.After(p.pause.Until) {
		p.pause.Pool, p.pause.Until, p.pause.Length = pause.Pool, pause.Until, pause.Length
	}
	if pause.Suspect.After(p.pause.Suspect) {
		p.pause.Suspect = pause.Suspect
	}
}

func (p *pools) passes(onHoldersHost bool, now time.Time) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return now.Before(p.pause.Suspect) || now.Before(p.pause.Until) && (onHoldersHost || p.pause.Pool == Raises)
}

// noteRoom is for a fill that came in time. During a pause that may be because others were not held.
func (p *pools) noteRoom(held int, now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if now.After(p.pause.Until) && now.After(p.pause.Suspect) {
		p.largest = max(p.largest, held)
	}
}

func (p *pools) suspect(until time.Time) Pause {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pause.Suspect = until
	return p.pause
}

func (p *pools) mayBeFull(held int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return held > p.largest
}

func (p *pools) noteFull(pool Pool, now time.Time) (_ Pause, changed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	length := firstPoolPause
	switch {
	case now.Before(p.pause.Until) && (pool == p.pause.Pool || pool == Blocks):
		return p.pause, false
	case now.Before(p.pause.Until):
		length = p.pause.Length
	case now.Sub(p.pause.Until) < longestPoolPause:
		length = min(pauseGrowth*p.pause.Length, longestPoolPause)
	}
	if pool == Blocks {
		length = min(length, longestBlockingPause)
	}
	p.pause = Pause{Pool: pool, Until: now.Add(length), Length: length}
	return p.pause, true
}
