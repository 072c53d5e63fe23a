// Package aside protects keys that the application fills itself, with GET, compute, SET. It makes the readers of a missing key
// wait while one of them loads it. Where a rule allows that, it also refreshes hot keys early, jitters TTLs, and drops a fill
// that may be older than a delete.
//
// A nil is Redis's answer for a missing key. It is outstanding while the application may still answer it with a fill.
// Each key's outstanding nils and its lease are kept in Redis, in a companion key called its record. An event is one
// change to a record. record.lua applies the events, so that all proxies decide alike.
//
// A miss takes these steps:
//
//  1. The read is relayed. If Redis answers nil, the read becomes a reader (reader.go) and joins its key's flight (flight.go).
//  2. The flight sends one event for all its readers. The script counts the nils, and answers with a state (record.go),
//     such as cached, granted or leased. A lone first miss creates the record with one SET NX instead.
//  3. Readers that meet another's lease are held. The flight asks again every 10 ms, and at once after a write through
//     this proxy. Once the key is there, each reader repeats its own command. Only a held reader has a goroutine.
//  4. Under max_loads, a reader needs a place before it gets nil (places.go). If it cannot wait for one, it gets an error.
//  5. A nil is in the record before the client gets it, and so before the application reads its row.
//     If Redis does not answer, the client gets its nil shortly after hold all the same.
//  6. A write is sent unchanged, between its events (write.go). Where fills may be dropped, a delete's event comes before the
//     delete, and a fill's event shares a transaction with the fill. Under a bare prefix the event follows on the
//     proxy's own connection, so the client's user needs no further right.
//
// A fill does not say which nil it answers, since a pool may send it on any connection. So a record keeps counts, not a list.
// model_test.go has the same rules in Go, and explore_test.go checks them on every schedule of three loaders and two commits.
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
	// shortestNil is the least time for which a nil is outstanding. lateNil replaces it under late_fill_ttl.
	shortestNil, lateNil = 2 * time.Second, 30 * time.Second
	// Once a fill has come, the key's other nils are outstanding for only two load times, but at least for shortestRest.
	// Code with singleflight never answers those nils, and while they are outstanding a delete gets the next fills dropped.
	// The price is that a loader which stalls for longer can store a stale value: the proxy cannot tell it from one that will never fill.
	shortestRest = 100 * time.Millisecond
)

// Rule is one cache-aside rule of one configuration. Any goroutine may use it.
type Rule struct {
	*base.Runtime
	// Expect, unless nil, is called with keys that the application is about to find absent, so that the index of groups has them before their fills.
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
	// answered takes the event's result. It must not block.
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

// KeepsRecords reports whether a rule needs records. invalidated has the meaning of Rule.Invalidated.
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

// send runs a batch of events, and gives each request its result.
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
		_ = r.Expect(absent...) // A failure is harmless, since each fill enters its key too.
	}
	// A client's replies are written as soon as its first is ready. In reverse order, a pipeline's replies leave in one write.
	for i, req := range slices.Backward(requests) {
		req.answered(results[i])
	}
}
