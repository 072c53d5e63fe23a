package upstream

import (
	"errors"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// reader hands each reply on a Conn to the Receiver that is next in line.
type reader struct {
	conn     *Conn
	framer   resp.ReplyFramer
	greeting greeting // the part that is still unanswered

	taken    []awaited    // taken from Conn.awaiting in one swap, so that most replies need no lock
	next     int          // indexes the receiver in taken that gets the next reply
	bulk     BulkReceiver // that receiver, while replies are being gathered for it
	gathered [][]byte
	skipping bool // the current reply is too large, and is being dropped as it comes
	toFlush  []Flusher
}

func (r *reader) consume(buf []byte) (used int, err error) {
	c := r.conn
	c.reads.Add(1)
	if c.stalled.Load() {
		c.stalled.Store(false)
	}
	used, err = r.frame(buf)
	r.flush()
	if c.owner != nil {
		r.awaitOwner()
	}
	return used, err
}

// awaitOwner stops reading while the owner is behind with its messages. They then pile up in Redis, which applies its own
// client-output-buffer-limit.
func (r *reader) awaitOwner() {
	c := r.conn
	for caughtUp := c.owner.Backlog(); caughtUp != nil && !c.Dead(); caughtUp = c.owner.Backlog() {
		select {
		case <-caughtUp:
		case <-c.ctx.Done():
		case <-time.After(slowTick):
			c.reads.Add(1) // The watchdog must not blame Redis for this silence.
			// If Redis has closed the connection, the unread messages hide that, and only a failed write shows it. An empty
			// line is a write that Redis ignores.
			c.trySend([]byte("\r\n"), 0, nil)
			c.Flush()
			if c.broken.Load() {
				c.abort(errors.New("Redis dropped a client that did not read its messages"))
			}
		}
	}
}

func (r *reader) frame(buf []byte) (used int, err error) {
	c := r.conn
	for used < len(buf) {
		if len(r.greeting) == 0 && c.tunnel.Load() {
			flusher, _ := c.owner.Unsolicited(buf[used:], false)
			r.flushLater(flusher)
			return len(buf), nil
		}
		n, tooDeep, err := r.framer.Next(buf[used:])
		if err != nil {
			return used, err
		}
		limits := &c.pool.limits
		if n == 0 {
			if r.skipping = r.skipping || len(buf)-used > limits.ClientBuffer; r.skipping {
				used += r.framer.Skip(len(buf) - used)
			}
			break
		}
		reply := buf[used : used+n : used+n]
		used += n
		switch {
		case r.skipping || n > limits.ClientBuffer:
			r.skipping = false
			reply = resp.Errorf("the reply is past limits.client_buffer (%d)", limits.ClientBuffer)
		case tooDeep:
			reply = resp.Errorf("the reply is past limits.reply_nesting (%d)", limits.ReplyNesting)
		}
		if err := r.deliver(reply); err != nil {
			return used, err
		}
	}
	return used, nil
}

func (r *reader) deliver(reply []byte) error {
	c := r.conn
	if len(r.greeting) > 0 {
		return r.greeted(reply)
	}
	if r.next == len(r.taken) {
		c.mu.Lock()
		r.taken, c.awaiting, r.next = c.awaiting, r.taken[:0], 0
		c.mu.Unlock()
	}
	awaited := r.next < len(r.taken)
	switch {
	case c.owner != nil:
		if flusher, taken := c.owner.Unsolicited(reply, awaited); taken {
			r.flushLater(flusher)
			return nil
		}
	case reply[0] == '>':
		return nil // This push belongs to no client, since the connection is not private.
	case !awaited:
		return errors.New("a reply came that no command asked for")
	}
	if reply[0] == '-' && resp.HasCode(reply, "READONLY You can't write") {
		c.pool.topology.Suspect(c.identity, true)
	}
	next := &r.taken[r.next]
	if r.bulk == nil {
		// Replies are not gathered on a private connection, since a push between two of them must keep its place.
		bulk, ok := next.Receiver.(BulkReceiver)
		if !ok || c.owner != nil {
			r.flushLater(r.count(1).Receive(reply))
			return nil
		}
		r.bulk = bulk
	}
	if r.gathered = append(r.gathered, reply); len(r.gathered) == next.replies {
		r.handOver()
	}
	return nil
}

// count records that the next Receiver has got this many replies, and returns that Receiver.
func (r *reader) count(replies int) Receiver {
	next := &r.taken[r.next]
	receiver := next.Receiver
	if next.replies -= replies; next.replies == 0 {
		next.Receiver = nil
		r.next++
	}
	r.conn.received.Add(uint64(replies))
	return receiver
}

func (r *reader) handOver() {
	r.count(len(r.gathered))
	r.flushLater(r.bulk.ReceiveSeveral(r.gathered))
	clear(r.gathered)
	r.bulk, r.gathered = nil, r.gathered[:0]
}

func (r *reader) greeted(reply []byte) error {
	if err := r.greeting[0].check(reply); err != nil {
		return err
	}
	if r.greeting = r.greeting[1:]; len(r.greeting) == 0 {
		r.conn.open()
	}
	return nil
}

// flushLater adds f to what is flushed after this read. It skips only an immediate repeat, because one client's replies mostly
// come in a row and flushing twice does no harm.
func (r *reader) flushLater(f Flusher) {
	if n := len(r.toFlush); f != nil && (n == 0 || r.toFlush[n-1] != f) {
		r.toFlush = append(r.toFlush, f)
	}
}

func (r *reader) flush() {
	if r.bulk != nil {
		r.handOver()
	}
	for _, f := range r.toFlush {
		f.Flush()
	}
	clear(r.toFlush)
	r.toFlush = r.toFlush[:0]
}
