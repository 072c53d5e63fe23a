package upstream

import (
	"bytes"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

const (
	// roomPerReply is what a fan has ready for each reply that comes ahead of its turn. More is charged to the receiver.
	roomPerReply = 256
	// A finished fan is used again unless its commands took more than keptRun.
	keptRun = 64 << 10
)

var errUnwanted = resp.Errorf("the client has been disconnected")

// fan is a Run in flight on a Cluster. Each node gets its share in one piece,
// and the replies are put back in order. A command that is redirected becomes an op.
type fan struct {
	router   *router
	to       RunReceiver
	raw      []byte
	commands []RunCommand
	legs     []leg

	// mu is held while the receiver is called, so that the nodes' readers take turns at it.
	mu      sync.Mutex
	replies [][]byte // nil until answered
	next    int      // the first that the receiver has not had
	left    int      // unanswered
	room    []byte
	charged int
	err     error
}

// leg is the share of a fan's commands that one node answers.
type leg struct {
	fan         *fan
	owner       uint16 // index in slotMap.primaries
	node        string // empty if an op is following the redirections
	count, next uint8
	indexes     [MaxRun]uint8
}

var fans = sync.Pool{New: func() any { return new(fan) }}

// SendRun implements Shared.
func (rt *router) SendRun(run Run, to RunReceiver) {
	rt.takeUpSlots()
	rt.admitRun(run)
	f := rt.newFan(run, to)
	// Once the last leg is sent, the fan may be done and in use again.
	for i := range f.legs {
		g, raw := &f.legs[i], rt.share[:0]
		for _, at := range g.indexes[:g.count] {
			raw = append(raw, f.command(at)...)
		}
		if cap(raw) <= keptShare {
			rt.share = raw
		}
		l := rt.laneOf(g.owner)
		l.Send(raw, int(g.count), g)
		rt.owe(l)
	}
}

func (rt *router) newFan(run Run, to RunReceiver) *fan {
	f, n := fans.Get().(*fan), len(run.Commands)
	*f = fan{
		router: rt, to: to, raw: append(f.raw[:0], run.Raw...), commands: append(f.commands[:0], run.Commands...), legs: f.legs[:0],
		replies: slices.Grow(f.replies[:0], n)[:n], left: n, room: slices.Grow(f.room[:0], (n-1)*roomPerReply),
	}
	for i, c := range run.Commands {
		g := f.legTo(rt.slots.owner[c.Slot])
		g.indexes[g.count] = uint8(i)
		g.count++
	}
	return f
}

func (f *fan) legTo(owner uint16) *leg {
	for i := range f.legs {
		if f.legs[i].owner == owner {
			return &f.legs[i]
		}
	}
	f.legs = append(f.legs, leg{fan: f, owner: owner, node: f.router.slots.primaries[owner]})
	return &f.legs[len(f.legs)-1]
}

func (f *fan) command(at uint8) []byte {
	if at == 0 {
		return f.raw[:f.commands[0].End]
	}
	return f.raw[f.commands[at-1].End:f.commands[at].End]
}

// Receive implements Receiver.
func (g *leg) Receive(reply []byte) Flusher { return g.ReceiveSeveral([][]byte{reply}) }

// Fail implements Receiver.
func (g *leg) Fail(err error) Flusher {
	g.fan.mu.Lock()
	g.fan.err = err
	g.fan.mu.Unlock()
	return g.Receive(resp.Error(err))
}

// ReceiveSeveral implements BulkReceiver.
func (g *leg) ReceiveSeveral(replies [][]byte) Flusher {
	for g.node != "" {
		at := slices.IndexFunc(replies, isRedirect)
		if at < 0 {
			break
		}
		flush(g.store(replies[:at]))
		last, redirect := at+1 == len(replies), replies[at]
		if flush(g.handOff().Receive(redirect)); last {
			return nil
		}
		replies = replies[at+1:]
	}
	return g.store(replies)
}

// handOff turns the leg's next command into an op that awaits the node's reply.
func (g *leg) handOff() *op {
	f, at := g.fan, g.indexes[g.next]
	g.next++
	f.router.enter()
	return &op{
		router: f.router, to: &leg{fan: f, count: 1, indexes: [MaxRun]uint8{at}},
		raw: bytes.Clone(f.command(at)), replies: 1, left: 1, slot: int(f.commands[at].Slot), node: g.node,
	}
}

// store takes the replies to the leg's next commands. The receiver gets them all at once, unless they are large.
func (g *leg) store(replies [][]byte) (flusher Flusher) {
	f, indexes, size := g.fan, g.indexes[g.next:][:len(replies)], 0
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
func (f *fan) deliverLocked() (flusher Flusher) {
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
func (f *fan) keepLocked(indexes []uint8) Flusher {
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

func (f *fan) recycle() {
	if cap(f.raw) <= keptRun {
		f.router, f.to = nil, nil
		fans.Put(f)
	}
}
