package stock

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/rollback"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// withdrawnStock replaces a count that lacks sales. An application reads it as none left, but
	// Redis and the scripts take it for no number, so nothing but a SET puts units on sale again.
	withdrawnStock = "00"
	// withdrawnPause is how often a proxy asks whether the keys that it has withdrawn were set anew.
	withdrawnPause = 2 * time.Second

	lostSales = "Redis has gone back and lost sales"
)

// withdrawer takes a key off sale when Redis has lost a take of it. It is the rollback.Keeper.
//
// A Redis that has gone back keeps no trace of what it lost, so only the proxy that acknowledged a take can tell. Until that proxy reaches
// Redis, other proxies go on selling. The alternative would be to stop all sales at every restart and failover.
type withdrawer struct {
	*Stock
	ledger
	polling   sync.Once
	withdrawn sync.Map // has the withdrawal of each stockKey that waits to be set anew
}

type withdrawal uint8

const (
	pending withdrawal = iota // Redis still has the count, so only this proxy refuses takes.
	stored
)

// Repair implements rollback.Keeper. It withdraws the stock of each key that has lost a take.
func (w *withdrawer) Repair(ctx context.Context, loss *rollback.Loss) error {
	takes, incomplete := w.notKept(loss)
	byDatabase := map[int][]takeKey{}
	for at := range takes {
		byDatabase[at.db] = append(byDatabase[at.db], at)
	}
	// A refusal in one database must not leave the lost takes of the others unnoticed.
	var failure error
	for db, keys := range byDatabase {
		failure = cmp.Or(failure, w.withdrawLost(ctx, loss, db, keys, takes))
	}
	if failure != nil {
		return failure
	}
	if incomplete && loss.Evident {
		w.log.Error(lostSales, "error", "more keys were sold since its state than the proxy remembers, and those are still on sale")
	}
	return nil
}

// withdrawLost reads each key and its order. The counter is stored a little after the takes, so by the counter alone even a restart that
// lost nothing would stop sales.
func (w *withdrawer) withdrawLost(ctx context.Context, loss *rollback.Loss, db int, keys []takeKey, takes map[takeKey]lastTake) error {
	var questions [][]byte
	for _, at := range keys {
		questions = append(questions, resp.Command("GET", at.key), resp.Command("HGET", command.Companion(ordersKind, []byte(at.key)), takes[at].order))
	}
	answers, err := loss.Do(ctx, db, questions)
	if err != nil {
		return err
	}
	var lost []stockKey
	var withdrawals [][]byte
	for i, at := range keys {
		stock, order, take := answers[2*i], answers[2*i+1], takes[at]
		switch {
		case w.isPending(at.stockKey):
		case take.isMissing(loss, stock, order):
			w.addPending(at.stockKey)
			w.log.Error(lostSales, "db", db, "error",
				fmt.Sprintf("%q is refused until it is set anew: Redis had %s, and this proxy's last take left %d", at.key, resp.Text(stock), take.left))
		default:
			continue
		}
		lost, withdrawals = append(lost, at.stockKey), append(withdrawals, withdrawCommand(at.key))
	}
	replies, err := loss.Do(ctx, db, withdrawals)
	if err != nil {
		return err
	}
	for i, reply := range replies {
		w.confirm(lost[i], reply)
	}
	return nil
}

func withdrawCommand(key string) []byte {
	return resp.Command("SET", key, withdrawnStock, "XX", "KEEPTTL")
}

// confirm takes the reply to a key's withdrawCommand.
func (w *withdrawer) confirm(at stockKey, reply []byte) {
	if !resp.IsError(reply) {
		w.withdrawn.Store(at, stored)
	}
}

func (w *withdrawer) isPending(at stockKey) bool {
	state, _ := w.withdrawn.Load(at)
	return state == pending
}

// isMissing reports whether a take that is later than loss.Kept counts as lost. stock and order are Redis's replies for the key and for the take's order.
func (t lastTake) isMissing(loss *rollback.Loss, stock, order []byte) bool {
	units, isNumber := resp.Int(stock)
	switch {
	case !isNumber && !isWithdrawn(stock):
		return false // Nothing can be sold from it.
	case t.isSettledBy(order):
		return resp.IsNull(order)
	case loss.Evident && t.latest <= loss.Stored:
		// Redis has lost the counter that was stored just after this take. The stock proves nothing, since other proxies may have sold since.
		return true
	}
	// Only the stock can tell of a take that no counter has covered yet. A stock that another proxy has withdrawn counts too, so that this
	// proxy logs what its own last take left.
	return !isNumber || units > t.left
}

// isSettledBy reports whether the reply for the take's order shows if Redis has the take. An order that is absent after its deadline shows nothing.
func (t lastTake) isSettledBy(order []byte) bool {
	return t.order != "" && !resp.IsError(order) && (!resp.IsNull(order) || time.Now().Before(t.lapses))
}

func isWithdrawn(stock []byte) bool { return string(resp.Text(stock)) == withdrawnStock }

// addPending refuses takes of a key on this proxy. It starts the loop that stores the withdrawal if need be, and notices when the key is set anew.
func (w *withdrawer) addPending(at stockKey) {
	w.withdrawn.Store(at, pending)
	w.polling.Do(func() {
		w.tasks.Go(func() {
			for wake.Sleep(w.tasks.Context(), withdrawnPause) {
				w.retryPending()
				w.dropRestocked()
			}
		})
	})
}

// retryPending stores the withdrawals that have failed so far. Unlike Repair, it follows a key that has moved to another node.
func (w *withdrawer) retryPending() {
	for key, state := range w.withdrawn.Range {
		if at := key.(stockKey); state == pending {
			replies, _ := w.runner.Own(w.tasks.Context(), at.db, withdrawCommand(at.key))
			if replies == nil {
				return
			}
			w.confirm(at, replies[0])
		}
	}
}

func (w *withdrawer) dropRestocked() {
	for key, state := range w.withdrawn.Range {
		if state == pending {
			continue
		}
		at := key.(stockKey)
		replies, _ := w.runner.Own(w.tasks.Context(), at.db, resp.Command("GET", at.key))
		if replies == nil {
			return
		}
		if stock := replies[0]; !isWithdrawn(stock) && (!resp.IsError(stock) || resp.HasCode(stock, "WRONGTYPE")) {
			w.withdrawn.CompareAndDelete(at, stored)
		}
	}
}

func (w *withdrawer) count(emit stats.Emit) {
	keys := 0.0
	for range w.withdrawn.Range {
		keys++
	}
	emit(keys)
}
