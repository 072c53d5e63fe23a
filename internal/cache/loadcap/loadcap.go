// Package loadcap keeps the running loads of one cache-aside rule within max_loads, over all proxies.
//
// A place is the right to run one load. Each proxy queues its own callers, and reports to Redis how many places it has and how long
// the first in its queue have waited. A proxy that falls silent for 2 s loses its places. While Redis refuses the report, each proxy counts alone.
package loadcap

import (
	"slices"
	"sort"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/base"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// A proxy reports every queuePoll while it has a queue, and otherwise every heartbeat while it has places.
	queuePoll, heartbeat = 10 * time.Millisecond, 250 * time.Millisecond
	// A load is nested if its connection has a place already, as when a page's loader misses one of the page's parts.
	// One connection at a time may take sparePlaces beyond the cap for nested loads, so that some loader can always finish.
	// They are few because a pool lends a loader's connection to other callers, whose loads look nested too.
	sparePlaces = 3
	// nestedLead is subtracted from a nested load's time of arrival, which puts it ahead of all other loads.
	nestedLead = 1000 * time.Hour
)

// Cap is one rule's places on this proxy. Any goroutine may use it.
type Cap struct {
	rule  *base.Runtime
	share share
	poke  chan struct{}

	mu       sync.Mutex
	limit    int
	byCaller map[caller]*Place
	queue    []*Place // by rank
	fresh    []*Place // that have yet to be granted or denied
	running  []*Place
	serving  bool // the goroutine of serve is running
}

// caller is the commands that a client has sent together. It waits for all their replies, so they count as one load.
type caller struct {
	client   int
	pipeline uint64
}

// State is how far a Place has come.
type State int32

// The states, in their order.
const (
	Asked   State = iota
	Denied        // none was free, and it is still in the queue
	Granted       // the caller may load
	ended         // nobody has it any more
)

// Place is one caller's right to load, or its wait for that.
type Place struct {
	cap    *Cap
	caller caller
	rank   time.Time // orders the queue
	nested bool      // its connection had a granted place when it asked
	state  atomic.Int32

	// Cap.mu guards these.
	users   int // calls of Ask that have not been undone by Leave
	changed []func()
	spare   bool // it was granted beyond the cap
}

// Caps has a proxy's caps. They outlive a reload, as the loads that they count do. The zero value is ready for any goroutine.
type Caps struct{ byRule sync.Map }

// Of returns the cap of a rule that has max_loads.
func (cs *Caps) Of(rule *base.Runtime, redis *store.Runner) *Cap {
	type name struct {
		db   int
		rule string
	}
	key := []byte(command.ReservedPrefix + "loads:" + rule.Name)
	known, _ := cs.byRule.LoadOrStore(name{rule.DB, rule.Name},
		&Cap{rule: rule, share: share{redis, key, rule.Random.Token()}, poke: make(chan struct{}, 1), byCaller: map[caller]*Place{}})
	c := known.(*Cap)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.limit = rule.MaxLoads
	return c
}

// Ask returns the place of peer's pipeline, which the caller must Leave. It does not block.
// changed is called, with no lock held, when the place is denied and when it is granted. It must not block either.
func (c *Cap) Ask(peer feature.Peer, arrived time.Time, changed func()) *Place {
	c.mu.Lock()
	defer c.mu.Unlock()
	who := caller{peer.ID, peer.Pipeline}
	p := c.byCaller[who]
	if p == nil {
		p = &Place{cap: c, caller: who, rank: arrived}
		if p.nested = slices.ContainsFunc(c.running, func(other *Place) bool { return other.caller.client == peer.ID }); p.nested {
			p.rank = arrived.Add(-nestedLead)
		}
		at := sort.Search(len(c.queue), func(i int) bool { return c.queue[i].rank.After(p.rank) })
		c.byCaller[who], c.queue, c.fresh = p, slices.Insert(c.queue, at, p), append(c.fresh, p)
		c.rule.Stats.QueuedLoads.Inc()
		c.pokeLocked()
	}
	if p.users++; p.State() < Granted {
		p.changed = append(p.changed, changed)
	}
	return p
}

// State returns how far the place has come. It does not block.
func (p *Place) State() State { return State(p.state.Load()) }

// Leave undoes one Ask. The place ends when every Ask has been undone.
func (p *Place) Leave() {
	c := p.cap
	c.mu.Lock()
	defer c.mu.Unlock()
	if p.users--; p.users > 0 {
		return
	}
	switch State(p.state.Swap(int32(ended))) {
	case Granted:
		c.running = without(c.running, p)
		c.pokeLocked()
	default:
		c.queue = without(c.queue, p)
		c.rule.Stats.QueuedLoads.Dec()
	}
	delete(c.byCaller, p.caller)
}

func without(places []*Place, p *Place) []*Place {
	at := slices.Index(places, p)
	return slices.Delete(places, at, at+1)
}

func (c *Cap) pokeLocked() {
	wake.Signal(c.poke)
	if !c.serving {
		c.serving = true
		c.rule.Tasks.Go(c.serve)
	}
}

// serve reports to Redis and hands out places, until it has reported that it has and wants none.
func (c *Cap) serve() {
	for {
		c.mu.Lock()
		now, fresh, spare := c.rule.Now(), c.fresh, c.nextSpareLocked()
		own := claim{limit: c.limit, running: len(c.running), queued: len(c.queue), spare: spare != nil || slices.ContainsFunc(c.running, func(p *Place) bool { return p.spare })}
		first := slices.Clone(c.queue[:min(len(c.queue), max(c.limit-len(c.running), 0)+1)])
		c.fresh = nil
		c.mu.Unlock()
		for _, p := range first {
			own.waited = append(own.waited, now.Sub(p.rank))
		}

		granted, hasSpare, err := c.share.report(own)
		if err != nil {
			c.rule.Warn("cannot share max_loads with other proxies, so it holds for this one alone", err)
		}
		if !hasSpare {
			spare = nil
		}
		if !c.settle(first[:granted], spare, fresh, own.running+own.queued == 0) {
			return
		}
		pause := heartbeat
		if own.queued > 0 {
			pause = queuePoll
		}
		if !wake.SleepUnless(c.rule.Tasks.Context(), pause, c.poke) {
			return
		}
	}
}

// nextSpareLocked returns the first nested load that may have a spare place, or nil.
func (c *Cap) nextSpareLocked() *Place {
	taken, owner := 0, 0
	for _, p := range c.running {
		if p.spare {
			taken, owner = taken+1, p.caller.client
		}
	}
	for _, p := range c.queue {
		if !p.nested || taken == sparePlaces {
			break
		}
		if taken == 0 || p.caller.client == owner {
			return p
		}
	}
	return nil
}

// settle tells the callers what Redis has decided, and reports whether serve must go on.
func (c *Cap) settle(granted []*Place, spare *Place, fresh []*Place, wasIdle bool) (more bool) {
	var changed []func()
	c.mu.Lock()
	grant := func(p *Place, asSpare bool) {
		if p != nil && p.State() < Granted {
			p.state.Store(int32(Granted))
			c.queue, c.running = without(c.queue, p), append(c.running, p)
			changed, p.changed, p.spare = append(changed, p.changed...), nil, asSpare
			c.rule.Stats.QueuedLoads.Dec()
		}
	}
	for _, p := range granted {
		grant(p, false)
	}
	grant(spare, true)
	for _, p := range fresh {
		if p.state.CompareAndSwap(int32(Asked), int32(Denied)) {
			changed = append(changed, p.changed...)
		}
	}
	more = !wasIdle || len(c.byCaller) > 0
	c.serving = more
	c.mu.Unlock()
	for _, tell := range changed {
		tell()
	}
	return more
}
