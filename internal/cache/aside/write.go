package aside

import (
	"iter"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/policy"
)

// jitterWithin is how soon a TTL must come after a value to be a part of the same fill.
const jitterWithin = 2 * time.Second

// Effect is what a client's write does to a key.
type Effect uint8

// The effects.
const (
	Replaces Effect = iota // replaces the whole value, and its TTL
	Adds                   // stores a value if there is none, as a fill or a lock does
	Updates                // sets fields of a hash, or a value that keeps its TTL or must be there already
	Runs                   // runs a script, which may do any of these
	Deletes
	Renews // changes only the TTL
)

// Event is an event that goes before or after a client's write. It runs on the client's connection (Commands), or on the proxy's own (Start).
type Event struct {
	rule  *Rule
	what  event
	found result
	done  func(error)

	refreshable bool // it stores a string that is no lock
	adder       int  // the client whose NX write it follows; 0 for none
}

// Events returns what must run before and after a write, either of which may be nil. life is the TTL that the write gives, or 0.
// key must not change.
func (r *Rule) Events(clientID int, key []byte, effect Effect, life time.Duration) (before, after *Event) {
	if !r.keepsRecords() {
		return nil, nil
	}
	on := func(name eventName, numbers ...int64) *Event {
		return &Event{rule: r, what: event{name, hasRecord, key, numbers}}
	}
	jitters, drops, late, least := r.Jitter != policy.Jitter{}, flag(r.Recomputable), r.LateFillTTL.Milliseconds(), shortestRest.Milliseconds()
	var share, within, ttl int64
	if jitters && life > 0 {
		share = int64(1e6 * float64(r.ShortenTTL(life)) / float64(life))
	}
	switch {
	case effect == Deletes && r.Alters():
		// The event goes first. Otherwise a stale fill could come between the delete and the event, and be kept.
		return on(deletedEvent, drops), nil
	case effect == Deletes:
		return nil, on(deletedEvent, drops)
	case effect == Renews && share == 0 && late == 0:
		return nil, nil
	case effect == Renews:
		return nil, on(renewedEvent, share, late)
	}

	load := r.timeLoad(key).Milliseconds()
	switch {
	case effect == Runs:
		// The script may have taken a lock, whose TTL must not be shortened.
		return nil, on(ranEvent, drops, late*flag(r.NXIsFill), load, least)
	case effect == Adds && !r.NXIsFill:
		// A lock looks like a fill, and shortening its TTL would let a second owner in.
		after = on(storedEvent, 1, 0, 0, 0, 0, 0, load, least)
		after.adder = clientID
		return nil, after
	}
	if jitters {
		within = jitterWithin.Milliseconds()
	}
	if effect == Adds && r.Refreshes() {
		before = on(storingEvent, 1, within)
		before.what.needs = always
	} else if jitters {
		before = on(storingEvent, 0, within)
		before.what.needs = isAbsent
	}
	if r.TTL > 0 {
		ttl = r.EntryTTL().Milliseconds()
	}
	// Only a write that replaces the TTL gets jitter for answering a nil. Any other may keep the TTL of an earlier fill, which has had its jitter.
	after = on(storedEvent, flag(effect == Adds), flag(r.MayDrop()), within*flag(effect == Replaces), share, ttl, late, load, least)
	if effect == Adds {
		after.adder = clientID
	}
	if after.refreshable = effect != Updates; ttl > 0 {
		after.what.needs = always
	}
	return before, after
}

// Fills reports whether a client has key's lease, so that its held reads may be waiting for its write.
func (r *Rule) Fills(clientID int, key []byte) bool { return r.clients.holds(r, clientID, key) }

// timeLoad learns from a write that may answer a nil, and returns the load time of key's shape.
//
// It counts from the latest nil. The holder's own fill may have had to wait for a connection of its pool,
// and a hold that grew with that wait would make the next one longer still.
func (r *Rule) timeLoad(key []byte) (load time.Duration) {
	now, id := r.Now(), shapeOf(key)
	if r.places != nil {
		r.places.filled(key)
	}
	running := r.clients.noteFill(r, key, now)
	if running.nils == 0 {
		return r.shapes.get(id).load()
	}
	took := now.Sub(running.latest)
	r.Stats.LoadTime.Observe(took.Seconds())
	fill := Tally{Fills: 1, LoadTime: took}
	if took > r.Hold && r.Hold > 0 && running.nils > 1 {
		fill.SlowestShared = took
		r.Stats.SlowLoads.Inc()
		r.adviseHold.Do(func() {
			r.Log.Warn("loads outlast hold, so their readers each load the key. Set a longer hold, if the clients' read timeout allows",
				"rule", r.Name, "hold", r.Hold, "load", took.Round(time.Millisecond), "enough", EnoughHold(took))
		})
	}
	r.shapes.update(id, func(s *knownShape) {
		s.usage.add(key, now, fill)
		s.noteLoad(took)
		load = s.load()
	})
	return load
}

// Commands encodes events for the client's connection. Ran must be given the replies.
//
// The first command for each node carries the script's text, since a lone miss does not load the script.
// An event that meets NOSCRIPT is left to store.Runner, like any that is refused, and so runs only after the client's later commands.
func Commands(events []*Event) (commands [][]byte) {
	for run := range runsOf(events) {
		records := &run[0].rule.records
		node := records.Redis.PrimaryOf(run[0].what.key)
		_, sent := records.sentText.Load(node)
		if !sent {
			records.sentText.Store(node, true)
		}
		commands = append(commands, recordScript.Command(!sent, func(to *store.Run) {
			for _, e := range run {
				e.what.addTo(to)
			}
		}))
	}
	return commands
}

// Ran takes the replies to Commands from the start of replies, and returns the rest. It also returns the events that Redis has refused, which are left to Start.
func Ran(events []*Event, replies [][]byte) (refused []*Event, rest [][]byte) {
	for run := range runsOf(events) {
		reply, results := replies[0], resp.Contents(replies[0])
		for _, e := range run {
			if len(results) > 0 {
				reply, results = resp.Cut(results)
			}
			if e.learn(parseResult(reply)); e.found.failure != nil && !e.found.lost() {
				refused = append(refused, e)
			}
		}
		replies = replies[1:]
	}
	return refused, replies
}

// runsOf splits events into consecutive groups that can each share one run of the script.
func runsOf(events []*Event) iter.Seq[[]*Event] {
	return func(yield func([]*Event) bool) {
		for len(events) > 0 {
			first, n := events[0], 1
			clustered := first.rule.records.Redis.Clustered()
			for n < min(len(events), store.ItemsPerRun) && (!clustered || command.Slot(events[n].what.key) == command.Slot(first.what.key)) {
				n++
			}
			if !yield(events[:n]) {
				return
			}
			events = events[n:]
		}
	}
}

// Start runs the event on the proxy's own connection. It does not block, and neither may done.
// done gets an error only for a lost connection. A refusal is harmless: a Redis that refuses the event has refused the record too.
func (e *Event) Start(done func(error)) {
	e.done = done
	e.rule.submit(e.what.key, e)
}

func (e *Event) event() event { return e.what }

func (e *Event) answered(found result) {
	if e.learn(found); found.lost() {
		e.done(resp.Err(found.failure))
	} else {
		e.done(nil)
	}
}

// learn updates what the proxy remembers from the event's result.
func (e *Event) learn(found result) {
	switch r := e.rule; {
	case found.state == dropped:
		if r.Stats.Voided.Inc(); e.adder != 0 {
			r.clients.noteDropped(r, e.adder, e.what.key)
		}
	case found.state == wanted && e.refreshable:
		r.expectExpiry(e.what.key, found.life)
	case e.what.name == deletedEvent:
		r.Due.Forget(e.what.key)
	}
	e.found = found
}
