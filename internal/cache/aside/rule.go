// Package aside protects keys that the application fills itself: it holds their readers while one
// of them loads, gives early nils, and drops fills that may be older than a delete. It learns when to do so for each key shape.
package aside

import (
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/base"
	"github.com/cacheproxy/cacheproxy/internal/feature"
)

// Rule is one cache-aside rule of one configuration. Any goroutine may use it.
type Rule struct {
	*base.Runtime
	store Store

	locks          [4096]atomic.Uint64 // hashes of keys whose last write was NX; one may take another's place
	fixedDeadlines atomic.Bool

	name    string        // tells this rule's connections from those of other proxies
	nils    atomic.Uint64 // the latest nil's ID
	shapes  shapeTable
	clients clientTable
	steps   steps

	mu     sync.Mutex
	queues map[string]*queue
}

const (
	// holdMargin is added to a learned hold, for the pauses that any process has.
	holdMargin = 100 * time.Millisecond
	// A nil is outstanding for windowFactor usual load times and at least shortestWindow, or for firstWindow until one is known.
	windowFactor, shortestWindow, firstWindow = 4, 2 * time.Second, 4 * time.Second
)

// New returns a rule.
func New(rule *base.Runtime, store Store) *Rule {
	name := rule.Random.Token()
	r := &Rule{Runtime: rule, store: store, name: name[:min(len(name), 10)], queues: map[string]*queue{}}
	r.shapes = shapeTable{stats: &rule.Stats.AsideStats, shapes: map[shapeID]*evidence{}}
	r.clients = clientTable{tasks: rule.Tasks, left: r.withdraw, clients: map[int]*client{}}
	return r
}

func (r *Rule) shapeOf(key []byte) shapeID { return shapeOf(key[len(r.Prefix):]) }

func (r *Rule) clientName(id int) string { return r.name + strconv.Itoa(id) }

// holdFor returns how long a new lease holds the readers of a shape.
func (r *Rule) holdFor(e *evidence) time.Duration {
	if !r.LearnsHold || e.load == 0 {
		return r.Hold
	}
	return e.load*3/2 + holdMargin
}

func (r *Rule) missOf(key []byte, clientID int, id uint64, e *evidence) Miss {
	hold, window := r.holdFor(e), max(windowFactor*e.load, shortestWindow)
	if e.load == 0 {
		window = firstWindow
	}
	return Miss{
		Key: key, Client: r.clientName(clientID), ID: strconv.FormatUint(id, 36), Hold: hold, Window: max(window, 2*hold),
		Overlapped: e.overlapped, Drops: !e.kept && !e.rewritten(),
	}
}

// follow logs a failure, which holds nobody.
func (r *Rule) follow(event MissEvent, shape shapeID, e *evidence, miss Miss) Answer {
	answer := r.store.Follow(r.Tasks.Context(), event, miss)[0]
	if answer.Err != nil {
		r.Warn("cannot ask Redis for a lease", answer.Err)
	}
	if answer.Overlapped && !e.overlapped {
		r.shapes.update(shape, func(e *evidence) { e.overlapped = true })
	}
	return answer
}

// withdraw ends the nils of a connection that has closed. Any that it fails to end expire.
func (r *Rule) withdraw(clientID int, nils []givenNil) {
	var misses []Miss
	for _, given := range nils {
		key := []byte(given.key)
		e := r.shapes.get(r.shapeOf(key))
		if miss := r.missOf(key, clientID, 0, &e); r.Now().Sub(given.at) < max(miss.Window, firstWindow) {
			misses = append(misses, miss)
		}
	}
	r.store.Follow(r.Tasks.Context(), Left, misses...)
}

// ask logs a failure, which holds nobody: a hold never ends in an error.
func (r *Rule) ask(question Question, key []byte) Answer {
	answer := r.store.Ask(r.Tasks.Context(), question, r.Random.Token(), key)[0]
	if answer.Err != nil {
		r.Warn("cannot ask Redis for a lease", answer.Err)
	}
	return answer
}

// GivesEarlyNil reports whether this one reader of an entry near its end is to be told that the key is absent.
func (r *Rule) GivesEarlyNil(peer feature.Peer, key []byte) bool {
	if r.MayBeLock(key) {
		return false
	}
	answer := r.ask(Due, key)
	if answer.Cached && answer.Left > 0 {
		r.Due.Learn(key, answer.Left)
	}
	if answer.Granted {
		r.Stats.Refreshes.Inc()
		r.ExpectFill(peer, key)
	}
	return answer.Granted
}

// ClaimsEarlyNil reports whether an NX write is the first since an early nil, and so may replace the entry.
func (r *Rule) ClaimsEarlyNil(key []byte) bool { return r.ask(Claim, key).Granted }

// ExpectFill is called before the application is told that key is absent.
func (r *Rule) ExpectFill(peer feature.Peer, key []byte) {
	r.expectFill(peer, key, r.nils.Add(1), true)
}

func (r *Rule) expectFill(peer feature.Peer, key []byte, id uint64, count bool) {
	r.Stats.Loads.Inc()
	r.NoteLate(LateMiss, key)
	if r.Hold == 0 {
		return
	}
	if count {
		shape := r.shapeOf(key)
		e := r.shapes.get(shape)
		r.follow(GivenNil, shape, &e, r.missOf(key, peer.ID, id, &e))
	}
	r.clients.noteNil(peer, key, r.Now())
}

// NoteLate keeps late_fill_ttl's record on behalf of a read, which must not fail for it.
func (r *Rule) NoteLate(event LateEvent, key []byte) {
	if r.LateFillTTL == 0 {
		return
	}
	if err := r.store.NoteLate(event, key); err != nil {
		r.Warn("cannot keep the record for late_fill_ttl", err)
	}
}

func (r *Rule) lockPlace(key []byte) (*atomic.Uint64, uint64) {
	hash := uint64(feature.KeyOf(key))
	return &r.locks[hash>>1%uint64(len(r.locks))], hash
}

// MayBeLock reports whether this proxy remembers that key was last stored as a lock is.
func (r *Rule) MayBeLock(key []byte) bool {
	place, hash := r.lockPlace(key)
	return place.Load() == hash
}

// NoteStored is told of each write of a whole value.
func (r *Rule) NoteStored(key []byte, mayBeLock bool) {
	if place, hash := r.lockPlace(key); mayBeLock {
		place.Store(hash)
	} else {
		place.CompareAndSwap(hash, 0)
	}
}

// NoteFixedDeadline is told when the application gives a key a point in time to expire at.
func (r *Rule) NoteFixedDeadline() { r.fixedDeadlines.Store(true) }

// DeadlineIdentifies reports whether a key's deadline tells its value from any later one, and that value is no lock.
// An application that sets deadlines itself may give the same one twice.
func (r *Rule) DeadlineIdentifies(key []byte) bool {
	return !r.fixedDeadlines.Load() && !r.MayBeLock(key)
}
