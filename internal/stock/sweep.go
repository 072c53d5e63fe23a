package stock

import (
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	leastSweepPause = 2 * time.Second
	pausePerScan    = 50 * time.Millisecond

	salesGlob = command.ReservedPrefix + salesKind + "*"
)

// sweepPause is the shortest pause after a sweep. A sweep reads the name of every key, so the pause grows with the number of SCANs: about
// 50 s for each million keys.
func sweepPause(scans int64) time.Duration {
	return max(leastSweepPause, time.Duration(scans)*pausePerScan)
}

// sweepForever scans for sales that no running proxy is writing, as after a crash.
func (w *writer) sweepForever() {
	ctx := w.tasks.Context()
	for {
		var scans atomic.Int64
		for db := range w.recordingDatabases() {
			err := w.redis.Scan(ctx, db, salesGlob, func(names []string) error {
				scans.Add(1)
				w.found(db, names)
				return nil
			})
			if err != nil && ctx.Err() == nil {
				w.warnings.Warn(w.log, "cannot look for unrecorded sales", "error", err)
			}
		}
		if !wake.Sleep(ctx, sweepPause(scans.Load())) {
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

func (w *writer) found(db int, names []string) {
	for _, name := range names {
		kind, key, _ := command.CompanionOwner(name)
		at := queue{stockKey{db, string(key)}, fresh}
		if kind == deferredKind {
			at.stage = deferred
		}
		switch {
		case kind != salesKind && kind != deferredKind:
		case w.ruleFor(at.stockKey) != nil:
			w.notify(at)
		default:
			w.warnings.Warn(w.log, "Redis holds unrecorded sales of a key that has no rule with record", "db", db)
		}
	}
}
