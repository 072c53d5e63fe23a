// Package aside protects keys that the application fills itself. It holds their readers while one of them loads.
// Where a rule allows it, it also gives a hot key's reader an early nil, jitters TTLs, and drops a fill that may be older than a delete.
//
// What becomes of a miss or a write is decided in Redis, by record.lua, so that all proxies decide alike.
package aside

import (
	"slices"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/base"
	"github.com/cacheproxy/cacheproxy/internal/cache/batch"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// shortestNil is how long a nil is outstanding at least, and lateNil the same under late_fill_ttl.
	shortestNil, lateNil = 2 * time.Second, 30 * time.Second
	// shortestRest is how long it still is once another's fill has come. Two quick loads would leave no room for a busy machine.
	shortestRest = 100 * time.Millisecond
)

// Rule is one cache-aside rule of one configuration. Any goroutine may use it.
type Rule struct {
	*base.Runtime
	// Expect, unless nil, is told of keys that the application is about to find absent, and so may fill.
	Expect func(keys ...[]byte) error
	// Invalidated says that also_invalidate or invalidate_on can reach the rule's keys.
	Invalidated bool

	records  records
	requests *batch.Queue[request]
	clients  *Clients
	flights  flights
	shapes   shapes
	places   *places // nil without max_loads

	adviseHold sync.Once
}

// request is an event on its way to Redis.
type request interface {
	// event is called when the request's batch is about to be sent.
	event() event
	// answered must not block.
	answered(result)
}

// New returns a rule whose records are in db.
func New(rule *base.Runtime, db store.DB, clients *Clients) *Rule {
	r := &Rule{Runtime: rule, records: records{Runner: store.Runner{DB: db}}, clients: clients}
	r.requests = batch.NewQueue(r.send)
	r.flights.byKey, r.shapes.byID = map[string]*flight{}, map[uint64]*knownShape{}
	if rule.MaxLoads > 0 {
		r.places = &places{Cap: clients.caps.Of(rule, &r.records.Runner), rule: r, byKey: map[string][]*placedLoad{}}
	}
	return r
}

// KeepsRecords reports whether a rule has any use for records. invalidated is as in Rule.
func KeepsRecords(rule *policy.Rule, invalidated bool) bool {
	return rule.Kind == policy.CacheAside && (rule.Hold > 0 || alters(rule) || invalidated)
}

// alters reports whether a rule's settings let the proxy change what a client stores or reads.
func alters(r *policy.Rule) bool {
	return r.Recomputable || r.Jitter != policy.Jitter{} || r.TTL > 0 || r.LateFillTTL > 0 || r.RefreshAhead > 0
}

func (r *Rule) keepsRecords() bool { return KeepsRecords(r.Rule, r.Invalidated) }

// MayDrop reports whether the rule's fills are expected to be dropped now and then. Under any other rule, only a purge causes that.
func (r *Rule) MayDrop() bool { return r.Recomputable || r.Invalidated }

// Alters reports whether the rule's events may change a key, and so must keep their place among a client's commands.
func (r *Rule) Alters() bool { return r.Invalidated || alters(r.Rule) }

// nilLife returns how long a nil is outstanding while no fill comes.
func (r *Rule) nilLife(load time.Duration) time.Duration {
	if r.LateFillTTL > 0 {
		return max(4*load, 2*r.Hold, lateNil)
	}
	return max(4*load, 2*r.Hold, shortestNil)
}

func (r *Rule) submit(key []byte, req request) { r.requests.Add(r.records.Redis.PrimaryOf(key), req) }

func (r *Rule) send(requests []request) {
	defer r.Tasks.Track()()
	events := make([]event, len(requests))
	for i, req := range requests {
		events[i] = req.event()
	}
	results := r.records.run(events)
	var absent [][]byte
	for i, found := range results {
		if found.failure != nil {
			r.Warn("cannot keep the record of a key's misses", resp.Err(found.failure))
		} else if name := events[i].name; r.Expect != nil && (name == missEvent && found.state != cached || found.state == granted) {
			absent = append(absent, events[i].key)
		}
	}
	if absent != nil {
		_ = r.Expect(absent...) // It is told of the fills too.
	}
	// Backwards, so that a pipeline's replies are all ready when its first is, and leave in one write.
	for i, req := range slices.Backward(requests) {
		req.answered(results[i])
	}
}
