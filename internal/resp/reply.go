package resp

import (
	"errors"
	"math"
	"slices"
)

// ErrMalformed means that the server's bytes are not RESP.
var ErrMalformed = errors.New("the reply is not in the Redis protocol")

// ReplyFramer finds the end of each RESP2 or RESP3 reply. An attribute belongs
// to the value that follows it. The framer resumes where it stopped.
type ReplyFramer struct {
	// MaxNesting bounds the depth that is tracked. A deeper reply is still
	// framed, so the connection stays usable, and is reported as too deep.
	MaxNesting int

	pos     int   // where the next value starts; may lie past the bytes seen
	scanned int   // how many bytes of an unfinished line have been searched for its end
	open    []int // values still to come in each open aggregate
	ended   bool  // the last value has begun, and ends at pos
	tooDeep bool
}

// Next returns the length of the reply at the start of buf, or 0 while the reply is unfinished. After a 0, the next call must
// pass the same bytes followed by new ones.
func (f *ReplyFramer) Next(buf []byte) (n int, tooDeep bool, err error) {
	for !f.ended {
		if f.pos+f.scanned >= len(buf) {
			return 0, false, nil
		}
		// Most lines are a few bytes long, too short for bytes.IndexByte to pay.
		i := slices.Index(buf[f.pos+f.scanned:], '\n')
		if i < 0 {
			f.scanned = len(buf) - f.pos
			return 0, false, nil
		}
		line := buf[f.pos : f.pos+f.scanned+i+1]
		body, children, ok := header(line)
		if !ok {
			return 0, false, ErrMalformed
		}
		f.pos += len(line) + body
		f.scanned = 0
		f.count(children)
	}
	if f.pos > len(buf) {
		return 0, false, nil
	}
	n, tooDeep = f.pos, f.tooDeep
	f.pos, f.ended, f.tooDeep = 0, false, false
	return n, tooDeep, nil
}

// Skip lets the caller discard the start of an unfinished reply that is too large to keep. have is the length of the buffer
// that Next last saw. Skip returns how many of those bytes the caller must drop.
func (f *ReplyFramer) Skip(have int) int {
	n := min(f.pos, have)
	f.pos -= n
	return n
}

// count records a value that has this many children, and closes the aggregates that it completes.
func (f *ReplyFramer) count(children int) {
	if children > 0 {
		if len(f.open) == 0 || len(f.open) < f.MaxNesting {
			f.open = append(f.open, children)
		} else {
			f.tooDeep = true
			f.open[len(f.open)-1] += children - 1
		}
		return
	}
	for len(f.open) > 0 {
		last := len(f.open) - 1
		if f.open[last]--; f.open[last] > 0 {
			return
		}
		f.open = f.open[:last]
	}
	f.ended = true
}

// header reads a value's first line: how many bytes, or how many values, follow it.
func header(line []byte) (body, children int, ok bool) {
	if len(line) < 3 || line[len(line)-2] != '\r' {
		return 0, 0, false
	}
	switch line[0] {
	case '+', '-', ':', '_', ',', '#', '(':
		return 0, 0, true
	}
	n, ok := ParseInt(line[1 : len(line)-2])
	if !ok || n < -1 || n > math.MaxInt>>20 {
		return 0, 0, false
	}
	switch kind := line[0]; {
	case n < 0:
		return 0, 0, kind == '$' || kind == '*'
	case kind == '$' || kind == '=' || kind == '!':
		return int(n) + 2, 0, true
	case kind == '*' || kind == '~' || kind == '>':
		return 0, int(n), true
	case kind == '%':
		return 0, 2 * int(n), true
	case kind == '|':
		return 0, 2*int(n) + 1, true
	}
	return 0, 0, false
}
