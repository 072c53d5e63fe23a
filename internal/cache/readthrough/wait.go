package readthrough

import (
	"fmt"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/cacheproxy/cacheproxy/internal/feature"
)

const (
	// A wait looks again after a quarter of the time that it has lasted, within these bounds.
	firstPoll, lastPoll = 2 * time.Millisecond, 20 * time.Millisecond
	// With many waits the upper bound rises by pollSpacing for each, so that their cost to Redis does not grow with their number.
	pollSpacing, slowestPoll = 500 * time.Microsecond, 500 * time.Millisecond
	// Up to fewWaits ask for the lease each time, which finds a fill one round trip sooner than a Peek does.
	fewWaits = 4
	// After waiting out so many leases in vain, a wait loads without one.
	maxLeasesAwaited = 3
	// grace lets a load's own error arrive before its readers give up on it.
	grace = 100 * time.Millisecond
)

// waits are the flights that have met another's lease. Unlike other flights they can outlast the source's timeout,
// so they run apart from their readers, who each give up in their own time.
type waits struct {
	flights singleflight.Group
	count   atomic.Int32
	keys    sync.Map // the names of those that are running
	calls   [1024]atomic.Int32
}

func (w *waits) has(name string) bool {
	if w.count.Load() == 0 {
		return false
	}
	_, running := w.keys.Load(name)
	return running
}

// storeCalls counts the calls to the store that are under way for key. Keys hash into few counters, and a collision can only lengthen a wait.
func (w *waits) storeCalls(key []byte) *atomic.Int32 {
	return &w.calls[feature.KeyOf(key)>>1%feature.Key(len(w.calls))]
}

// joinWait joins or starts the wait for a key. holder is the lease that the caller has met, if any.
func (r *Rule) joinWait(name, holder string) (_ *Outcome, led bool) {
	leader := new(bool)
	results := r.waits.flights.DoChan(name, func() (any, error) {
		defer r.Tasks.Track()()
		r.waits.keys.Store(name, nil)
		defer r.waits.keys.Delete(name)
		r.waits.count.Add(1)
		defer r.waits.count.Add(-1)
		*leader = true
		return r.wait([]byte(name), holder), nil
	})
	timeout := time.NewTimer(r.Load.Source.Timeout + grace)
	defer timeout.Stop()
	for lastLook := false; ; {
		select {
		case result := <-results:
			return result.Val.(*Outcome), *leader
		case <-timeout.C:
		}
		if pause := r.longestPoll(); !lastLook && pause > grace/2 {
			// The key may have been filled in time, and not yet been looked at.
			lastLook = true
			timeout.Reset(pause)
			continue
		}
		// The source is not to blame while Redis is paused or runs another client's script. That wait has its own limit.
		if r.waits.storeCalls([]byte(name)).Load() == 0 {
			return r.timedOut(), false
		}
		timeout.Reset(r.Load.Source.Timeout + grace)
	}
}

func (r *Rule) timedOut() *Outcome {
	return &Outcome{Err: fmt.Errorf("source %s: the load did not finish within its timeout of %v", r.Load.Source.Name, r.Load.Source.Timeout)}
}

// wait polls until another proxy has filled key, or its lease has ended and this one can load.
func (r *Rule) wait(key []byte, holder string) *Outcome {
	began, awaited := r.Now(), 1
	if holder == "" {
		out := r.fly(key)
		if holder = out.holder; holder == "" {
			return out
		}
	}
	for awaited <= maxLeasesAwaited {
		waited := r.Now().Sub(began)
		if waited > 2*r.Load.Source.Timeout || !r.Tasks.Sleep(r.untilPoll(waited)) {
			return r.timedOut()
		}
		if r.waits.count.Load() > fewWaits && r.stillHolds(key, holder) {
			continue
		}
		switch out := r.attempt(key, true); out.holder {
		case "":
			return out
		case holder:
		default:
			awaited, holder = awaited+1, out.holder
		}
	}
	return r.Query(key)
}

func (r *Rule) longestPoll() time.Duration {
	return min(max(lastPoll, time.Duration(r.waits.count.Load())*pollSpacing), slowestPoll)
}

// untilPoll ends on a multiple of a power of two, so that waits wake together and share a round trip.
func (r *Rule) untilPoll(waited time.Duration) time.Duration {
	step := int64(1) << (bits.Len64(uint64(min(max(waited/4, firstPoll), r.longestPoll()))) - 1)
	return time.Duration(step - r.Now().UnixNano()&(step-1))
}

func (r *Rule) stillHolds(key []byte, holder string) bool {
	calls := r.waits.storeCalls(key)
	calls.Add(1)
	defer calls.Add(-1)
	found := r.batches.peek(key)
	return found.State == Leased && found.Text == holder
}
