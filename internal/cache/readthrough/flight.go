package readthrough

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// While another proxy loads, the store is asked again after these pauses.
	firstPoll, lastPoll = 2 * time.Millisecond, 20 * time.Millisecond
	// After waiting out so many leases in vain, a flight loads without one.
	maxLeasesAwaited = 3
	// grace lets a load's own error arrive before its readers give up on it.
	grace = 100 * time.Millisecond
)

// Resolve returns key's value for a reader that arrived at the given time, and counts the read.
func (r *Rule) Resolve(key []byte, arrived time.Time, clientID int) *Outcome {
	out, led := r.Await(key, arrived)
	loaded := !out.queried.IsZero()
	switch {
	case loaded || out.waited || out.Err != nil:
		r.Stats.Misses.Inc()
		if out.Err == nil && (!led || !loaded) {
			r.Stats.Coalesced.Inc()
		}
	case out.Missing:
		r.Stats.NegativeHits.Add(clientID, 1)
	default:
		r.Stats.Hits.Add(clientID, 1)
	}
	return out
}

// Await joins or starts key's flight, and counts nothing. led reports whether it started it.
//
// A flight that is under way may be too old for the reader:
//
//  1. the flight reads the row;
//  2. the application changes the row, deletes the key, and is acknowledged;
//  3. the reader arrives and joins;
//  4. the flight's fill is refused, but it still has the old row for its readers.
//
// The reader then goes round once more. That flight starts after this one has
// ended, and so after the reader arrived, however often the key is deleted.
func (r *Rule) Await(key []byte, arrived time.Time) (out *Outcome, led bool) {
	if out, led = r.join(key); out.Err != nil || out.asOf.After(arrived) {
		return out, led
	}
	return r.join(key)
}

func (r *Rule) join(key []byte) (_ *Outcome, led bool) {
	name := string(key)
	leader := new(bool)
	results := r.flights.DoChan(name, func() (any, error) {
		defer r.Tasks.Track()()
		*leader = true
		return r.fly([]byte(name)), nil
	})
	timeout := time.NewTimer(r.Load.Source.Timeout + grace)
	defer timeout.Stop()
	for {
		select {
		case result := <-results:
			return result.Val.(*Outcome), *leader
		case <-timeout.C:
		}
		// The source is not to blame while Redis is paused or runs another client's script. That wait has its own limit.
		if r.storeCalls(key).Load() == 0 {
			return r.timedOut(), false
		}
		timeout.Reset(r.Load.Source.Timeout + grace)
	}
}

// storeCalls counts the calls to the store that are under way for key. Keys hash into few counters, and a collision can only lengthen a wait.
func (r *Rule) storeCalls(key []byte) *atomic.Int32 {
	return &r.calls[feature.KeyOf(key)>>1%feature.Key(len(r.calls))]
}

func (r *Rule) timedOut() *Outcome {
	return &Outcome{Err: fmt.Errorf("source %s: the load did not finish within its timeout of %v", r.Load.Source.Name, r.Load.Source.Timeout)}
}

// fly finds the value in the store, or waits for another proxy's fill, or takes the lease and loads.
func (r *Rule) fly(key []byte) *Outcome {
	ctx, lease := r.Tasks.Context(), Lease{key, r.Random.Token()}
	if r.distrusted() {
		if err := r.store.Drop(ctx, key); err != nil {
			return &Outcome{Err: err}
		}
	}
	giveUp := r.Now().Add(2 * r.Load.Source.Timeout)
	awaited, holder := 0, ""
	for pause := firstPoll; ; pause = min(2*pause, lastPoll) {
		asked := r.Now()
		r.storeCalls(key).Add(1)
		found := r.store.Acquire(ctx, 0, lease)[0]
		r.storeCalls(key).Add(-1)
		switch {
		case found.Err != nil:
			r.Stats.Errors.Inc()
			r.Warn("cannot ask Redis for a lease", found.Err)
			return &Outcome{Err: fmt.Errorf("cannot ask Redis for a lease: %w", found.Err)}
		case found.State == Cached || found.State == Negative:
			return &Outcome{
				Missing: found.State == Negative, Value: backend.Value{Bytes: []byte(found.Text)},
				Stored: found.State == Cached, Deadline: found.Deadline, Life: found.Life, asOf: asked, waited: awaited > 0,
			}
		case found.State == Granted:
			return r.load(lease, found.Text)
		case found.State == Refused:
			r.Stats.Refused.Inc()
			r.Warn("Redis refused a lease, so the load will not be cached", errors.New(found.Text))
			return r.Query(key)
		case found.Text != holder:
			awaited, holder = awaited+1, found.Text
		}
		if awaited > maxLeasesAwaited {
			return r.Query(key)
		}
		if r.Now().After(giveUp) || !r.Tasks.Sleep(pause) {
			return r.timedOut()
		}
	}
}

const (
	// A lease lapses this soon after its holder dies, and is renewed four times as often.
	leaseTTL = time.Second
	// scratchUse is how long readers may use a scratch key.
	scratchUse = time.Second
)

// load queries the source under a lease, and stores the result if the lease has lasted.
func (r *Rule) load(lease Lease, fingerprint string) *Outcome {
	defer r.keepAlive(lease)()
	out := r.Query(lease.Key)
	if out.Err != nil {
		r.release(lease)
		return out
	}
	switch filled := r.fill(Fill{Lease: lease, Fingerprint: fingerprint, Missing: out.Missing, Value: out.Value.Bytes}, out); {
	case filled.Voided:
		r.Stats.Voided.Inc()
	case filled.Err != nil:
		r.Stats.Refused.Inc()
		r.Warn("Redis refused a fill", filled.Err)
		r.release(lease)
	}
	return out
}

// fill stores a load's result, and notes in out what became of it.
func (r *Rule) fill(fill Fill, out *Outcome) Filled {
	ctx := r.Tasks.Context()
	r.storeCalls(fill.Key).Add(1)
	defer r.storeCalls(fill.Key).Add(-1)
	if fill.Life = r.EntryLife(); out.Missing {
		fill.Life = r.Random.NegativeEntryTTL()
	} else if r.Load.As == policy.Hash || r.Load.As == policy.ZSet {
		// It is built under another name, so that readers never see a part of it.
		scratch, err := r.store.Stage(ctx, fill.Key, r.Random.Token(), out.Value)
		fill.Scratch, out.Scratch = scratch, func() (string, error) { return scratch, err }
		defer func() {
			if !out.Stored {
				r.discardSoon(scratch)
			}
		}()
		if err != nil {
			return Filled{Err: err}
		}
	}

	r.storing.RLock()
	defer r.storing.RUnlock()
	if r.retired {
		r.release(fill.Lease)
		return Filled{Voided: true}
	}
	sent := r.Now()
	filled := r.store.Fill(ctx, fill)[0]
	if filled.Voided || filled.Err != nil {
		return filled
	}
	out.asOf, out.Stored, out.Deadline = sent, !out.Missing, filled.Deadline
	if out.Stored {
		r.Due.Filled(fill.Key, fill.Life)
		if r.queried != nil {
			r.queried.Set(feature.KeyOf(fill.Key), out.queried)
		}
	}
	return filled
}

func (r *Rule) keepAlive(lease Lease) (stop func()) {
	ctx, cancel := context.WithCancel(r.Tasks.Context())
	timer := time.AfterFunc(leaseTTL/4, func() {
		for ctx.Err() == nil {
			next := time.After(leaseTTL / 4)
			r.store.Renew(ctx, leaseTTL, lease)
			select {
			case <-next:
			case <-ctx.Done():
			}
		}
	})
	return func() {
		timer.Stop()
		cancel()
	}
}

// release lets other proxies load at once. It also works during shutdown, and is not worth more time than the lease has left.
func (r *Rule) release(lease Lease) {
	ctx, cancel := context.WithTimeout(context.Background(), leaseTTL)
	defer cancel()
	r.store.Renew(ctx, 0, lease)
}

// discardSoon deletes a scratch key once its readers are done, during shutdown too.
func (r *Rule) discardSoon(scratch string) {
	r.Tasks.Go(func() {
		r.Tasks.Sleep(scratchUse)
		ctx, cancel := context.WithTimeout(context.Background(), scratchUse)
		defer cancel()
		r.store.Discard(ctx, scratch)
	})
}
