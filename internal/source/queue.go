package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
)

const (
	// maxQueued is how many loads of one rule may wait for their query to begin.
	maxQueued = 20_000
	// gatherTime is how long after a query is sent that further loads wait to form a batch, unless they fill one.
	gatherTime = time.Millisecond
	// sweepPause is the time between two looks for queued loads that are abandoned or have waited too long.
	sweepPause = 100 * time.Millisecond
)

// refusal is the error of a load that was turned away, and never reached the source.
type refusal string

func (r refusal) Error() string { return string(r) }

// TurnedAway reports whether a load failed without reaching its source, at a full queue or an open breaker.
func TurnedAway(err error) bool {
	_, is := errors.AsType[refusal](err)
	return is
}

var errQueueFull = refusal(fmt.Sprintf("the queue is full: %d loads of this rule are waiting", maxQueued))

// pending is a load that has no answer yet.
type pending struct {
	Load
	ctx    context.Context
	queued time.Time
	alone  bool // it joins no batch
}

// dropped is a load that ends with no query.
type dropped struct {
	Asker
	err error
}

// queue is the loads of one rule that wait for a turn. The Loader's mu guards it.
type queue struct {
	waiting     []pending
	dispatching bool // a goroutine is waiting for the next turn
	running     int  // queries
	sent        time.Time
	gathering   *time.Timer
	sweeping    bool // a sweep is scheduled

	moved   time.Time // when a query was last answered
	trouble error     // the last timeout or refused connection, if no query has been answered since
	heard   uint64    // the source's count of answers at the last sweep
}

// Start queues loads, and does not wait for them. A queued load ends with ctx. A query is canceled only once the
// contexts of all its loads have ended.
func (l *Loader) Start(ctx context.Context, loads ...Load) {
	var refused []dropped
	err, now := l.breaker.admit(), time.Now()
	l.mu.Lock()
	l.waiting = slices.Grow(l.waiting, len(loads))
	free := maxQueued - int(l.share.queued.Load())
	for i, load := range loads {
		if err != nil || i >= free {
			refused = append(refused, dropped{load.Asker, cmp.Or[error](err, errQueueFull)})
		} else {
			l.waiting = append(l.waiting, pending{load, ctx, now, len(load.Key) > maxBatchedKey})
		}
	}
	l.addQueued(len(loads) - len(refused))
	l.advance()
	l.mu.Unlock()
	l.fail(refused)
}

func (l *Loader) fail(loads []dropped) {
	for _, load := range loads {
		if TurnedAway(load.err) {
			l.shared.rejected.Add(1)
		}
		if !errors.Is(load.err, ErrUnwanted) {
			load.err = l.named(load.err)
		}
		load.Loaded(backend.Value{}, load.err)
	}
}

func (l *Loader) addQueued(n int) {
	l.shared.queued.Add(int64(n))
	l.share.queued.Add(int64(n))
}

// putBack gives loads the head of the queue. The caller holds mu, as for advance and remove.
func (l *Loader) putBack(loads []pending) {
	if len(loads) > 0 {
		l.waiting = slices.Concat(loads, l.waiting)
		l.addQueued(len(loads))
	}
	l.advance()
}

// advance arranges the queue's next query. A lone load goes at once. Loads that come just after a query was sent gather until
// that query is answered or gatherTime has passed: many small batches would cost the database more, and be no quicker.
func (l *Loader) advance() {
	if len(l.waiting) == 0 {
		l.waiting = nil
		return
	}
	if !l.sweeping {
		l.sweeping = true
		time.AfterFunc(sweepPause, l.sweep)
	}
	if l.dispatching {
		return
	}
	wait := gatherTime - time.Since(l.sent)
	switch {
	case l.running == 0 || wait <= 0 || l.waiting[0].alone || len(l.waiting) >= l.room():
		l.dispatching = true
		go l.dispatch()
	case l.gathering == nil:
		l.gathering = time.AfterFunc(wait, func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.advance()
		})
	default:
		l.gathering.Reset(wait)
	}
}

// take removes the loads for the next query from the queue. It also removes and returns the abandoned loads that it passes.
func (l *Loader) take() (loads []pending, ended []dropped) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.dispatching = false
	if len(l.waiting) == 0 {
		return nil, nil
	}
	allowed, probe := l.breaker.allow()
	if !allowed {
		return nil, nil // The loads wait for the probe's result, or for a sweep to refuse them.
	}
	room := l.room()
	if probe {
		room = 1
	}
	// After a timeout the newest load goes next. Slow keys tend to arrive together, so the newest is the most likely to be
	// answered, and an answer keeps sweep from failing the whole queue.
	if last := len(l.waiting) - 1; errors.Is(l.trouble, l.timedOut) {
		newest := l.waiting[last]
		copy(l.waiting[1:], l.waiting[:last])
		l.waiting[0] = newest
	}

	n := 0
	for loads = l.waiting[:0]; n < len(l.waiting) && len(loads) < room; n++ {
		load := l.waiting[n]
		if load.alone && len(loads) > 0 {
			break
		}
		if err := load.abandoned(); err != nil {
			ended = append(ended, dropped{load.Asker, err})
		} else if loads = append(loads, load); load.alone {
			room = 1
		}
	}
	l.waiting = l.waiting[n:]
	l.addQueued(-n)
	if len(loads) > 0 {
		l.running, l.sent = l.running+1, time.Now()
	} else if probe {
		l.breaker.answered(false)
	}
	l.advance()
	return slices.Clip(loads), ended
}

func (p pending) abandoned() error {
	if err := p.ctx.Err(); err != nil || p.Wanted() {
		return err
	}
	return ErrUnwanted
}

// remove takes out the loads for which end gives an error.
func (l *Loader) remove(end func(pending) error) (ended []dropped) {
	l.waiting = slices.DeleteFunc(l.waiting, func(load pending) bool {
		err := end(load)
		if err != nil {
			ended = append(ended, dropped{load.Asker, err})
		}
		return err != nil
	})
	l.addQueued(-len(ended))
	return ended
}

// sweep ends the queued loads that are abandoned, that an open breaker refuses, or that have waited too long.
// A load may wait for MaxQueueWait while queries are being answered, but only for patience while none is.
func (l *Loader) sweep() {
	now, open := time.Now(), l.breaker.check()
	// This is time enough for one round of queries to time out and be cancelled, and for the next to be answered.
	patience := 2*l.settings.Timeout + backend.CloseTimeout

	l.mu.Lock()
	// If other rules' queries are being answered and this rule has had no trouble, its queue is not stuck.
	if heard := l.shared.answers.Load(); heard != l.heard && l.trouble == nil {
		l.heard, l.moved = heard, now
	}
	ended := l.remove(func(load pending) error {
		switch waited := now.Sub(load.queued); {
		case open != nil && waited >= probeWait:
			return open
		case waited >= MaxQueueWait:
			return l.noTurn(MaxQueueWait)
		case min(waited, now.Sub(l.moved)) < patience:
			return load.abandoned()
		case l.trouble != nil:
			return fmt.Errorf("%w, as no query is answered: %w", l.noTurn(patience), l.trouble)
		}
		return l.noTurn(patience)
	})
	l.sweeping = false
	l.advance()
	l.mu.Unlock()
	l.fail(ended)
}

// close fails every queued load, once the registry has closed.
func (l *Loader) close() {
	l.mu.Lock()
	l.dispatching = false
	ended := l.remove(func(pending) error { return errClosed })
	l.mu.Unlock()
	l.fail(ended)
}
