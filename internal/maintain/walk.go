package maintain

import (
	"context"
	"math/rand/v2"
	"regexp"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// scanCount is how many keys Redis looks at for one SCAN, and scansPerTurn bounds the search for a rule that has few.
	scanCount    = 500
	scansPerTurn = 10
)

var globSpecials = regexp.MustCompile(`[\\*?\[\]]`)

// walk goes round and round the values and negative entries of a rule, a key at a time. It holds no connection in between.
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
	return &walk{keys: keys, rule: rule, glob: globSpecials.ReplaceAllString(rule.Prefix, `\$0`) + "*", cursors: map[scan]uint64{}}
}

func (w *walk) next(ctx context.Context) (key string, found bool, _ error) {
	for scans := 0; len(w.pending) == 0; scans++ {
		if scans == scansPerTurn {
			return "", false, nil
		}
		if err := w.keys.redis.EachPrimary(ctx, w.rule.DB, w.advance); err != nil {
			return "", false, err
		}
		// Every proxy starts at the same place, and should not audit the same keys.
		rand.Shuffle(len(w.pending), func(i, j int) { w.pending[i], w.pending[j] = w.pending[j], w.pending[i] })
	}
	key, w.pending = w.pending[0], w.pending[1:]
	return key, true, nil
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
