package stock

import (
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/script"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/stats"
)

var (
	//go:embed batch.lua
	batchLua string
	batching = script.New("stock.batch", "", "GET SET DEL XRANGE XDEL XLEN XADD", script.Commit, batchLua)

	errLeased = errors.New("another proxy is writing the key's sales")
)

const (
	// parallelKeys is how many keys are written at once. Each key's sales are written one by one, in order.
	parallelKeys = 8
	// After batchSize sales or batchTime, those that were written are removed from Redis and the lease is renewed.
	batchSize = 128
	batchTime = time.Second
	// retryPause is the wait after a failure, or while another proxy has the lease.
	retryPause = 500 * time.Millisecond

	salesKind = "sales"
)

// stockKey is a key with its database.
type stockKey struct {
	db  int
	key string
}

// salesKeys returns the keys for batch.lua, by one of the two ways of naming a companion.
func salesKeys(key string, naming func(kind string, key []byte) string) []string {
	return []string{naming(salesKind, []byte(key)), naming("writer", []byte(key)), naming("rejected", []byte(key))}
}

// writer moves sales from Redis to SQL. A sale leaves Redis only after SQL has committed it.
type writer struct {
	*Stock
	warnings stats.Throttle
	id       string // is the value of the leases that it holds
	running  *semaphore.Weighted
	sweeping sync.Once

	mu sync.Mutex
	// active has an entry for each key whose sales a goroutine is writing: true if there may be sales that it has not seen.
	active map[stockKey]bool
}

func newWriter(s *Stock) *writer {
	return &writer{Stock: s, id: rand.Text(), running: semaphore.NewWeighted(parallelKeys), active: map[stockKey]bool{}}
}

func (w *writer) start() { w.sweeping.Do(func() { w.tasks.Go(w.sweepForever) }) }

// ruleFor returns the rule that records a key's sales, or nil.
func (w *writer) ruleFor(at stockKey) *rule {
	if r := w.rules.Load().Match(at.db, []byte(at.key)); r != nil && r.recorder != nil {
		return r
	}
	return nil
}

func (w *writer) backlog(emit stats.Emit) {
	w.mu.Lock()
	defer w.mu.Unlock()
	emit(float64(len(w.active)))
}

// notify ensures that a key's sales are written. It does not block.
func (w *writer) notify(at stockKey) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if _, active := w.active[at]; !active {
		w.tasks.Go(func() { w.drain(at) })
	}
	w.active[at] = true
}

// keepGoing reports whether to look at a key's sales once more. If not, its goroutine must end.
func (w *writer) keepGoing(at stockKey, drained bool) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if drained && !w.active[at] {
		delete(w.active, at)
		return false
	}
	w.active[at] = false
	return true
}

func (w *writer) drain(at stockKey) {
	ctx := w.tasks.Context()
	for drained := false; w.keepGoing(at, drained); {
		if w.running.Acquire(ctx, 1) != nil {
			return
		}
		var err error
		drained, err = w.write(ctx, at)
		w.running.Release(1)
		if err != nil && !w.tasks.Sleep(retryPause) {
			return
		}
	}
}

// write records sales for about batchTime, so that one busy key keeps no other waiting.
func (w *writer) write(ctx context.Context, at stockKey) (drained bool, err error) {
	r := w.ruleFor(at)
	if r == nil {
		return true, nil // The sweep reports these.
	}
	keys := salesKeys(at.key, command.Companion)
	// Format 1 gave some keys' streams another name. Sales that wait there are the older ones.
	if old := salesKeys(at.key, command.CompanionV1); old[0] != keys[0] {
		if drained, err := w.writeStream(ctx, r, at, old); !drained {
			return false, err
		}
	}
	return w.writeStream(ctx, r, at, keys)
}

func (w *writer) writeStream(ctx context.Context, r *rule, at stockKey, keys []string) (drained bool, err error) {
	end := time.Now().Add(batchTime)
	sales, err := w.nextBatch(ctx, at, keys, r.lease, nil)
	for len(sales) > 0 && err == nil {
		var seen []string
		seen, err = r.record(ctx, sales, end)
		if err != nil || time.Now().After(end) {
			// This runs at shutdown too: a sale that is not removed is written again, and a lease keeps other proxies waiting.
			last, cancel := context.WithTimeout(context.WithoutCancel(ctx), batchTime)
			defer cancel()
			_, trimErr := w.nextBatch(last, at, keys, "0", seen)
			return false, w.report(r, errors.Join(err, trimErr))
		}
		sales, err = w.nextBatch(ctx, at, keys, r.lease, seen)
	}
	return err == nil, w.report(r, err)
}

// report counts and logs err, and returns it. It ignores one that only says that another proxy is at work.
func (w *writer) report(r *rule, err error) error {
	if err != nil && !errors.Is(err, errLeased) && w.tasks.Context().Err() == nil {
		r.stats.failures.Inc()
		w.warnings.Warn(w.log, "cannot record sales; they stay in Redis", "rule", r.name, "error", err)
	}
	return err
}

// entry is a sale in its stream.
type entry struct {
	id string
	source.Sale
}

// record writes sales until one fails or end has passed. It returns the arguments with which batch.lua removes those that SQL has seen.
func (r *rule) record(ctx context.Context, sales []entry, end time.Time) (seen []string, _ error) {
	for _, sale := range sales {
		cause := ""
		switch err := r.recorder.Record(ctx, sale.Sale); {
		case err == nil:
			r.stats.recorded.Inc()
		case errors.Is(err, backend.ErrRejected):
			cause = err.Error()
			r.stats.rejected.Inc()
			// The cause may quote the row, so it goes with the row and not to the log.
			r.writer.warnings.Warn(r.log, "SQL rejected a sale, which is set aside", "rule", r.name, "event", sale.Event)
		default:
			return seen, err
		}
		seen = append(seen, sale.id, sale.Event, cause)
		if time.Now().After(end) {
			break
		}
	}
	return seen, nil
}

// nextBatch removes the sales that SQL has seen, and returns the next ones.
func (w *writer) nextBatch(ctx context.Context, at stockKey, keys []string, lease string, seen []string) ([]entry, error) {
	request := batching.Eval(keys, append([]string{w.id, lease, strconv.Itoa(batchSize)}, seen...)...)
	replies, err := w.runner.Own(ctx, at.db, request.Raw)
	if err != nil {
		return nil, err
	}
	if resp.IsNull(replies[0]) {
		return nil, errLeased
	}
	var sales []entry
	for words := range slices.Chunk(resp.Texts(replies[0]), 4) {
		sale := entry{words[0], source.Sale{Key: at.key, Event: words[1], Order: words[2]}}
		millis, _, _ := strings.Cut(sale.id, "-")
		sale.At, _ = strconv.ParseInt(millis, 10, 64)
		sale.Units, _ = resp.ParseInt([]byte(words[3]))
		sales = append(sales, sale)
	}
	return sales, nil
}
