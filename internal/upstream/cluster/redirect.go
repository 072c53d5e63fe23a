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
	// tryAgain is matched in full, because a script could return an error with the same first word after it has written.
	tryAgain = "-TRYAGAIN Multiple keys request during rehashing of slot\r\n"
	// More than promptHops redirections in a row mean that the nodes disagree about the slot, so the request waits for retryPause.
	promptHops = 8
	retryPause = 5 * time.Millisecond
)

var (
	errForeignNode = errors.New("the command was redirected to a node that is not in the Cluster")
	errUnsettled   = errors.New("the key's slot is being moved, and did not settle within redis.timeout; the command was not run")
)

// request is a unit in flight. A node that redirects a request has not run it, so sending it to another node does not run it
// twice.
type request struct {
	router    *router
	to        upstream.Receiver
	raw       []byte
	replies   int
	slot      int
	exclusive bool // later commands in its slot wait for its reply
	// prefix is a command that must come right before raw. Its reply is dropped.
	prefix []byte
	// lastOnly drops every reply but the last.
	lastOnly bool
	// ifRedirected, if not nil, is the client's reply if the request is redirected, which is then not followed.
	ifRedirected []byte

	node            string    // where it was last sent
	hidden          int       // replies to drop before raw's
	left            int       // replies to raw that are still to come
	got             [][]byte  // the replies so far, kept until the last one shows whether raw has run
	redirect        []byte    // the first reply that was a redirection
	linedUp         bool      // it is in router.redirected
	hops            int       // redirections since the last pause
	firstRedirected time.Time // starts the timeout for a slot that does not settle
}

var requests = sync.Pool{New: func() any { return new(request) }}

func (rt *router) newRequest(u unit, r upstream.Receiver) *request {
	req := requests.Get().(*request)
	// A blocking command is not exclusive. Package server already holds back the commands behind it, and can stop waiting if the client leaves.
	exclusive := u.several && !u.spec.Is(command.Blocking)
	*req = request{router: rt, to: r, raw: append(req.raw[:0], u.raw...), replies: u.replies, slot: u.slot, exclusive: exclusive, prefix: rt.prefix}
	return req
}

func (req *request) sendOn(route nodeRoute, asking []byte) {
	raw := req.raw
	req.hidden, req.left, req.got, req.redirect = 0, req.replies, nil, nil
	if asking != nil || req.prefix != nil {
		// ASKING and the prefix each apply to the next command only, so follow never sends both.
		req.hidden, raw = 1, slices.Concat(asking, req.prefix, raw)
	}
	route.Send(raw, req.hidden+req.replies, req)
}

func isRedirect(reply []byte) bool {
	return reply[0] == '-' && (resp.HasCode(reply, "MOVED ") || resp.HasCode(reply, "ASK ") || string(reply) == tryAgain)
}

// Receive implements upstream.Receiver.
func (req *request) Receive(reply []byte) upstream.Flusher {
	if req.hidden > 0 {
		req.hidden--
		return nil
	}
	if req.redirect == nil && isRedirect(reply) {
		req.redirect = bytes.Clone(reply)
	}
	if req.left--; req.left > 0 {
		req.got = append(req.got, bytes.Clone(reply))
		return nil
	}
	// A transaction whose EXEC ran, or was lost, must not run again.
	if req.redirect != nil && resp.IsError(reply) && !resp.IsOwnError(reply) {
		if !req.linedUp {
			req.firstRedirected = time.Now()
			if !req.router.lineUp(req) {
				return nil
			}
		}
		return req.follow()
	}
	return req.deliver(reply, nil)
}

// Fail implements upstream.Receiver.
func (req *request) Fail(err error) upstream.Flusher {
	if req.hidden == 0 && req.left == 1 {
		return req.deliver(nil, err)
	}
	return req.Receive(resp.Error(err))
}

// deliver passes on the replies, of which the last is reply or err.
func (req *request) deliver(reply []byte, err error) (f upstream.Flusher) {
	to := req.to
	if w, ok := to.(*watching); ok {
		w.answeredBy(req.node, reply)
	}
	if next := req.router.done(req); next != nil {
		defer func() { upstream.Flush(next.follow()) }()
	}
	for _, earlier := range req.got {
		if isRedirect(earlier) {
			earlier = queuedReply
		}
		if !req.lastOnly {
			to.Receive(earlier)
		}
	}
	if cap(req.raw) <= 1<<10 {
		*req = request{raw: req.raw}
		requests.Put(req)
	}
	if err != nil {
		return to.Fail(err)
	}
	return to.Receive(reply)
}

// follow acts on req.redirect: it sends the request to the node that is named, tries again later, or gives the client an error.
func (req *request) follow() upstream.Flusher {
	cluster := req.router.cluster
	words := strings.Fields(string(resp.Text(req.redirect)))
	asked, moved := words[0] == "ASK", words[0] == "MOVED"
	if moved {
		wake.Signal(cluster.stale)
	}
	if req.ifRedirected != nil {
		return req.deliver(req.ifRedirected, nil)
	}
	if !asked && !moved && req.handOver() {
		return nil
	}
	if !asked && !moved || asked && req.prefix != nil {
		return req.retryLater()
	}
	if len(words) != 3 || words[1] != strconv.Itoa(req.slot) {
		return req.deliver(req.redirect, nil)
	}
	node := completeAddress(words[2], req.node)
	if node == req.node {
		return req.deliver(nil, errForeignNode)
	}
	if cluster.isTarget(node, asked) {
		return req.redirectTo(node, asked)
	}
	// Asking whether the node is a member takes round trips, which must not block the reader of a shared connection.
	go func() {
		if cluster.vet(node) {
			upstream.Flush(req.redirectTo(node, asked))
		} else {
			upstream.Flush(req.deliver(nil, errForeignNode))
		}
	}()
	return nil
}

// handOver offers req to the upstream.TryAgainHandler, and reports whether the handler will answer it.
func (req *request) handOver() bool {
	if req.replies != 1 {
		return false
	}
	run := req.router.cluster.redis.TryAgain(req.raw)
	if run != nil {
		go func() { upstream.Flush(req.deliver(run(req.router.who()), nil)) }()
	}
	return run != nil
}

func (req *request) redirectTo(node string, asked bool) upstream.Flusher {
	if req.hops++; req.hops > promptHops {
		return req.retryLater()
	}
	var asking []byte
	if asked {
		asking = resp.Asking
	}
	req.node = node
	route := req.router.nodeRoute(node)
	req.sendOn(route, asking)
	return route
}

// retryLater sends the request again after retryPause, to the node that then holds the slot.
func (req *request) retryLater() upstream.Flusher {
	cluster := req.router.cluster
	if req.firstRedirected.IsZero() {
		req.firstRedirected = time.Now()
	} else if time.Since(req.firstRedirected) > cluster.redis.Timeout() {
		return req.deliver(nil, errUnsettled)
	}
	time.AfterFunc(retryPause, func() {
		req.hops, req.node = 0, cluster.slots.Load().primaryOf(max(req.slot, 0))
		route := req.router.nodeRoute(req.node)
		req.sendOn(route, nil)
		route.Flush()
	})
	return nil
}
