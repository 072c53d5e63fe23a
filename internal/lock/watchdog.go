package lock

import (
	"context"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// A lease is renewed when a third of it has passed. After a failure, the next try comes sooner.
const (
	renewalsPerLease = 3
	retriesPerLease  = 12
)

// The renew script answers 1, or one of these.
const (
	notHeld     = 0
	lastRenewal = 2
)

// watchdogs holds at most one watchdog for each lock.
type watchdogs struct {
	mu      sync.Mutex
	running map[lockKey]*watchdog
}

type watchdog struct {
	token int64
	stop  context.CancelFunc
}

// watch renews the lease in the background. If the owner has asked for a watchdog before, this one replaces that.
func (op *operation) watch(token int64) {
	ws := &op.watchdogs
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if old := ws.running[op.lockKey]; old != nil {
		if old.token > token {
			return // This reply is so late that the lock has moved on.
		}
		old.stop()
	}
	ctx, stop := context.WithCancel(op.tasks.Context())
	w := &watchdog{token, stop}
	ws.running[op.lockKey] = w
	op.stats.watchdogs.Inc()
	op.tasks.Go(func() {
		defer op.stats.watchdogs.Dec()
		defer stop()
		op.keepAlive(ctx, token)
		ws.mu.Lock()
		defer ws.mu.Unlock()
		if ws.running[op.lockKey] == w {
			delete(ws.running, op.lockKey)
		}
	})
}

// stop ends the watchdog of a released token. A watchdog on another proxy ends at its next renewal.
func (ws *watchdogs) stop(lock lockKey, token int64) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w := ws.running[lock]; w != nil && w.token == token {
		w.stop()
	}
}

// keepAlive renews until the client leaves. It does not release the lock then, since the work may still be running.
func (op *operation) keepAlive(ctx context.Context, token int64) {
	request, began := op.renewal(token, op.lease, op.MaxHold), time.Now()
	for pause := op.lease / renewalsPerLease; ; {
		select {
		case <-time.After(pause):
		case <-op.gone:
			op.leaveToHolder(token)
			return
		case <-ctx.Done():
			op.leaveToHolder(token)
			return
		}
		reply := op.runner.AskAs(op.identity, request)
		op.listPin(reply)
		switch outcome, ok := resp.Int(reply); {
		case !ok:
			// The key and the owner may be secrets, so the warning names neither.
			op.warnings.Warn(op.log, "cannot renew a lock", "error", string(resp.Text(reply)))
			if resp.IsRefusal(reply) || resp.HasCode(reply, "WRONGTYPE") || time.Since(began) > op.MaxHold {
				return
			}
			pause = max(op.lease/retriesPerLease, 10*time.Millisecond)
		case outcome == notHeld:
			return
		case outcome == lastRenewal:
			op.stats.maxHeld.Inc()
			return
		default:
			op.stats.renewals.Inc()
			pause = op.lease / renewalsPerLease
		}
	}
}

// leaveToHolder extends a lock to max_hold if its watchdog ends because the proxy stops. The holder may still be at work, and no
// connection is left to show whether it is alive.
func (op *operation) leaveToHolder(token int64) {
	if !op.stopping.Load() {
		return
	}
	reply := op.runner.AskAs(op.identity, op.renewal(token, op.MaxHold, op.MaxHold))
	if op.listPin(reply); resp.IsError(reply) {
		op.warnings.Warn(op.log, "cannot renew a lock before stopping, so it ends with its lease", "error", string(resp.Text(reply)))
	}
}
