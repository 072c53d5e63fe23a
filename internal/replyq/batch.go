package replyq

import (
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// maxInBatch is the size of the largest command that joins a batch. For a larger command, the cost of a Call of its own is
// negligible.
const maxInBatch = 8 << 10

// Batcher gathers consecutive commands for the shared connection into a batch. Only the dispatcher uses it.
type Batcher struct {
	q         *Queue
	gathering *batch // has no place in the queue yet
}

// batch is consecutive commands whose replies are expected to go to the client unchanged. They take one place in the queue, and
// are sent and answered in one piece. A command that is lost, or whose reply does not pass its filter, is split off into a Call
// of its own.
type batch struct {
	q *Queue

	// These are fixed before it is sent.
	upstream.Batch
	filtered []filteredCommand
	notes    []byte // copies of the requests in filtered, for their filters
	writes   bool   // some command does more than read

	// Only its receiving methods change these, under Queue.Mutex.
	place       *Call // where the remaining replies go
	nextCommand int   // indexes the first command that is unanswered
	nextFilter  int   // indexes the first of filtered whose command is unanswered
}

// filteredCommand is a command in a batch whose reply a feature wants to see.
type filteredCommand struct {
	filter   feature.ReplyFilter
	index    int32 // in the batch
	from, to int32 // in notes
	keyRead        // Queue.Mutex guards it
}

var batches = sync.Pool{New: func() any { return new(batch) }}

// Add makes the current command part of the batch, or reports that it cannot be. On a Cluster, slot is the slot of the
// command's only key. If filter is not nil it sees the reply, and key is as in feature.Request.
func (br *Batcher) Add(slot uint16, filter feature.ReplyFilter, key feature.Key) bool {
	q := br.q
	raw := q.Command.Raw
	if q.muted || q.current != nil || len(raw) > maxInBatch {
		return false
	}
	b := br.gathering
	if b != nil && len(b.Commands) < int(q.window.longestBatch.Load()) && adjoins(b.Raw, raw) {
		b.Raw = b.Raw[:len(b.Raw)+len(raw)]
	} else {
		br.Send()
		b = batches.Get().(*batch)
		b.q, b.Raw, br.gathering = q, raw, b
	}
	if filter != nil {
		from := int32(len(b.notes))
		b.notes = append(b.notes, raw...)
		b.filtered = append(b.filtered, filteredCommand{filter, int32(len(b.Commands)), from, int32(len(b.notes)), keyRead{key: key}})
	}
	b.writes = b.writes || !q.Command.Spec.OnlyReads()
	b.Commands = append(b.Commands, upstream.BatchCommand{End: int32(len(b.Raw)), Slot: slot})
	return true
}

// adjoins reports whether b starts where a ends, in one buffer.
func adjoins(a, b []byte) bool { return cap(a)-len(a) >= len(b) && &a[:len(a)+1][len(a)] == &b[0] }

// Send queues and sends the batch that is being gathered, if any. The Queue calls it before it handles any other command. The
// dispatcher must call it before the read buffer is reused, since a batch points into that buffer.
func (br *Batcher) Send() {
	if br.gathering != nil {
		br.send()
	}
}

func (br *Batcher) send() {
	q, b := br.q, br.gathering
	commands, n := b.Batch, len(b.Commands)
	br.gathering, b.Raw = nil, nil

	q.Mutex.Lock()
	q.awaitWindowLocked()
	q.awaitPlaceLocked()
	call := q.enqueueLocked(false)
	call.batch, call.flags, call.size, call.awaiting, b.place = b, command.Shared, len(commands.Raw), true, call
	call.others, call.origin = n-1, origin{pipeline: q.pipeline, onlyReads: !b.writes}
	q.list.commands += call.others
	q.list.lastOrder += uint64(call.others)
	q.window.inflight += n
	q.window.inflightBytes += call.size
	q.Keys.reading += len(b.filtered)
	q.Mutex.Unlock()

	q.Route.SendBatch(commands, b)
}

// Receive implements upstream.Receiver.
func (b *batch) Receive(reply []byte) upstream.Flusher { return b.ReceiveSeveral([][]byte{reply}) }

// Fail implements upstream.Receiver.
func (b *batch) Fail(err error) upstream.Flusher { return b.split().Fail(err) }

// ReceiveSeveral implements upstream.BulkReceiver.
func (b *batch) ReceiveSeveral(replies [][]byte) upstream.Flusher {
	q := b.q // After its last reply the batch is recycled, and b.q is no longer valid.
	for len(replies) > 0 {
		n, filtered := b.passing(replies)
		if n > 0 && b.pass(replies[:n], filtered) {
			return nil
		}
		if n == len(replies) {
			break
		}
		b.split().Receive(replies[n])
		replies = replies[n+1:]
	}
	return q
}

// passing returns how many of the next replies go to the client as they are, and how many of those have a filter.
func (b *batch) passing(replies [][]byte) (n, filtered int) {
	for i := b.nextFilter; i < len(b.filtered); i++ {
		f := &b.filtered[i]
		at := int(f.index) - b.nextCommand
		if at >= len(replies) {
			break
		}
		if !f.filter.Passes(b.q.ClientID, b.notes[f.from:f.to], replies[at]) {
			return at, filtered
		}
		filtered++
	}
	return len(replies), filtered
}

// pass gives the client the next replies. If nothing else is left in the queue, it also writes them, and reports true.
func (b *batch) pass(replies [][]byte, filtered int) (flushed bool) {
	q, call := b.q, b.place
	q.Mutex.Lock()
	largest := 0
	for _, reply := range replies {
		largest = max(largest, len(reply))
		q.giveLocked(call, reply)
	}
	if call == q.list.head {
		q.outPipeline = call.pipeline
	} else {
		q.Keys.parkedLocked(call)
	}
	q.Pushes.behind = call
	q.Keys.reading -= filtered
	q.window.inflight -= len(replies)
	q.window.resize(len(replies), largest)

	b.nextFilter += filtered
	b.nextCommand += len(replies)
	if b.nextCommand == len(b.Commands) {
		q.window.inflightBytes -= call.size
		call.batch, call.awaiting, call.finished = nil, false, true
		b.recycle()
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

// split returns a Call for the next command alone. That Call takes over the batch's place in the queue, with the replies parked
// there. The rest of the batch gets a new place behind it.
func (b *batch) split() *Call {
	q, call := b.q, b.place
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	call.batch, call.left = nil, 1
	if b.nextFilter < len(b.filtered) && int(b.filtered[b.nextFilter].index) == b.nextCommand {
		f := &b.filtered[b.nextFilter]
		call.hook, call.keyRead, call.note = f.filter, f.keyRead, append(call.note, b.notes[f.from:f.to]...)
		b.nextFilter++
	}
	b.nextCommand++
	behind := len(b.Commands) - b.nextCommand
	call.others -= behind
	call.order += uint64(call.others)
	if behind == 0 {
		b.recycle()
		return call
	}

	rest := q.list.insertAfter(call, q)
	rest.identity, rest.flags, rest.origin = call.identity, call.flags, call.origin
	rest.awaiting, rest.batch, rest.others, rest.order = true, b, behind-1, call.order+1
	rest.size, call.size, b.place = call.size, 0, rest
	return call
}

// Charge implements upstream.BatchReceiver.
func (b *batch) Charge(bytes int) (_ upstream.Flusher, wanted bool) {
	q := b.q
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	q.account.parked += bytes
	return q, q.phase.Load() != killed
}

func (b *batch) recycle() {
	clear(b.filtered)
	*b = batch{Batch: upstream.Batch{Commands: b.Commands[:0]}, filtered: b.filtered[:0], notes: b.notes[:0]}
	if cap(b.notes) > maxInBatch {
		b.notes = nil
	}
	batches.Put(b)
}
