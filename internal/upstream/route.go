package upstream

import (
	"bytes"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Shared is one client's route to Redis over connections that other clients use too. Only commands with the flag command.Shared
// may take it. One goroutine uses it at a time. Once a command has failed on a node, all later commands for that node fail too.
type Shared interface {
	// Send queues the commands in raw for the next Flush. r gets their replies, of which there must be exactly replies. No
	// other client's command comes between a MULTI and an EXEC in raw.
	Send(raw []byte, replies int, r Receiver)
	// SendBatch is Send for a Batch.
	SendBatch(batch Batch, r BatchReceiver)
	// Flush writes what is queued.
	Flush()
	// Release ends the use of the route. No reply may be outstanding.
	Release()
}

// MaxBatch is the most commands in a Batch.
const MaxBatch = 64

// Batch is commands in a row, each with one reply and, on a Cluster, exactly one key.
type Batch struct {
	Raw      []byte
	Commands []BatchCommand
}

// BatchCommand is one command of a Batch.
type BatchCommand struct {
	End  int32  // in Raw
	Slot uint16 // of its key, on a Cluster
}

// BatchReceiver takes the replies to a Batch.
type BatchReceiver interface {
	BulkReceiver
	// Charge adds to the bytes that count against the client's memory for replies that came ahead of their turn. A negative
	// number takes them away. If wanted is false the client is gone, and its replies may be replaced by errors.
	Charge(bytes int) (_ Flusher, wanted bool)
}

// Private is a route to Redis that only one client uses. One goroutine uses it at a time.
type Private interface {
	// Send is as in Shared, for any commands.
	Send(raw []byte, replies int, r Receiver)
	// Flush writes what is queued.
	Flush()
	// Become records the identity and labels that a handshake on this route has set.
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
	// Unsolicited is offered every frame. It takes one that answers no command, such as a pub/sub message, and reports whether
	// it did. If awaited is false no reply is outstanding, and it must take the frame.
	Unsolicited(frame []byte, awaited bool) (Flusher, bool)
	// Patient reports whether Redis may stay silent past the timeout.
	Patient() bool
	// Backlog returns nil if the owner can take more frames. Otherwise it returns a channel that is closed when it is worth
	// asking again.
	Backlog() <-chan struct{}
	// Lost is called once the connection is gone, and its outstanding replies have failed.
	Lost()
}

// Do runs commands and returns their replies. If err is not nil, each reply that was lost is an error reply with its text.
func (c *Conn) Do(commands ...[]byte) (replies [][]byte, err error) { return roundTrip(c, commands) }

func roundTrip(route sender, commands [][]byte) ([][]byte, error) {
	replies := make([][]byte, 0, len(commands))
	err := exchange(route, bytes.Join(commands, nil), len(commands), func(reply []byte) { replies = append(replies, bytes.Clone(reply)) })
	return replies, err
}

func exchange(route sender, raw []byte, commands int, take func(reply []byte)) error {
	c := &collector{take: take, left: commands, done: make(chan struct{})}
	route.Send(raw, commands, c)
	route.Flush()
	<-c.done
	return c.err
}

type sender interface {
	Send(raw []byte, replies int, r Receiver)
	Flush()
}

// collector gathers replies for a caller that waits for them.
type collector struct {
	take func(reply []byte)
	left int
	err  error
	done chan struct{}
}

func (c *collector) Receive(reply []byte) Flusher {
	c.take(reply)
	c.left--
	if c.left == 0 {
		close(c.done)
	}
	return nil
}

func (c *collector) Fail(err error) Flusher {
	c.err = err
	return c.Receive(resp.Error(err))
}

// Flush flushes f, which may be nil.
func Flush(f Flusher) {
	if f != nil {
		f.Flush()
	}
}
