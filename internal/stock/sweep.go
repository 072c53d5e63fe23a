package stock

import (
	"context"
	"strings"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/command"
)

const (
	// A sweep reads every key's name, so the pause after it grows with the number of keys.
	leastSweepPause = 2 * time.Second
	pausePerScan    = 50 * time.Millisecond
	keysPerScan     = 1000

	salesPattern = command.ReservedPrefix + salesKind + "{*"
)

// sweepForever finds sales that no living proxy has been told of.
func (w *writer) sweepForever() {
	ctx := w.tasks.Context()
	for {
		var scans atomic.Int64
		for db := range w.recordingDatabases() {
			err := w.redis.EachPrimary(ctx, db, func(ctx context.Context, node *redis.Client) error {
				return w.sweep(ctx, node, db, &scans)
			})
			if err != nil && ctx.Err() == nil {
				w.warn("cannot look for unrecorded sales", "error", err)
			}
		}
		if !w.tasks.Sleep(max(leastSweepPause, time.Duration(scans.Load())*pausePerScan)) {
			return
		}
	}
}

func (w *writer) recordingDatabases() map[int]bool {
	databases := map[int]bool{}
	for _, settings := range w.rules.Load().Config.Rules {
		if settings.Record() != nil {
			databases[settings.DB] = true
		}
	}
	return databases
}

func (w *writer) sweep(ctx context.Context, node *redis.Client, db int, scans *atomic.Int64) error {
	for cursor := uint64(0); ; {
		names, next, err := node.Scan(ctx, cursor, salesPattern, keysPerScan).Result()
		scans.Add(1)
		for _, name := range names {
			_, key, _ := strings.Cut(name, "}")
			if l := (ledger{db, key}); w.ruleFor(l) != nil {
				w.notify(l)
			} else {
				w.warn("Redis holds unrecorded sales of a key that has no rule with record", "db", db)
			}
		}
		if cursor = next; cursor == 0 || err != nil {
			return err
		}
	}
}
