package wire

import (
	"io"
	"net"
	"sync"
)

const (
	chunkSize = 16 << 10
	// maxChunks is how many chunks one system call writes.
	maxChunks = 64
)

// chunk holds the bytes from start to end of data, which is either its own or a part of a region.
type chunk struct {
	start, end int
	data       []byte
	lender     *region
}

var chunks = sync.Pool{New: func() any { return &chunk{data: make([]byte, chunkSize)} }}

func (c *chunk) free() {
	if c.lender != nil {
		c.lender.release()
		return
	}
	c.start, c.end = 0, 0
	chunks.Put(c)
}

func freeAll(all []*chunk) {
	for _, c := range all {
		c.free()
	}
}

// Outbox queues bytes for a Conn. Flush writes what the socket takes at once and leaves the rest to a goroutine, so the caller
// never waits for the peer.
//
// The mutex given to Init guards it: every method must be called with that mutex held.
type Outbox struct {
	mu      *sync.Mutex
	wrote   func(err error)
	conn    *Conn
	queued  []*chunk
	sending []*chunk // the chunks that the writer has taken from queued
	sent    int      // how many chunks of sending are fully written
	size    int
	writing bool // some goroutine is the writer; there is never more than one
	inWrite bool // from batch to advance, while the writer reads sending without the mutex
	closed  bool
	paused  bool
	drainFn func() // o.drain, bound once so that starting it does not allocate
}

// Init prepares the outbox. wrote is called, with mu held, after each write
// that had to wait for the peer and after one that failed.
func (o *Outbox) Init(mu *sync.Mutex, wrote func(err error)) {
	o.mu, o.wrote, o.drainFn = mu, wrote, o.drain
}

// Attach gives the outbox its connection. Until then it only queues.
func (o *Outbox) Attach(conn *Conn) { o.conn = conn }

// Len returns the bytes not yet written.
func (o *Outbox) Len() int { return o.size }

// Append queues a copy of b. The exception is a large message in a region, which is sent from there without a copy, so the
// caller must not change it.
func (o *Outbox) Append(b []byte) {
	if o.closed {
		return
	}
	o.size += len(b)
	if len(b) > pooledBuffer/2 {
		if lender := borrow(b); lender != nil {
			o.queued = append(o.queued, &chunk{end: len(b), data: b, lender: lender})
			return
		}
	}
	for len(b) > 0 {
		n := len(o.queued)
		if n == 0 || o.queued[n-1].end == len(o.queued[n-1].data) {
			o.queued = append(o.queued, chunks.Get().(*chunk))
			n++
		}
		last := o.queued[n-1]
		copied := copy(last.data[last.end:], b)
		last.end += copied
		b = b[copied:]
	}
}

// Close drops what is queued and whatever is appended later.
func (o *Outbox) Close() {
	freeAll(o.queued)
	o.closed, o.queued, o.size = true, nil, 0
	if !o.inWrite {
		o.dropSending()
	}
}

func (o *Outbox) dropSending() {
	freeAll(o.sending[o.sent:])
	o.sending, o.sent = nil, 0
}

// Pause(true) holds back all bytes that are not already being written. They go out at the first Flush after Pause(false).
func (o *Outbox) Pause(paused bool) { o.paused = paused }

func (o *Outbox) due() bool { return o.size > 0 && !o.paused }

// Flush starts writing. It releases the mutex during the system call, and never blocks.
func (o *Outbox) Flush() {
	if o.writing || !o.due() || o.conn == nil {
		return
	}
	o.writing = true
	// A second round writes what other goroutines queued during the first. More rounds would keep the caller from its own work.
	for round := 0; round < 2 && o.due() && o.conn.direct != nil; round++ {
		batch := o.batch()
		o.mu.Unlock()
		n := o.conn.direct.tryWrite(batch)
		o.mu.Lock()
		if o.advance(n); o.sent < len(o.sending) {
			break
		}
	}
	if !o.due() {
		o.writing = false
		return
	}
	go o.drainFn()
}

func (o *Outbox) drain() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for o.due() {
		batch := o.batch()
		o.mu.Unlock()
		n, err := write(o.conn.Conn, batch)
		o.mu.Lock()
		if o.advance(n); err != nil {
			o.Close()
		}
		o.wrote(err)
	}
	o.writing = false
}

func write(conn net.Conn, batch []*chunk) (int, error) {
	// A large message is written in parts, so that the owner sees progress and does not take the upload for a silent peer.
	parts, room := make(net.Buffers, 0, len(batch)), maxChunks*chunkSize
	for _, c := range batch {
		part := c.data[c.start:min(c.end, c.start+room)]
		parts, room = append(parts, part), room-len(part)
		if room == 0 {
			break
		}
	}
	if len(parts) == 1 {
		return conn.Write(parts[0])
	}
	var to io.Writer = conn
	if _, ok := plain(conn); !ok {
		// This hides the wrapper's other methods. WriteTo would otherwise write straight to a socket that the wrapper embeds.
		to = struct{ io.Writer }{conn}
	}
	n, err := parts.WriteTo(to)
	return int(n), err
}

func (o *Outbox) batch() []*chunk {
	o.inWrite = true
	if o.sent == len(o.sending) {
		o.sending, o.queued, o.sent = o.queued, o.sending[:0], 0
	}
	return o.sending[o.sent:min(o.sent+maxChunks, len(o.sending))]
}

func (o *Outbox) advance(n int) {
	o.inWrite = false
	if o.closed {
		o.dropSending()
		return
	}
	o.size -= n
	for n > 0 {
		c := o.sending[o.sent]
		step := min(n, c.end-c.start)
		c.start += step
		n -= step
		if c.start == c.end {
			c.free()
			o.sending[o.sent] = nil
			o.sent++
		}
	}
}
