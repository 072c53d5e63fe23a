package cluster

import (
	"bytes"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

const (
	// roomPerReply is what a clusterBatch has ready for each reply that comes ahead of its turn. More is charged to the receiver.
	roomPerReply = 256
	// A finished clusterBatch is used again unless its commands took more than keptBatch.
	keptBatch = 64 << 10
)

var errUnwanted = resp.Errorf("the client has been disconnected")

// clusterBatch is a Batch in flight on a Cluster. Each node gets its share in one piece,
// and the replies are put back in order. A command that is redirected becomes a request.
type clusterBatch struct {
	router      *router
	to          upstream.BatchReceiver
	raw         []byte
	commands    []upstream.BatchCommand
	nodeBatches []nodeBatch

	// mu is held while the receiver is called, so that the nodes' readers take turns at it.
	mu      sync.Mutex
	replies [][]byte // nil until answered
	next    int      // the first that the receiver has not had
	left    int      // unanswered
	room    []byte
	charged int
	err     error
}

// nodeBatch is the share of a clusterBatch's commands that one node answers.
type nodeBatch struct {
	clusterBatch *clusterBatch
	owner        uint16 // index in slotMap.primaries
	node         string // empty if a request is following the redirections
	count, next  uint8
	indexes      [upstream.MaxBatch]uint8
}

var clusterBatches = sync.Pool{New: func() any { return new(clusterBatch) }}

// SendBatch implements upstream.Shared.
func (rt *router) SendBatch(batch upstream.Batch, to upstream.BatchReceiver) {
	rt.takeUpSlots()
	rt.admitBatch(batch)
	f := rt.newBatch(batch, to)
	// Once the last nodeBatch is sent, the clusterBatch may be done and in use again.
	for i := range f.nodeBatches {
		g, raw := &f.nodeBatches[i], rt.share[:0]
		for _, at := range g.indexes[:g.count] {
			raw = append(raw, f.command(at)...)
		}
		if cap(raw) <= keptShare {
			rt.share = raw
		}
		l := rt.routeOf(g.owner)
		l.Send(raw, int(g.count), g)
		rt.owe(l)
	}
}

func (rt *router) newBatch(batch upstream.Batch, to upstream.BatchReceiver) *clusterBatch {
	f, n := clusterBatches.Get().(*clusterBatch), len(batch.Commands)
	*f = clusterBatch{
		router: rt, to: to, raw: append(f.raw[:0], batch.Raw...), commands: append(f.commands[:0], batch.Commands...), nodeBatches: f.nodeBatches[:0],
		replies: slices.Grow(f.replies[:0], n)[:n], left: n, room: slices.Grow(f.room[:0], (n-1)*roomPerReply),
	}
	for i, c := range batch.Commands {
		g := f.nodeBatchFor(rt.slots.owner[c.Slot])
		g.indexes[g.count] = uint8(i)
		g.count++
	}
	return f
}

func (f *clusterBatch) nodeBatchFor(owner uint16) *nodeBatch {
	for i := range f.nodeBatches {
		if f.nodeBatches[i].owner == owner {
			return &f.nodeBatches[i]
		}
	}
	f.nodeBatches = append(f.nodeBatches, nodeBatch{clusterBatch: f, owner: owner, node: f.router.slots.primaries[owner]})
	return &f.nodeBatches[len(f.nodeBatches)-1]
}

func (f *clusterBatch) command(at uint8) []byte {
	if at == 0 {
		return f.raw[:f.commands[0].End]
	}
	return f.raw[f.commands[at-1].End:f.commands[at].End]
}

// Receive implements upstream.Receiver.
func (g *nodeBatch) Receive(reply []byte) upstream.Flusher { return g.ReceiveSeveral([][]byte{reply}) }

// Fail implements upstream.Receiver.
func (g *nodeBatch) Fail(err error) upstream.Flusher {
	g.clusterBatch.mu.Lock()
	g.clusterBatch.err = err
	g.clusterBatch.mu.Unlock()
	return g.Receive(resp.Error(err))
}

// ReceiveSeveral implements upstream.BulkReceiver.
func (g *nodeBatch) ReceiveSeveral(replies [][]byte) upstream.Flusher {
	for g.node != "" {
		at := slices.IndexFunc(replies, isRedirect)
		if at < 0 {
			break
		}
		upstream.Flush(g.store(replies[:at]))
		last, redirect := at+1 == len(replies), replies[at]
		if upstream.Flush(g.handOff().Receive(redirect)); last {
			return nil
		}
		replies = replies[at+1:]
	}
	return g.store(replies)
}

// handOff turns the nodeBatch's next command into a request that awaits the node's reply.
func (g *nodeBatch) handOff() *request {
	f, at := g.clusterBatch, g.indexes[g.next]
	g.next++
	f.router.enter()
	return &request{
		router: f.router, to: &nodeBatch{clusterBatch: f, count: 1, indexes: [upstream.MaxBatch]uint8{at}},
		raw: bytes.Clone(f.command(at)), replies: 1, left: 1, slot: int(f.commands[at].Slot), node: g.node,
	}
}

// store takes the replies to the nodeBatch's next commands. The receiver gets them all at once, unless they are large.
func (g *nodeBatch) store(replies [][]byte) (flusher upstream.Flusher) {
	f, indexes, size := g.clusterBatch, g.indexes[g.next:][:len(replies)], 0
	g.next += uint8(len(replies))
	f.mu.Lock()
	for i, at := range indexes {
		f.replies[at] = replies[i]
		size += len(replies[i])
	}
	switch f.left -= len(replies); {
	case f.left == 0:
		f.router.leave()
		flusher = f.deliverLocked()
		f.mu.Unlock()
		f.recycle()
		return flusher
	case len(f.room)+size <= cap(f.room):
		for _, at := range indexes {
			f.room = append(f.room, f.replies[at]...)
			f.replies[at] = f.room[len(f.room)-len(f.replies[at]):]
		}
	default:
		f.deliverLocked()
		flusher = f.keepLocked(indexes)
	}
	f.mu.Unlock()
	return flusher
}

// deliverLocked passes on the replies whose turn has come.
func (f *clusterBatch) deliverLocked() (flusher upstream.Flusher) {
	if f.charged > 0 {
		f.to.Charge(-f.charged)
		f.charged = 0
	}
	ready := f.replies[f.next:]
	if gap := slices.IndexFunc(ready, func(reply []byte) bool { return reply == nil }); gap >= 0 {
		ready = ready[:gap]
	}
	f.next += len(ready)
	defer clear(ready)
	if f.err == nil && len(ready) > 0 {
		return f.to.ReceiveSeveral(ready)
	}
	for _, reply := range ready {
		flusher = receiveOrFail(f.to, reply, f.err)
	}
	return flusher
}

// keepLocked copies those of the replies at indexes that must still wait, and charges the receiver for all that do.
func (f *clusterBatch) keepLocked(indexes []uint8) upstream.Flusher {
	for _, reply := range f.replies[f.next:] {
		f.charged += len(reply)
	}
	flusher, wanted := f.to.Charge(f.charged)
	for _, at := range indexes {
		switch {
		case int(at) < f.next:
		case wanted:
			f.replies[at] = bytes.Clone(f.replies[at])
		default:
			f.replies[at] = errUnwanted
		}
	}
	return flusher
}

func (f *clusterBatch) recycle() {
	if cap(f.raw) <= keptBatch {
		f.router, f.to = nil, nil
		clusterBatches.Put(f)
	}
}
