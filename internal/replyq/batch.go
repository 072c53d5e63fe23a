package replyq

import (
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// maxInBatch is the size of the largest command that joins a batch. Beside a larger one, a Call of its own costs nothing.
const maxInBatch = 8 << 10

// Batcher gathers consecutive commands for the shared connection into a batch. Only the dispatcher uses it.
type Batcher struct {
	q         *Queue
	gathering *batch // has no place in the queue yet
}

// batch is commands whose replies are expected to go to the client as they are. They take one place in
// the queue, and are sent and answered in one piece. One whose reply does not pass its filter becomes a Call of its own.
type batch struct {
	q *Queue

	// These are fixed before it is sent.
	upstream.Batch
	filtered []filteredCommand
	notes    []byte // the requests of filtered
	writes   bool   // some command does more than read

	// Only its receiving methods change these, under Queue.Mutex.
	place       *Call // of the replies to come
	nextCommand int   // indexes the first command that is unanswered
	nextFilter  int   // indexes the first of filtered whose command is unanswered
}

// filteredCommand is a command in a batch whose reply a feature wants to see.
type filteredCommand struct {
	filter   feature.Screen
	index    int32 // in the batch
	from, to int32 // in notes
	keyRead        // Queue.Mutex guards it
}

var batches = sync.Pool{New: func() any { return new(batch) }}

// Add makes the current command part of the batch, or reports that it cannot be. slot is that of its one key, on a Cluster.
// If filter is not nil it sees the reply, and key is as in feature.Request.
func (b *Batcher) Add(slot uint16, filter feature.Screen, key feature.Key) bool {
	q := b.q
	raw := q.Command.Raw
	if q.muted || q.current != nil || len(raw) > maxInBatch {
		return false
	}
	g := b.gathering
	if g != nil && len(g.Commands) < int(q.window.longestBatch.Load()) && adjoins(g.Raw, raw) {
		g.Raw = g.Raw[:len(g.Raw)+len(raw)]
	} else {
		b.Send()
		g = batches.Get().(*batch)
		g.q, g.Raw, b.gathering = q, raw, g
	}
	if filter != nil {
		from := int32(len(g.notes))
		g.notes = append(g.notes, raw...)
		g.filtered = append(g.filtered, filteredCommand{filter, int32(len(g.Commands)), from, int32(len(g.notes)), keyRead{key: key}})
	}
	g.writes = g.writes || !q.Command.Spec.OnlyReads()
	g.Commands = append(g.Commands, upstream.BatchCommand{End: int32(len(g.Raw)), Slot: slot})
	return true
}

// adjoins reports whether b starts where a ends, in one buffer.
func adjoins(a, b []byte) bool { return cap(a)-len(a) >= len(b) && &a[:len(a)+1][len(a)] == &b[0] }

// Send ends the batch that is being gathered, if any. The Queue does so before it
// handles any other command. The dispatcher must do so before it lets go of the commands' bytes.
func (b *Batcher) Send() {
	if b.gathering != nil {
		b.send()
	}
}

func (b *Batcher) send() {
	q, g := b.q, b.gathering
	commands, n := g.Batch, len(g.Commands)
	b.gathering, g.Raw = nil, nil

	q.Mutex.Lock()
	q.awaitWindowLocked()
	q.awaitPlaceLocked()
	k := q.enqueueLocked(false)
	k.batch, k.flags, k.size, k.awaiting, g.place = g, command.Shared, len(commands.Raw), true, k
	k.others, k.onlyReads = n-1, !g.writes
	q.list.commands += k.others
	q.list.lastOrder += uint64(k.others)
	q.window.inflight += n
	q.window.inflightBytes += k.size
	q.Keys.reading += len(g.filtered)
	q.Mutex.Unlock()

	q.Route.SendBatch(commands, g)
}

// Receive implements upstream.Receiver.
func (g *batch) Receive(reply []byte) upstream.Flusher { return g.ReceiveSeveral([][]byte{reply}) }

// Fail implements upstream.Receiver.
func (g *batch) Fail(err error) upstream.Flusher { return g.split().Fail(err) }

// ReceiveSeveral implements upstream.BulkReceiver.
func (g *batch) ReceiveSeveral(replies [][]byte) upstream.Flusher {
	q := g.q // The batch is in use again once it has its last reply.
	for len(replies) > 0 {
		n, filtered := g.passing(replies)
		if n > 0 && g.pass(replies[:n], filtered) {
			return nil
		}
		if n == len(replies) {
			break
		}
		g.split().Receive(replies[n])
		replies = replies[n+1:]
	}
	return q
}

// passing returns how many of the next replies go to the client as they are, and how many of those have a filter.
func (g *batch) passing(replies [][]byte) (n, filtered int) {
	for i := g.nextFilter; i < len(g.filtered); i++ {
		f := &g.filtered[i]
		at := int(f.index) - g.nextCommand
		if at >= len(replies) {
			break
		}
		if !f.filter.Passes(g.q.ClientID, g.notes[f.from:f.to], replies[at]) {
			return at, filtered
		}
		filtered++
	}
	return len(replies), filtered
}

// pass gives the client the next replies. If they are all that it awaits, it writes them, and reports true.
func (g *batch) pass(replies [][]byte, filtered int) (flushed bool) {
	q, k := g.q, g.place
	q.Mutex.Lock()
	largest := 0
	for _, reply := range replies {
		largest = max(largest, len(reply))
		q.giveLocked(k, reply)
	}
	if k == q.list.head {
		q.outPipeline = k.pipeline
	} else {
		q.Keys.parkedLocked(k)
	}
	q.Pushes.behind = k
	q.Keys.reading -= filtered
	q.window.inflight -= len(replies)
	q.window.resize(len(replies), largest)

	g.nextFilter += filtered
	g.nextCommand += len(replies)
	if g.nextCommand == len(g.Commands) {
		q.window.inflightBytes -= k.size
		k.batch, k.awaiting, k.finished = nil, false, true
		g.recycle()
		q.advanceLocked()
	}
	if q.list.head != nil {
		q.Mutex.Unlock()
		return false
	}
	// Writing now finds the bytes in the processor's cache, and lets the client start on them.
	q.flushAndUnlock()
	return true
}

// split returns a Call for the next command alone. It takes over the batch's
// place, with the replies that wait there, and the rest of the batch gets one behind it.
func (g *batch) split() *Call {
	q, k := g.q, g.place
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	k.batch, k.left = nil, 1
	if g.nextFilter < len(g.filtered) && int(g.filtered[g.nextFilter].index) == g.nextCommand {
		f := &g.filtered[g.nextFilter]
		k.hook, k.keyRead, k.note = f.filter, f.keyRead, append(k.note, g.notes[f.from:f.to]...)
		g.nextFilter++
	}
	g.nextCommand++
	behind := len(g.Commands) - g.nextCommand
	k.others -= behind
	k.order += uint64(k.others)
	if behind == 0 {
		g.recycle()
		return k
	}

	rest := q.list.insertAfter(k, q)
	rest.identity, rest.flags, rest.onlyReads, rest.pipeline = k.identity, k.flags, k.onlyReads, k.pipeline
	rest.awaiting, rest.batch, rest.others, rest.order = true, g, behind-1, k.order+1
	rest.size, k.size, g.place = k.size, 0, rest
	return k
}

// Charge implements upstream.BatchReceiver.
func (g *batch) Charge(bytes int) (_ upstream.Flusher, wanted bool) {
	q := g.q
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	q.account.parked += bytes
	return q, q.phase.Load() != killed
}

func (g *batch) recycle() {
	clear(g.filtered)
	*g = batch{Batch: upstream.Batch{Commands: g.Commands[:0]}, filtered: g.filtered[:0], notes: g.notes[:0]}
	if cap(g.notes) > maxInBatch {
		g.notes = nil
	}
	batches.Put(g)
}
