// Package sample watches a bounded part of the traffic, and says which keys
// are hot and how the application uses each shape of key. It changes nothing.
//
// There are two samples. Commands drawn at random find hot keys, and the
// locks, queues and counters among the keys. Keys drawn by their hash are
// followed from command to command, which shows overlapping misses and fills.
package sample

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
)

const (
	// How many observations a second each dial lets through before it narrows.
	commandBudget  = 250
	followedBudget = 1000
	oneKeyBudget   = 128

	maxPending = 1 << 15
	// maxName is as much of a key's name as is kept.
	maxName = 256
	// rotation is how often other keys are chosen, so that no key stays unseen for ever.
	rotation = time.Minute
)

// Sampler holds both samples. Its two features feed it.
type Sampler struct {
	started time.Time
	tasks   *feature.Tasks

	// Commands that no cache sends have a dial of their own, so that a flood of reads cannot hide a rare lock.
	commands, telling dial
	followed          dial
	seed              atomic.Uint64 // the seed of the hash that chooses the keys that are followed
	// A hot key's reads, or its writes, are thinned out further by the dial that its hash names.
	reads, writes [1024]dial
	partial       atomic.Bool // something that Report would count has gone unseen

	// Clients and upstream readers only ever wait for an append.
	inbox   sync.Mutex
	pending []event

	mu     sync.Mutex
	ledger *ledger
	hot    hotKeys
}

// New starts a sampler. Closing its First stops it.
func New() *Sampler {
	s := newSampler()
	s.tasks.Go(func() {
		for rotated := s.started; s.tasks.Sleep(time.Second); {
			now := time.Now()
			s.tick(now)
			if now.Sub(rotated) >= rotation && s.followed.shift.Load() > 0 {
				rotated = now
				s.followed.widened.Store(now.UnixNano())
				s.seed.Store(rand.Uint64())
			}
		}
	})
	return s
}

func newSampler() *Sampler {
	s := &Sampler{started: time.Now(), tasks: feature.NewTasks(), ledger: newLedger(), hot: hotKeys{}}
	s.seed.Store(rand.Uint64())
	return s
}

// tick ends a second.
func (s *Sampler) tick(now time.Time) {
	s.commands.relax(commandBudget, now)
	s.telling.relax(commandBudget, now)
	s.followed.relax(followedBudget, now)
	for i := range s.reads {
		s.reads[i].relax(oneKeyBudget, now)
		s.writes[i].relax(oneKeyBudget, now)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drain()
	s.hot.age()
	s.ledger.expire(now)
}

func (s *Sampler) post(e event) {
	s.inbox.Lock()
	defer s.inbox.Unlock()
	if len(s.pending) == maxPending {
		s.partial.Store(true)
		return
	}
	s.pending = append(s.pending, e)
}

// drain needs mu.
func (s *Sampler) drain() {
	s.inbox.Lock()
	events := s.pending
	s.pending = nil
	s.inbox.Unlock()
	for i := range events {
		if e := &events[i]; e.kind == used {
			s.hot.add(e.key, e.scale)
		} else {
			s.ledger.add(e)
		}
	}
}

// key is a key as the samples keep it.
type key struct {
	db   int
	hash feature.Key // of the whole name
	name string      // cut at maxName
}

func keyOf(db int, name []byte) key {
	return key{db, feature.KeyOf(name), string(name[:min(len(name), maxName)])}
}

type eventKind uint8

const (
	// From the commands that are drawn at random.
	used   eventKind = iota // any command
	marked                  // one that shows the key's role
	// From the keys that are followed.
	hit
	miss
	queuedRead // inside MULTI, where its reply is not seen
	write
	expiry
	removal
)

// event is one observation.
type event struct {
	key
	kind eventKind
	seat int
	at   time.Time
	// The event stands for scale keys, and for repeats commands on each of them.
	scale, repeats float64

	role     Role          // of a mark
	guard    guard         // of a mark or a write
	ttl      time.Duration // of a write or an expiry
	ofHash   bool          // of a miss
	wellSeen bool          // of a write: a miss before it would not have gone unseen
}
