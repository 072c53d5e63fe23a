package upstream

import (
	"bytes"
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// tryAgain is matched whole: a script's own error could begin with the same word, after it has written.
	tryAgain = "-TRYAGAIN Multiple keys request during rehashing of slot\r\n"
	// After so many redirections in a row the nodes disagree, and need a moment.
	promptHops = 8
	retryPause = 5 * time.Millisecond
)

var (
	askingCommand = resp.Command("ASKING")
	errStranger   = errors.New("the command was redirected to a node that is not in the Cluster")
	errUnsettled  = errors.New("the key's slot is being moved, and did not settle within redis.timeout; the command was not run")
)

// op is a unit in flight. A node that redirects it has not run it, so sending it on is no second sending.
type op struct {
	router    *router
	to        Receiver
	raw       []byte
	replies   int
	slot      int
	exclusive bool
	// prefix is a command that must come right before raw. Its reply is dropped.
	prefix []byte
	// lastOnly drops every reply but the last.
	lastOnly bool
	// stuck, if not nil, is the reply instead of following a redirection.
	stuck []byte

	node      string
	hidden    int // replies to drop before raw's
	left      int
	got       [][]byte
	redirect  []byte
	linedUp   bool
	hops      int
	unsettled time.Time // since when
}

var ops = sync.Pool{New: func() any { return new(op) }}

func (rt *router) newOp(u unit, r Receiver) *op {
	o := ops.Get().(*op)
	// The client's later commands wait behind a blocking one anyway, and there the server can end the wait.
	exclusive := u.several && !u.spec.Is(command.Blocking)
	*o = op{router: rt, to: r, raw: append(o.raw[:0], u.raw...), replies: u.replies, slot: u.slot, exclusive: exclusive, prefix: rt.prefix}
	return o
}

func (o *op) sendOn(l lane, asking []byte) {
	raw := o.raw
	o.hidden, o.left, o.got, o.redirect = 0, o.replies, nil, nil
	if asking != nil || o.prefix != nil {
		// Never both: each of them lasts for one command.
		o.hidden, raw = 1, slices.Concat(asking, o.prefix, raw)
	}
	l.Send(raw, o.hidden+o.replies, o)
}

func isRedirect(reply []byte) bool {
	return reply[0] == '-' && (resp.HasCode(reply, "MOVED ") || resp.HasCode(reply, "ASK ") || string(reply) == tryAgain)
}

// Receive implements Receiver.
func (o *op) Receive(reply []byte) Flusher {
	if o.hidden > 0 {
		o.hidden--
		return nil
	}
	if o.redirect == nil && isRedirect(reply) {
		o.redirect = bytes.Clone(reply)
	}
	if o.left--; o.left > 0 {
		o.got = append(o.got, bytes.Clone(reply))
		return nil
	}
	// A transaction whose EXEC ran, or was lost, must not run again.
	if o.redirect != nil && resp.IsError(reply) && !resp.IsOwnError(reply) {
		if !o.linedUp {
			o.unsettled = time.Now()
			if !o.router.turnOf(o) {
				return nil
			}
		}
		return o.follow()
	}
	return o.deliver(reply, nil)
}

// Fail implements Receiver.
func (o *op) Fail(err error) Flusher {
	if o.hidden == 0 && o.left == 1 {
		return o.deliver(nil, err)
	}
	return o.Receive(resp.Error(err))
}

// deliver passes on the replies, of which the last is reply or err.
func (o *op) deliver(reply []byte, err error) (f Flusher) {
	to := o.to
	if w, ok := to.(*watching); ok {
		w.answeredBy(o.node, reply)
	}
	if next := o.router.done(o); next != nil {
		defer func() { flush(next.follow()) }()
	}
	for _, earlier := range o.got {
		if isRedirect(earlier) {
			earlier = queuedReply
		}
		if !o.lastOnly {
			to.Receive(earlier)
		}
	}
	if cap(o.raw) <= 1<<10 {
		*o = op{raw: o.raw}
		ops.Put(o)
	}
	if err != nil {
		return to.Fail(err)
	}
	return to.Receive(reply)
}

func (o *op) follow() Flusher {
	cluster := o.router.redis.cluster
	words := strings.Fields(string(resp.Text(o.redirect)))
	asked, moved := words[0] == "ASK", words[0] == "MOVED"
	if moved {
		wake.Signal(cluster.stale)
	}
	if o.stuck != nil {
		return o.deliver(o.stuck, nil)
	}
	if !asked && !moved && o.handOver() {
		return nil
	}
	if !asked && !moved || asked && o.prefix != nil {
		return o.retryLater()
	}
	if len(words) != 3 || words[1] != strconv.Itoa(o.slot) {
		return o.deliver(o.redirect, nil)
	}
	node := completeAddress(words[2], o.node)
	if node == o.node {
		return o.deliver(nil, errStranger)
	}
	if cluster.isTarget(node, asked) {
		return o.redirectTo(node, asked)
	}
	// Finding out takes round trips, and this is the reader of a connection that others share.
	go func() {
		if cluster.vet(node) {
			flush(o.redirectTo(node, asked))
		} else {
			flush(o.deliver(nil, errStranger))
		}
	}()
	return nil
}

func (o *op) redirectTo(node string, asked bool) Flusher {
	if o.hops++; o.hops > promptHops {
		return o.retryLater()
	}
	var asking []byte
	if asked {
		asking = askingCommand
	}
	o.node = node
	l := o.router.lane(node)
	o.sendOn(l, asking)
	return l
}

// retryLater starts over after a pause, at the node that then holds the slot.
func (o *op) retryLater() Flusher {
	r := o.router.redis
	if o.unsettled.IsZero() {
		o.unsettled = time.Now()
	} else if time.Since(o.unsettled) > r.timeout {
		return o.deliver(nil, errUnsettled)
	}
	time.AfterFunc(retryPause, func() {
		slots := r.cluster.slots.Load()
		o.hops, o.node = 0, slots.primaries[slots.owner[max(o.slot, 0)]]
		l := o.router.lane(o.node)
		o.sendOn(l, nil)
		l.Flush()
	})
	return nil
}
