package source

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	maxBatchKeys = 256
	// A key that is longer than maxBatchedKey goes alone, so that no batch is too large for one message.
	maxBatchedKey = 1 << 10
	// batchPause is how long keys go one by one after their query was found unfit for a batch.
	batchPause = 10 * time.Second
	// minPingTimeout keeps a short timeout from taking a source that is slow to connect for a dead one.
	minPingTimeout = 2 * time.Second
)

// errLoadAlone is a batch's answer for a key that needs a query of its own.
var errLoadAlone = errors.New("not for a batch")

// Loader takes one rule's loads to their source. The way of a load:
//
//  1. Start puts it in the queue, where sweep ends it if it is no longer wanted or can wait no longer.
//  2. dispatch waits for a permit, and then takes as many loads as fit in a batch. So none is answered by a query that began before it did.
//  3. send runs their query on that goroutine, within the timeout.
//  4. settle answers them. If their batch has failed or their connection was refused, it puts them back instead.
//
// A rule has its own breaker, queue and share of the permits, so that its trouble does not spread to others.
// A timeout is a [context.DeadlineExceeded]. Every error but [backend.ErrNotFound] and [ErrUnwanted] is one line that names the source.
type Loader struct {
	runner
	rule    *policy.Rule
	single  backend.Loader // loads one key, with no limits
	batcher batcher        // nil for a custom source
	breaker breaker
	pinging atomic.Bool

	mu sync.Mutex
	queue
	unfitAt time.Time // when the query was last found unfit for a batch; zero after a batch has run
}

// A batcher loads many keys with one query.
type batcher interface {
	// room is how many keys the next batch may take.
	room() int
	loadBatch(ctx context.Context, loads []pending) ([]answer, error)
}

func newLoader(r runner, rule *policy.Rule) *Loader {
	l := &Loader{runner: r, rule: rule}
	if r.custom != nil {
		l.single = &customLoader{source: r.source}
		return l
	}
	sql := &sqlLoader{source: r.source, load: rule.Load, params: parameterNames(rule.Load.Query)}
	l.single, l.batcher = sql, sql
	if rule.Load.BatchQuery != nil {
		l.batcher = newBatchQuery(r.source, rule)
	}
	return l
}

// Load starts one load, and waits for it until ctx ends.
func (l *Loader) Load(ctx context.Context, req backend.Request) (backend.Value, error) {
	w := make(waiter, 1)
	l.Start(ctx, Load{req, w})
	select {
	case a := <-w:
		return a.value, a.err
	case <-ctx.Done():
		return backend.Value{}, l.named(ctx.Err())
	}
}

// dispatch waits for one permit, and runs one query with it.
func (l *Loader) dispatch() {
	wake.GrowStack()
	if !l.share.acquire(l.lifetime) {
		l.close()
		return
	}
	loads, dropped := l.take()
	l.fail(dropped)
	if len(loads) == 0 {
		l.share.release()
		return
	}
	l.send(loads)
}

func (l *Loader) send(loads []pending) {
	began, heard := time.Now(), l.shared.answers.Load()
	wanted, abandon := context.WithCancelCause(l.lifetime)
	defer abandon(nil)
	defer afterAll(loads, abandon)()
	ctx, cancel := context.WithTimeoutCause(wanted, l.settings.Timeout, l.timedOut)
	defer cancel()
	if l.pool != nil {
		defer time.AfterFunc(l.settings.Timeout/4, func() { l.checkSilence(heard) }).Stop()
	}

	var answers []answer
	l.spend(ctx, func(ctx context.Context) (err error) {
		if len(loads) > 1 {
			answers, err = l.batcher.loadBatch(ctx, loads)
			return err
		}
		value, err := l.single.Load(ctx, loads[0].Request)
		answers = []answer{{value: value}}
		return err
	}, func(err error) {
		if err != nil { // The query may still be running, and about to write answers.
			l.settle(loads, nil, err, began)
		} else {
			l.settle(loads, answers, nil, began)
		}
	})
}

// afterAll calls ended once the contexts of all the loads have ended, unless stop is called first.
func afterAll(loads []pending, ended func(cause error)) (stop func()) {
	var stops []func() bool
	var left atomic.Int32
	left.Store(int32(len(loads)))
	for len(loads) > 0 {
		ctx, n := loads[0].ctx, 1
		for n < len(loads) && loads[n].ctx.Done() == ctx.Done() {
			n++
		}
		loads, stops = loads[n:], append(stops, context.AfterFunc(ctx, func() {
			if left.Add(int32(-n)) == 0 {
				ended(ctx.Err())
			}
		}))
	}
	return func() {
		for _, stop := range stops {
			stop()
		}
	}
}

// checkSilence tells a slow key from a database that hangs. If the source has answered nothing since a query began,
// it sends a ping, and opens the breaker if that times out too. heard is the source's count of answers when the query began.
func (l *Loader) checkSilence(heard uint64) {
	if l.shared.answers.Load() != heard || !l.pinging.CompareAndSwap(false, true) {
		return
	}
	defer l.pinging.Store(false)
	err := l.checker().run(l.lifetime, max(l.settings.Timeout, minPingTimeout), func(ctx context.Context) error { return l.pool.use(ctx, ping) })
	if errors.Is(err, context.DeadlineExceeded) && l.shared.answers.Load() == heard {
		l.breaker.failed(errors.New("the database answers neither a query nor a ping"), failuresToOpen)
	}
}

// settle tells the breaker how a query has ended, and then answers its loads or puts them back at the head of the queue.
func (l *Loader) settle(loads []pending, answers []answer, err error, began time.Time) {
	_, interrupted := errors.AsType[interruption](err)
	refused, found := l.waitsForConnection(err), err == nil || errors.Is(err, backend.ErrNotFound)
	switch {
	case interrupted, refused:
	case found, errors.Is(err, backend.ErrRejected):
		l.breaker.answered(found)
	case len(loads) == 1: // A failed batch is not counted, since each of its keys is tried again alone.
		l.breaker.failed(err, 1)
	}
	if found && l.pool != nil {
		l.shared.servers.loaded(l.rule, loads, began)
	}

	var again []pending
	switch {
	case refused:
		again, loads = loads, nil
	case err != nil && len(loads) > 1: // Nothing says which key is to blame.
		again, loads = alone(loads...), nil
	case err != nil:
		answers = []answer{{err: err}}
	}
	for i, load := range loads {
		if errors.Is(answers[i].err, errLoadAlone) {
			again = append(again, alone(load)...)
		}
	}

	l.mu.Lock()
	if errors.Is(err, backend.ErrNoBatch) {
		l.pauseBatches(err)
	} else if len(loads) > 1 {
		l.unfitAt = time.Time{}
	}
	if refused || interrupted && errors.Is(err, l.timedOut) {
		l.trouble = err
	} else if !interrupted {
		l.trouble, l.moved = nil, time.Now()
		l.shared.answers.Add(1)
	}
	l.running--
	l.putBack(again)
	l.mu.Unlock()

	for i, load := range loads {
		if a := answers[i]; !errors.Is(a.err, errLoadAlone) {
			load.Loaded(a.value, l.named(a.err))
		}
	}
}

func alone(loads ...pending) []pending {
	loads = slices.Clone(loads) // A query that was interrupted may still read them.
	for i := range loads {
		loads[i].alone = true
	}
	return loads
}

// pauseBatches makes keys load singly for batchPause. That is worth a warning only if the rule has a batch_query,
// which somebody wrote in order to get batches. The caller holds mu.
func (l *Loader) pauseBatches(cause error) {
	log := l.log.Info
	if l.rule.Load.BatchQuery != nil {
		log = l.log.Warn
	}
	if l.unfitAt.IsZero() {
		log("loading keys one by one", "rule", l.rule.Name, "error", cause)
	}
	l.unfitAt = time.Now()
}

// room is how many loads the next query may take. The caller holds mu.
func (l *Loader) room() int {
	if l.batcher == nil || !l.unfitAt.IsZero() && time.Since(l.unfitAt) < batchPause {
		return 1
	}
	return l.batcher.room()
}
