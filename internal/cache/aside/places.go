package aside

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/loadcap"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// The time between two polls of a key grows by pollSpacing for each key that is polled, so that Redis's load does not grow with their number.
const pollSpacing, slowestPoll = 500 * time.Microsecond, 500 * time.Millisecond

func pollAmong(keys int64) time.Duration {
	return min(max(pollEvery, time.Duration(keys)*pollSpacing), slowestPoll)
}

// places applies max_loads to a rule. A reader needs a place before it gets nil. The place ends when the key is filled,
// when the reader's connection closes, or after hold.
type places struct {
	*loadcap.Cap
	rule            *Rule
	asking, loading atomic.Int64 // how many keys wait for a place, and how many have one

	mu    sync.Mutex
	byKey map[string][]*placedLoad
}

// placedLoad is one key's share in a granted place.
type placedLoad struct {
	end func() // gives the share back; a second call does nothing
}

// placeClaim is a waiter's state under max_loads. flights.mu guards it.
type placeClaim struct {
	place    *loadcap.Place // nil until the waiter has asked for one
	unplaced bool           // it had no granted place when the event that is under way was sent
}

// placeDebt is a reader's state under max_loads. reader.mu guards it.
type placeDebt struct {
	unplacedKeys int      // that have neither a value nor a place
	cappedBy     *Rule    // the rule of one of its keys under max_loads
	undo         []func() // gives back the places and leases of its other keys, should the reader get an error
}

// requirePlace makes the reader end with an error, unless passCap accepts this waiter first.
func (w *waiter) requirePlace() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.unplacedKeys, w.cappedBy = w.unplacedKeys+1, w.Rule
}

// refuseIfUnplacedLocked returns the error for a reader that ends while one of its keys lacks a place, and otherwise nil.
// The caller must run undo once it has released reader.mu.
func (rd *reader) refuseIfUnplacedLocked() (undo []func(), refusal error) {
	if rd.unplacedKeys == 0 {
		return nil, nil
	}
	r := rd.cappedBy
	r.Stats.RefusedLoads.Inc()
	rd.refused.Store(true)
	return rd.undo, fmt.Errorf("rule %s: max_loads (%d) are running, and this miss cannot wait any longer for its turn (hold is %v)", r.Name, r.MaxLoads, r.Hold)
}

// lacksPlace reports whether the waiter must not get nil yet. A connection's first repeat needs no place of its own.
func (w *waiter) lacksPlace() bool {
	return w.Rule.places != nil && !w.repeats() && (w.place == nil || w.place.State() != loadcap.Granted)
}

// stillSeeksPlace reports whether a waiter whose client is gone should get a place even so.
// After QUIT, or at a shutdown, a client still reads its reply, which should not be an error while places are free.
func (w *waiter) stillSeeksPlace() bool {
	return w.Rule.places != nil && !w.refused.Load() && !w.peer.Left.Load()
}

// seekPlaces asks for places for the waiters that a result has left unanswered. It removes and returns those that
// need a place and cannot wait for one. The caller holds flights.mu.
func (f *flight) seekPlaces(found result) (refused []*waiter) {
	f.waiters = slices.DeleteFunc(f.waiters, func(w *waiter) bool {
		stays := w.seekPlace(f, found)
		if !stays {
			refused = append(refused, w)
		}
		return !stays
	})
	return refused
}

func (w *waiter) seekPlace(f *flight, found result) (stays bool) {
	ps := w.Rule.places
	switch {
	case w.asked == unasked || found.lost() || found.state == recorded:
		return true
	case w.asked == waits && (found.state == leased || found.state == granted):
		w.leavePlace() // Another's load will answer it.
		return true
	case w.place == nil:
		ps.asking.Add(1)
		w.place = ps.Ask(w.peer, w.arrived, func() { w.Rule.Wake(w.Key) })
	}
	switch w.place.State() {
	case loadcap.Granted:
		f.again = true
	case loadcap.Denied:
		w.held = w.mode() == waits && (w.held || w.keep(w))
		return w.held
	}
	return true
}

// passCap decides about a waiter that has left its flight. It reports false if the reader must get an error, since a nil would exceed max_loads.
// Otherwise the waiter's place, if it needs one, is kept for its load.
func (w *waiter) passCap(found result, hasLease bool) bool {
	undo := func() {}
	if r := w.Rule; w.place != nil && !w.unplaced && w.asked != gone && found.state != cached {
		r.places.asking.Add(-1)
		load := r.places.keep(w.place, w.peer, w.Key, hasLease)
		undo = func() {
			if load.end(); hasLease {
				r.clients.passOn(r, w.peer, w.Key)
			}
		}
	} else if w.leavePlace(); !w.repeats() && !w.isAnswered(found) {
		return false
	}
	w.mu.Lock()
	w.unplacedKeys, w.undo = w.unplacedKeys-1, append(w.undo, undo)
	refused := w.refused.Load()
	w.mu.Unlock()
	if refused {
		undo()
	}
	return true
}

// isAnswered reports whether a waiter needs no place, since its key is there. A final reader gets nil even so, and will load,
// unless it has only missed a field of a cached hash.
func (w *waiter) isAnswered(found result) bool {
	return found.state == cached && (w.asked != final || !w.unplaced || w.ofField())
}

func (w *waiter) leavePlace() {
	if w.place != nil {
		w.Rule.places.asking.Add(-1)
		w.place.Leave()
		w.place = nil
	}
}

// take returns a place if one is free now, and otherwise nil. It waits only for Redis's answer.
func (ps *places) take(peer feature.Peer) *loadcap.Place {
	decided := make(chan struct{}, 2)
	place := ps.Ask(peer, ps.rule.Now(), func() { decided <- struct{}{} })
	if place.State() == loadcap.Asked {
		wake.SleepUnless(ps.rule.Tasks.Context(), recordWait, decided)
	}
	if place.State() != loadcap.Granted {
		place.Leave()
		return nil
	}
	return place
}

// filled gives back key's places, after a write through this proxy that may be a fill.
func (ps *places) filled(key []byte) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	for _, load := range ps.byKey[string(key)] {
		load.end()
	}
}

// keep holds a granted place for a client that is about to get nil, until its load is over.
func (ps *places) keep(place *loadcap.Place, peer feature.Peer, key []byte, hasLease bool) *placedLoad {
	ctx, cancel := context.WithTimeout(ps.rule.Tasks.Context(), ps.rule.Hold)
	name, load := string(key), &placedLoad{end: sync.OnceFunc(func() {
		cancel()
		place.Leave()
	})}
	ps.loading.Add(1)
	ps.mu.Lock()
	defer ps.mu.Unlock()
	ps.byKey[name] = append(ps.byKey[name], load)
	ps.rule.Tasks.Go(func() {
		ps.awaitLoad(ctx, peer, key, hasLease)
		load.end()
		ps.loading.Add(-1)
		ps.mu.Lock()
		defer ps.mu.Unlock()
		if ps.byKey[name] = slices.DeleteFunc(ps.byKey[name], func(l *placedLoad) bool { return l == load }); len(ps.byKey[name]) == 0 {
			delete(ps.byKey, name)
		}
	})
	return load
}

// awaitLoad returns once key's load is over. It polls the record, since the fill may come through any proxy.
func (ps *places) awaitLoad(ctx context.Context, peer feature.Peer, key []byte, hasLease bool) {
	r := ps.rule
	holder := int64(r.clients.conn(peer.ID)) * flag(hasLease)
	for poll, found := time.After(pollEvery), make(chan state, 1); ; {
		select {
		case <-poll:
			e := &Event{rule: r, what: event{loadingEvent, always, key, []int64{holder}}}
			e.Start(func(error) { found <- e.found.state })
		case state := <-found:
			if state == ended {
				return
			}
			poll = time.After(pollAmong(ps.loading.Load()))
		case <-peer.Closed:
			return
		case <-ctx.Done():
			return
		}
	}
}
