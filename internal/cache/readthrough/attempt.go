package readthrough

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/cache/batch"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// attempt is one try to find or load a key. It takes each of these steps in a batch with the other attempts that are ready:
//
//	peek (only behind another's lease) ─▶ acquire ─▶ the source ─▶ Loaded ─▶ fill or release
//
// Any step may end it. Its caller sleeps until then, and the steps run on the goroutines of their batches.
type attempt struct {
	Lease
	Outcome
	rule   *Rule
	flight *flight // nil for a refresh or a plain query, which runs even if no reader waits
	ended  sync.WaitGroup

	began       time.Time    // when it went to the source
	unsentFor   atomic.Int64 // nanoseconds after began at which its query had not been sent yet
	leased      bool
	fingerprint string
	renewing    atomic.Bool // its last renewal is still under way
}

func (r *Rule) newAttempt(key []byte, f *flight) *attempt {
	a := &attempt{Lease: Lease{key, r.Random.Token()}, rule: r, flight: f}
	a.ended.Add(1)
	return a
}

func (a *attempt) lease() Lease { return a.Lease }

func (a *attempt) queueIn(step *batch.Queue[*attempt]) { step.Add(a.rule.store.Node(a.Key), a) }

// run starts at a step, and waits for the end.
func (a *attempt) run(step *batch.Queue[*attempt]) *Outcome {
	a.queueIn(step)
	a.ended.Wait()
	return &a.Outcome
}

// query loads the key without a lease, and so stores nothing.
func (a *attempt) query() *Outcome {
	a.rule.loader.Start(a.rule.Tasks.Context(), a.load(a.rule.Now()))
	a.ended.Wait()
	return &a.Outcome
}

func (a *attempt) end() {
	if a.leased {
		a.rule.leases.letGo(a)
	}
	if !a.Stored && a.scratch.name != "" {
		a.rule.discardSoon(a.scratch.name)
	}
	a.ended.Done()
}

// endAll ends attempts in reverse order. A client's replies are written as soon as its first is ready, so a pipeline's then leave in one write.
func endAll(all []*attempt) {
	for _, a := range slices.Backward(all) {
		a.end()
	}
}

// peek ends the attempts whose key is still leased to the same holder, and passes the others on. It costs Redis far less than acquire does.
func (r *Rule) peek(all []*attempt) {
	for i, found := range r.store.Peek(r.Tasks.Context(), each(all, func(a *attempt) []byte { return a.Key })...) {
		if a := all[i]; found.State == Leased && found.Text == a.flight.holder {
			a.meet(found)
			a.end()
		} else {
			a.queueIn(r.acquires)
		}
	}
}

// acquire finds each key's value or another's lease in the store, or else starts its load.
func (r *Rule) acquire(refreshBelow time.Duration, all []*attempt) {
	asked := r.Now()
	findings := r.store.Acquire(r.Tasks.Context(), refreshBelow, each(all, (*attempt).lease)...)
	now, loads := r.Now(), make([]source.Load, 0, len(all))
	var over []*attempt
	for i, found := range findings {
		switch a := all[i]; {
		case found.Err != nil:
			r.Stats.Errors.Inc()
			r.Warn("cannot ask Redis for a lease", found.Err)
			a.Err, over = fmt.Errorf("cannot ask Redis for a lease: %w", found.Err), append(over, a)
		case found.State == Granted:
			if refreshBelow > 0 {
				r.Stats.Refreshes.Inc()
			}
			a.leased, a.fingerprint, loads = true, found.Text, append(loads, a.load(now))
			r.leases.keep(a)
		case found.State == Refused && refreshBelow == 0:
			a.refuse("Redis refused a lease, so the load will not be cached", errors.New(found.Text))
			loads = append(loads, a.load(now))
		case found.State == Leased:
			a.meet(found)
			over = append(over, a)
		default:
			a.Missing, a.Stored, a.Value.Bytes = found.State == Negative, found.State == Cached, []byte(found.Text)
			a.Deadline, a.Life, a.asOf, over = found.Deadline, found.Life, asked, append(over, a)
		}
	}
	if len(loads) > 0 {
		r.loader.Start(r.Tasks.Context(), loads...)
	}
	endAll(over)
}

// meet notes another's lease.
func (a *attempt) meet(lease Finding) {
	a.holder, a.overdue = cmp.Or(lease.Text, "unknown"), leaseTTL-lease.Life > overdueAfter
}

func (a *attempt) refuse(message string, cause error) {
	a.Refused = true
	a.rule.Stats.Refused.Inc()
	a.rule.Warn(message, cause)
}

func (a *attempt) load(now time.Time) source.Load {
	a.began = now
	a.rule.Stats.Loads.Inc()
	request := backend.Request{Args: a.rule.Args(a.Key)}
	if a.flight != nil {
		request.Key = a.flight.name
	} else {
		request.Key = string(a.Key)
	}
	return source.Load{Request: request, Asker: a}
}

// Wanted implements source.Asker.
func (a *attempt) Wanted() bool {
	now := a.rule.Now()
	a.unsentFor.Store(int64(now.Sub(a.began)))
	return a.flight == nil || a.flight.wanted(now)
}

// Loaded implements source.Asker.
func (a *attempt) Loaded(value backend.Value, err error) {
	r := a.rule
	a.Value, a.queried = value, a.began.Add(time.Duration(a.unsentFor.Load()))
	a.asOf = a.queried
	// Redis cannot hold a hash or sorted set with nothing in it.
	empty := r.Load.As == policy.Hash && len(value.Fields) == 0 || r.Load.As == policy.ZSet && len(value.Members) == 0
	if a.Missing = errors.Is(err, backend.ErrNotFound) || err == nil && empty; !a.Missing {
		a.Err = err
	}
	if !errors.Is(err, source.ErrUnwanted) {
		r.Stats.LoadTime.Observe(r.Now().Sub(a.began).Seconds())
		if a.Err != nil {
			r.Stats.Errors.Inc()
			r.Stats.LastLoad.Failed(a.Key, err, source.TurnedAway(err))
			r.Warn("a load failed", err)
		} else {
			r.Stats.LastLoad.Succeeded()
		}
	}
	switch {
	case !a.leased:
		a.end()
	case a.Err != nil:
		a.queueIn(r.releases)
	case isLarge(value):
		go a.fillAlone()
	default:
		a.queueIn(r.fills)
	}
}

// isLarge reports whether a value would keep the others of its batch waiting.
func isLarge(value backend.Value) bool {
	const largeBytes, manyParts = 64 << 10, 128
	size := len(value.Bytes)
	if len(value.Fields)+len(value.Members) > manyParts {
		return true
	}
	for _, f := range value.Fields {
		size += len(f.Name) + len(f.Value)
	}
	for _, m := range value.Members {
		size += len(m.Name)
	}
	return size > largeBytes
}

// fillAlone builds a hash or sorted set under another name first, so that readers never see a part of it.
func (a *attempt) fillAlone() {
	r := a.rule
	if r.Load.As == policy.Hash || r.Load.As == policy.ZSet {
		if r.stage(a.Key, &a.Outcome); a.scratch.err != nil {
			a.refuse("Redis refused a fill", a.scratch.err)
			a.queueIn(r.releases)
			return
		}
	}
	r.fill([]*attempt{a})
}

func (a *attempt) toFill() Fill {
	f := Fill{Lease: a.Lease, Fingerprint: a.fingerprint, Missing: a.Missing, Scratch: a.scratch.name}
	if f.Missing {
		f.Life = a.rule.Random.NegativeEntryTTL()
	} else {
		f.Life, f.Value, f.Fields, f.Members = a.rule.EntryLife(), a.Value.Bytes, a.Value.Fields, a.Value.Members
	}
	return f
}

// fill stores the results whose leases have lasted.
func (r *Rule) fill(all []*attempt) {
	r.storing.RLock()
	defer r.storing.RUnlock()
	if r.retired {
		r.Stats.Voided.Add(float64(len(all)))
		r.release(all)
		return
	}
	fills, sent := each(all, (*attempt).toFill), r.Now()
	over := make([]*attempt, 0, len(all))
	for i, filled := range r.store.Fill(r.Tasks.Context(), fills...) {
		a := all[i]
		switch {
		case filled.Err != nil:
			a.refuse("Redis refused a fill", filled.Err)
			a.queueIn(r.releases)
			continue
		case filled.Voided:
			r.Stats.Voided.Inc()
		case a.Missing:
			a.asOf = sent
		default:
			a.asOf, a.Stored, a.Deadline = sent, true, filled.Deadline
			r.Due.Filled(a.Key, fills[i].Life)
			if r.queried != nil {
				r.queried.Set(feature.KeyOf(a.Key), a.queried)
			}
		}
		over = append(over, a)
	}
	endAll(over)
}

// release gives up the leases, so that other proxies can load at once. It waits no longer than those would take to revoke them.
func (r *Rule) release(all []*attempt) {
	ctx, cancel := context.WithTimeout(context.Background(), overdueAfter+leaseGrace)
	defer cancel()
	_, _ = wake.Await(ctx, func() struct{} {
		r.store.Renew(ctx, 0, each(all, (*attempt).lease)...)
		return struct{}{}
	})
	endAll(all)
}
