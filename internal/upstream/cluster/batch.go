package cluster

import (
	"bytes"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

const (
	// A reply that comes before an earlier command's must be kept. A clusterBatch has roomPerReply bytes ready for each,
	// and charges any more to the client's memory limit.
	roomPerReply = 256
	// A finished clusterBatch returns to the pool unless its commands took more than keptBatch bytes.
	keptBatch = 64 << 10
)

var errUnwanted = resp.Errorf("the client has been disconnected")

// clusterBatch is a Batch in flight on a Cluster. Each node gets its share of the commands in one piece, and the replies are
// put back in order. A command that is redirected is split off as a request.
type clusterBatch struct {
	router      *router
	to          upstream.BatchReceiver
	raw         []byte
	commands    []upstream.BatchCommand
	nodeBatches []nodeBatch

	// mu is held while the receiver is called, so that only one node's reader calls it at a time. It is therefore taken before
	// replyq.Queue.Mutex.
	mu      sync.Mutex
	replies [][]byte // nil until answered
	next    int      // the index of the first reply that has not been passed on
	left    int      // commands that are unanswered
	room    []byte   // holds the small replies that wait their turn
	charged int      // bytes of waiting replies that the receiver has been charged
	err     error    // the latest failure of a connection
}

// nodeBatch is the share of a clusterBatch's commands that one node answers.
type nodeBatch struct {
	clusterBatch *clusterBatch
	owner        uint16 // index in slotMap.primaries
	node         string // empty if its one command has been split off as a request
	count, next  uint8
	indexes      [upstream.MaxBatch]uint8
}

var clusterBatches = sync.Pool{New: func() any { return new(clusterBatch) }}

// SendBatch implements upstream.Shared.
func (rt *router) SendBatch(batch upstream.Batch, to upstream.BatchReceiver) {
	rt.takeUpSlots()
	rt.admitBatch(batch)
	b := rt.newBatch(batch, to)
	// Once the last share is sent, its replies may finish b and return it to the pool, so b must not be used after that.
	for i := range b.nodeBatches {
		share, raw := &b.nodeBatches[i], rt.share[:0]
		for _, at := range share.indexes[:share.count] {
			raw = append(raw, b.command(at)...)
		}
		if cap(raw) <= keptShare {
			rt.share = raw
		}
		route := rt.routeOf(share.owner)
		route.Send(raw, int(share.count), share)
		rt.flushLater(route)
	}
}

func (rt *router) newBatch(batch upstream.Batch, to upstream.BatchReceiver) *clusterBatch {
	b, n := clusterBatches.Get().(*clusterBatch), len(batch.Commands)
	*b = clusterBatch{
		router: rt, to: to, raw: append(b.raw[:0], batch.Raw...), commands: append(b.commands[:0], batch.Commands...), nodeBatches: b.nodeBatches[:0],
		replies: slices.Grow(b.replies[:0], n)[:n], left: n, room: slices.Grow(b.room[:0], (n-1)*roomPerReply),
	}
	for i, c := range batch.Commands {
		share := b.nodeBatchFor(rt.slots.owner[c.Slot])
		share.indexes[share.count] = uint8(i)
		share.count++
	}
	return b
}

func (b *clusterBatch) nodeBatchFor(owner uint16) *nodeBatch {
	for i := range b.nodeBatches {
		if b.nodeBatches[i].owner == owner {
			return &b.nodeBatches[i]
		}
	}
	b.nodeBatches = append(b.nodeBatches, nodeBatch{clusterBatch: b, owner: owner, node: b.router.slots.primaries[owner]})
	return &b.nodeBatches[len(b.nodeBatches)-1]
}

func (b *clusterBatch) command(at uint8) []byte {
	if at == 0 {
		return b.raw[:b.commands[0].End]
	}
	return b.raw[b.commands[at-1].End:b.commands[at].End]
}

// Receive implements upstream.Receiver.
func (share *nodeBatch) Receive(reply []byte) upstream.Flusher {
	return share.ReceiveSeveral([][]byte{reply})
}

// Fail implements upstream.Receiver.
func (share *nodeBatch) Fail(err error) upstream.Flusher {
	share.clusterBatch.mu.Lock()
	share.clusterBatch.err = err
	share.clusterBatch.mu.Unlock()
	return share.Receive(resp.Error(err))
}

// ReceiveSeveral implements upstream.BulkReceiver.
func (share *nodeBatch) ReceiveSeveral(replies [][]byte) upstream.Flusher {
	for share.node != "" {
		at := slices.IndexFunc(replies, isRedirect)
		if at < 0 {
			break
		}
		upstream.Flush(share.store(replies[:at]))
		last, redirect := at+1 == len(replies), replies[at]
		if upstream.Flush(share.handOff().Receive(redirect)); last {
			return nil
		}
		replies = replies[at+1:]
	}
	return share.store(replies)
}

// handOff turns the nodeBatch's next command into a request that awaits the node's reply.
func (share *nodeBatch) handOff() *request {
	b, at := share.clusterBatch, share.indexes[share.next]
	share.next++
	b.router.enter()
	return &request{
		router: b.router, to: &nodeBatch{clusterBatch: b, count: 1, indexes: [upstream.MaxBatch]uint8{at}},
		raw: bytes.Clone(b.command(at)), replies: 1, left: 1, slot: int(b.commands[at].Slot), node: share.node,
	}
}

// store takes the replies to the nodeBatch's next commands. They are kept until the whole batch is answered.
// If they do not fit in room, those whose turn has come are passed on at once.
func (share *nodeBatch) store(replies [][]byte) (flusher upstream.Flusher) {
	b, indexes, size := share.clusterBatch, share.indexes[share.next:][:len(replies)], 0
	share.next += uint8(len(replies))
	b.mu.Lock()
	for i, at := range indexes {
		b.replies[at] = replies[i]
		size += len(replies[i])
	}
	switch b.left -= len(replies); {
	case b.left == 0:
		b.router.leave()
		flusher = b.deliverLocked()
		b.mu.Unlock()
		b.recycle()
		return flusher
	case len(b.room)+size <= cap(b.room):
		for _, at := range indexes {
			b.room = append(b.room, b.replies[at]...)
			b.replies[at] = b.room[len(b.room)-len(b.replies[at]):]
		}
	default:
		b.deliverLocked()
		flusher = b.keepLocked(indexes)
	}
	b.mu.Unlock()
	return flusher
}

// deliverLocked passes on the replies whose turn has come.
func (b *clusterBatch) deliverLocked() (flusher upstream.Flusher) {
	if b.charged > 0 {
		b.to.Charge(-b.charged)
		b.charged = 0
	}
	ready := b.replies[b.next:]
	if gap := slices.IndexFunc(ready, func(reply []byte) bool { return reply == nil }); gap >= 0 {
		ready = ready[:gap]
	}
	b.next += len(ready)
	defer clear(ready)
	if b.err == nil && len(ready) > 0 {
		return b.to.ReceiveSeveral(ready)
	}
	for _, reply := range ready {
		flusher = receiveOrFail(b.to, reply, b.err)
	}
	return flusher
}

// keepLocked copies the replies at indexes that must still wait, since the reader will reuse their bytes. It charges the
// receiver for all waiting replies.
func (b *clusterBatch) keepLocked(indexes []uint8) upstream.Flusher {
	for _, reply := range b.replies[b.next:] {
		b.charged += len(reply)
	}
	flusher, wanted := b.to.Charge(b.charged)
	for _, at := range indexes {
		switch {
		case int(at) < b.next:
		case wanted:
			b.replies[at] = bytes.Clone(b.replies[at])
		default:
			b.replies[at] = errUnwanted
		}
	}
	return flusher
}

func (b *clusterBatch) recycle() {
	if cap(b.raw) <= keptBatch {
		b.router, b.to = nil, nil
		clusterBatches.Put(b)
	}
}
