// Package resp reads and writes the Redis protocol. Its framers find where requests and replies end, without copying them and
// without trusting the lengths that they announce.
package resp

import (
	"bytes"
	"fmt"
	"math"
)

// RequestLimits bound one request. None may be zero.
type RequestLimits struct {
	Size      int // bytes of the whole request
	Arguments int
	Inline    int // bytes of an inline command or of a length line
}

// ProtocolError is a request that Redis itself would reject, in Redis's words.
type ProtocolError string

func (e ProtocolError) Error() string { return "Protocol error: " + string(e) }

// LimitError is a request past one of the RequestLimits.
type LimitError struct {
	Setting string
	Limit   int
}

func (e *LimitError) Error() string {
	return fmt.Sprintf("the request is past limits.%s (%d)", e.Setting, e.Limit)
}

// sizeSetting is the Setting of a LimitError for RequestLimits.Size.
const sizeSetting = "request_size"

// RequestFramer splits a client's bytes into commands. It resumes where it
// stopped, so a request costs the same however it is cut into reads.
type RequestFramer struct {
	// Args are the arguments of the frame that Next last returned. The next call overwrites them.
	Args [][]byte

	pos     int // where the next length line starts; may lie past the bytes seen
	scanned int // how many bytes of an unfinished line have been searched for its end
	total   int // arguments announced
	left    int // arguments whose length line is still to come
}

// Arguments returns how many arguments of the unfinished request have begun.
func (f *RequestFramer) Arguments() int { return f.total - f.left }

// Next looks for one request at the start of buf. If the previous call found none, buf must begin with the same bytes. Next
// returns the request as a well-formed array, and the number of bytes to drop. n is 0 while the request is unfinished. frame is
// nil for an empty request, which Redis never answers.
//
// frame borrows from buf. Redis skips the bytes of a line end without checking them, so Next accepts any bytes there too, and
// overwrites them with CR LF.
func (f *RequestFramer) Next(buf []byte, limits *RequestLimits) (frame []byte, n int, err error) {
	f.Args = f.Args[:0]
	if frame, n, err = f.resume(buf, limits); frame != nil && len(f.Args) == 0 {
		f.Args, _ = Args(frame, f.Args)
	}
	return frame, n, err
}

// keptArguments is the longest argument list whose memory is kept for the next request.
const keptArguments = 512

// Forget clears Args, so that it does not keep the read buffer alive.
func (f *RequestFramer) Forget() {
	if cap(f.Args) > keptArguments {
		f.Args = nil
	}
	clear(f.Args[:cap(f.Args)])
}

func (f *RequestFramer) resume(buf []byte, limits *RequestLimits) (frame []byte, n int, err error) {
	if len(buf) == 0 {
		return nil, 0, nil
	}
	if buf[0] != '*' {
		return f.inline(buf, limits)
	}
	// The buffer may move between calls, so Args is filled here only for a request that arrives whole. Next splits any other.
	begins := f.pos == 0
	if begins {
		count, end, ok := f.length(buf)
		if end < 0 {
			return nil, 0, f.checkLine(buf, limits, "too big mbulk count string")
		}
		switch {
		case !ok || count > math.MaxInt32:
			return nil, 0, ProtocolError("invalid multibulk length")
		case count <= 0:
			return nil, end + 2, nil
		case count > int64(limits.Arguments):
			return nil, 0, &LimitError{"arguments", limits.Arguments}
		}
		f.pos, f.total, f.left = end+2, int(count), int(count)
	}
	for f.pos <= len(buf) {
		buf[f.pos-2], buf[f.pos-1] = '\r', '\n'
		if f.left == 0 {
			n = f.pos
			*f = RequestFramer{Args: f.Args}
			return buf[:n], n, nil
		}
		size, end, ok := f.length(buf)
		if end < 0 {
			return nil, 0, f.checkLine(buf, limits, "too big bulk count string")
		}
		if buf[f.pos] != '$' {
			return nil, 0, ProtocolError("expected '$', got '" + string(buf[f.pos:f.pos+1]) + "'")
		}
		if !ok || size < 0 {
			return nil, 0, ProtocolError("invalid bulk length")
		}
		if size > int64(limits.Size-end-4) {
			return nil, 0, &LimitError{sizeSetting, limits.Size}
		}
		buf[end+1] = '\n'
		f.pos = end + 2 + int(size) + 2
		f.left--
		if begins && f.pos <= len(buf) {
			f.Args = append(f.Args, buf[end+2:f.pos-2])
		}
	}
	return nil, 0, nil
}

// length reads the line at f.pos, which is a type byte and a number. end is the index of the line's CR, or -1 until the byte
// after the CR has arrived. ok is false if the number is malformed.
func (f *RequestFramer) length(buf []byte) (n int64, end int, ok bool) {
	// The fast path parses a short number in the same pass that finds the end of the line.
	const fewDigits = 9
	start, last := f.pos+1, len(buf)-1
	for end = start; end < min(start+fewDigits, last) && buf[end]-'0' <= 9; end++ {
		n = n*10 + int64(buf[end]-'0')
	}
	if n > 0 && end < last && buf[end] == '\r' && buf[start] != '0' {
		f.scanned = 0
		return n, end, true
	}
	for end = f.pos + f.scanned; end < last; end++ {
		if buf[end] == '\r' {
			f.scanned = 0
			n, ok = ParseInt(buf[min(start, end):end])
			return n, end, ok
		}
	}
	f.scanned = max(0, last-f.pos)
	return 0, -1, false
}

func (f *RequestFramer) checkLine(buf []byte, limits *RequestLimits, tooBig ProtocolError) error {
	if len(buf)-f.pos > limits.Inline {
		return tooBig
	}
	if len(buf) > limits.Size {
		return &LimitError{sizeSetting, limits.Size}
	}
	return nil
}

func (f *RequestFramer) inline(buf []byte, limits *RequestLimits) (frame []byte, n int, err error) {
	end := len(buf)
	if i := bytes.IndexByte(buf[f.scanned:], '\n'); i >= 0 {
		end = f.scanned + i
	}
	switch {
	case end > limits.Inline:
		return nil, 0, ProtocolError("too big inline request")
	case end > limits.Size:
		return nil, 0, &LimitError{sizeSetting, limits.Size}
	case end == len(buf):
		f.scanned = end
		return nil, 0, nil
	}
	f.scanned = 0
	args, ok := splitInline(bytes.TrimSuffix(buf[:end], []byte{'\r'}))
	switch {
	case !ok:
		return nil, 0, ProtocolError("unbalanced quotes in request")
	case len(args) > limits.Arguments:
		return nil, 0, &LimitError{"arguments", limits.Arguments}
	case len(args) == 0:
		return nil, end + 1, nil
	}
	return AppendCommand(nil, args...), end + 1, nil
}

// ParseInt reads an integer as strictly as Redis does: no plus sign, no leading zero.
func ParseInt(b []byte) (int64, bool) {
	if len(b) == 1 && b[0] == '0' {
		return 0, true
	}
	negative := len(b) > 0 && b[0] == '-'
	if negative {
		b = b[1:]
	}
	if len(b) == 0 || len(b) > 19 || b[0] == '0' {
		return 0, false
	}
	var n uint64
	for _, c := range b {
		if c < '0' || c > '9' {
			return 0, false
		}
		n = n*10 + uint64(c-'0')
	}
	if negative {
		return -int64(n), n <= 1<<63
	}
	return int64(n), n <= math.MaxInt64
}
