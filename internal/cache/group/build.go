package group

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// claimLife is how long a claim on some work outlasts a proxy that dies.
	claimLife = 2 * time.Second
	// buildPoll is the pause between looks at the claim of another proxy that is building.
	buildPoll = 10 * time.Millisecond
	// A proxy starts at most two builds in buildPause, unless an invalidation is waiting for one.
	buildPause = 10 * time.Minute
)

// database is the tables in one database of Redis. They share their scans.
type database struct {
	store.DB
	indexes *Indexes
	tables  []*table
	log     *slog.Logger
	tasks   *feature.Tasks

	sightings              map[string]*sighting // by shard
	recalled               atomic.Bool          // the notes of verdicts have been read
	builds                 singleflight.Group
	verifySoon             chan struct{}
	nodes                  sync.Map // name to *node
	warnings, fullWarnings stats.Throttle

	mu      sync.Mutex
	builtAt [2]time.Time // when the last two builds ended, the latest first
}

// member is a key that a scan has found.
type member struct {
	rule *policy.Rule
	key  []byte
	// byCompanion says that the scan found a lease, a negative entry or the like, and not the key itself.
	byCompanion bool
}

// scan calls page, one call at a time, with the keys of rules that share the tables' prefix.
func (s *Indexes) scan(ctx context.Context, db int, tables []*table, page func([]member) error) error {
	var mu sync.Mutex
	return store.DB{Redis: s.redis, Number: db}.Scan(ctx, globFor(tables), func(names []string, companions bool) error {
		var found []member
		for _, name := range names {
			key, ok := []byte(name), true
			if companions {
				_, key, ok = command.CompanionOwner(name)
			}
			if rule := s.config.Match(db, key); ok && rule != nil {
				found = append(found, member{rule, key, companions})
			}
		}
		mu.Lock()
		defer mu.Unlock()
		return page(found)
	})
}

func (d *database) stems(members []member) stems {
	all := stems{}
	for _, m := range members {
		if x := d.indexes.Of(m.rule); x != nil {
			all.enter(x, m.key)
		}
	}
	return all
}

// marks renews every shard, and returns the marks of the shards that need a build. built has the marks from before a scan: a shard that
// still has its mark from there becomes complete.
func (d *database) marks(built map[string]string) (incomplete map[string]string, err error) {
	_ = d.recall() // Without the notes, every rule has its spellings.
	var shards []string
	var commands [][]byte
	fresh := "!building " + rand.Text()
	for _, t := range d.inUse() {
		for _, shard := range t.shards {
			shards = append(shards, shard)
			commands = append(commands, resp.Command("EVAL", markLua, "1", shard, resp.Millis(shardLife), fresh, built[shard]))
		}
	}
	asked := time.Now()
	replies, err := d.Do(commands...)
	if err != nil {
		return nil, err
	}
	incomplete = map[string]string{}
	for i, reply := range replies {
		mark := string(resp.Text(reply))
		if d.sightings[shards[i]].note(mark, asked); mark != completeMark && mark != fullMark {
			incomplete[shards[i]] = mark
		}
	}
	return incomplete, nil
}

// mayBuild reports whether to start a build that no invalidation is waiting for. The limit keeps a Redis that evicts the shards again and
// again from being scanned all the time.
func (d *database) mayBuild() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return time.Since(d.builtAt[1]) > buildPause
}

func (d *database) noteBuild() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.builtAt = [2]time.Time{time.Now(), d.builtAt[0]}
}

// awaitBuild returns once all shards are complete, or a build has ended. If ctx ends first, the build goes on.
func (d *database) awaitBuild(ctx context.Context) error {
	select {
	case result := <-d.builds.DoChan("", func() (any, error) {
		defer d.tasks.Track()()
		return nil, d.buildOrWait(d.tasks.Context())
	}):
		if result.Err != nil {
			return fmt.Errorf("cannot build the index of groups and spellings: %w", result.Err)
		}
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (d *database) buildOrWait(ctx context.Context) error {
	if incomplete, err := d.marks(nil); err != nil || len(incomplete) == 0 {
		return err
	}
	for first := ""; ; {
		holder, err := d.alone(ctx, "build", func() error { return d.build(ctx) })
		if holder == "" || first != "" && holder != first {
			if err == nil {
				d.noteBuild()
			}
			return err
		}
		if first = holder; !wake.Sleep(ctx, buildPoll) {
			return ctx.Err()
		}
	}
}

// build fills the shards that are not complete. A key that is stored during the scan gets its entry from its writer, and the scan finds
// every older key. So a shard is complete if it has kept its mark from before the scan until after it.
// In a vetted table, a key with no entry is deleted instead, since it may have missed an invalidation.
func (d *database) build(ctx context.Context) error {
	began := time.Now()
	incomplete, err := d.marks(nil)
	if err != nil || len(incomplete) == 0 {
		return err
	}
	vetted, reserved := d.vettedShards(), d.reserves(ctx)
	filled := slices.DeleteFunc(slices.Collect(maps.Keys(incomplete)), func(shard string) bool { return slices.Contains(vetted, shard) })
	err = d.indexes.scan(ctx, d.Number, d.tables, func(found []member) error {
		toEnter, toVet := stems{}, stems{}
		for shard, some := range d.stems(found) {
			if slices.Contains(filled, shard) {
				toEnter[shard] = some
			} else if incomplete[shard] != "" {
				toVet[shard] = some
			}
		}
		strays, err := d.unlisted(toVet)
		if err != nil {
			return err
		}
		if _, err = d.Do(store.Unlink(strays.keys()...)...); err != nil {
			return err
		}
		if err = d.addWithin(ctx, reserved, toEnter); errors.Is(err, errFull) {
			maps.DeleteFunc(incomplete, func(shard, _ string) bool { return slices.Contains(filled, shard) })
			err, filled = d.giveUp(filled), nil
		}
		return err
	})
	if err != nil || len(incomplete) == 0 {
		return err
	}
	if _, err = d.marks(incomplete); err == nil {
		d.log.Info("built the index of groups and spellings", "db", d.Number, "shards", len(incomplete), "took", time.Since(began).Round(time.Millisecond))
	}
	return err
}

// nameFor names a key that the proxies with the same tables share.
func (d *database) nameFor(purpose string) string {
	id := sha256.New()
	for _, t := range d.tables {
		id.Write([]byte(t.shards[0]))
	}
	return fmt.Sprintf("%s%.6x:%s", namePrefix, id.Sum(nil), purpose)
}

// claim sets the key name for a while, or returns the token of the proxy that has set it. A claim only saves work, so if Redis cannot
// store it, as when it is out of memory, every proxy goes ahead.
func (d *database) claim(name string, life time.Duration) (holder string) {
	replies, err := d.Do(resp.Command("SET", name, rand.Text(), "NX", "GET", "PX", resp.Millis(life)))
	if err != nil || resp.IsNull(replies[0]) {
		return ""
	}
	return string(resp.Text(replies[0]))
}

// alone runs work unless another proxy is at the same work, whose token it then returns.
func (d *database) alone(ctx context.Context, purpose string, work func() error) (holder string, err error) {
	name := d.nameFor(purpose)
	if holder = d.claim(name, claimLife); holder != "" {
		return holder, nil
	}
	ctx, done := context.WithCancel(ctx)
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for wake.Sleep(ctx, claimLife/4) {
			_, _ = d.Do(resp.Command("PEXPIRE", name, resp.Millis(claimLife)))
		}
	})
	err = work()
	done()
	renewing.Wait()
	_, _ = d.Do(resp.Command("DEL", name)) // It lapses otherwise.
	return "", err
}
