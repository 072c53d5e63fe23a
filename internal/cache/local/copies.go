// Package local keeps copies of hot replies in the proxy's memory, and drops them when Redis says that their keys have changed.
//
// The notices come from Redis's broadcast tracking, on one connection to each primary (tracker.go). A copy is given only to the
// identity whose read made it, so it never bypasses Redis's access rules. Redis sends no notice for a SWAPDB or an expired hash
// field, so every copy also has a limited life.
package local

import (
	"bytes"
	"hash/maphash"
	"slices"
	"sync/atomic"
	"time"

	"github.com/maypok86/otter/v2"

	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

const (
	// maxCopies bounds the copies of one key, which differ by user, database, protocol and command.
	maxCopies = 16
	// These estimate the bytes that a key and a copy take beyond their data.
	keyOverhead, copyOverhead = 160, 72

	// These are the sizes of Copies.drops and Copies.seen.
	dropCounters, seenSlots = 1 << 18, 1 << 19
)

var seed = maphash.MakeSeed()

// Copies holds the local copies of all rules, within one budget of bytes. When it is full, the keys read most often stay.
type Copies struct {
	byKey   *otter.Cache[uint64, []*replyCopy] // by the key's hash; the newest first
	largest int                                // the size of the largest copy that is kept
	tracker *tracker
	tracks  func(key []byte) bool // reports whether every change to key will lead to a Drop or a Flush
	clock   func() time.Duration  // returns the time since some fixed moment

	// Notices and replies use different connections, so a notice can arrive before the reply that it makes stale. Drops are
	// therefore counted, in a counter chosen by the key's hash. A reply is kept only if that counter and flushes have not
	// changed since its read was sent.
	drops   [dropCounters]atomic.Uint32
	flushes atomic.Uint64

	// seen holds fingerprints of recently read keys. While scarce is set, a key gets a copy only at its second read, so that a
	// scan over many keys does not pay for copies that are never used.
	seen   [seenSlots]atomic.Uint32
	scarce atomic.Bool // more than half of the budget is in use
	swept  uint64      // the value of flushes at the last tidy
}

// replyCopy is one reply, to one identity. It never changes once it is stored.
type replyCopy struct {
	identity    *upstream.Identity
	data        []byte // the question, then the reply
	questionEnd int
	ofValue     bool          // the copy is the key's element in any MGET, and the question is only the key
	negative    bool          // the reply stands for a missing row
	flushes     uint64        // Copies.flushes when the read was sent; a later Flush makes the copy invalid
	expires     time.Duration // on Copies.clock
}

// question returns the bytes that tell a key's copies apart: the whole request, or only the key for an element of an MGET.
func question(key, request []byte) (_ []byte, ofValue bool) {
	if request == nil {
		return key, true
	}
	return request, false
}

func (r *replyCopy) answers(identity *upstream.Identity, question []byte, ofValue bool) bool {
	return r.ofValue == ofValue && bytes.Equal(r.data[:r.questionEnd], question) && (r.identity == identity || *r.identity == *identity)
}

func newCopies(budget int, clock func() time.Duration) *Copies {
	return &Copies{largest: min(budget/8, 1<<24), clock: clock, byKey: otter.Must(&otter.Options[uint64, []*replyCopy]{
		MaximumWeight: uint64(budget),
		Weigher: func(_ uint64, copies []*replyCopy) uint32 {
			size := keyOverhead
			for _, held := range copies {
				size += copyOverhead + cap(held.data)
			}
			return uint32(size)
		},
	})}
}

// Get returns the reply that Redis gave this identity to this request, or nil. The caller must not change the reply. A nil
// request asks for the key's element in an MGET.
func (c *Copies) Get(identity *upstream.Identity, key, request []byte) (reply []byte, negative bool) {
	asked, ofValue := question(key, request)
	copies, _ := c.byKey.GetIfPresent(maphash.Bytes(seed, key))
	for _, held := range copies {
		if held.answers(identity, asked, ofValue) && held.flushes == c.flushes.Load() && c.clock() < held.expires {
			return held.data[held.questionEnd:], held.negative
		}
	}
	return nil, false
}

// Ticket records the state of a key just before a read is sent, so that Keep can tell whether the reply may be stale.
type Ticket struct {
	copies *Copies
	hash   uint64
	drops  uint32
	issued time.Duration // before Redis saw the read
	held   replyCopy
}

// Ticket returns nil if the reply is not worth keeping, or if a change to it would go unnoticed.
func (c *Copies) Ticket(identity *upstream.Identity, key, request []byte) *Ticket {
	hash := maphash.Bytes(seed, key)
	if fingerprint := uint32(hash >> 32); c.seen[hash%seenSlots].Swap(fingerprint) != fingerprint && c.scarce.Load() {
		return nil
	}
	// flushes is read before tracks. The tracker flushes after it stops tracking, so in this order a stop always cancels the
	// ticket.
	flushes := c.flushes.Load()
	if !c.tracks(key) {
		return nil
	}
	asked, ofValue := question(key, request)
	return &Ticket{
		copies: c, hash: hash, drops: c.drops[hash%dropCounters].Load(), issued: c.clock(),
		held: replyCopy{identity: identity, data: bytes.Clone(asked), questionEnd: len(asked), ofValue: ofValue, flushes: flushes},
	}
}

// Keep stores the reply, unless its key has been dropped since the ticket was issued. life also counts from that moment.
func (t *Ticket) Keep(reply []byte, negative bool, life time.Duration) {
	c, held := t.copies, t.held
	if len(held.data)+len(reply) > c.largest {
		return
	}
	held.data, held.negative, held.expires = slices.Concat(held.data, reply), negative, t.issued+life
	now := c.clock()
	c.byKey.Compute(t.hash, func(old []*replyCopy, _ bool) ([]*replyCopy, otter.ComputeOp) {
		// Drop raises the counter before it removes the key. So a concurrent Drop either fails this check or removes this copy.
		if c.drops[t.hash%dropCounters].Load() != t.drops || c.flushes.Load() != held.flushes {
			return old, otter.CancelOp
		}
		copies := []*replyCopy{&held}
		for _, other := range old {
			live := other.expires > now && other.flushes == held.flushes
			if live && !other.answers(held.identity, t.held.data, held.ofValue) && len(copies) < maxCopies {
				copies = append(copies, other)
			}
		}
		return copies, otter.WriteOp
	})
}

// Drop forgets a key, for every user and database.
func (c *Copies) Drop(key []byte) {
	hash := maphash.Bytes(seed, key)
	c.drops[hash%dropCounters].Add(1)
	c.byKey.Invalidate(hash)
}

// Flush forgets everything at once. The memory is freed by the next tidy.
func (c *Copies) Flush() { c.flushes.Add(1) }

// tidy frees the memory of flushed copies and updates scarce. One goroutine calls it at each heartbeat.
func (c *Copies) tidy() {
	if flushes := c.flushes.Load(); flushes != c.swept {
		c.swept = flushes
		c.byKey.InvalidateAll()
	}
	c.scarce.Store(c.byKey.WeightedSize() > c.byKey.GetMaximum()/2)
}

// Close stops the tracking, and with it the copies.
func (c *Copies) Close() { c.tracker.tasks.Close() }

// RegisterMetrics reports on the copies that current returns, which may be nil.
func RegisterMetrics(m stats.Metrics, current func() *Copies) {
	gauge := func(name, help string, value func(*Copies) float64) {
		m.Func(name, help, func(emit stats.Emit) {
			if copies := current(); copies != nil {
				emit(value(copies))
			} else {
				emit(0)
			}
		})
	}
	gauge("cacheproxy_local_bytes", "Memory that local copies take, as counted against local_memory.",
		func(c *Copies) float64 { return float64(c.byKey.WeightedSize()) })
	gauge("cacheproxy_local_tracking", "Share of the Redis primaries, from 0 to 1, that report changed keys to this proxy. Keys on the other primaries have no local copies.",
		func(c *Copies) float64 { return c.tracker.share() })
}
