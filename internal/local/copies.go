// Package local keeps copies of hot replies in the proxy's memory, and drops
// them when Redis says that their keys have changed.
package local

import (
	"bytes"
	"hash/maphash"
	"log/slog"
	"runtime"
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
	keyOverhead, copyOverhead = 160, 72

	stripes, sightings = 1 << 18, 1 << 19
)

var (
	epoch = time.Now()
	seed  = maphash.MakeSeed()
)

// Copies is the copies under one byte budget. When it is full, the keys read most often stay.
type Copies struct {
	redis   *upstream.Redis
	byKey   *otter.Cache[uint64, []*replyCopy] // by the key's hash; the newest first
	largest int

	// A notice can overtake the reply that it cancels. So each drop counts here,
	// and a reply is kept only if the counts are as they were when it was asked for.
	stripes [stripes]stripe
	flushes atomic.Uint64

	// seen holds a trace of recently read keys. Once memory is scarce, a key's first read makes no copy.
	scarce atomic.Bool
	seen   [sightings]atomic.Uint32

	tracker
}

// stripe serves the keys whose hashes end alike.
type stripe struct {
	drops atomic.Uint32
	// front is a short cut to one copy, which holds only while nothing in the stripe has been dropped since.
	front atomic.Pointer[replyCopy]
}

// New starts following the keys with the given prefixes. keyOf turns the name
// of a changed key into the key whose copies it outdates.
func New(redis *upstream.Redis, log *slog.Logger, db, budget int, prefixes []string, keyOf func(name []byte) []byte) *Copies {
	c := &Copies{redis: redis, largest: min(budget/8, 1<<24)}
	c.byKey = otter.Must(&otter.Options[uint64, []*replyCopy]{
		MaximumWeight: uint64(budget),
		Weigher: func(_ uint64, copies []*replyCopy) uint32 {
			size := keyOverhead
			for _, held := range copies {
				size += copyOverhead + cap(held.data)
			}
			return uint32(size)
		},
		// What has left the budget must leave memory.
		OnAtomicDeletion: func(e otter.DeletionEvent[uint64, []*replyCopy]) {
			for _, held := range e.Value {
				c.stripes[e.Key%stripes].front.CompareAndSwap(held, nil)
			}
		},
	})
	c.db = db
	c.startTracking(log, prefixes, keyOf)
	return c
}

// Get returns the reply that Redis gave this identity to this request, or nil. Nobody may change it.
// No request stands for the key's value in an MGET.
func (c *Copies) Get(identity *upstream.Identity, key, request []byte) (reply []byte, negative bool) {
	hash := maphash.Bytes(seed, key)
	asked, ofValue := question(key, request)
	s := &c.stripes[hash%stripes]
	held := s.front.Load()
	// Once memory is scarce, the table must see each read, to know which keys to keep.
	if held == nil || held.drops != s.drops.Load() || !held.answers(identity, asked, ofValue) || c.scarce.Load() {
		copies, _ := c.byKey.GetIfPresent(hash)
		at := slices.IndexFunc(copies, func(held *replyCopy) bool { return held.answers(identity, asked, ofValue) })
		if at < 0 {
			return nil, false
		}
		held = copies[at]
	}
	if held.flushes != c.flushes.Load() || time.Since(epoch) >= held.expires {
		return nil, false
	}
	return held.data[held.questionEnd:], held.negative
}

// Warm brings the keys' copies into the processor's cache. It overlaps the waits for memory that Get would take in turn.
func (c *Copies) Warm(keys [][]byte) {
	const together, line = 32, 64
	for ; len(keys) > 1; keys = keys[min(len(keys), together):] {
		var at [together]uint32
		var fronts [together]*replyCopy
		n, sum := min(len(keys), together), byte(0)
		for i := range n {
			at[i] = uint32(maphash.Bytes(seed, keys[i]) % stripes)
		}
		for i := range n {
			fronts[i] = c.stripes[at[i]].front.Load()
		}
		for _, held := range fronts[:n] {
			for i := 0; held != nil && i < min(len(held.data), 4*line); i += line {
				sum += held.data[i]
			}
		}
		runtime.KeepAlive(sum) // Or the compiler would leave out the reads.
	}
}

// Ticket is the right to keep the reply to a read that is about to be sent.
type Ticket struct {
	copies *Copies
	hash   uint64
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
	asked, ofValue := question(key, request)
	return &Ticket{
		copies: c, hash: hash, Issued: time.Now(),
		held: replyCopy{
			identity: identity, data: bytes.Clone(asked), questionEnd: uint32(len(asked)), ofValue: ofValue,
			drops: c.stripes[hash%stripes].drops.Load(), flushes: flushes,
		},
	}
}

// Keep stores the reply until the given time, unless its key has been dropped since the ticket was issued.
func (t *Ticket) Keep(reply []byte, negative bool, until time.Time) {
	c := t.copies
	s := &c.stripes[t.hash%stripes]
	if len(t.held.data)+len(reply) > c.largest || s.drops.Load() != t.held.drops {
		return
	}
	held := t.held.with(reply)
	held.negative, held.expires = negative, until.Sub(epoch)
	now := time.Since(epoch)
	c.byKey.Compute(t.hash, func(old []*replyCopy, _ bool) ([]*replyCopy, otter.ComputeOp) {
		// Drop counts first and removes second, so it either shows here or removes what is stored here.
		if s.drops.Load() != held.drops || c.flushes.Load() != held.flushes {
			return old, otter.CancelOp
		}
		copies := []*replyCopy{held}
		for _, other := range old {
			live := other.expires > now && other.flushes == held.flushes
			if live && !other.answers(held.identity, t.held.data, held.ofValue) && len(copies) < maxCopies {
				copies = append(copies, other)
			}
		}
		s.front.Store(held)
		return copies, otter.WriteOp
	})
}

// Drop forgets a key, for every user and database.
func (c *Copies) Drop(key []byte) {
	hash := maphash.Bytes(seed, key)
	c.stripes[hash%stripes].drops.Add(1)
	c.byKey.Invalidate(hash)
}

// Flush forgets everything.
func (c *Copies) Flush() {
	c.flushes.Add(1)
	wake.Signal(c.flushed)
}

// Bytes returns the memory that the copies take.
func (c *Copies) Bytes() float64 { return float64(c.byKey.WeightedSize()) }
