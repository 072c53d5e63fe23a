package stock

import (
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"log/slog"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/semaphore"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/recipe"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

var (
	//go:embed batch.lua
	batchLua    string
	batchScript = redis.NewScript(recipe.Commit + batchLua)
)

const (
	// A key's sales are written one by one, in order. So many keys are written at once.
	parallelKeys = 8
	// After so many sales or so long, those written are trimmed and the lease is renewed.
	batchSize = 128
	batchTime = time.Second
	// retryPause follows a failure, or a lease that another proxy has.
	retryPause = 500 * time.Millisecond

	salesKind = "sales"
)

// ledger stands for the sales of one key.
type ledger struct {
	db  int
	key string
}

func (l ledger) companion(kind string) string { return command.Companion(kind, []byte(l.key)) }

// writer moves sales from Redis to SQL. A sale leaves Redis only after SQL has committed it.
type writer struct {
	redis       *upstream.Redis
	log         *slog.Logger
	lastWarning stats.Throttle
	rules       *atomic.Pointer[recipe.Rules[rule]]
	tasks       *feature.Tasks
	id          string // in the leases that it holds
	turns       *semaphore.Weighted
	sweeping    sync.Once

	mu sync.Mutex
	// active has an entry for each ledger that a goroutine is emptying: true if there may be sales that it has not seen.
	active map[ledger]bool
}

func newWriter(env feature.Env, rules *atomic.Pointer[recipe.Rules[rule]]) *writer {
	return &writer{
		redis: env.Redis, log: env.Log, rules: rules, tasks: feature.NewTasks(),
		id: rand.Text(), turns: semaphore.NewWeighted(parallelKeys), active: map[ledger]bool{},
	}
}

func (w *writer) start() { w.sweeping.Do(func() { w.tasks.Go(w.sweepForever) }) }

// ruleFor returns the rule that records a ledger's sales, or nil.
func (w *writer) ruleFor(l ledger) *rule {
	if r := w.rules.Load().Match(l.db, []byte(l.key)); r != nil && r.recorder != nil {
		return r
	}
	return nil
}

func (w *writer) backlog() float64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	return float64(len(w.active))
}

// notify sees to it that a ledger is emptied. It does not block.
func (w *writer) notify(l ledger) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if _, active := w.active[l]; !active {
		w.tasks.Go(func() { w.empty(l) })
	}
	w.active[l] = true
}

// again reports whether to look at a ledger once more. If not, its goroutine must end.
func (w *writer) again(l ledger, emptied bool) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if emptied && !w.active[l] {
		delete(w.active, l)
		return false
	}
	w.active[l] = false
	return true
}

func (w *writer) empty(l ledger) {
	ctx := w.tasks.Context()
	for emptied := false; w.again(l, emptied); {
		if w.turns.Acquire(ctx, 1) != nil {
			return
		}
		var err error
		emptied, err = w.turn(ctx, l)
		w.turns.Release(1)
		if err != nil && !w.tasks.Sleep(retryPause) {
			return
		}
	}
}

// turn writes for about batchTime, so that one busy key keeps no other waiting.
func (w *writer) turn(ctx context.Context, l ledger) (emptied bool, err error) {
	r := w.ruleFor(l)
	if r == nil {
		return true, nil // The sweep reports these.
	}
	end := time.Now().Add(batchTime)
	sales, err := w.exchange(ctx, l, r.lease, nil)
	for len(sales) > 0 && err == nil {
		var seen []string
		seen, err = r.record(ctx, sales, end)
		if err != nil || time.Now().After(end) {
			// Even at shutdown: what is not trimmed gets written again, and a lease keeps other proxies waiting.
			last, cancel := context.WithTimeout(context.WithoutCancel(ctx), batchTime)
			defer cancel()
			_, trimErr := w.exchange(last, l, "0", seen)
			return false, w.failed(r, errors.Join(err, trimErr))
		}
		sales, err = w.exchange(ctx, l, r.lease, seen)
	}
	return err == nil, w.failed(r, err)
}

// failed counts and logs err, unless it only says that another proxy is at work.
func (w *writer) failed(r *rule, err error) error {
	if err != nil && !errors.Is(err, redis.Nil) && w.tasks.Context().Err() == nil {
		r.stats.failures.Inc()
		w.warn("cannot record sales; they stay in Redis", "rule", r.name, "error", err)
	}
	return err
}

func (w *writer) warn(message string, attributes ...any) {
	if w.lastWarning.Allow() {
		w.log.Warn(message, attributes...)
	}
}

// entry is a sale in its stream.
type entry struct {
	id string
	backend.Sale
}

// record writes sales until one fails or end has passed. It returns the arguments that trim those that SQL has seen.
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
			r.writer.warn("SQL rejected a sale, which is set aside", "rule", r.name, "event", sale.Event)
		default:
			return seen, err
		}
		if seen = append(seen, sale.id, sale.Event, cause); time.Now().After(end) {
			break
		}
	}
	return seen, nil
}

// exchange trims the sales that were seen and returns the next. Its error is redis.Nil if another proxy has the lease.
func (w *writer) exchange(ctx context.Context, l ledger, lease string, seen []string) ([]entry, error) {
	keys := []string{l.companion(salesKind), l.companion("writer"), l.companion("rejected")}
	args := upstream.Args(append([]string{w.id, lease, strconv.Itoa(batchSize)}, seen...), nil)
	words, err := batchScript.Run(ctx, w.redis.Own(l.db), keys, args...).StringSlice()
	var sales []entry
	for ; len(words) >= 4; words = words[4:] {
		sale := entry{words[0], backend.Sale{Key: l.key, Event: words[1], Order: words[2]}}
		millis, _, _ := strings.Cut(sale.id, "-")
		sale.At, _ = strconv.ParseInt(millis, 10, 64)
		sale.Units, _ = strconv.ParseInt(words[3], 10, 64)
		sales = append(sales, sale)
	}
	return sales, err
}
