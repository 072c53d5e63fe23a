package maintain

import (
	"context"
	"math/rand/v2"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// scanCount is the COUNT of each SCAN. scansPerTurn bounds one turn's search, for a rule that has few keys in a large database.
	scanCount    = 500
	scansPerTurn = 10
)

// walk yields the keys of a rule's values and negative entries one at a time, and starts again when it reaches the end. Between calls
// it keeps only SCAN cursors, and no connection.
type walk struct {
	keys Keys
	rule *policy.Rule
	glob string

	mu      sync.Mutex // the primaries are scanned side by side
	cursors map[scan]uint64
	pending []string
}

type scan struct {
	node       string
	companions bool
}

func newWalk(keys Keys, rule *policy.Rule) *walk {
	return &walk{keys: keys, rule: rule, glob: store.GlobFor([]string{rule.Prefix}), cursors: map[scan]uint64{}}
}

// next returns the next key that still exists. One SCAN finds keys for hundreds of turns, so some may have expired since.
func (w *walk) next(ctx context.Context) (key string, found bool, _ error) {
	for scans := 0; ; scans++ {
		for len(w.pending) > 0 {
			key, w.pending = w.pending[0], w.pending[1:]
			if n, err := w.keys.redis.Own(w.rule.DB).Exists(ctx, key, store.Companion([]byte(key))).Result(); err != nil || n > 0 {
				return key, err == nil, err
			}
		}
		if scans == scansPerTurn {
			return "", false, nil
		}
		if err := w.keys.redis.EachPrimary(ctx, w.rule.DB, w.advance); err != nil {
			return "", false, err
		}
		// Every proxy's SCAN starts at the same place, so without a shuffle they would all audit the same keys.
		rand.Shuffle(len(w.pending), func(i, j int) { w.pending[i], w.pending[j] = w.pending[j], w.pending[i] })
	}
}

func (w *walk) advance(ctx context.Context, node *redis.Client) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	for companions, pattern := range map[bool]string{false: w.glob, true: command.CompanionGlob(w.glob)} {
		at := scan{node.Options().Addr, companions}
		names, cursor, err := node.Scan(ctx, w.cursors[at], pattern, scanCount).Result()
		if err != nil {
			return err
		}
		w.cursors[at] = cursor
		for _, key := range w.keys.cache.Invalidator().Select(w.rule.DB, w.glob, names, companions) {
			if w.keys.config.Match(w.rule.DB, key) == w.rule {
				w.pending = append(w.pending, string(key))
			}
		}
	}
	return nil
}
