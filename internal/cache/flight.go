package cache

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
)

const (
	// While another proxy loads, Redis is asked again after these pauses.
	firstPoll, lastPoll = 2 * time.Millisecond, 20 * time.Millisecond
	// After waiting out so many leases in vain, a flight loads without one.
	maxLeasesAwaited = 3
	// grace lets a load's own error arrive before its readers give up on it.
	grace = 100 * time.Millisecond
)

// outcome is what a flight found. It is shared by its readers and never changes.
type outcome struct {
	err     error
	missing bool
	value   backend.Value // of a hash or sorted set, only if this proxy loaded it
	// scratch puts the value under a key of its own for a moment, and returns that key.
	scratch func() (string, error)

	stored   bool          // Redis held it at asOf
	deadline int64         // of the stored entry, in Unix milliseconds
	life     time.Duration // that an entry which was found in Redis had left

	// No write that was acknowledged before asOf can have outdated it.
	asOf    time.Time
	queried time.Time // when this proxy's query began; zero if there was none
	waited  bool      // for another proxy's load
}

// resolve returns key's value for a reader that arrived at the given time, and counts the read.
func (r *rule) resolve(key []byte, arrived time.Time, seat int) *outcome {
	r = r.inForce(key)
	out, led := r.await(key, arrived)
	loaded := !out.queried.IsZero()
	switch {
	case loaded || out.waited || out.err != nil:
		r.stats.misses.Inc()
		if out.err == nil && (!led || !loaded) {
			r.stats.coalesced.Inc()
		}
	case out.missing:
		r.stats.negativeHits.Add(seat, 1)
	default:
		r.stats.hits.Add(seat, 1)
	}
	return out
}

// await joins or starts key's flight. led reports whether it started it.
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
func (r *rule) await(key []byte, arrived time.Time) (out *outcome, led bool) {
	if out, led = r.join(key); out.err != nil || out.asOf.After(arrived) {
		return out, led
	}
	return r.join(key)
}

func (r *rule) join(key []byte) (_ *outcome, led bool) {
	name := string(key)
	leader := new(bool)
	results := r.flights.DoChan(name, func() (any, error) {
		defer r.set.tasks.Track()()
		*leader = true
		return r.fly([]byte(name)), nil
	})
	timeout := time.NewTimer(r.Load.Source.Timeout + grace)
	defer timeout.Stop()
	select {
	case result := <-results:
		return result.Val.(*outcome), *leader
	case <-timeout.C:
		return &outcome{err: r.timedOut()}, false
	}
}

func (r *rule) timedOut() error {
	return fmt.Errorf("source %s: the load did not finish within its timeout of %v", r.Load.Source.Name, r.Load.Source.Timeout)
}

// fly finds the value in Redis, or waits for another proxy's fill, or takes the lease and loads.
func (r *rule) fly(key []byte) *outcome {
	l := r.newLease(key)
	if r.distrusted() {
		if failure := r.set.run(r.DB, unlinkCommands(key)); failure != nil {
			return &outcome{err: replyError(failure)}
		}
	}
	giveUp := time.Now().Add(2 * r.Load.Source.Timeout)
	awaited, holder := 0, ""
	for pause := firstPoll; ; pause = min(2*pause, lastPoll) {
		asked := time.Now()
		found, err := l.acquire(0)
		switch {
		case err != nil:
			r.stats.errors.Inc()
			r.warn("cannot ask Redis for a lease", err)
			return &outcome{err: fmt.Errorf("cannot ask Redis for a lease: %w", err)}
		case found.state == cached || found.state == negative:
			return &outcome{
				missing: found.state == negative, value: backend.Value{Bytes: []byte(found.text)},
				stored: found.state == cached, deadline: found.deadline, life: found.life, asOf: asked, waited: awaited > 0,
			}
		case found.state == granted:
			return l.load(found.text)
		case found.state == refused:
			r.stats.refused.Inc()
			r.warn("Redis refused a lease, so the load will not be cached", errors.New(found.text))
			return r.query(key)
		case found.text != holder:
			if awaited, holder = awaited+1, found.text; awaited > maxLeasesAwaited {
				return r.query(key)
			}
		}
		if time.Now().After(giveUp) || !r.set.tasks.Sleep(pause) {
			return &outcome{err: r.timedOut()}
		}
	}
}

// query runs the rule's loader, and stores nothing.
func (r *rule) query(key []byte) *outcome {
	began := time.Now()
	r.stats.loads.Inc()
	value, err := r.loader.Load(r.context(), backend.Request{Key: string(key), Args: r.Args(key)})
	r.stats.loadTime.Observe(time.Since(began).Seconds())

	out := &outcome{value: value, asOf: began, queried: began}
	switch {
	case errors.Is(err, backend.ErrNotFound) || err == nil && r.isEmpty(value):
		out.missing = true
	case err != nil:
		out.err = err
		r.stats.errors.Inc()
		r.warn("a load failed", err)
	default:
		out.scratch = sync.OnceValues(func() (string, error) {
			scratch, err := r.stage(key, value)
			r.discardSoon(scratch)
			return scratch, err
		})
	}
	return out
}
