package maintain

import (
	"context"
	"crypto/rand"
	"log/slog"
	"maps"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

const leaveTimeout = time.Second

// Replacer is the service that invalidates what a rule's former query has cached. Each proxy announces its queries in the ledgers.
// Once no proxy loads with the former query, one of them sweeps the rule's keys for the whole fleet. Until that sweep ends, readers
// may get either form.
//
// It must be configured and closed after the cache.
type Replacer struct {
	redis   *upstream.Redis
	cache   *cache.Cache
	log     *slog.Logger
	id      string
	routine *feature.Routine

	mu      sync.Mutex
	pending []*Keys // configurations not yet adopted; none may be skipped, since each may have cached something

	// Only round uses these, and Close after the last round.
	keys             *Keys
	members, leaving map[member]family
	sweep            *sweep // nil unless one is running; a proxy runs one at a time
	workingKeys      map[member]*job
}

// NewReplacer returns a Replacer with no rules.
func NewReplacer(env feature.Env, cache *cache.Cache) *Replacer {
	r := &Replacer{redis: env.Redis, cache: cache, log: env.Log, id: rand.Text(), leaving: map[member]family{}}
	r.routine = feature.NewRoutine(r.round)
	return r
}

// Configure implements feature.Service.
func (r *Replacer) Configure(cfg *policy.Config, sources *source.Set) {
	keys := NewKeys(r.redis, r.cache, cfg, sources)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pending = append(r.pending, &keys)
	r.routine.Configure(cfg, sources)
}

func (r *Replacer) round(ctx context.Context, _ *policy.Config) time.Duration {
	r.adoptPending(ctx)
	if r.announce(ctx) {
		return announcePause
	}
	return retryPause
}

// Close implements feature.Service. It tells the ledgers that this proxy no longer loads with its queries.
func (r *Replacer) Close() {
	r.routine.Close()
	ctx, cancel := context.WithTimeout(context.Background(), leaveTimeout)
	defer cancel()
	r.adoptPending(ctx)
	r.adopt(ctx, r.keys, nil)
	r.announce(ctx) // If this fails, the proxy's entries expire after memberLife.
}

func (r *Replacer) adoptPending(ctx context.Context) {
	r.mu.Lock()
	pending := r.pending
	r.pending = nil
	r.mu.Unlock()
	for _, keys := range pending {
		r.adopt(ctx, keys, keys.members(r.id))
	}
}

// adopt makes members the proxy's entries in the ledgers. Its other entries move to leaving, until announce has withdrawn them.
func (r *Replacer) adopt(ctx context.Context, keys *Keys, members map[member]family) {
	r.endSweep(ctx)
	maps.Copy(r.leaving, r.members)
	maps.DeleteFunc(r.leaving, func(m member, _ family) bool { return members[m] != nil })
	r.keys, r.members, r.workingKeys = keys, members, map[member]*job{}
}

// announce reports to each ledger, and starts or stops a sweep as the ledgers say. It returns false if the next round should come
// soon, because Redis failed or some proxy still loads with another query.
func (r *Replacer) announce(ctx context.Context) (stable bool) {
	stable = true
	visit := func(m member, rules family, what step, owed int64) (ledgerState, error) {
		found, err := r.keys.tell(ctx, m, rules, what, owed)
		if err != nil { // An outage is reported elsewhere.
			r.log.Debug("cannot tell Redis a rule's query", "rule", rules[0].Name, "error", err)
		}
		stable = stable && err == nil && !found.mixed
		return found, err
	}
	for m, rules := range r.leaving {
		if _, err := visit(m, rules, leave, 0); err == nil {
			delete(r.leaving, m)
		}
	}
	if r.sweep != nil && wake.Happened(r.sweep.done) {
		r.endSweep(ctx)
	}
	for m, rules := range r.members { // A map's order is random, so a sweep that keeps failing cannot starve the others.
		if r.sweep != nil && r.sweep.member != m {
			_, _ = visit(m, rules, stay, 0)
			continue
		}
		var running int64
		if r.sweep != nil {
			running = r.sweep.owed
		}
		found, err := visit(m, rules, claim, running)
		if err == nil && found.owed != running {
			r.endSweep(ctx)
		}
		if r.sweep == nil && found.owed != 0 {
			r.startSweep(ctx, m, found.owed)
		}
	}
	return stable
}

func (r *Replacer) startSweep(ctx context.Context, m member, owed int64) {
	ctx, stop := context.WithCancel(ctx)
	s := &sweep{Keys: *r.keys, member: m, rules: r.members[m], owed: owed, workingKey: r.workingKeys[m], stop: stop, done: make(chan struct{})}
	r.sweep = s
	go func() {
		defer r.routine.Wake()
		defer close(s.done)
		name := s.rules[0].Name
		r.log.Info("comparing a rule's cached keys with its query, as they may be from another", "rule", name)
		if err := s.run(ctx); err == nil {
			r.log.Info("a rule's cached keys agree with its query", "rule", name, "invalidated", s.invalidated)
		} else if ctx.Err() == nil {
			r.log.Warn("some of a rule's cached keys may still be from another query", "rule", name, "error", err)
			wake.Sleep(ctx, announcePause)
		}
	}()
}

func (r *Replacer) endSweep(ctx context.Context) {
	s := r.sweep
	if s == nil {
		return
	}
	s.stop()
	<-s.done
	r.workingKeys[s.member], r.sweep = s.workingKey, nil
	if s.complete {
		_, _ = s.tell(ctx, s.member, s.rules, settle, s.owed) // If this fails, the sweep is done again.
	}
}
