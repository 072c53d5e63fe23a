package group

import (
	"errors"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// On a Cluster, a key's shard may lie on another node. This file keeps readers from waiting for that node while it does not answer.

// patience is how long readers wait for a node before it counts as silent.
const patience = 500 * time.Millisecond

var errSilent = errors.New("the Cluster node that has its part of the index does not answer")

// node is what readers know of one primary.
type node struct {
	mu      sync.Mutex
	silent  bool
	pending int // requests that are under way
}

// answer is the result of the work for one node's shards.
type answer[T any] struct {
	stems  stems
	result T
	err    error
}

// onEachNode runs work side by side for the shards of each node. The answer of a node that is silent, or takes longer than patience, is
// errSilent, and its work goes on in the background.
func onEachNode[T any](d *database, all stems, work func(stems) (T, error)) (answers []answer[T]) {
	if !d.Redis.Clustered() {
		result, err := work(all)
		return []answer[T]{{all, result, err}}
	}
	byNode := map[*node]stems{}
	for shard, some := range all {
		n := d.nodeOf(shard)
		if byNode[n] == nil {
			byNode[n] = stems{}
		}
		byNode[n][shard] = some
	}
	deadline, awaited := time.Now().Add(patience), map[*node]chan answer[T]{}
	for n, some := range byNode {
		done := make(chan answer[T], 1)
		send, await := n.begin()
		if send {
			d.tasks.Go(func() {
				result, err := work(some)
				n.end(err, func() { done <- answer[T]{some, result, err} })
			})
		}
		if await {
			awaited[n] = done
		} else {
			answers = append(answers, answer[T]{stems: some, err: errSilent})
		}
	}
	for n, done := range awaited {
		a := answer[T]{stems: byNode[n], err: errSilent}
		select {
		case a = <-done:
		case <-time.After(time.Until(deadline)):
			n.mu.Lock()
			if len(done) > 0 {
				a = <-done
			} else {
				n.silent = true
			}
			n.mu.Unlock()
		}
		answers = append(answers, a)
	}
	return answers
}

func (d *database) nodeOf(shard string) *node {
	n, _ := d.nodes.LoadOrStore(d.Redis.PrimaryOf([]byte(shard)), &node{})
	return n.(*node)
}

// begin reports whether to send a request to the node, and whether to wait for the answer. A silent node gets one request at a time, which
// nobody waits for, to find out when it is back.
func (n *node) begin() (send, await bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if send = !n.silent || n.pending == 0; send {
		n.pending++
	}
	return send, !n.silent
}

// end calls deliver under the lock, so that a reader who times out at that moment sees the answer and does not mark the node silent.
func (n *node) end(err error, deliver func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.pending--
	n.silent = n.silent && err != nil && resp.IsOwnError(resp.Error(err))
	deliver()
}
