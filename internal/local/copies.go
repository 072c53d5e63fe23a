// Package local keeps copies of hot replies in the proxy's memory, and drops
// them when Redis says that their keys have changed.
package local

import (
	"bytes"
	"hash/maphash"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/maypok86/otter/v2"

	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// maxCopies bounds the copies of one key, which differ by user, database, protocol and command.
	maxCopies = 16
	// What a key and a copy take beyond their bytes, roughly.
	keyOverhead, copyOverhead = 200, 64

	stripes, sightings = 1 << 16, 1 << 19
)

var (
	epoch = time.Now()
	seed  = maphash.MakeSeed()
)

// Copies is the copies under one byte budget. When it is full, the keys read most often stay.
type Copies struct {
	redis   *upstream.Redis
	byKey   *otter.Cache[uint64, keyCopies] // by the key's hash
	largest int

	// A notice can overtake the reply that it cancels. So each drop counts here,
	// and a reply is kept only if the counts are as they were when it was asked for.
	drops   [stripes]atomic.Uint32
	flushes atomic.Uint64

	// seen holds a trace of recently read keys. Once memory is scarce, a key's first read makes no copy.
	scarce atomic.Bool
	seen   [sightings]atomic.Uint32

	tracker
}

// A hit on a large set of keys is paid for in cache misses. So the newest copy
// lies in the table's own node, and each copy's bytes lie together.
type keyCopies struct {
	newest replyCopy
	others []replyCopy // never changed
}

type replyCopy struct {
	identity           *upstream.Identity
	data               []byte // the key, the request, the reply
	keyEnd, requestEnd uint32
	negative           bool
	flushes            uint64
	expires            time.Duration // since epoch
}

func (r *replyCopy) answers(identity *upstream.Identity, key, request []byte) bool {
	return bytes.Equal(r.data[r.keyEnd:r.requestEnd], request) && bytes.Equal(r.data[:r.keyEnd], key) &&
		(r.identity == identity || *r.identity == *identity)
}

// New starts following the keys with the given prefixes. keyOf turns the name
// of a changed key into the key whose copies it outdates.
func New(redis *upstream.Redis, log *slog.Logger, budget int, prefixes []string, keyOf func(name []byte) []byte) *Copies {
	c := &Copies{redis: redis, largest: min(budget/8, 1<<24)}
	c.byKey = otter.Must(&otter.Options[uint64, keyCopies]{
		MaximumWeight: uint64(budget),
		Weigher: func(_ uint64, copies keyCopies) uint32 {
			size := keyOverhead + cap(copies.newest.data)
			for i := range copies.others {
				size += copyOverhead + cap(copies.others[i].data)
			}
			return uint32(size)
		},
	})
	c.startTracking(log, prefixes, keyOf)
	return c
}

// Get returns the reply that Redis gave this identity to this request, or nil. Nobody may change it.
func (c *Copies) Get(identity *upstream.Identity, key, request []byte) (reply []byte, negative bool) {
	copies, found := c.byKey.GetIfPresent(maphash.Bytes(seed, key))
	held := &copies.newest
	for i := 0; found && !held.answers(identity, key, request); i++ {
		if found = i < len(copies.others); found {
			held = &copies.others[i]
		}
	}
	if !found || held.flushes != c.flushes.Load() || time.Since(epoch) >= held.expires {
		return nil, false
	}
	return held.data[held.requestEnd:], held.negative
}

// Ticket is the right to keep the reply to a read that is about to be sent.
type Ticket struct {
	copies *Copies
	hash   uint64
	stripe *atomic.Uint32
	drops  uint32
	held   replyCopy
	// Issued is a moment before Redis saw the read.
	Issued time.Time
}

// Ticket returns nil if the reply is not worth keeping, or if a change to it would go unnoticed.
func (c *Copies) Ticket(identity *upstream.Identity, key, request []byte) *Ticket {
	hash := maphash.Bytes(seed, key)
	if trace := uint32(hash >> 32); c.seen[hash%sightings].Swap(trace) != trace && c.scarce.Load() {
		return nil
	}
	// Read before asking whether the key is followed: losing the tracker counts as a flush.
	flushes := c.flushes.Load()
	if !c.follows(key) {
		return nil
	}
	stripe := &c.drops[hash%stripes]
	return &Ticket{
		copies: c, hash: hash, stripe: stripe, drops: stripe.Load(), Issued: time.Now(),
		held: replyCopy{
			identity: identity, data: slices.Concat(key, request), keyEnd: uint32(len(key)), requestEnd: uint32(len(key) + len(request)), flushes: flushes,
		},
	}
}

// Keep stores the reply until the given time, unless its key has been dropped since the ticket was issued.
func (t *Ticket) Keep(reply []byte, negative bool, until time.Time) {
	c, held := t.copies, t.held
	if len(held.data)+len(reply) > c.largest || t.stripe.Load() != t.drops {
		return
	}
	key, request := held.data[:held.keyEnd], held.data[held.keyEnd:]
	held.data, held.negative, held.expires = slices.Concat(held.data, reply), negative, until.Sub(epoch)
	now := time.Since(epoch)
	c.byKey.Compute(t.hash, func(old keyCopies, found bool) (keyCopies, otter.ComputeOp) {
		// Drop counts first and removes second, so it either shows here or removes what is stored here.
		if t.stripe.Load() != t.drops || c.flushes.Load() != held.flushes {
			return old, otter.CancelOp
		}
		copies := keyCopies{newest: held}
		for _, other := range append([]replyCopy{old.newest}, old.others...) {
			live := found && other.expires > now && other.flushes == held.flushes
			if live && !other.answers(held.identity, key, request) && len(copies.others) < maxCopies-1 {
				copies.others = append(copies.others, other)
			}
		}
		return copies, otter.WriteOp
	})
}

// Drop forgets a key, for every user and database.
func (c *Copies) Drop(key []byte) {
	hash := maphash.Bytes(seed, key)
	c.drops[hash%stripes].Add(1)
	c.byKey.Invalidate(hash)
}

// Flush forgets everything.
func (c *Copies) Flush() {
	c.flushes.Add(1)
	wake.Signal(c.flushed)
}

// Bytes returns the memory that the copies take.
func (c *Copies) Bytes() float64 { return float64(c.byKey.WeightedSize()) }
