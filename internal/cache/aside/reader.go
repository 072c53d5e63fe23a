package aside

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// A reader whose hold has ended still waits for its nil to be recorded: until recordWait after its arrival, and then for recordGrace.
// Recording takes that long only while Redis pauses writes. The sum stays below 250 ms, the shortest default timeout of a client library.
const recordWait, recordGrace = 200 * time.Millisecond, 40 * time.Millisecond

// Read is a client's command that has missed cache-aside keys. One goroutine uses it at a time.
type Read interface {
	Peer() feature.Peer
	// Hold marks the reply as held, and returns the signals that end the hold. It is called at most once.
	Hold() feature.HoldSignals
	// Repeat reads the keys at these indexes again, and returns those for which there is still no value, in the same order.
	// It returns all of them if overtaken is closed by the time that it has read them.
	Repeat(indexes []int, overtaken <-chan struct{}) (absent []int)
	// Finish answers the client with refusal or, if that is nil, with nil for each key that Repeat has not found.
	Finish(refusal error)
}

// Miss is one key of a Read.
type Miss struct {
	Rule *Rule
	Key  []byte // must not change
	Op   command.Op
}

func (m Miss) ofString() bool { return m.Op == command.GetValue || m.Op == command.GetValues }

func (m Miss) ofField() bool { return m.Op == command.GetField || m.Op == command.GetFields }

// mode is which answers a reader accepts. The script counts a flight's readers by it.
type mode int32

const (
	unasked mode = iota // a waiter that no event has counted yet
	gone                // any answer: it has hung up, and will fill nothing
	waits               // the value, or nil with the lease; otherwise it waits
	passes              // the value or nil, without waiting
	final               // only nil, even if the key has been filled since
	modes
)

// reader sees a Read through to its Finish.
type reader struct {
	read     Read
	peer     feature.Peer
	arrived  time.Time
	keys     []waiter
	takes    atomic.Int32 // its mode, which only moves from waits towards final
	finished atomic.Bool
	refused  atomic.Bool // it gets an error, and so will fill nothing

	mu       sync.Mutex
	deadline *time.Timer
	pending  int // keys that are not settled yet
	placeDebt
	repeating bool      // Repeat is writing the answers, so the read must not be finished
	cached    []int     // the indexes of the keys that are there now
	held      []*waiter // the keys for which it has been held
	signals   *feature.HoldSignals
	done      chan struct{} // closed at the finish, to end the goroutine that keep starts
}

// Follow takes over a read that has missed, and calls its Finish in the end. It does not block, and must be called in the order
// in which Redis answered. With asItIs, the reply must stand as Redis gave it, so the nils are only recorded.
func Follow(read Read, misses []Miss, asItIs bool) {
	rd := &reader{read: read, peer: read.Peer(), arrived: misses[0].Rule.Now(), keys: make([]waiter, len(misses))}
	if rd.takes.Store(int32(waits)); asItIs {
		rd.takes.Store(int32(final))
	}
	hold := misses[0].Rule.Hold
	for index, miss := range misses {
		miss.Rule.Stats.Misses.Inc()
		rd.keys[index], hold = waiter{reader: rd, Miss: miss, index: index, shape: shapeOf(miss.Key)}, min(hold, miss.Rule.Hold)
	}
	rd.mu.Lock()
	// The extra count keeps the read from ending before all its keys have joined their flights.
	rd.pending, rd.deadline = len(misses)+1, time.AfterFunc(hold, rd.expire)
	rd.mu.Unlock()
	for index := range rd.keys {
		if w := &rd.keys[index]; w.Rule.keepsRecords() {
			w.join()
		} else {
			w.settle(result{}, false)
		}
	}
	rd.countDown()
}

// RecordNils returns once the nils that a client is about to get are in their keys' records. An error means that max_loads forbids them.
func RecordNils(peer feature.Peer, misses []Miss) error {
	if len(misses) == 0 {
		return nil
	}
	read := recordedRead{peer: peer, done: make(chan error, 1)}
	Follow(read, misses, true)
	return <-read.done
}

// recordedRead is a Read whose reply is final, and so is neither held nor repeated.
type recordedRead struct {
	Read
	peer feature.Peer
	done chan error
}

func (r recordedRead) Peer() feature.Peer   { return r.peer }
func (r recordedRead) Finish(refusal error) { r.done <- refusal }

func (rd *reader) mode() mode {
	takes := mode(rd.takes.Load())
	if takes != final && wake.Happened(rd.peer.Gone) || rd.refused.Load() {
		return gone
	}
	return takes
}

// settle ends the wait for one key.
func (w *waiter) settle(found result, hasLease bool) {
	if w.Rule.places != nil && !w.passCap(found, hasLease) {
		w.leave()
		w.countDown()
		return
	}
	// If a hash is there, a read of a field most likely missed only that field. It is repeated only if it has waited for the hash.
	if found.state == cached && w.asked != final && (w.held || !w.ofField()) {
		if w.held && w.ofString() {
			w.Rule.expectExpiry(w.Key, found.life)
		}
		w.mu.Lock()
		w.cached = append(w.cached, w.index)
		w.mu.Unlock()
	} else {
		w.Rule.clients.noteNil(w.Rule, w.peer, w.Key, w.shape, w.nilKind(hasLease))
	}
	if hasLease {
		// A lease holder must not wait for its other keys, since their holders may be waiting for this key.
		w.leave()
	}
	w.countDown()
}

func (w *waiter) nilKind(hasLease bool) nilKind {
	switch {
	case hasLease:
		return withLease
	case w.release == holdersRepeat:
		return againToHolder
	}
	return withoutLease
}

// countDown notes that one key is settled. After the last, the reader reads the filled keys again, or finishes.
func (rd *reader) countDown() {
	rd.mu.Lock()
	rd.pending--
	last, indexes := rd.pending == 0, rd.cached
	if last {
		rd.cached = nil
	}
	rd.mu.Unlock()
	switch {
	case !last:
	case indexes == nil:
		rd.finish()
	default:
		rd.keys[0].Rule.Tasks.Go(func() { rd.repeat(indexes) })
	}
}

// repeat reads the keys that have been filled. One that has vanished again gets nil.
func (rd *reader) repeat(indexes []int) {
	rd.mu.Lock()
	if rd.finished.Load() {
		rd.mu.Unlock()
		return
	}
	rd.takes.Store(int32(final))
	rd.repeating = true
	overtaken := rd.signalsLocked().Overtaken
	rd.mu.Unlock()

	slices.Sort(indexes)
	absent := rd.read.Repeat(indexes, overtaken)
	for _, index := range indexes {
		if _, vanished := slices.BinarySearch(absent, index); !vanished {
			w := &rd.keys[index]
			w.Rule.Stats.Coalesced.Inc()
			w.Rule.count(w.shape, w.Key, w.Rule.Now(), Tally{Saved: 1})
		}
	}

	rd.mu.Lock()
	rd.repeating, rd.pending = false, len(absent)+1
	rd.deadline.Stop()
	rd.deadline = time.AfterFunc(recordWait, rd.finish)
	rd.mu.Unlock()
	for _, index := range absent {
		(&waiter{reader: rd, Miss: rd.keys[index].Miss, index: index, shape: rd.keys[index].shape}).join()
	}
	rd.countDown()
}

// finish answers the client. Only its first call outside a Repeat has an effect.
func (rd *reader) finish() {
	rd.mu.Lock()
	if rd.repeating || rd.finished.Swap(true) {
		rd.mu.Unlock()
		return
	}
	rd.takes.Store(int32(final))
	rd.deadline.Stop()
	if rd.done != nil {
		close(rd.done)
	}
	undo, refusal := rd.refuseIfUnplacedLocked()
	rd.mu.Unlock()
	for _, giveBack := range undo {
		giveBack()
	}
	rd.read.Finish(refusal)
}

func (rd *reader) signalsLocked() *feature.HoldSignals {
	if rd.signals == nil {
		rd.signals = new(rd.read.Hold())
	}
	return rd.signals
}

// keep holds the reader for w's key, or reports that it cannot wait.
func (rd *reader) keep(w *waiter) bool {
	rd.mu.Lock()
	defer rd.mu.Unlock()
	if rd.mode() != waits {
		return false
	}
	signals := rd.signalsLocked()
	if wake.Happened(signals.Delaying) || wake.Happened(signals.Overtaken) {
		w.release = waitIsUseless
		w.Rule.Stats.Skipped.SharedConnection.Inc()
		return false
	}
	if rd.held = append(rd.held, w); rd.done == nil {
		rd.done = make(chan struct{})
		w.Rule.Tasks.Go(func() {
			select {
			case <-rd.done:
			case <-signals.Overtaken:
			case <-signals.Delaying:
			case <-rd.peer.Gone:
			case <-w.Rule.Tasks.Context().Done():
			}
			rd.leave()
		})
	}
	return true
}

// leave makes the reader stop waiting for leases. Its flights then record its nils and settle it.
func (rd *reader) leave() {
	rd.mu.Lock()
	var held []*waiter
	if rd.takes.CompareAndSwap(int32(waits), int32(passes)) {
		held = rd.held
	}
	rd.mu.Unlock()
	for _, w := range held {
		w.Rule.Wake(w.Key)
	}
}

// expire ends the hold of a reader that has waited for the rule's hold, and bounds its wait for the nils to be recorded.
func (rd *reader) expire() {
	rd.leave()
	rd.mu.Lock()
	defer rd.mu.Unlock()
	if !rd.finished.Load() {
		rd.deadline.Stop()
		rd.deadline = time.AfterFunc(max(time.Until(rd.arrived.Add(recordWait)), 0)+recordGrace, rd.finish)
	}
}
