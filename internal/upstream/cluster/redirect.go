package cluster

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
	"github.com/cacheproxy/cacheproxy/internal/upstream"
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

// request is a unit in flight. A node that redirects it has not run it, so sending it on is no second sending.
type request struct {
	router    *router
	to        upstream.Receiver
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

var requests = sync.Pool{New: func() any { return new(request) }}

func (rt *router) newRequest(u unit, r upstream.Receiver) *request {
	o := requests.Get().(*request)
	// The client's later commands wait behind a blocking one anyway, and there the server can end the wait.
	exclusive := u.several && !u.spec.Is(command.Blocking)
	*o = request{router: rt, to: r, raw: append(o.raw[:0], u.raw...), replies: u.replies, slot: u.slot, exclusive: exclusive, prefix: rt.prefix}
	return o
}

func (o *request) sendOn(l nodeRoute, asking []byte) {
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

// Receive implements upstream.Receiver.
func (o *request) Receive(reply []byte) upstream.Flusher {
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
			if !o.router.lineUp(o) {
				return nil
			}
		}
		return o.follow()
	}
	return o.deliver(reply, nil)
}

// Fail implements upstream.Receiver.
func (o *request) Fail(err error) upstream.Flusher {
	if o.hidden == 0 && o.left == 1 {
		return o.deliver(nil, err)
	}
	return o.Receive(resp.Error(err))
}

// deliver passes on the replies, of which the last is reply or err.
func (o *request) deliver(reply []byte, err error) (f upstream.Flusher) {
	to := o.to
	if w, ok := to.(*watching); ok {
		w.answeredBy(o.node, reply)
	}
	if next := o.router.done(o); next != nil {
		defer func() { upstream.Flush(next.follow()) }()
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
		*o = request{raw: o.raw}
		requests.Put(o)
	}
	if err != nil {
		return to.Fail(err)
	}
	return to.Receive(reply)
}

func (o *request) follow() upstream.Flusher {
	cluster := o.router.cluster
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
			upstream.Flush(o.redirectTo(node, asked))
		} else {
			upstream.Flush(o.deliver(nil, errStranger))
		}
	}()
	return nil
}

// handOver reports whether the upstream.TryAgainHandler will answer o.
func (o *request) handOver() bool {
	if o.replies != 1 {
		return false
	}
	run := o.router.cluster.redis.TryAgain(o.raw)
	if run != nil {
		go func() { upstream.Flush(o.deliver(run(o.router.who()), nil)) }()
	}
	return run != nil
}

func (o *request) redirectTo(node string, asked bool) upstream.Flusher {
	if o.hops++; o.hops > promptHops {
		return o.retryLater()
	}
	var asking []byte
	if asked {
		asking = askingCommand
	}
	o.node = node
	l := o.router.nodeRoute(node)
	o.sendOn(l, asking)
	return l
}

// retryLater starts over after a pause, at the node that then holds the slot.
func (o *request) retryLater() upstream.Flusher {
	cluster := o.router.cluster
	if o.unsettled.IsZero() {
		o.unsettled = time.Now()
	} else if time.Since(o.unsettled) > cluster.redis.Timeout() {
		return o.deliver(nil, errUnsettled)
	}
	time.AfterFunc(retryPause, func() {
		o.hops, o.node = 0, cluster.slots.Load().primaryOf(max(o.slot, 0))
		l := o.router.nodeRoute(o.node)
		o.sendOn(l, nil)
		l.Flush()
	})
	return nil
}
