package lock

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/script"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// Under a volatile-* policy, Redis may evict any key that has an expiry. So there a lock is pinned: neither the lock nor its grant has an
// expiry, and the grant says when the lease ends. To the LOCK commands, the lock is free from that moment. Plain commands such as SET NX
// see it until it is deleted, so the proxies share a list of pinned locks, and each of them sweeps the list.
//
// The list is in another slot or database than the lock, so no script can write both. A lock is listed just after it is granted, since
// listing it first would add a round trip to every LOCK.ACQUIRE. If the proxy crashes in between, the lock's key stays until its next LOCK.ACQUIRE.
const (
	// pinList is in database 0, so that all proxies find it.
	pinList    = command.ReservedPrefix + "pins"
	sweepPause = 500 * time.Millisecond
	sweepPage  = 500
	// policyPatience is how long after a start a lock may wait for Redis to tell its policy.
	policyPatience = time.Second
)

// pins decides whether locks are pinned, and frees those whose leases have ended.
type pins struct {
	runner   *script.Runner
	log      *slog.Logger
	warnings stats.Throttle
	tasks    *feature.Tasks

	needed      atomic.Bool
	undecided   context.Context // ends when the policy is known, or after policyPatience
	decide      context.CancelFunc
	start       sync.Once
	hasUnlisted chan struct{}

	mu       sync.Mutex
	unlisted map[lockKey]time.Time // when each lease ends
}

func newPins(runner *script.Runner, log *slog.Logger, tasks *feature.Tasks) *pins {
	p := &pins{runner: runner, log: log, tasks: tasks, hasUnlisted: make(chan struct{}, 1), unlisted: map[lockKey]time.Time{}}
	p.undecided, p.decide = context.WithTimeout(tasks.Context(), policyPatience)
	return p
}

// SetVolatile says whether Redis evicts the keys that have an expiry, and only those.
func (l *Locks) SetVolatile(volatile bool) {
	p := l.pins
	p.needed.Store(volatile)
	p.decide()
	if volatile {
		p.begin()
	} else {
		p.tasks.Go(p.beginIfListed)
	}
}

func (p *pins) begin() {
	p.start.Do(func() {
		p.tasks.Go(p.keepListing)
		p.tasks.Go(p.keepSweeping)
	})
}

// beginIfListed starts the sweep if locks are still pinned from an earlier policy. If it fails, the next SetVolatile tries again.
func (p *pins) beginIfListed() {
	replies, err := p.runner.Own(p.tasks.Context(), 0, resp.Command("ZRANGE", pinList, "0", "0"))
	if err == nil && len(resp.Texts(replies[0])) > 0 {
		p.begin()
	}
}

func (p *pins) wanted() bool {
	<-p.undecided.Done()
	return p.needed.Load()
}

// listPin queues a pinned lock for the list, given the reply of a script that may have set its lease. A lost reply counts as a success. It does not block.
func (op *operation) listPin(reply []byte) {
	if n, _ := resp.Int(reply); !op.pinned || n <= 0 && !resp.IsOwnError(reply) {
		return
	}
	p := op.pins
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unlisted[op.lockKey] = time.Now().Add(op.lease)
	wake.Signal(p.hasUnlisted)
}

func (p *pins) keepListing() {
	for wake.SleepUnless(p.tasks.Context(), sweepPause, p.hasUnlisted) {
		if !p.list() {
			wake.Sleep(p.tasks.Context(), sweepPause)
		}
	}
}

// list adds the queued locks to the list in Redis, and reports whether it could.
func (p *pins) list() bool {
	p.mu.Lock()
	batch := p.unlisted
	p.unlisted = map[lockKey]time.Time{}
	p.mu.Unlock()
	if len(batch) == 0 {
		return true
	}
	args := []string{"ZADD", pinList}
	for lock, ends := range batch {
		args = append(args, score(ends), strconv.Itoa(lock.db)+":"+lock.key)
	}
	_, err := p.runner.Own(context.Background(), 0, resp.Command(args...))
	p.warn(err)
	// A refusal is not retried: the batch would grow for ever.
	if err != nil && !resp.IsRefusal(resp.Error(err)) {
		p.mu.Lock()
		defer p.mu.Unlock()
		maps.Copy(batch, p.unlisted)
		p.unlisted = batch
	}
	return err == nil
}

// score only says when to look at a lock. Redis's clock decides whether its lease is over.
func score(at time.Time) string { return strconv.FormatInt(at.UnixMilli(), 10) }

func (p *pins) keepSweeping() {
	for wake.Sleep(p.tasks.Context(), sweepPause) {
		for more := true; more; {
			var err error
			more, err = p.sweep(p.tasks.Context())
			p.warn(err)
		}
	}
}

// sweep looks at one page of the locks that are due, and reports whether there may be more.
func (p *pins) sweep(ctx context.Context) (more bool, err error) {
	replies, err := p.runner.Own(ctx, 0, resp.Command("ZRANGE", pinList, "0", score(time.Now()), "BYSCORE", "LIMIT", "0", strconv.Itoa(sweepPage), "WITHSCORES"))
	if err != nil {
		return false, err
	}
	due := resp.Texts(replies[0])
	if len(due) == 0 {
		return false, nil
	}
	type entry struct{ member, score string }
	entries, lapses := map[int][]entry{}, map[int][][]byte{} // by database
	for pair := range slices.Chunk(due, 2) {
		e := entry{pair[0], pair[1]}
		number, key, _ := strings.Cut(e.member, ":")
		db, _ := strconv.Atoi(number)
		entries[db], lapses[db] = append(entries[db], e), append(lapses[db], lapsing.Eval([]string{key, grantOf(key)}).Raw)
	}
	relist := []string{"EVAL", relistLua, "1", pinList}
	for db, commands := range lapses {
		replies, err := p.runner.Own(ctx, db, commands...)
		p.warn(err)
		for i, reply := range replies {
			next := "0"
			if left, ok := resp.Int(reply); !ok {
				next = score(time.Now().Add(sweepPause))
			} else if left > 0 {
				next = score(time.Now().Add(time.Duration(min(left, maxMillis)) * time.Millisecond))
			}
			relist = append(relist, entries[db][i].member, entries[db][i].score, next)
		}
	}
	_, err = p.runner.Own(ctx, 0, resp.Command(relist...))
	return err == nil && len(due) == 2*sweepPage, err
}

func (p *pins) warn(err error) {
	if err != nil && !errors.Is(err, context.Canceled) {
		p.warnings.Warn(p.log, "cannot free the pinned locks whose leases end, so plain commands may still find them held", "error", err)
	}
}
