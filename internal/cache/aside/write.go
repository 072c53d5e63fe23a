package aside

import (
	_ "embed"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

const (
	// followsWithin is how soon a TTL must come after a value to be a part of the same fill.
	followsWithin = 2 * time.Second
	// renewsWithin is how soon a write must come after its connection's read to be taken for a session's.
	renewsWithin = 10 * time.Second
	// deadlineTolerance covers a TTL's rounding to seconds, and the time between reading it and writing it back.
	deadlineTolerance = 1500 * time.Millisecond
)

// Effect is what a client's write does to a key.
type Effect uint8

// The effects.
const (
	Changes Effect = iota // a part of the value, as an increment does
	Stores                // a value, as a fill does
	Locks                 // stores a value on a condition, which may take or renew a lock
	Runs                  // a script, which may do any of these
	Deletes
	Renews // a key that is there, with a new TTL
)

// Write is a client's command on one key, from its planning to its reply.
type Write struct {
	rule   *Rule
	key    []byte
	shape  shapeID
	effect Effect
	conn   ID

	evidence      evidence
	sinceNil      time.Duration // the latest that this proxy remembers
	firstSinceNil bool
	refreshes     bool // that nil was an early one, so this write replaces a value even if it is its fill
	stray         bool // that nil went to another connection
	expected      bool // the key has had more nils than writes lately
	ownDelete     bool // its client has sent it together with a delete of the key
	followsRead   bool // on its own connection
	followsFill   bool
	droppable     bool
	loading
}

// Fills reports whether the connection has a nil outstanding for the key, so that its held reads may be waiting for this write.
func (w *Write) Fills() bool { return w.ownNil }

// FollowsMiss reports whether this proxy has seen a miss that the write is likely to answer.
func (w *Write) FollowsMiss() bool {
	return w.ownNil || w.sinceNil < longestWindow || w.rule.queues.has(w.key)
}

// NoteWrite learns from a write that is about to be sent. pipeline tells apart what its client has sent together,
// and life is the TTL that it gives, or 0. key must not change.
func (r *Rule) NoteWrite(clientID int, pipeline time.Time, key []byte, effect Effect, life time.Duration) *Write {
	w := &Write{rule: r, key: key, shape: shapeOf(key), effect: effect, conn: r.memory.conn(clientID)}
	now, stores := r.Now(), effect == Stores || effect == Locks || effect == Runs

	use, locked := r.memory.recent().use(r.id, key)
	w.followsFill = use.write == Stores && now.Sub(use.writtenAt) < followsWithin && life >= use.life
	w.ownDelete = use.write == Deletes && use.writer == clientID && use.pipeline.Equal(pipeline)
	w.sinceNil, w.firstSinceNil, w.stray = now.Sub(use.nilAt), use.nilClient != 0, use.nilClient != clientID
	// A pool may send that fill on a connection which has just read the old value for another caller.
	w.refreshes = use.nilEarly && w.firstSinceNil && w.sinceNil < longestWindow
	w.followsRead = effect == Stores && !w.refreshes && use.reader == clientID && now.Sub(use.readAt) < renewsWithin
	w.expected = use.loaders > 0 && w.sinceNil < longestWindow
	if stores {
		use.nilClient, use.reader, use.loaders = 0, 0, max(use.loaders-1, 0)
	}
	use.writtenAt, use.write, use.life, use.writer, use.pipeline, use.nextLook = now, effect, life, clientID, pipeline, time.Time{}
	locked.Unlock()

	if c := r.memory.known(clientID); stores && c != nil {
		w.loading = c.takeNil(key, w.shape, now)
	}
	if place, hash := r.lockPlace(key); effect == Locks {
		place.Store(hash)
	} else if effect == Stores {
		place.CompareAndSwap(hash, 0)
	}
	w.evidence = r.shapes.update(w.shape, func(e *evidence) {
		e.written, e.locks = e.written || stores, e.locks || effect == Locks
		e.counts, e.pooled = e.counts || effect == Changes, e.pooled || w.interleaved
		if w.followsRead && !w.ownNil {
			e.renewals.add(1, 0)
		}
		if life > 0 && (effect == Stores || effect == Renews && w.followsFill) {
			e.ttl = life
		}
	})
	return w
}

// Jitters reports whether the write's TTL is that of a fill.
func (w *Write) Jitters() bool {
	return (w.effect == Stores || w.effect == Renews && w.followsFill) && !w.evidence.keepsTTLs()
}

// Taint returns the command that must run before a delete.
func (w *Write) Taint() []byte { return taintCommand(w.key, w.conn.String()) }

// Fill returns the event that must follow a write of a value, or none if the write cannot answer a nil. If the write
// is droppable and may be older than a delete, the event deletes the key, so no reader must come between the two.
func (w *Write) Fill(droppable bool) Event {
	w.droppable = droppable
	e := &w.evidence
	terms, name, misses := w.rule.terms(e), "fill", "0"
	// Nobody loads between two commands that were sent together, so that is a writer's own value, unless callers share the connection.
	terms.Drops = droppable && e.drops() && (!w.ownDelete || e.sharesConnections && w.ownNil)
	if w.missesShape {
		misses = "1"
	}
	if w.effect == Runs {
		name = "script"
	} else if w.ownDelete && !w.ownNil || !w.missesShape && !e.pooled {
		return Event{}
	}
	return Event{Key: w.key, Name: name, Terms: terms, Args: []string{w.conn.String(), misses}}
}

// Filled learns from the reply to the Fill event, which is nil if there was none. replaced is set if the key is known to have had a value.
func (w *Write) Filled(reply []byte, replaced bool) {
	var fields [][]byte
	if reply != nil {
		fields = resp.Elements(reply)
	}
	n := numbers(fields)
	took, stray := milliseconds(n[0]), n[2] == 1
	if n[1] == 1 {
		w.rule.Stats.Voided.Inc()
	}
	answers := len(fields) > 0
	if !answers && (!replaced || w.refreshes) && w.firstSinceNil && w.sinceNil < longestWindow && w.effect != Runs {
		// The nil had expired, or was not recorded.
		answers, took, stray = true, w.sinceNil, w.stray
	}
	if answers {
		w.rule.Stats.LoadTime.Observe(took.Seconds())
	}
	w.rule.shapes.update(w.shape, func(e *evidence) {
		switch {
		case answers:
			e.noteFill(took)
			e.rewrites.add(0, 1)
			e.keptFills, e.fillsOnAnyConnection = !w.droppable, e.fillsOnAnyConnection || stray
			e.sharesConnections = e.sharesConnections || n[3] == 1
			e.pooled = e.pooled || n[3] == 1 || stray && w.missesShape
			e.overlapped = e.overlapped || n[5] == 1
			e.unansweredAfterOthers.add(int(n[6]), int(n[6]+n[4]))
		case !replaced || w.effect != Stores || w.ownNil:
		case w.expected && w.missesShape:
			// A burst slows its own loads, so their fills may outlast the record of their nils.
			e.overlapped = true
		case w.followsRead || !w.lateNil && w.sinceNil > max(shortestWindow, 2*e.slowest):
			e.rewrites.add(1, 1)
		}
	})
}

//go:embed restore.lua
var restoreLua string

// RestoreTTL returns the command that takes back the jitter of a write which only kept its key's deadline, or nil for any other.
// before is the life that the key had, given the one that the write asked for, and jittered the one that it got.
func RestoreTTL(key []byte, before, given, jittered time.Duration) []byte {
	if before <= 0 || jittered >= given || (given-before).Abs() > deadlineTolerance {
		return nil
	}
	return resp.Command("EVAL", restoreLua, "1", string(key), resp.Millis(jittered), resp.Millis(given-jittered))
}
