// Package sample watches a bounded part of the traffic, and says which keys
// are hot and how the application uses each shape of key. It changes nothing.
//
// There are two samples. Commands that are chosen at random show the hot keys, and the writes that a cache does not need.
// Keys that are chosen by their hash are followed through all their commands, which shows misses and fills.
package sample

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// A sampling rate is halved when it has admitted its budget of observations within one second.
	commandBudget  = 250
	followedBudget = 1000
	oneKeyBudget   = 128

	maxPending = 1 << 15
	// maxName is how many bytes of a key's name are kept.
	maxName = 256
	// rotation is how often a different set of keys is followed, so that no key stays unseen forever.
	rotation = time.Minute
)

// Sampler holds both samples. It observes the clients' commands.
type Sampler struct {
	started time.Time
	tasks   *feature.Tasks

	// Commands that no cache sends have a rate of their own, so that a flood of reads cannot hide a rare lock.
	commands, nonCacheWrites samplingRate
	followed                 samplingRate
	seed                     atomic.Uint64 // is mixed into each key's hash, to choose the keys that are followed
	// A followed key's reads and writes are sampled a second time, at a rate that the key's hash selects from these. That keeps the
	// cost of one hot key low.
	reads, writes [1024]samplingRate
	partial       atomic.Bool // something that Report would count has gone unseen

	// pendingMu is separate from mu, so that clients and upstream readers never wait for more than an append.
	pendingMu sync.Mutex
	pending   []event

	mu   sync.Mutex
	keys *keyTable
	hot  hotKeys
}

// New starts a sampler. Close stops it.
func New() *Sampler {
	s := newSampler()
	s.tasks.Go(func() {
		for rotated := s.started; wake.Sleep(s.tasks.Context(), time.Second); {
			now := time.Now()
			s.tick(now)
			if now.Sub(rotated) >= rotation && s.followed.shift.Load() > 0 {
				rotated = now
				s.followed.raisedAt.Store(now.UnixNano())
				s.seed.Store(rand.Uint64())
			}
		}
	})
	return s
}

func newSampler() *Sampler {
	s := &Sampler{started: time.Now(), tasks: feature.NewTasks(), keys: newKeyTable(), hot: hotKeys{}}
	s.seed.Store(rand.Uint64())
	return s
}

// tick ends a second.
func (s *Sampler) tick(now time.Time) {
	s.commands.endSecond(commandBudget, now)
	s.nonCacheWrites.endSecond(commandBudget, now)
	s.followed.endSecond(followedBudget, now)
	for i := range s.reads {
		s.reads[i].endSecond(oneKeyBudget, now)
		s.writes[i].endSecond(oneKeyBudget, now)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drainLocked()
	s.hot.endSecond()
	s.keys.absences.expire(now)
}

func (s *Sampler) post(e event) {
	s.pendingMu.Lock()
	defer s.pendingMu.Unlock()
	if len(s.pending) == maxPending {
		s.partial.Store(true)
		return
	}
	s.pending = append(s.pending, e)
}

// drainLocked counts the pending events. The caller holds mu.
func (s *Sampler) drainLocked() {
	s.pendingMu.Lock()
	events := s.pending
	s.pending = nil
	s.pendingMu.Unlock()
	for i := range events {
		if e := &events[i]; e.kind == used {
			s.hot.add(e.key, e.scale)
		} else {
			s.keys.add(e)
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
	marked                  // a write that is a Sign
	// From the keys that are followed.
	hit
	miss
	write
	expiry
)

// client identifies a connection, and is closed with it.
type client <-chan struct{}

// event is one observation.
type event struct {
	key
	kind   eventKind
	client client
	at     time.Time
	// The event stands for scale keys, and for repeats commands on each of them.
	scale, repeats float64

	sign Sign // of a marked event
	// unaskedIsSign says that this write counts as an UnaskedWrite if it answers no miss. It is false if the write is already another
	// Sign, or if the sample may have skipped its miss.
	unaskedIsSign bool
}
