package readthrough

import (
	"errors"
	"fmt"
	"math/bits"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// A wait looks again after a quarter of the time that it has lasted, within these bounds.
	firstPoll, lastPoll = 2 * time.Millisecond, 20 * time.Millisecond
	// With many waits the upper bound rises by pollSpacing for each, so that their cost to Redis does not grow with their number.
	pollSpacing, slowestPoll = 500 * time.Microsecond, 500 * time.Millisecond
	// While there are at most fewWaits, each poll asks for the lease, which finds a fill one round trip sooner than a peek does.
	fewWaits = 4
	// After maxLeasesAwaited leases have ended with no fill, a wait loads without a lease.
	maxLeasesAwaited = 3
	// A wait ends a lease that it has seen overdue for leaseGrace. It adds up its own sleeps and reads no clock,
	// so that after a pause of Redis or of the whole machine the holder has time to renew.
	leaseGrace = 500 * time.Millisecond
)

// wait lasts until another proxy has filled key, or its lease has ended and this one has loaded.
func (r *Rule) wait(f *flight, key []byte, holder string) *Outcome {
	f.holder, f.behindSince = holder, r.Now()
	defer func() { f.holder = "" }()
	out := r.poll(f, key)
	if errors.Is(out.Err, source.ErrUnwanted) && f.hasWaited(source.MaxQueueWait, r.Now()) {
		out.Err = fmt.Errorf("source %s: no proxy has loaded the key within %v and the source's timeout", r.Load.Source.Name, source.MaxQueueWait)
	}
	out.waited = true
	return out
}

func (r *Rule) poll(f *flight, key []byte) *Outcome {
	r.waits.Add(1)
	defer r.waits.Add(-1)
	var overdueFor time.Duration
	for awaited := 1; awaited <= maxLeasesAwaited; {
		// The holder's load may wait its turn for as long as one here would, and its query then has the timeout.
		now := r.Now()
		if !f.awaited(now) || f.hasWaited(source.MaxQueueWait+r.Load.Source.Timeout, now) {
			return &Outcome{Err: source.ErrUnwanted}
		}
		pause := r.untilPoll(now.Sub(f.behindSince))
		if !wake.Sleep(r.Tasks.Context(), pause) {
			return &Outcome{Err: errors.New("the proxy is shutting down")}
		}
		step := r.acquires
		if r.waits.Load() > fewWaits {
			step = r.peeks
		}
		switch out := r.newAttempt(key, f).run(step); {
		case out.holder == "":
			return out
		case out.holder != f.holder:
			awaited, f.holder, overdueFor = awaited+1, out.holder, 0
		case !out.overdue:
			overdueFor = 0
		case overdueFor < leaseGrace:
			overdueFor += pause
		default:
			r.revoke(Lease{key, f.holder})
		}
	}
	return r.newAttempt(key, f).query()
}

// revoke ends another's lease. If its holder is alive after all, its fill is refused, as after a write.
func (r *Rule) revoke(lease Lease) {
	a := r.newAttempt(lease.Key, nil)
	a.Lease = lease
	a.run(r.releases)
}

// untilPoll returns the time until the next poll. Polls fall on multiples of a power of two, so that waits wake together and share a round trip.
func (r *Rule) untilPoll(waited time.Duration) time.Duration {
	longest := min(max(lastPoll, time.Duration(r.waits.Load())*pollSpacing), slowestPoll)
	step := int64(1) << (bits.Len64(uint64(min(max(waited/4, firstPoll), longest))) - 1)
	return time.Duration(step - r.Now().UnixNano()&(step-1))
}
