package cluster

import (
	"bytes"
	"maps"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// router is one client's route into a Cluster. It sends each command to the node that holds its keys, and follows redirections.
// Three rules keep the commands on a key in order:
//
//   - The router switches to a new slot map only while nothing is in flight. So all commands on one key go to one node, which
//     redirects them in order.
//   - The redirected commands of a slot are followed one at a time, each until it has its reply.
//   - A command with several keys may get TRYAGAIN, so later commands in its slot wait until it is answered.
//
// The lock order is router.mu, privateRouter.state, and then the locks of package upstream.
type router struct {
	cluster  *Cluster
	newRoute func(node string) nodeRoute
	who      func() upstream.Identity

	// Only the goroutine that calls Send uses these.
	slots   *slotMap
	byIndex []nodeRoute // the route to each of slots.primaries, or nil until it is needed
	unsent  []nodeRoute // the routes that have commands for the next Flush
	args    [][]byte
	share   []byte // a buffer for one node's commands of a Batch
	prefix  []byte // a CLIENT CACHING to send before each request for the current command

	mu         sync.Mutex
	progress   sync.Cond
	routes     map[string]nodeRoute
	inflight   int
	exclusive  []int              // slots with a command of several keys in flight
	redirected map[int][]*request // by slot. The first is being followed, and the others wait their turn
}

// nodeRoute is the router's way to one node.
type nodeRoute interface {
	Send(raw []byte, replies int, r upstream.Receiver)
	Flush()
	Release()
	// Dead reports whether all further commands will fail.
	Dead() bool
}

const (
	noSlot = -1
	// keptShare is the largest router.share that a client keeps.
	keptShare = 4 << 10
)

func (c *Cluster) newRouter(who func() upstream.Identity, newRoute func(node string) nodeRoute) *router {
	rt := &router{cluster: c, who: who, newRoute: newRoute, routes: map[string]nodeRoute{}}
	rt.progress.L = &rt.mu
	return rt
}

func (rt *router) nodeRoute(node string) nodeRoute {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if rt.routes[node] == nil {
		rt.routes[node] = rt.newRoute(node)
	}
	return rt.routes[node]
}

// Flush implements upstream.Shared.
func (rt *router) Flush() {
	for _, route := range rt.unsent {
		route.Flush()
	}
	rt.unsent = rt.unsent[:0]
}

// Release implements upstream.Shared.
func (rt *router) Release() {
	for _, route := range rt.openRoutes() {
		route.Release()
	}
}

func (rt *router) openRoutes() map[string]nodeRoute {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	return maps.Clone(rt.routes)
}

// Send implements upstream.Shared.
func (rt *router) Send(raw []byte, replies int, r upstream.Receiver) {
	rt.each(raw, replies, r, rt.route)
}

// unit is a command, or a whole transaction, which goes to one node.
type unit struct {
	raw     []byte
	replies int
	args    [][]byte // of a command; valid until the next unit is read
	spec    *command.Spec
	slot    int
	several bool // it has more than one key
	crosses bool // its keys lie in more than one slot
	// after is the slot of the previous unit in the same Send. A command with no key goes to that slot's node.
	after int
}

// each cuts raw into units and calls send for each. r gets all their replies, in order.
func (rt *router) each(raw []byte, replies int, r upstream.Receiver, send func(unit, upstream.Receiver)) {
	rt.takeUpSlots()
	u, rest := rt.read(raw)
	if len(rest) == 0 {
		send(u, r)
	} else {
		all := newJoin(r, replies, func(parts [][]byte) []byte { return bytes.Join(parts, nil) })
		for {
			send(u, all.part(u.replies))
			if len(rest) == 0 {
				break
			}
			previous := u.slot
			u, rest = rt.read(rest)
			u.after = previous
		}
		all.start()
	}
	if clear(rt.args); cap(rt.args) > 512 {
		rt.args = nil
	}
}

// takeUpSlots switches to the latest slot map, after waiting for the replies to all that was sent under the old map.
func (rt *router) takeUpSlots() {
	if latest := rt.cluster.slots.Load(); latest != rt.slots {
		rt.drain()
		for _, route := range rt.openRoutes() {
			if rt.slots != nil && route.Dead() {
				return // The old map stays, so that commands sent after a lost one fail too, and do not run on the node's successor.
			}
		}
		rt.slots, rt.byIndex = latest, make([]nodeRoute, len(latest.primaries))
	}
}

// read cuts the first command from raw or, if that is MULTI, everything up to EXEC.
func (rt *router) read(raw []byte) (u unit, rest []byte) {
	u.slot, u.after = noSlot, noSlot
	for rest = raw; ; {
		rt.args, rest = resp.Args(rest, rt.args)
		spec := rt.cluster.redis.Commands().Lookup(rt.args)
		for at := range spec.Keys(rt.args) {
			u.addKey(command.Slot(rt.args[at]))
		}
		if u.replies++; u.replies == 1 {
			u.spec, u.args = spec, rt.args
		}
		if u.spec.Role != command.Multi || spec.Role == command.Exec || len(rest) == 0 {
			u.raw = raw[:len(raw)-len(rest)]
			return u, rest
		}
	}
}

func (u *unit) addKey(slot int) {
	if u.slot == noSlot {
		u.slot = slot
	} else {
		u.several, u.crosses = true, u.crosses || slot != u.slot
	}
}

func (rt *router) route(u unit, r upstream.Receiver) {
	switch {
	case u.crosses && rt.split(u, r):
	case u.slot != noSlot:
		// A command that crosses slots and cannot be split goes to its first key's node, which answers CROSSSLOT.
		rt.toSlot(rt.newRequest(u, r))
	case u.after != noSlot:
		u.slot = u.after
		rt.toSlot(rt.newRequest(u, r))
	default:
		// A PUBLISH or a flush must come after the client's earlier writes on every node.
		if u.spec.Name != "ping" {
			rt.drain()
		}
		if !rt.spread(u, r) {
			rt.toNode(rt.cluster.Home(false).Node, rt.newRequest(u, r))
		}
	}
}

func (rt *router) toSlot(req *request) {
	at := rt.slots.owner[req.slot]
	req.node = rt.slots.primaries[at]
	rt.start(req, rt.routeOf(at))
}

func (rt *router) routeOf(primary uint16) nodeRoute {
	if rt.byIndex[primary] == nil {
		rt.byIndex[primary] = rt.nodeRoute(rt.slots.primaries[primary])
	}
	return rt.byIndex[primary]
}

func (rt *router) toNode(node string, req *request) {
	req.node = node
	rt.start(req, rt.nodeRoute(node))
}

func (rt *router) start(req *request, route nodeRoute) {
	rt.admit(req)
	req.sendOn(route, nil)
	rt.flushLater(route)
}

// admit counts req as in flight. It first waits for any command with several keys in the same slot, which req would overtake after a TRYAGAIN.
func (rt *router) admit(req *request) {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if len(rt.exclusive) > 0 {
		rt.awaitLocked(func() bool { return !slices.Contains(rt.exclusive, req.slot) })
	}
	rt.inflight++
	if req.exclusive {
		rt.exclusive = append(rt.exclusive, req.slot)
	}
}

// admitBatch is admit for a Batch. The whole Batch counts as one request in flight, until leave is called.
func (rt *router) admitBatch(batch upstream.Batch) {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if len(rt.exclusive) > 0 {
		rt.awaitLocked(func() bool {
			return !slices.ContainsFunc(batch.Commands, func(c upstream.BatchCommand) bool { return slices.Contains(rt.exclusive, int(c.Slot)) })
		})
	}
	rt.inflight++
}

// enter counts a request as in flight without the wait in admit. It is for one that is split off a Batch, or that the router
// makes itself.
func (rt *router) enter() {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.inflight++
}

func (rt *router) leave() {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if rt.inflight--; rt.inflight == 0 {
		rt.progress.Signal()
	}
}

// flushLater notes that route has commands for the next Flush.
func (rt *router) flushLater(route nodeRoute) {
	if !slices.Contains(rt.unsent, route) {
		rt.unsent = append(rt.unsent, route)
	}
}

// lineUp queues a redirected request behind the others of its slot, and reports whether it is the first, which is followed at once.
func (rt *router) lineUp(req *request) bool {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if rt.redirected == nil {
		rt.redirected = map[int][]*request{}
	}
	req.linedUp, rt.redirected[req.slot] = true, append(rt.redirected[req.slot], req)
	return len(rt.redirected[req.slot]) == 1
}

// done counts req as answered. If it was redirected, done returns the next redirected request of its slot, which the caller must follow.
func (rt *router) done(req *request) (next *request) {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if rt.inflight--; req.exclusive {
		at := slices.Index(rt.exclusive, req.slot)
		rt.exclusive = slices.Delete(rt.exclusive, at, at+1)
	}
	if rt.inflight == 0 || req.exclusive {
		rt.progress.Signal()
	}
	if !req.linedUp {
		return nil
	}
	if waiting := rt.redirected[req.slot][1:]; len(waiting) > 0 {
		rt.redirected[req.slot] = waiting
		return waiting[0]
	}
	delete(rt.redirected, req.slot)
	return nil
}

func (rt *router) drain() {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.awaitLocked(func() bool { return rt.inflight == 0 })
}

// awaitLocked flushes before it waits, since the replies that it waits for may be to commands that are still unsent.
func (rt *router) awaitLocked(done func() bool) {
	if done() {
		return
	}
	rt.mu.Unlock()
	rt.Flush()
	rt.mu.Lock()
	for !done() {
		rt.progress.Wait()
	}
}
