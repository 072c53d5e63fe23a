package upstream

import (
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// TryAgainHandler is offered each command that a Cluster has answered with TRYAGAIN, because its slot is
// being moved and no node has all its keys. It must not block. It returns nil to have the command retried
// as usual, or else a function that runs it another way. The sender's later commands in that slot wait for it.
type TryAgainHandler func(command []byte) (run func(who Identity) (reply []byte))

// SetTryAgainHandler replaces the TryAgainHandler. At first there is none.
func (r *Redis) SetTryAgainHandler(handler TryAgainHandler) { r.onTryAgain.Store(&handler) }

// handOver reports whether the TryAgainHandler will answer o.
func (o *op) handOver() bool {
	handler := o.router.redis.onTryAgain.Load()
	if handler == nil || o.replies != 1 {
		return false
	}
	run := (*handler)(o.raw)
	if run != nil {
		go func() { flush(o.deliver(run(o.router.who()), nil)) }()
	}
	return run != nil
}

// DoOn is Do on one node of a Cluster. It follows no redirection.
func (r *Redis) DoOn(node string, identity Identity, commands ...[]byte) [][]byte {
	route := r.sharedRoute(sharedKey{node, identity, 0})
	defer route.Release()
	replies, _ := roundTrip(route, commands)
	return replies
}

// Redirection reports whether node's reply says that a command was not run because of where its keys are.
// If the reply is an ASK that names a node of the Cluster, importer is that node. It may block.
func (r *Redis) Redirection(node string, reply []byte) (importer string, redirected bool) {
	if r.cluster == nil || !isRedirect(reply) {
		return "", false
	}
	switch words := strings.Fields(string(resp.Text(reply))); {
	case words[0] == "MOVED":
		wake.Signal(r.cluster.stale)
	case words[0] == "ASK" && len(words) == 3:
		if target := completeAddress(words[2], node); r.cluster.isTarget(target, true) || r.cluster.vet(target) {
			importer = target
		}
	}
	return importer, true
}
