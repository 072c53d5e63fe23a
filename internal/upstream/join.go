package upstream

import (
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// join makes the replies for one Receiver out of those to several parts, which come from different readers in any order.
type join struct {
	to      Receiver
	replies int
	merge   func(parts [][]byte) []byte

	mu    sync.Mutex
	parts [][]byte
	left  int // replies to come, and one more until start
	err   error
}

func newJoin(to Receiver, replies int, merge func(parts [][]byte) []byte) *join {
	return &join{to: to, replies: replies, merge: merge, left: 1}
}

// part adds a part with so many replies.
func (j *join) part(replies int) Receiver {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.parts = append(j.parts, nil)
	j.left += replies
	return &part{j, len(j.parts) - 1}
}

// start says that there are no more parts.
func (j *join) start() {
	j.mu.Lock()
	flush(j.countAndUnlock())
}

func (j *join) countAndUnlock() (f Flusher) {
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

func (p *part) Receive(reply []byte) Flusher {
	j := p.join
	j.mu.Lock()
	j.parts[p.index] = append(j.parts[p.index], reply...)
	return j.countAndUnlock()
}

func (p *part) Fail(err error) Flusher {
	p.join.mu.Lock()
	p.join.err = err
	p.join.mu.Unlock()
	return p.Receive(resp.Error(err))
}
