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

// What the renew script answers, beside 1.
const (
	notHeld     = 0
	lastRenewal = 2
)

// watchdogs holds at most one watchdog for each lock.
type watchdogs struct {
	mu      sync.Mutex
	running map[name]*watchdog
}

type watchdog struct {
	token int64
	stop  context.CancelFunc
}

// watch renews the lease in the background. If the owner has asked before, the latest connection takes over.
func (k *claim) watch(token int64) {
	ws := &k.watchdogs
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if old := ws.running[k.name]; old != nil {
		if old.token > token {
			return // This reply is so late that the lock has moved on.
		}
		old.stop()
	}
	ctx, stop := context.WithCancel(k.tasks.Context())
	w := &watchdog{token, stop}
	ws.running[k.name] = w
	k.stats.watchdogs.Inc()
	k.tasks.Go(func() {
		defer k.stats.watchdogs.Dec()
		defer stop()
		k.keepAlive(ctx, token)
		ws.mu.Lock()
		defer ws.mu.Unlock()
		if ws.running[k.name] == w {
			delete(ws.running, k.name)
		}
	})
}

// dismiss stops the watchdog of a released token. One on another proxy finds out at its next renewal.
func (ws *watchdogs) dismiss(lock name, token int64) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w := ws.running[lock]; w != nil && w.token == token {
		w.stop()
	}
}

// keepAlive does not release the lock when the client goes: the work may still be running.
func (k *claim) keepAlive(ctx context.Context, token int64) {
	request, began := k.renewal(token, k.MaxHold), time.Now()
	for pause := k.lease / renewalsPerLease; ; {
		select {
		case <-time.After(pause):
		case <-k.gone:
			return
		case <-ctx.Done():
			return
		}
		reply := k.runner.AskAs(k.identity, request)
		switch outcome, ok := resp.Int(reply); {
		case !ok:
			// The key and the owner may be secrets, so the warning names neither.
			k.lastWarning.Warn(k.log, "cannot renew a lock", "error", string(resp.Text(reply)))
			if resp.IsRefusal(reply) || resp.HasCode(reply, "WRONGTYPE") || time.Since(began) > k.MaxHold {
				return
			}
			pause = max(k.lease/retriesPerLease, 10*time.Millisecond)
		case outcome == notHeld:
			return
		case outcome == lastRenewal:
			k.stats.overheld.Inc()
			return
		default:
			k.stats.renewals.Inc()
			pause = k.lease / renewalsPerLease
		}
	}
}
