package readthrough

import (
	"errors"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/source"
)

// Read returns key's value for a reader, and counts the read.
func (r *Rule) Read(key []byte, reader Reader) *Outcome {
	out, led := r.Await(key, reader)
	loaded := !out.queried.IsZero()
	r.negatives.note(out.Missing && !loaded && !out.waited)
	switch {
	case loaded || out.waited || out.Err != nil:
		r.Stats.Misses.Inc()
		if out.Err == nil && (!led || !loaded) {
			r.Stats.Coalesced.Inc()
		}
	case out.Missing:
		r.Stats.NegativeHits.Add(reader.ClientID, 1)
	default:
		r.Stats.Hits.Add(reader.ClientID, 1)
	}
	return out
}

// Resolve is Read for a command that must run even if its client has left, as a write or an EXEC must.
func (r *Rule) Resolve(key []byte, arrived time.Time, clientID int) *Outcome {
	return r.Read(key, Reader{Arrived: arrived, ClientID: clientID})
}

// Await joins or starts key's flight, and counts nothing. led reports whether this reader started the flight.
//
// A flight that is under way may be too old for the reader:
//
//  1. the flight reads the row;
//  2. the application changes the row, deletes the key, and is acknowledged;
//  3. the reader arrives and joins;
//  4. the flight's fill is refused, but it still has the old row for its readers.
//
// The reader then goes round again. The next flight starts after this one has
// ended, and so after the reader arrived, however often the key is deleted.
func (r *Rule) Await(key []byte, reader Reader) (out *Outcome, led bool) {
	f := &flight{rule: r, name: string(key), leader: waiter{Reader: reader}}
	r.readers.add(f.name, &f.leader)
	defer r.readers.remove(f.name, &f.leader)
	for again := false; ; again = true {
		out, led = r.join(f)
		if errors.Is(out.Err, source.ErrUnwanted) && reader.waits(r.Now()) {
			continue // This reader joined just as the load was dropped for lack of readers.
		}
		if led || again || out.Err != nil || out.asOf.After(reader.Arrived) {
			return out, led
		}
	}
}

// join runs f on the caller's goroutine, unless its key has a flight already.
func (r *Rule) join(f *flight) (_ *Outcome, led bool) {
	out, _, _ := r.flights.Do(f.name, func() (any, error) {
		defer r.Tasks.Track()()
		led = true
		return r.fly(f), nil
	})
	return out.(*Outcome), led
}

// flight is the work for the readers of one key. It needs no timer, since each of its steps has a limit of its own.
type flight struct {
	rule   *Rule
	name   string
	leader waiter

	// These are set once it has met another's lease.
	holder      string
	behindSince time.Time
}

func (r *Rule) fly(f *flight) *Outcome {
	key := []byte(f.name)
	if r.distrusted(key) {
		if err := r.store.Drop(r.Tasks.Context(), key); err != nil {
			return &Outcome{Err: err}
		}
	}
	out := r.newAttempt(key, f).run(r.acquires)
	if out.holder != "" {
		out = r.wait(f, key, out.holder)
	}
	return out
}

// wanted reports whether the flight's query should still be sent.
func (f *flight) wanted(now time.Time) bool {
	return f.awaited(now) && !f.hasWaited(source.MaxQueueWait, now)
}

// awaited reports whether any reader still waits for the flight.
func (f *flight) awaited(now time.Time) bool {
	return f.leader.waits(now) || f.rule.readers.anyWaits(f.name, now)
}

// hasWaited reports whether the flight met another's lease more than long ago. That wait counts against the limit on time in a source's queue.
func (f *flight) hasWaited(long time.Duration, now time.Time) bool {
	return f.holder != "" && now.Sub(f.behindSince) > long
}
