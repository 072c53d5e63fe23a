// Package rollback notices when a primary has gone back to an earlier state, as after a restart or a failover,
// and finds out which of this proxy's writes it still has.
//
// The writes are numbered as Redis acknowledges them. Soon afterwards the last number is stored on each primary, in a
// counter. Redis saves and replicates writes in order, so a server with that counter has every write up to it.
package rollback

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// A primary is checked every busyPoll while there are new writes or it is out of reach.
	busyPoll = 100 * time.Millisecond
	// Otherwise it is checked every idlePoll, which puts back a counter that was evicted or flushed.
	idlePoll = time.Second
	// mapPatience is how long commands for a promoted node wait for the slot map to name it. The node may really have no slot.
	mapPatience = 500 * time.Millisecond
)

// Serial numbers writes from 1, in the order in which Redis acknowledged them.
type Serial uint64

// Keeper remembers writes that must stay in force.
type Keeper interface {
	// Latest returns the last write's number, or 0.
	Latest() Serial
	// Repair makes up for a loss while commands for that primary wait. After an error they go ahead, and it is called again.
	Repair(ctx context.Context, loss *Loss) error
}

// Watch keeps the counters of one Keeper. The cache and stock have a Watch each: they number different writes, start at different times
// and differ in their Storage, and a repair that keeps failing for one must not stop the other's counter.
type Watch struct {
	redis   *upstream.Redis
	log     *slog.Logger
	tasks   *feature.Tasks
	keeper  Keeper
	db      int    // holds the counters
	id      string // tells this Watch's counters from those of other proxies
	storage Storage

	surveyed atomic.Bool // each of the first primaries has been asked
	warnOnce sync.Once
	warnings stats.Throttle

	counters sync.Map // from a counter's name to the last Serial that it is known to have held

	mu    sync.Mutex
	nodes map[string]*node
}

// Start watches the primaries until tasks is closed. The proxy's user must be able to select db.
func Start(env feature.Env, tasks *feature.Tasks, db int, storage Storage, keeper Keeper) *Watch {
	w := &Watch{redis: env.Redis, log: env.Log, tasks: tasks, keeper: keeper, db: db, id: rand.Text(), storage: storage, nodes: map[string]*node{}}
	w.redis.AddServerCheck(w.check)
	tasks.Go(w.poll)
	return w
}

// Meet identifies key's primary if the Watch has only just started. Call it before a write that may use a connection older than the Watch,
// since a rollback shows only against a server that was identified before it.
func (w *Watch) Meet(key []byte) {
	if !w.surveyed.Load() {
		w.checkInTime(w.redis.PrimaryOf(key))
	}
}

// poll keeps the counters up to date. It also finds a new primary while this proxy has no traffic, since other proxies may have.
func (w *Watch) poll() {
	w.redis.AwaitCommands()
	var survey sync.WaitGroup
	for _, name := range w.redis.Primaries() {
		survey.Go(func() { w.checkInTime(name) })
	}
	survey.Wait()
	w.surveyed.Store(true)

	for wake.Sleep(w.tasks.Context(), busyPoll) {
		latest := w.keeper.Latest()
		for _, name := range w.redis.Primaries() {
			// Each primary gets its own goroutine, so that a frozen primary does not delay the others' counters.
			if latest > 0 && w.node(name).due(latest) {
				w.tasks.Go(func() { w.checkInTime(name) })
			}
		}
	}
}

func (w *Watch) node(name string) *node {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.nodes[name] == nil {
		w.nodes[name] = &node{name: name, turn: make(chan struct{}, 1)}
	}
	return w.nodes[name]
}

func (w *Watch) checkInTime(name string) {
	ctx, cancel := context.WithTimeout(w.tasks.Context(), w.redis.Timeout())
	defer cancel()
	w.check(ctx, name)
}

// check is the upstream.ServerCheck: commands for a new connection wait for it. Concurrent callers share one look at the node. If the look
// fails, their commands go ahead, and the next poll tries again.
func (w *Watch) check(ctx context.Context, name string) {
	asked, n := time.Now(), w.node(name)
	select {
	case n.turn <- struct{}{}:
		defer func() { <-n.turn }()
	case <-ctx.Done():
		return
	}
	if n.began.After(asked) {
		return
	}
	began := time.Now()
	waits := func(err error) bool {
		return errors.Is(err, errStarting) || errors.Is(err, errUnmapped) && time.Since(began) < mapPatience
	}
	for waits(w.look(ctx, n)) {
		if !wake.Sleep(ctx, busyPoll/5) {
			return
		}
	}
	if ctx.Err() == nil {
		n.began = began
	}
}

// look asks a node who it is, has any loss repaired, and brings its counter up to date.
func (w *Watch) look(ctx context.Context, n *node) error {
	latest, counter := w.keeper.Latest(), w.counterOn(n.name)
	s, err := w.identify(ctx, n, counter)
	if err != nil {
		return err
	}
	if s.replica {
		n.settled = latest
		return nil
	}
	// Which keys a node has lost depends on its slots, so it is checked again until the slot map gives it some.
	if counter == "" {
		if !s.promoted || latest == 0 {
			return nil
		}
		w.redis.Suspect(w.redis.OwnIdentity(w.db, 2), false)
		return errUnmapped
	}
	if w.wentBack(n, s, counter) {
		if s.starting && latest > 0 {
			return errStarting
		}
		if err := w.keeper.Repair(ctx, w.lossOn(n.name, s, counter)); err != nil {
			if !errors.Is(err, errStarting) {
				w.warnings.Warn(w.log, "cannot make up yet for the writes that a new primary may lack", "error", err)
			}
			return err
		}
	}
	n.server, n.settled = &s, latest
	w.counters.Store(counter, s.counter)

	if latest > 0 && (s.counter != latest || time.Since(n.stored) > counterRenewal) {
		defer context.AfterFunc(ctx, n.conn.Close)()
		w.store(n, counter, latest)
	}
	return nil
}

// wentBack reports whether s may lack writes that a primary has acknowledged.
func (w *Watch) wentBack(n *node, s server, counter string) bool {
	if n.server != nil {
		return !s.continues(*n.server)
	}
	// An address that is new to the proxy has lost nothing, unless it has taken over from another primary.
	_, succeeds := w.counters.Load(counter)
	return succeeds || s.promoted && w.surveyed.Load()
}
