package wire

import (
	"math/bits"
	"sync"
)

const (
	smallestBuffer = 2 << 10
	// A busy connection's buffer grows up to busyBuffer, to save reads. It grows further only to hold one large message.
	busyBuffer = 64 << 10
	// A buffer larger than pooledBuffer is a region, and does not come from the pools.
	pooledBuffer = 4 << 20
)

// buffers holds spare read buffers by the logarithm of their size.
var buffers [64]sync.Pool

// inbox is a read buffer. It grows with the bytes that have arrived, never with a length that the peer has announced.
type inbox struct {
	buf        *[]byte
	region     *region // nil unless buf is its data
	start, end int
}

// space returns where to read to.
func (in *inbox) space() []byte {
	if in.buf == nil {
		in.resize(smallestBuffer)
	}
	return (*in.buf)[in.end:]
}

// feed takes the n bytes just read into space, calls consume, and makes room for the next read.
func (in *inbox) feed(n int, consume Consumer) error {
	size := len(*in.buf)
	in.end += n
	full := in.end == size
	used, err := consume((*in.buf)[in.start:in.end])
	in.start += used

	switch left := in.end - in.start; {
	case in.region != nil && used > 0:
		// An Outbox may still be sending the consumed bytes from this region, so the rest moves to a new buffer.
		in.resize(max(busyBuffer, 1<<bits.Len(uint(left))))
	case in.region != nil:
		if full && !in.region.grow(2*size) {
			in.resize(2 * size)
		}
	case full && (size < busyBuffer || left > size/2):
		in.resize(2 * size)
	case size > busyBuffer && left <= busyBuffer/2:
		in.resize(busyBuffer)
	case full || left == 0:
		in.end = copy(*in.buf, (*in.buf)[in.start:in.end])
		in.start = 0
	}
	return err
}

func (in *inbox) resize(size int) {
	var next inbox
	if size > pooledBuffer {
		next.region = newRegion(size)
		next.buf = &next.region.data
	} else if next.buf, _ = buffers[bits.Len(uint(size))].Get().(*[]byte); next.buf == nil {
		next.buf = new(make([]byte, size))
	}
	if in.buf != nil {
		next.end = copy(*next.buf, (*in.buf)[in.start:in.end])
	}
	in.release()
	*in = next
}

func (in *inbox) release() {
	if in.region != nil {
		in.region.release()
	} else if in.buf != nil {
		buffers[bits.Len(uint(len(*in.buf)))].Put(in.buf)
	}
	*in = inbox{}
}
