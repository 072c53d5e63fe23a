package upstream

import (
	"bytes"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Shared is one client's way to Redis over connections that others use too.
// Only commands with command.Shared may take it. One goroutine uses it at a time.
// Once a command has failed on a node, all later ones for that node fail too.
type Shared interface {
	// Send queues raw, which holds commands with so many replies, for the next Flush.
	// No other client's command comes between a MULTI and an EXEC in it.
	Send(raw []byte, replies int, r Receiver)
	// SendRun is Send for a Run.
	SendRun(run Run, r RunReceiver)
	// Flush writes what is queued.
	Flush()
	// Release gives it up. No reply may be outstanding.
	Release()
}

// MaxRun is the most commands in a Run.
const MaxRun = 64

// Run is commands in a row, each with one reply and, on a Cluster, exactly one key.
type Run struct {
	Raw      []byte
	Commands []RunCommand
}

// RunCommand is one command of a Run.
type RunCommand struct {
	End  int32  // in Raw
	Slot uint16 // of its key, on a Cluster
}

// RunReceiver takes the replies to a Run.
type RunReceiver interface {
	BulkReceiver
	// Charge adds to the bytes that are kept for it because they came ahead of
	// their turn. Replies that are not wanted any more may be replaced by errors.
	Charge(bytes int) (_ Flusher, wanted bool)
}

// Private is one client's own way to Redis. One goroutine uses it at a time.
type Private interface {
	// Send queues raw, which holds commands with so many replies, for the next Flush.
	Send(raw []byte, replies int, r Receiver)
	// Flush writes what is queued.
	Flush()
	// Become tells it what a handshake that was sent on it has changed.
	Become(Identity, Labels)
	// Ready reports whether Redis has accepted its Identity.
	Ready() bool
	// Dead reports whether it is closed or closing.
	Dead() bool
	// Finish closes the sending side after what is queued. Redis then acts as for a client that has left.
	Finish()
	// Close ends it. Whatever still awaits a reply fails.
	Close()
}

// Owner is the client of a private connection. Its methods must not block.
type Owner interface {
	// Unsolicited takes a frame that answers no command, such as a pub/sub
	// message, and reports whether it was one. With awaited false it must be.
	Unsolicited(frame []byte, awaited bool) (Flusher, bool)
	// Patient reports whether Redis may stay silent past the timeout.
	Patient() bool
	// Backlog returns nil if more frames are welcome, and else a channel that is closed when they may be.
	Backlog() <-chan struct{}
	// Lost is called once the connection is gone, and its outstanding replies have failed.
	Lost()
}

// Shared returns a shared route. Callers with the same seat use the same connections.
func (r *Redis) Shared(identity Identity, seat int) Shared {
	if r.cluster != nil {
		return r.newRouter(func() Identity { return identity }, func(node string) lane { return r.sharedRoute(sharedKey{node, identity, seat % r.lanes}) })
	}
	return r.sharedRoute(sharedKey{"", identity, seat % r.lanes})
}

// Private returns a private route.
func (r *Redis) Private(identity Identity, labels Labels, owner Owner) Private {
	if r.cluster != nil {
		return r.newSession(identity, labels, owner)
	}
	return r.open("", identity, labels, nil, owner)
}

// Open starts a connection to one of Primaries. owner is nil if every frame will be a reply.
func (r *Redis) Open(node string, identity Identity, owner Owner) *Conn {
	return r.open(node, identity, Labels{}, nil, owner)
}

// OpenFor starts a connection with no owner to the primary that holds key.
func (r *Redis) OpenFor(key []byte, identity Identity) *Conn {
	return r.Open(r.PrimaryOf(key), identity, nil)
}

// Do runs commands that may be shared as identity, and returns their replies.
// One that is lost is an error reply. Unlike go-redis, it never sends one twice.
func (r *Redis) Do(identity Identity, commands ...[]byte) [][]byte {
	route := r.Shared(identity, 0)
	defer route.Release()
	replies, _ := roundTrip(route, commands)
	return replies
}

// Do runs commands and returns their replies. If err is not nil, some of them are error replies that say the same.
func (c *Conn) Do(commands ...[]byte) (replies [][]byte, err error) { return roundTrip(c, commands) }

func roundTrip(route sender, commands [][]byte) ([][]byte, error) {
	c := &collector{replies: make([][]byte, 0, len(commands)), done: make(chan struct{})}
	route.Send(bytes.Join(commands, nil), len(commands), c)
	route.Flush()
	<-c.done
	return c.replies, c.err
}

type sender interface {
	Send(raw []byte, replies int, r Receiver)
	Flush()
}

// collector gathers replies for a caller that waits for them.
type collector struct {
	replies [][]byte
	err     error
	done    chan struct{}
}

func (c *collector) Receive(reply []byte) Flusher {
	c.replies = append(c.replies, bytes.Clone(reply))
	if len(c.replies) == cap(c.replies) {
		close(c.done)
	}
	return nil
}

func (c *collector) Fail(err error) Flusher {
	c.err = err
	return c.Receive(resp.Error(err))
}

// discard is the Receiver of replies that nobody needs.
type discard struct{}

func (discard) Receive([]byte) Flusher { return nil }
func (discard) Fail(error) Flusher     { return nil }

// receiveOrFail passes on a reply that was kept, and that may stand for err. Another failure must
// keep its own words, since they say whether the command may have run.
func receiveOrFail(to Receiver, reply []byte, err error) Flusher {
	if err != nil && bytes.Equal(reply, resp.Error(err)) {
		return to.Fail(err)
	}
	return to.Receive(reply)
}

func flush(f Flusher) {
	if f != nil {
		f.Flush()
	}
}
