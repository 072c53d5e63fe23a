package cluster

import (
	"bytes"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// join merges the replies to several parts of a request into the replies for one Receiver. The parts are answered by different
// readers, in any order.
type join struct {
	to      upstream.Receiver
	replies int
	merge   func(parts [][]byte) []byte

	mu    sync.Mutex
	parts [][]byte
	left  int // the replies to come, plus one until start is called
	err   error
}

func newJoin(to upstream.Receiver, replies int, merge func(parts [][]byte) []byte) *join {
	return &join{to: to, replies: replies, merge: merge, left: 1}
}

// part adds a part that will get this many replies, and returns its Receiver.
func (j *join) part(replies int) upstream.Receiver {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.parts = append(j.parts, nil)
	j.left += replies
	return &part{j, len(j.parts) - 1}
}

// start says that there are no more parts.
func (j *join) start() {
	j.mu.Lock()
	upstream.Flush(j.countAndUnlock())
}

func (j *join) countAndUnlock() (f upstream.Flusher) {
	j.left--
	last := j.left == 0
	j.mu.Unlock()
	if !last {
		return nil
	}
	rest := j.merge(j.parts)
	for left := j.replies; left > 0; left-- {
		reply := rest
		if left > 1 {
			reply, rest = resp.Cut(rest)
		}
		f = receiveOrFail(j.to, reply, j.err)
	}
	return f
}

type part struct {
	join  *join
	index int
}

func (p *part) Receive(reply []byte) upstream.Flusher {
	j := p.join
	j.mu.Lock()
	j.parts[p.index] = append(j.parts[p.index], reply...)
	return j.countAndUnlock()
}

func (p *part) Fail(err error) upstream.Flusher {
	p.join.mu.Lock()
	p.join.err = err
	p.join.mu.Unlock()
	return p.Receive(resp.Error(err))
}

// discard is the Receiver of replies that nobody needs.
type discard struct{}

func (discard) Receive([]byte) upstream.Flusher { return nil }
func (discard) Fail(error) upstream.Flusher     { return nil }

// receiveOrFail passes on a reply that was kept. It calls Fail if the reply is the encoding of err. Any other error reply is
// passed on unchanged, since its text says whether the command may have run.
func receiveOrFail(to upstream.Receiver, reply []byte, err error) upstream.Flusher {
	if err != nil && bytes.Equal(reply, resp.Error(err)) {
		return to.Fail(err)
	}
	return to.Receive(reply)
}
