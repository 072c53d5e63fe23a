package aside

import (
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/loadcap"
	"github.com/cacheproxy/cacheproxy/internal/feature"
)

const (
	// connIDs keeps an ID within the fourteen digits that Lua's JSON has for a number.
	connIDs = 1e14
	// leasesPerClient is how many of a connection's latest leases end when it closes.
	leasesPerClient = 16
	// longestLoad is how long after a nil a write is still timed as its fill.
	longestLoad = time.Minute
	// rememberedLoads is the size of the table of running loads.
	rememberedLoads = 1 << 14
	// rememberedCallers bounds the connections that are remembered for one load, and the table of dropped fills.
	rememberedCallers = 64
)

// connID names a client's connection among those of all proxies.
type connID int64

// Clients is what a proxy remembers of the nils that it has given. It outlives a reload, and any goroutine may use it.
type Clients struct {
	tasks *feature.Tasks
	first connID
	caps  loadcap.Caps

	mu      sync.Mutex
	loads   []load                         // by the key's hash; a collision forgets the older load
	holders map[int]*holder                // by the client's ID
	dropped [rememberedCallers]droppedFill // by the client's ID
}

// droppedFill is a client's latest NX fill that was dropped. It is forgotten when that client next gets the key's lease.
type droppedFill struct {
	client int
	key    feature.Key
	at     time.Time
}

// caller is a client that has had a nil without the lease.
type caller struct {
	client   int
	at       time.Time
	repeated bool // it has had its first repeat
}

// load counts the nils that this proxy has given for one key, and the writes through this proxy that have answered them.
type load struct {
	key         feature.Key
	latest      time.Time // of the nils
	nils, fills int
	holder      int // the client that had the last lease
	others      []caller
}

// holder is a connection that has had a lease. It keeps its latest leases in a ring.
type holder struct {
	leases [leasesPerClient]lease
	next   int
}

type lease struct {
	rule *Rule
	key  []byte
	due  time.Time
}

// NewClients returns a Clients that remembers nothing yet.
func NewClients(tasks *feature.Tasks) *Clients {
	return &Clients{tasks: tasks, first: rand.N[connID](connIDs), holders: map[int]*holder{}} //nolint:gosec // It only needs to differ between proxies.
}

func (c *Clients) conn(clientID int) connID { return (c.first + connID(clientID)) % connIDs }

// loadLocked returns a copy of key's load, which has no nils if none is running, and its slot in the table.
func (c *Clients) loadLocked(r *Rule, key []byte, now time.Time) (_ load, slot *load) {
	if c.loads == nil {
		c.loads = make([]load, rememberedLoads)
	}
	hash := feature.KeyOf(key) + feature.Key(r.DB)<<1 //nolint:gosec // A database's number is not negative.
	slot = &c.loads[hash>>1%rememberedLoads]
	if slot.key != hash || slot.fills == slot.nils || now.Sub(slot.latest) > longestLoad {
		return load{key: hash}, slot
	}
	return *slot, slot
}

// nilKind is why a client gets a nil.
type nilKind uint8

const (
	withoutLease nilKind = iota
	withLease
	againToHolder
)

// noteNil is called before a client is told that key is absent.
func (c *Clients) noteNil(r *Rule, peer feature.Peer, key []byte, shape uint64, kind nilKind) {
	r.Stats.Loads.Inc()
	now := r.Now()
	r.count(shape, key, now, Tally{Nils: 1})
	c.mu.Lock()
	defer c.mu.Unlock()
	l, slot := c.loadLocked(r, key, now)
	l.nils, l.latest = l.nils+1, now
	switch kind {
	case withoutLease:
		if !slices.ContainsFunc(l.others, func(other caller) bool { return other.client == peer.ID }) {
			l.others = append(l.others[max(len(l.others)+1-rememberedCallers, 0):], caller{client: peer.ID, at: now})
		}
	case againToHolder:
		l.holder = peer.ID // The holder's first fill may have ended the load that had this.
	case withLease:
		l.holder, l.others = peer.ID, nil
		c.noteLeaseLocked(peer, lease{r, key, now.Add(r.Hold)})
		// Django reads a key again after its NX fill, and stores nothing if the key is absent.
		// That read must not keep the lease, or other readers would wait for a fill that never comes.
		if d := &c.dropped[peer.ID%rememberedCallers]; d.client == peer.ID && d.key == feature.KeyOf(key) && now.Sub(d.at) < shortestNil {
			*d = droppedFill{}
			c.passOn(r, peer, key)
		}
	}
	*slot = l
}

func (c *Clients) noteLeaseLocked(peer feature.Peer, l lease) {
	h := c.holders[peer.ID]
	if h == nil {
		h = &holder{}
		c.holders[peer.ID] = h
		c.tasks.Go(func() { c.awaitClose(peer) })
	}
	h.leases[h.next], h.next = l, (h.next+1)%leasesPerClient
}

// noteDropped is called before a client hears the reply to an NX fill that was dropped.
func (c *Clients) noteDropped(r *Rule, clientID int, key []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dropped[clientID%rememberedCallers] = droppedFill{clientID, feature.KeyOf(key), r.Now()}
}

// takeRepeat reports whether this is a client's first read of key after a nil that it got without the lease, during the
// lease that began at leasedAt. It reports true only once.
//
// The holder's first repeat is noted in the record instead. This table may forget a load, and knows a lease's start only to
// within a poll. That is good enough for this rare case, but GET, lock, GET makes the holder repeat on every load.
func (c *Clients) takeRepeat(r *Rule, clientID int, key []byte, leasedAt time.Time) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	l, _ := c.loadLocked(r, key, r.Now())
	for i, other := range l.others {
		// A lease's start is known only to within a poll.
		if other.client == clientID && !other.repeated && other.at.Add(pollEvery).After(leasedAt) {
			l.others[i].repeated = true
			return true
		}
	}
	return false
}

// noteFill counts a write as a fill, and returns key's load as it was before. The result has no nils if no load is running.
func (c *Clients) noteFill(r *Rule, key []byte, now time.Time) load {
	c.mu.Lock()
	defer c.mu.Unlock()
	l, slot := c.loadLocked(r, key, now)
	if l.nils > 0 {
		slot.fills++
	}
	return l
}

// holds reports whether a client has had key's lease, and that load is still running.
func (c *Clients) holds(r *Rule, clientID int, key []byte) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	l, _ := c.loadLocked(r, key, r.Now())
	return l.nils > 0 && l.holder == clientID
}

// awaitClose passes on the leases that a connection leaves behind.
func (c *Clients) awaitClose(peer feature.Peer) {
	select {
	case <-peer.Closed: // A fill may still be on its way when the client hangs up.
	case <-c.tasks.Context().Done():
		return
	}
	c.mu.Lock()
	h := c.holders[peer.ID]
	delete(c.holders, peer.ID)
	c.mu.Unlock()
	for _, l := range h.leases {
		if l.rule != nil && l.rule.Now().Before(l.due) {
			c.passOn(l.rule, peer, l.key)
		}
	}
}

// passOn ends a client's lease, so that a waiting reader gets it. If that fails, the lease lapses.
func (c *Clients) passOn(r *Rule, peer feature.Peer, key []byte) {
	e := &Event{rule: r, what: event{closedEvent, hasRecord, key, []int64{int64(c.conn(peer.ID))}}}
	e.Start(func(error) { r.Wake(key) })
}
