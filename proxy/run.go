package proxy

import (
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// maxInRun is the size of the largest command that joins a run. Beside a larger one, a call of its own costs nothing.
const maxInRun = 8 << 10

// run is commands in a row on a shared connection whose replies are expected to
// go to the client as they are. They take one place in the queue, and are sent
// and answered in one piece. One whose reply does not pass becomes a call of its own.
type run struct {
	client *client

	// These are fixed before it is sent.
	upstream.Run
	screens []screened
	notes   []byte
	writes  bool // some command does more than read

	// Only its receiving methods change these, under client.mu.
	place    *call // of the replies to come
	next     int   // the first command that is unanswered
	screened int   // the first of screens that is
}

// screened is a command in a run whose reply a feature wants to see.
type screened struct {
	screen   feature.Screen
	index    int32 // in the run
	from, to int32 // in notes
	claim          // client.mu guards it
}

var runs = sync.Pool{New: func() any { return new(run) }}

// RelayScreened implements feature.Client.
func (c *client) RelayScreened(cmd *feature.Command, screen feature.Screen, key feature.Key) {
	raw := cmd.Raw
	r := c.joinRun(cmd)
	if r == nil {
		c.Relay(feature.Request{Raw: raw, Hook: screen, Note: raw, Key: key})
		return
	}
	from := int32(len(r.notes))
	r.notes = append(r.notes, raw...)
	r.screens = append(r.screens, screened{screen, int32(len(r.Commands) - 1), from, int32(len(r.notes)), claim{key: key}})
}

// joinRun adds the current command to the run that is being gathered. It returns nil if the command cannot be in one.
func (c *client) joinRun(cmd *feature.Command) *run {
	raw := cmd.Raw
	if c.private != nil || c.muted || c.current != nil || !cmd.Spec.Is(command.Shared) || len(raw) > maxInRun || c.isWide(cmd) {
		return nil
	}
	var slot uint16
	if c.proxy.redis.Clustered() {
		keys := 0
		for at := range cmd.Spec.Keys(cmd.Args) {
			if keys++; keys > 1 {
				return nil
			}
			slot = uint16(command.Slot(cmd.Args[at]))
		}
		if keys == 0 {
			return nil
		}
	}

	r := c.gathering
	if r != nil && len(r.Commands) < int(c.longestRun.Load()) && adjoins(r.Raw, raw) {
		r.Raw = r.Raw[:len(r.Raw)+len(raw)]
	} else {
		c.sendRun()
		r = runs.Get().(*run)
		r.client, r.Raw, c.gathering = c, raw, r
	}
	r.writes = r.writes || !cmd.Spec.OnlyReads()
	r.Commands = append(r.Commands, upstream.RunCommand{End: int32(len(r.Raw)), Slot: slot})
	return r
}

// adjoins reports whether b starts where a ends, in one buffer.
func adjoins(a, b []byte) bool { return cap(a)-len(a) >= len(b) && &a[:len(a)+1][len(a)] == &b[0] }

// sendRun ends the run that is being gathered, if any. It comes before whatever
// else the dispatcher does with the queue, and before the run's bytes are let go.
func (c *client) sendRun() {
	r := c.gathering
	if r == nil {
		return
	}
	c.gathering = nil
	commands, n := r.Run, len(r.Commands)
	r.Raw = nil

	c.mu.Lock()
	c.awaitWindowLocked()
	c.awaitPlaceLocked()
	k := c.enqueueLocked(false)
	k.run, k.flags, k.size, k.awaiting, r.place = r, command.Shared, len(commands.Raw), true, k
	k.others, k.onlyReads = n-1, !r.writes
	c.queued += k.others
	c.lastOrder += uint64(k.others)
	c.inflight += n
	c.inflightBytes += k.size
	c.keyed += len(r.screens)
	c.mu.Unlock()

	c.useShared().SendRun(commands, r)
}

// Receive implements upstream.Receiver.
func (r *run) Receive(reply []byte) upstream.Flusher { return r.ReceiveSeveral([][]byte{reply}) }

// Fail implements upstream.Receiver.
func (r *run) Fail(err error) upstream.Flusher { return r.split().Fail(err) }

// ReceiveSeveral implements upstream.BulkReceiver.
func (r *run) ReceiveSeveral(replies [][]byte) upstream.Flusher {
	c := r.client // The run is in use again once it has its last reply.
	for len(replies) > 0 {
		n, screens := r.passing(replies)
		if n > 0 && r.pass(replies[:n], screens) {
			return nil
		}
		if n == len(replies) {
			break
		}
		r.split().Receive(replies[n])
		replies = replies[n+1:]
	}
	return c
}

// passing returns how many of the next replies go to the client as they are, and how many of those were screened.
func (r *run) passing(replies [][]byte) (n, screens int) {
	for i := r.screened; i < len(r.screens); i++ {
		s := &r.screens[i]
		at := int(s.index) - r.next
		if at >= len(replies) {
			break
		}
		if !s.screen.Passes(r.client.seat, r.notes[s.from:s.to], replies[at]) {
			return at, screens
		}
		screens++
	}
	return len(replies), screens
}

// pass gives the client the next replies. If they are all that it awaits, it writes them, and reports true.
func (r *run) pass(replies [][]byte, screens int) (flushed bool) {
	c, k := r.client, r.place
	c.mu.Lock()
	largest := 0
	for _, reply := range replies {
		largest = max(largest, len(reply))
		c.giveLocked(k, reply)
	}
	if k == c.head {
		c.outBatch = k.batch
	} else {
		c.noteParkedLocked(k)
	}
	c.answered = k
	c.inflight -= len(replies)
	c.keyed -= screens
	c.resizeWindowLocked(len(replies), largest)

	r.screened += screens
	if r.next += len(replies); r.next == len(r.Commands) {
		c.inflightBytes -= k.size
		k.run, k.awaiting, k.finished = nil, false, true
		r.recycle()
		c.advanceLocked()
	}
	if c.head != nil {
		c.mu.Unlock()
		return false
	}
	// Now, while the bytes are still in the processor's cache, and so that the client can start on them.
	c.flushAndUnlock()
	return true
}

// split returns a call for the next command alone. It takes over the run's
// place, with the replies that wait there, and the rest of the run gets one behind it.
func (r *run) split() *call {
	c, k := r.client, r.place
	c.mu.Lock()
	defer c.mu.Unlock()
	k.run, k.left = nil, 1
	if r.screened < len(r.screens) && int(r.screens[r.screened].index) == r.next {
		s := &r.screens[r.screened]
		k.hook, k.claim, k.note = s.screen, s.claim, append(k.note, r.notes[s.from:s.to]...)
		r.screened++
	}
	r.next++
	behind := len(r.Commands) - r.next
	k.others -= behind
	if k.order += uint64(k.others); behind == 0 {
		r.recycle()
		return k
	}

	rest := c.newCallLocked()
	rest.identity, rest.flags, rest.awaiting, rest.run, rest.others = k.identity, k.flags, true, r, behind-1
	rest.order, rest.batch, rest.onlyReads = k.order+1, k.batch, k.onlyReads
	rest.size, k.size = k.size, 0
	if rest.next, k.next, r.place = k.next, rest, rest; c.tail == k {
		c.tail = rest
	}
	return k
}

// Charge implements upstream.RunReceiver.
func (r *run) Charge(bytes int) (_ upstream.Flusher, wanted bool) {
	c := r.client
	c.mu.Lock()
	defer c.mu.Unlock()
	c.parked += bytes
	return c, !c.killed
}

func (r *run) recycle() {
	clear(r.screens)
	*r = run{Run: upstream.Run{Commands: r.Commands[:0]}, screens: r.screens[:0], notes: r.notes[:0]}
	if cap(r.notes) > maxInRun {
		r.notes = nil
	}
	runs.Put(r)
}
