// Package local keeps copies of hot replies in the proxy's memory, and drops
// them when Redis says that their keys have changed.
package local

import (
	"bytes"
	"hash/maphash"
	"log/slog"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/maypok86/otter/v2"

	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

const (
	// maxCopies bounds the copies of one key, which differ by user, database, protocol and command.
	maxCopies = 16
	// What a key and a copy take beyond their bytes, roughly.
	keyOverhead, copyOverhead = 160, 160

	stripes, sightings = 1 << 16, 1 << 19
)

var (
	epoch = time.Now()
	seed  = maphash.MakeSeed()
)

// Copies is the copies under one byte budget. When it is full, the keys read most often stay.
type Copies struct {
	redis   *upstream.Redis
	byKey   *otter.Cache[string, []replyCopy] // a slice never changes once it is in here
	largest int

	// A notice can overtake the reply that it cancels. So each drop counts here,
	// and a reply is kept only if the counts are as they were when it was asked for.
	drops   [stripes]atomic.Uint32
	flushes atomic.Uint64

	// seen holds a trace of recently read keys. A key's first read costs Redis nothing extra.
	seen [sightings]atomic.Uint32

	tracker
}

type replyCopy struct {
	identity       upstream.Identity
	request, reply []byte
	negative       bool
	flushes        uint64
	expires        time.Duration // since epoch
}

// New starts following the keys with the given prefixes. keyOf turns the name
// of a changed key into the key whose copies it outdates.
func New(redis *upstream.Redis, log *slog.Logger, budget int, prefixes []string, keyOf func(name []byte) []byte) *Copies {
	c := &Copies{redis: redis, largest: min(budget/8, 1<<24)}
	c.byKey = otter.Must(&otter.Options[string, []replyCopy]{
		MaximumWeight: uint64(budget),
		Weigher: func(key string, copies []replyCopy) uint32 {
			size := keyOverhead + len(key)
			for i := range copies {
				size += copyOverhead + cap(copies[i].request) + cap(copies[i].reply)
			}
			return uint32(size)
		},
	})
	c.startTracking(log, prefixes, keyOf)
	return c
}

// borrow is for lookups, which do not keep the string.
func borrow(key []byte) string { return unsafe.String(unsafe.SliceData(key), len(key)) }

// Get returns the reply that Redis gave this identity to this request, or nil. Nobody may change it.
func (c *Copies) Get(identity *upstream.Identity, key, request []byte) (reply []byte, negative bool) {
	copies, _ := c.byKey.GetIfPresent(borrow(key))
	for i := range copies {
		if held := &copies[i]; bytes.Equal(held.request, request) && held.identity == *identity {
			if held.flushes == c.flushes.Load() && time.Since(epoch) < held.expires {
				return held.reply, held.negative
			}
			break
		}
	}
	return nil, false
}

// Ticket is the right to keep the reply to a read that is about to be sent.
type Ticket struct {
	copies  *Copies
	key     string
	stripe  *atomic.Uint32
	drops   uint32
	flushes uint64
	held    replyCopy
	// Issued is a moment before Redis saw the read.
	Issued time.Time
}

// Ticket returns nil if the reply is not worth keeping, or if a change to it would go unnoticed.
func (c *Copies) Ticket(identity *upstream.Identity, key, request []byte) *Ticket {
	hash := maphash.Bytes(seed, key)
	if trace := uint32(hash >> 32); c.seen[hash%sightings].Swap(trace) != trace {
		return nil
	}
	// Read before asking whether the key is followed: losing the tracker counts as a flush.
	flushes := c.flushes.Load()
	if !c.follows(key) {
		return nil
	}
	stripe := &c.drops[hash%stripes]
	return &Ticket{
		copies: c, key: string(key), stripe: stripe, drops: stripe.Load(), flushes: flushes, Issued: time.Now(),
		held: replyCopy{identity: *identity, request: bytes.Clone(request), flushes: flushes},
	}
}

// Keep stores the reply until the given time, unless its key has been dropped since the ticket was issued.
func (t *Ticket) Keep(reply []byte, negative bool, until time.Time) {
	c, held := t.copies, t.held
	if len(reply)+len(held.request) > c.largest || t.stripe.Load() != t.drops {
		return
	}
	held.reply, held.negative, held.expires = bytes.Clone(reply), negative, until.Sub(epoch)
	now := time.Since(epoch)
	c.byKey.Compute(t.key, func(old []replyCopy, _ bool) ([]replyCopy, otter.ComputeOp) {
		// Drop counts first and removes second, so it either shows here or removes what is stored here.
		if t.stripe.Load() != t.drops || c.flushes.Load() != t.flushes {
			return nil, otter.CancelOp
		}
		copies := []replyCopy{held}
		for _, other := range old {
			same := other.identity == held.identity && bytes.Equal(other.request, held.request)
			if !same && other.expires > now && other.flushes == t.flushes && len(copies) < maxCopies {
				copies = append(copies, other)
			}
		}
		return copies, otter.WriteOp
	})
}

// Drop forgets a key, for every user and database.
func (c *Copies) Drop(key []byte) {
	c.drops[maphash.Bytes(seed, key)%stripes].Add(1)
	c.byKey.Invalidate(string(key))
}

// Flush forgets everything.
func (c *Copies) Flush() {
	c.flushes.Add(1)
	signal(c.flushed)
}

// Bytes returns the memory that the copies take.
func (c *Copies) Bytes() float64 { return float64(c.byKey.WeightedSize()) }
