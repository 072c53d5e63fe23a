package aside

import (
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// pollEvery is how often held readers look for a fill that has come through another proxy.
	pollEvery = 10 * time.Millisecond
	// holderWait is how old a lease must be before a later read on its holder's own connection gets nil.
	holderWait = 200 * time.Millisecond
)

// flights has the readers of one rule's missing keys.
type flights struct {
	mu    sync.Mutex
	byKey map[string]*flight
}

// flight is one key's readers on this proxy, in the order in which Redis answered them. It asks Redis about all of them at once.
// The order matters on a shared connection: if a later reader got the lease, its nil would be stuck behind the held replies.
// flights.mu guards its fields.
type flight struct {
	rule  *Rule
	key   []byte
	shape uint64

	waiters []*waiter
	asking  bool // it is in the batch queue, or its event is under way
	askedAt time.Time
	again   bool // something has changed since askedAt, so it must ask again at once
	poll    *time.Timer

	since, due time.Time // the start and end of the lease that its readers are held for
}

// waiter is one missing key of a reader.
type waiter struct {
	*reader
	Miss
	index int // among its reader's keys
	shape uint64

	// flights.mu guards these.
	asked   mode // how the event that is under way counts this waiter
	held    bool // it has been made to wait, for a lease or for a place
	release release
	placeClaim
}

// release is why a waiter gets nil during another's lease, although its reader could wait.
type release uint8

const (
	notReleased release = iota
	// waitIsUseless means that the shape is paused, or that the waiter's connection is needed for something else.
	waitIsUseless
	// othersRepeat and holdersRepeat are the first repeated read on a connection that has had a nil during this lease,
	// as in GET, lock, GET. For holdersRepeat, that nil came with the lease.
	othersRepeat
	holdersRepeat
)

// repeats reports whether the waiter's nil belongs to a load that is counted already.
func (w *waiter) repeats() bool { return w.release == othersRepeat || w.release == holdersRepeat }

// join adds the waiter to its key's flight, which it starts if there is none.
func (w *waiter) join() {
	r := w.Rule
	if r.places != nil {
		w.requirePlace()
	}
	r.flights.mu.Lock()
	defer r.flights.mu.Unlock()
	f := r.flights.byKey[string(w.Key)]
	if f == nil {
		f = &flight{rule: r, key: w.Key, shape: w.shape}
		r.flights.byKey[string(w.Key)] = f
	}
	f.waiters = append(f.waiters, w)
	f.askLocked()
}

// Wake has key's held readers look at Redis again.
func (r *Rule) Wake(key []byte) {
	r.flights.mu.Lock()
	defer r.flights.mu.Unlock()
	if f := r.flights.byKey[string(key)]; f != nil {
		f.askLocked()
	}
}

// askLocked sends the flight's next event. If one is under way, the next follows its result.
func (f *flight) askLocked() {
	if f.again = true; f.asking {
		return
	}
	if f.asking = true; f.poll != nil {
		f.poll.Stop()
	}
	f.rule.submit(f.key, f)
}

// event implements request. It counts the waiters by their modes.
func (f *flight) event() event {
	r := f.rule
	load := r.shapes.get(f.shape).load()
	r.flights.mu.Lock()
	defer r.flights.mu.Unlock()
	lone := f.askedAt.IsZero() && len(f.waiters) == 1
	f.askedAt, f.again = r.Now(), false
	var count [modes]int64
	var unplaced int64
	var repeats bool
	for _, w := range f.waiters {
		w.asked, w.unplaced = w.nextMode(), w.lacksPlace()
		if w.unplaced && w.asked != gone {
			unplaced++
		} else {
			count[w.asked]++
		}
		repeats = repeats || w.release == holdersRepeat
	}
	first := f.holder()
	conn, hold, lasts := int64(r.clients.conn(first.peer.ID)), r.Hold.Milliseconds(), r.nilLife(load).Milliseconds()
	// SET NX on the record does not look at the key. A read of a hash needs the script, since the hash may exist and only lack the field.
	if lone && first.asked != gone && !first.unplaced && first.ofString() {
		return event{firstEvent, always, f.key, []int64{conn, hold, lasts}}
	}
	return event{missEvent, always, f.key, []int64{conn, count[final], count[passes], count[waits], unplaced, flag(repeats), flag(first.ofString()), hold, lasts}}
}

// nextMode returns how the next event counts the waiter.
func (w *waiter) nextMode() mode {
	takes := w.mode()
	if takes == waits && w.release != notReleased || takes == gone && w.stillSeeksPlace() {
		return passes
	}
	return takes
}

// holder returns who gets the lease if it is free: the first reader who gets nil anyway, or else the first who waits.
func (f *flight) holder() *waiter {
	first := f.waiters[0]
	for _, w := range f.waiters {
		if !w.unplaced && w.asked > gone && (first.unplaced || w.asked > first.asked && first.asked < passes) {
			first = w
		}
	}
	return first
}

// answered implements request. It settles the waiters that the result has answered, and schedules the next event for the others.
func (f *flight) answered(found result) {
	r := f.rule
	r.flights.mu.Lock()
	now, holder := r.Now(), f.holder()
	var settled []*waiter
	staying := f.waiters[:0]
	for _, w := range f.waiters {
		if w.stays(found, holder) {
			staying = append(staying, w)
		} else {
			settled = append(settled, w)
			f.judge(w, found, now)
		}
	}
	f.waiters, f.asking = staying, false
	if found.state == leased {
		f.since, f.due = now.Add(-found.age), f.askedAt.Add(found.left)
		f.hold(found, now)
	}
	poll := pollEvery
	if r.places != nil {
		settled = append(settled, f.seekPlaces(found)...)
		if found.state != leased {
			poll = pollAmong(r.places.asking.Load())
		}
	}
	switch {
	case len(f.waiters) == 0:
		delete(r.flights.byKey, string(f.key))
	case !found.lost() && (f.again || found.state == granted || found.state == recorded):
		f.askLocked()
	default:
		f.poll = time.AfterFunc(poll, func() { r.Wake(f.key) })
	}
	r.flights.mu.Unlock()

	for _, w := range settled {
		w.settle(found, found.state == granted && w == holder)
	}
}

// stays reports whether a result leaves a reader unanswered.
func (w *waiter) stays(found result, holder *waiter) bool {
	switch {
	case w.asked == unasked || found.state == recorded:
		return true
	case found.lost():
		// The event is sent again. A nil that is counted twice only costs loads, but one that is not counted could let a stale fill in.
		return !w.finished.Load() && w.asked != gone && !wake.Happened(w.Rule.Tasks.Context().Done())
	case w.unplaced:
		return w.asked != gone && !w.isAnswered(found)
	}
	return w.asked == waits && (found.state == leased || found.state == granted && w != holder)
}

// hold decides which of the readers that have met a running lease go on waiting.
func (f *flight) hold(found result, now time.Time) {
	r := f.rule
	shape := r.shapes.get(f.shape)
	var onHolders []*waiter
	for _, w := range f.waiters {
		switch {
		case w.asked != waits:
		case r.clients.conn(w.peer.ID) == found.holder:
			onHolders = append(onHolders, w)
		case !w.held && r.clients.takeRepeat(r, w.peer.ID, f.key, f.askedAt.Add(-found.age)):
			// This client may have won the application's own lock, and the holder may be waiting for that lock.
			w.release = othersRepeat
		}
	}
	switch {
	case onHolders == nil:
	case !found.repeated:
		// The holder may do GET, lock, GET, and must not wait for its own fill.
		onHolders[0].release = holdersRepeat
	case len(onHolders) == 1 && found.age >= max(holderWait, shape.load()*5/4):
		// A full pool has no free connection for the fill, so this one is freed. Several reads at once show that
		// the connection is multiplexed, and can carry the fill while they wait.
		onHolders[0].release = waitIsUseless
	}
	for _, w := range f.waiters {
		if w.asked != waits {
			continue
		}
		if w.release == notReleased && now.Before(shape.pausedUntil) {
			w.release = waitIsUseless
			r.Stats.Skipped.Paused.Inc()
		}
		if w.release != notReleased || !w.held && !w.keep(w) {
			f.again = true
		} else {
			w.held = true
		}
	}
}

// judge counts how a reader's wait has ended, and pauses a shape whose readers wait in vain.
func (f *flight) judge(w *waiter, found result, now time.Time) {
	r := f.rule
	switch {
	case !w.held:
		if found.state == outdated {
			r.Stats.Skipped.Deleted.Inc()
		}
		return
	case found.state == cached:
		r.Stats.HoldsFilled.Inc()
	default:
		r.Stats.HoldsLapsed.Inc()
	}
	if r.places != nil {
		return // The time may have gone in the queue, and a pause would only lengthen that.
	}
	waited := now.Sub(w.arrived)
	r.shapes.update(f.shape, func(s *knownShape) {
		outlasted := found.state == lapsed || found.state == granted && !found.afterFill || w.asked == gone || !now.Before(f.due) || waited >= r.Hold
		if found.state != cached {
			s.usage.add(f.key, now, Tally{InVain: int(flag(outlasted || found.state == granted)), InVainTime: waited})
		}
		switch {
		case outlasted:
			// The lapse is dated askedAt, since the next lease may have begun as early as that.
			if s.noteLapse(f.since, f.askedAt) {
				r.Stats.PausedShapes.Inc()
				time.AfterFunc(s.pause, r.Stats.PausedShapes.Dec)
			}
		case found.state == cached:
			s.noteFilled(f.since)
		}
	})
}
