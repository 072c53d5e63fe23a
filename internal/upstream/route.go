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
	// SendBatch is Send for a Batch.
	SendBatch(batch Batch, r BatchReceiver)
	// Flush writes what is queued.
	Flush()
	// Release gives it up. No reply may be outstanding.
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

// Do runs commands and returns their replies. If err is not nil, some of them are error replies that say the same.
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
