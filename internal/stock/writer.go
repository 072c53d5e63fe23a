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
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

var (
	//go:embed batch.lua
	batchLua string
	batching = script.New("stock.batch", "", "GET SET DEL XRANGE XDEL XLEN XADD", script.Commit, batchLua)

	errLeased   = errors.New("another proxy is writing the key's sales")
	errDeferred = errors.New("SQL still rejects some of the key's sales")
)

const (
	// parallelKeys is how many keys are written at once. Each key's sales are written one by one, in order.
	parallelKeys = 8
	// After batchSize sales or batchTime, those that were written are removed from Redis and the lease is renewed.
	batchSize = 128
	batchTime = time.Second
	// retryPause is the wait after a failure, or while another proxy has the lease.
	retryPause = 500 * time.Millisecond

	// A foreign key, a subquery or a trigger may reject a sale only because another row is not committed yet.
	// So it is deferred: it is tried for deferralTime, at pauses that double up to longestDeferralPause.
	deferralTime         = 10 * time.Minute
	longestDeferralPause = 10 * time.Second
	// parallelDeferredKeys is a separate limit from parallelKeys, so that no new sale waits for a deferred one.
	parallelDeferredKeys = 2

	// salesGlob matches the names of both kinds.
	salesKind, deferredKind = "sales", "sales-deferred"
)

// stage is one of the two streams in which a sale waits for SQL.
type stage int

const (
	fresh stage = iota
	deferred
)

// kinds names each stage's keys for batch.lua: its stream, its lease, and the streams to which its sales can move.
var kinds = [...][]string{
	fresh:    {salesKind, "writer", "rejected", deferredKind},
	deferred: {deferredKind, "writer-deferred", "rejected"},
}

// stockKey is a key with its database.
type stockKey struct {
	db  int
	key string
}

// queue is a key's sales in one stage.
type queue struct {
	stockKey
	stage stage
}

// stream is where a queue lies in Redis, and how far a pass over it has come.
type stream struct {
	queue
	keys  []string // for batch.lua
	after string   // the ID of the last sale that this pass has left in place, or empty
}

// streams returns the queue's stream. If format 1 gave the key's stream another name, that stream comes first, since its sales are older.
func (q queue) streams() (streams []*stream) {
	for _, naming := range []func(kind string, key []byte) string{command.CompanionV1, command.Companion} {
		s := &stream{queue: q}
		for _, kind := range kinds[q.stage] {
			s.keys = append(s.keys, naming(kind, []byte(q.key)))
		}
		streams = append(streams, s)
	}
	return slices.CompactFunc(streams, func(a, b *stream) bool { return a.keys[0] == b.keys[0] })
}

// writer moves sales from Redis to SQL. A sale leaves Redis only after SQL has committed it.
type writer struct {
	*Stock
	warnings, rejections stats.Throttle
	id                   string // is the value of the leases that it holds
	running              [len(kinds)]*semaphore.Weighted
	sweeping             sync.Once

	mu sync.Mutex
	// active has an entry for each queue whose sales a goroutine is writing: true if there may be sales that it has not seen.
	active map[queue]bool
}

func newWriter(s *Stock) *writer {
	w := &writer{Stock: s, id: rand.Text(), active: map[queue]bool{}}
	w.running[fresh], w.running[deferred] = semaphore.NewWeighted(parallelKeys), semaphore.NewWeighted(parallelDeferredKeys)
	return w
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
	keys := map[stockKey]bool{}
	for q := range w.active {
		keys[q.stockKey] = true
	}
	emit(float64(len(keys)))
}

// notify ensures that a key's sales are written. It does not block.
func (w *writer) notify(at queue) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if _, active := w.active[at]; !active {
		w.tasks.Go(func() { w.drain(at) })
	}
	w.active[at] = true
}

// keepGoing reports whether to look at a key's sales once more. If not, its goroutine must end.
func (w *writer) keepGoing(at queue, drained bool) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if drained && !w.active[at] {
		delete(w.active, at)
		return false
	}
	w.active[at] = false
	return true
}

func (w *writer) drain(at queue) {
	ctx, streams, running, deferralPause := w.tasks.Context(), at.streams(), w.running[at.stage], retryPause
	for drained := false; w.keepGoing(at, drained); {
		if running.Acquire(ctx, 1) != nil {
			return
		}
		var err error
		drained, err = w.write(ctx, at, streams)
		running.Release(1)
		pause := retryPause
		if errors.Is(err, errDeferred) {
			pause, deferralPause = deferralPause, min(2*deferralPause, longestDeferralPause)
		}
		if err != nil && !wake.Sleep(ctx, pause) {
			return
		}
	}
}

// write records sales for about batchTime at most, so that one busy key does not keep the others waiting.
func (w *writer) write(ctx context.Context, at queue, streams []*stream) (drained bool, err error) {
	r := w.ruleFor(at.stockKey)
	if r == nil {
		return true, nil // The sweep reports these.
	}
	for _, s := range streams {
		if drained, err := w.writeStream(ctx, r, s); !drained {
			return false, err
		}
	}
	return true, nil
}

func (w *writer) writeStream(ctx context.Context, r *rule, s *stream) (drained bool, err error) {
	end := time.Now().Add(batchTime)
	sales, err := w.nextBatch(ctx, s, r.lease, nil)
	for len(sales) > 0 && err == nil {
		var seen []verdict
		seen, err = r.record(ctx, s, sales, end)
		if err != nil || time.Now().After(end) {
			// This runs at shutdown too: a sale that is not removed is written again, and a lease keeps other proxies waiting.
			last, cancel := context.WithTimeout(context.WithoutCancel(ctx), batchTime)
			defer cancel()
			_, trimErr := w.nextBatch(last, s, "0", seen)
			return false, w.report(r, errors.Join(err, trimErr))
		}
		sales, err = w.nextBatch(ctx, s, r.lease, seen)
	}
	if err == nil && s.after != "" {
		s.after = ""
		return false, errDeferred
	}
	return err == nil, w.report(r, err)
}

// report counts and logs err, and returns it. errLeased and the errors of a shutdown are neither counted nor logged.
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

// age is how long the sale has been in its stream.
func (e entry) age() time.Duration {
	text, _, _ := strings.Cut(e.id, "-")
	millis, _ := strconv.ParseInt(text, 10, 64)
	return time.Since(time.UnixMilli(millis))
}

// verdict says what becomes of a sale that leaves its stream.
type verdict struct {
	entry
	moveTo destination
	cause  string // why SQL has rejected it
}

// destination is the number, among the KEYS of batch.lua, of the stream to which a sale moves.
type destination string

const nowhere, toRejected, toDeferred destination = "", "3", "4"

var errStillRejected = errors.New("SQL keeps rejecting a sale, which waits with its error under __cp:sales-deferred*")

// record writes sales until one fails or end has passed.
func (r *rule) record(ctx context.Context, s *stream, sales []entry, end time.Time) (seen []verdict, _ error) {
	for _, sale := range sales {
		// SQL's error may quote the row, so it is stored with the sale and not logged.
		switch err := r.recorder.Record(ctx, sale.Sale); {
		case err == nil:
			r.stats.recorded.Inc()
			seen = append(seen, verdict{sale, nowhere, ""})
		case !errors.Is(err, backend.ErrRejected):
			return seen, err
		case source.IsUnfit(err) || s.stage == deferred && sale.age() >= deferralTime:
			r.stats.rejected.Inc()
			r.writer.rejections.Warn(r.log, "SQL rejected a sale, which is set aside", "rule", r.name, "event", sale.Event)
			seen = append(seen, verdict{sale, toRejected, err.Error()})
		case s.stage == fresh:
			r.stats.deferred.Inc()
			seen = append(seen, verdict{sale, toDeferred, err.Error()})
		default:
			s.after = sale.id
			if sale.age() > longestDeferralPause { // A short wait for another row is no fault.
				_ = r.writer.report(r, errStillRejected)
			}
		}
		if time.Now().After(end) {
			break
		}
	}
	return seen, nil
}

// nextBatch removes the sales that SQL has seen, and returns the next ones.
func (w *writer) nextBatch(ctx context.Context, s *stream, lease string, seen []verdict) ([]entry, error) {
	args := []string{w.id, lease, strconv.Itoa(batchSize), s.after}
	for _, sale := range seen {
		args = append(args, sale.id, sale.Event, string(sale.moveTo), sale.cause)
	}
	replies, err := w.runner.Own(ctx, s.db, batching.Eval(s.keys, args...).Raw)
	if err != nil {
		return nil, err
	}
	if slices.ContainsFunc(seen, func(v verdict) bool { return v.moveTo == toDeferred }) {
		w.notify(queue{s.stockKey, deferred})
	}
	if resp.IsNull(replies[0]) {
		return nil, errLeased
	}
	var sales []entry
	for words := range slices.Chunk(resp.Texts(replies[0]), 5) {
		sale := entry{words[0], source.Sale{Key: s.key, Event: words[1], Order: words[2]}}
		sale.Units, _ = strconv.ParseInt(words[3], 10, 64)
		sale.At, _ = strconv.ParseInt(words[4], 10, 64)
		sales = append(sales, sale)
	}
	return sales, nil
}
