package backend

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	maxBatchKeys = 256
	// gatherPause is the lull in arrivals that ends a gathering, and maxGather the longest one.
	gatherPause = time.Millisecond
	maxGather   = 5 * time.Millisecond
	// calmAfter is how long after its last arrival or answer a rule stops being busy.
	calmAfter = 10 * time.Millisecond
)

// errLoadAlone sends a load on to the rule's query, as a batch cannot give it the same answer.
var errLoadAlone = errors.New("not for a batch")

// batcher gathers the concurrent loads of one rule into batches.
type batcher struct {
	lane  *lane
	query *batchQuery

	mu         sync.Mutex
	latest     *batch
	lastActive time.Time
	// expected is how many loads recent batches had, or 0 if the last was a lone one. Callers that
	// wait for one answer before they ask again come back in about that number.
	expected int
}

// batch is the loads that one query answers.
type batch struct {
	cancel context.CancelCauseFunc
	full   chan struct{}
	done   chan struct{}

	// Guarded by the batcher's mu.
	requests    []Request      // one for each key
	places      map[string]int // in requests, by the parameter's text
	waiting     int
	lastArrival time.Time
	sealed      bool // nobody may join, as the query is about to begin or never will

	// Set before done is closed.
	answers []answer // for requests, unless err is set
	err     error
}

type answer struct {
	value Value
	err   error
}

func (b *batcher) load(ctx context.Context, req Request) (Value, error) {
	key := req.Arg(b.query.param)
	if key.Name == "" || !b.query.usable() || b.lane.breaker.check() != nil {
		return Value{}, errLoadAlone
	}
	joined, place, err := b.join(req, key)
	if err != nil {
		return Value{}, err
	}
	select {
	case <-joined.done:
		if joined.err != nil {
			return Value{}, joined.err
		}
		return joined.answers[place].value, joined.answers[place].err
	case <-ctx.Done():
		return Value{}, b.leave(joined, context.Cause(ctx))
	}
}

func (b *batcher) join(req Request, key policy.Arg) (_ *batch, place int, _ error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.lane.enqueue(); err != nil {
		return nil, 0, err
	}
	now := time.Now()
	if b.latest == nil || b.latest.sealed || len(b.latest.requests) == maxBatchKeys {
		b.open(now)
	}
	open := b.latest
	place, known := open.places[key.Text]
	if !known {
		place = len(open.requests)
		open.places[key.Text], open.requests = place, append(open.requests, req)
		if len(open.requests) == maxBatchKeys {
			close(open.full)
		}
	}
	open.waiting++
	open.lastArrival, b.lastActive = now, now
	return open, place, nil
}

// open starts a batch, under a context of its own: it lasts for as long as anyone waits for it.
func (b *batcher) open(now time.Time) {
	calm := now.Sub(b.lastActive) > calmAfter
	if calm {
		b.expected = 0
	}
	busy := !calm && (b.expected > 0 || b.latest != nil)
	ctx, cancel := context.WithCancelCause(b.lane.lifetime)
	b.latest = &batch{cancel: cancel, full: make(chan struct{}), done: make(chan struct{}), places: map[string]int{}}
	go b.run(ctx, b.latest, busy)
}

func (b *batcher) leave(left *batch, cause error) interruption {
	b.mu.Lock()
	defer b.mu.Unlock()
	doing := awaitingAnswer
	if !left.sealed {
		doing = awaitingTurn
		b.lane.queued.Add(-1)
	}
	if left.waiting--; left.waiting == 0 {
		left.sealed = true
		left.cancel(cause)
	}
	return doing
}

func (b *batcher) run(ctx context.Context, own *batch, busy bool) {
	defer own.cancel(nil)
	b.gather(own, busy)

	var answers []answer
	err := b.lane.send(ctx, func(ctx context.Context) (err error) {
		requests := b.seal(own)
		if len(requests) > 1 {
			answers, err = b.query.load(ctx, requests)
			return err
		}
		value, err := b.lane.loader.Load(ctx, requests[0])
		answers = []answer{{value: value}}
		return err
	})
	requests := b.seal(own) // in case it got no turn
	switch {
	case err == nil:
		own.answers = answers
	case len(requests) > 1 && isKeyFault(err): // there is no telling whose
		own.err = errLoadAlone
	default:
		own.err = err
	}

	b.mu.Lock()
	b.lastActive = time.Now()
	if b.latest == own {
		b.latest = nil
	}
	b.mu.Unlock()
	close(own.done)
}

// gather waits for more loads, unless there is no sign of any. A pause does not end the wait while
// many of the expected loads are missing: on a busy machine, their callers are waiting for a core.
func (b *batcher) gather(own *batch, busy bool) {
	runtime.Gosched() // loads that were started together with the first are ready to run
	deadline := time.Now().Add(maxGather)
	for {
		b.mu.Lock()
		lone, few := own.waiting <= 1 && !busy, own.waiting < b.expected*3/4
		wait := gatherPause - time.Since(own.lastArrival)
		b.mu.Unlock()
		if few {
			wait = gatherPause
		}
		if wait = min(wait, time.Until(deadline)); lone || wait <= 0 {
			return
		}
		select {
		case <-time.After(wait):
		case <-own.full:
			return
		}
	}
}

// seal comes before the query, so that no load is answered by a query that began before it did.
func (b *batcher) seal(own *batch) []Request {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !own.sealed {
		own.sealed = true
		b.lane.queued.Add(int64(-own.waiting))
		if b.expected = max(own.waiting, b.expected*3/4); own.waiting == 1 {
			b.expected = 0
		}
	}
	return own.requests
}
